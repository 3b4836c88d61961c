# source: https://github.com/deepspeedai/Megatron-DeepSpeed/pull/411
# kind: input-bound
# blames: torch.tril
# advice: once before the loop
# needs: gpu

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--steps", type=int, default=350)
args = parser.parse_args()
torch.manual_seed(0)
torch.set_num_threads(1)
VOCABULARY, WIDTH, LENGTH = 4000, 256, 2560
device = torch.device("cuda")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, mask):
        query, key, value = self.qkv(x).chunk(3, -1)
        scores = (query @ key.transpose(1, 2) / WIDTH**0.5).masked_fill(mask, -1e4)
        x = x + scores.softmax(-1) @ value
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, mask):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def get_batch(text):
    text = text.to(device, non_blocking=True)
    tokens, labels = text[:, :-1], text[:, 1:]
    length = tokens.shape[1]
    mask = torch.tril(torch.ones(1, length, length, device=device if args.fixed else None))
    mask = (mask < 0.5).to(device)
    return tokens, labels, mask


def main():
    corpus = torch.randint(0, VOCABULARY, (args.steps, LENGTH + 1))
    loader = DataLoader(TensorDataset(corpus), batch_size=1, shuffle=True, pin_memory=True)
    model = LanguageModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step, (text,) in enumerate(loader, 1):
        tokens, labels, mask = get_batch(text)
        loss = nn.functional.cross_entropy(model(tokens, mask).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
