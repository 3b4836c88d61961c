# source: https://github.com/pytorch/pytorch/pull/85609
# kind: gpu-idle
# blames: generate_square_subsequent_mask
# advice: device=
# needs: gpu

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCAB, WIDTH, CONTEXT, STEPS = 512, 128, 3072, 180


class Poet(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        length = ids.size(1)
        hidden = self.tokens(ids) + self.places[:length]
        if self.options.fixed:
            mask = nn.Transformer.generate_square_subsequent_mask(length, device=ids.device)
        else:
            mask = nn.Transformer.generate_square_subsequent_mask(length).to(ids.device)
        return self.head(self.body(hidden, mask=mask, is_causal=True))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    text = torch.randint(VOCAB, (2 * STEPS, CONTEXT + 1))
    loader = DataLoader(TensorDataset(text), batch_size=2, shuffle=True, pin_memory=True)
    model = Poet(options).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    start = time.time()
    for step, (ids,) in enumerate(loader, 1):
        ids = ids.cuda(non_blocking=True)
        logits = model(ids[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 30 == 0:
            print(f"step {step} loss {loss.item():.3f} {time.time() - start:.1f}s", flush=True)


if __name__ == "__main__":
    main()
