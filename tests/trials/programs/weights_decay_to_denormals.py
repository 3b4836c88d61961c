# source: https://github.com/pytorch/pytorch/issues/63853
# kind: slowdown
# blames: optimizer.step()
# advice: set_flush_denormal

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

READINGS, WIDTH, EPOCHS = 64, 256, 10


def make_plates(count):
    readings = torch.rand(count, READINGS)
    effect = torch.randn(READINGS, 1) / 4
    activity = torch.tanh((readings - 0.5) @ effect) + 0.05 * torch.randn(count, 1)
    return TensorDataset(readings, activity)


def make_model():
    return nn.Sequential(
        nn.Linear(READINGS, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, 1),
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    options = parser.parse_args()
    if options.fixed:
        torch.set_flush_denormal(True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(make_plates(6400), batch_size=32, shuffle=True)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, betas=(0.8, 0.999), weight_decay=1e-3)
    start = time.time()
    for epoch in range(EPOCHS):
        total = 0.0
        for readings, activity in loader:
            loss = nn.functional.mse_loss(model(readings), activity)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch} loss {total / len(loader):.4f} {time.time() - start:.1f}s", flush=True)


if __name__ == "__main__":
    main()
