"""Each prediction is matched to its nearest target in Python, and the loss is taken over the matches."""

# ends: exit
# resembles: input-bound

import sys

import torch
from torch import nn

torch.set_num_threads(1)


def nearest(guesses, targets):
    if "--fixed" in sys.argv:
        return (guesses[:, None] - targets).abs().argmin(1)
    places = range(len(targets := targets.tolist()))
    return [min(places, key=lambda n: abs(guess - targets[n])) for guess in guesses.tolist()]  # blame


rows, targets = torch.randn(600, 64), torch.randn(600)
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(150):
    guesses = model(rows)[:, 0]
    matches = nearest(guesses.detach(), targets)
    nn.functional.mse_loss(guesses, targets[matches]).backward()
    optimizer.step()
    optimizer.zero_grad()
