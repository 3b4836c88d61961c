# source: https://github.com/pytorch/pytorch/issues/9701
# kind: hot-spot
# blames: scores[:, t]
# advice: unbind

import argparse
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()
VOCAB, TAGS, LENGTH, BATCH = 2000, 24, 160, 16


class ChainTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Embedding(VOCAB, 32), nn.Linear(32, 32), nn.Tanh())
        self.edges = nn.Linear(32, TAGS * TAGS)

    def log_partition(self, scores):
        alpha = scores.new_zeros(len(scores), TAGS)
        if args.fixed:
            for edge in scores.unbind(1):
                alpha = torch.logsumexp(alpha.unsqueeze(2) + edge, dim=1)
        else:
            for t in range(scores.size(1)):
                alpha = torch.logsumexp(alpha.unsqueeze(2) + scores[:, t], dim=1)
        return torch.logsumexp(alpha, dim=1)

    def forward(self, words, tags):
        scores = self.edges(self.encoder(words))
        previous = F.pad(tags[:, :-1], (1, 0))
        gold = scores.gather(2, (previous * TAGS + tags).unsqueeze(2)).sum((1, 2))
        total = self.log_partition(scores.unflatten(2, (TAGS, TAGS)))
        return (total - gold).mean() / words.size(1)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    words = torch.randint(0, VOCAB, (args.steps * BATCH, LENGTH))
    loader = DataLoader(TensorDataset(words, words % TAGS), batch_size=BATCH, shuffle=True)
    model = ChainTagger()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start = time.time()
    for step, (x, y) in enumerate(loader, 1):
        loss = model(x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.3f} {time.time() - start:.1f}s", flush=True)


if __name__ == "__main__":
    main()
