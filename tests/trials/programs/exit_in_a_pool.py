# source: https://github.com/bonsai-team/matam/issues/92
# kind: worker-died
# blames: sys.exit(1)
# advice: Do not exit in a worker

import argparse
import multiprocessing as mp
import os
import sys

import numpy as np
import torch
from torch import nn

WINDOW = 128


def prepare(days):
    rng = np.random.default_rng(0)
    os.makedirs("logs", exist_ok=True)
    paths = []
    for day in range(days):
        length = 90 if day == 29 else 6000
        paths.append(f"logs/day{day:02}.npy")
        np.save(paths[-1], np.sin(np.arange(length) * rng.uniform(0.05, 0.4)) + rng.normal(0, 0.1, length))
    return paths


def featurize(path, fixed):
    series = np.load(path)
    if len(series) <= WINDOW:
        if fixed:
            return np.empty((0, WINDOW + 1), np.float32)
        sys.exit(1)
    series = (series - series.mean()) / series.std()
    return np.lib.stride_tricks.sliding_window_view(series, WINDOW + 1)[::8].astype(np.float32)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    paths = prepare(40)
    with mp.Pool(2) as pool:
        model = nn.Sequential(
            nn.Linear(WINDOW, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
        )
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        for part in range(5):
            jobs = [(path, args.fixed) for path in paths[part * 8 : part * 8 + 8]]
            rows = torch.from_numpy(np.concatenate(pool.starmap(featurize, jobs)))
            for batch in rows[torch.randperm(len(rows))].split(64):
                loss = nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"part {part} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
