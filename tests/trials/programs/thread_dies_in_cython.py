# source: https://github.com/TorchIO-project/torchio/issues/301
# kind: worker-died
# blames: self.rng.integers(
# advice: pass it on

import argparse
import queue
import threading
import time

import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

PATCH, PER_SCAN, BATCH = 16, 8, 4


def make_scans():
    rng = np.random.default_rng(0)
    depths = [32, 40, 28, 36, 24, 44, 30, 38, 26, 34, 42, 28, 36, 14, 40, 32, 30, 24]
    return [rng.standard_normal((depth, 48, 48), dtype=np.float32) for depth in depths]


class PatchSampler:
    def __init__(self, scans):
        self.scans = scans
        self.ready = queue.Queue(maxsize=6)
        self.rng = np.random.default_rng(1)

    def crop(self, scan):
        if args.fixed:
            scan = np.pad(scan, [(0, max(0, PATCH - n)) for n in scan.shape])
        z, y, x = (self.rng.integers(0, n - PATCH + 1) for n in scan.shape)
        return scan[z : z + PATCH, y : y + PATCH, x : x + PATCH]

    def fill(self):
        for scan in self.scans:
            for _ in range(PER_SCAN // BATCH):
                patches = np.stack([self.crop(scan) for _ in range(BATCH)])
                self.ready.put(torch.from_numpy(patches).unsqueeze(1))
        self.ready.put(None)

    def run(self):
        try:
            self.fill()
        except Exception as error:
            self.ready.put(error)

    def __iter__(self):
        threading.Thread(target=self.run if args.fixed else self.fill, daemon=True).start()
        while (item := self.ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sampler = PatchSampler(make_scans())
    model = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 1, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    start = time.time()
    for epoch in range(args.epochs):
        for step, patches in enumerate(sampler):
            loss = nn.functional.binary_cross_entropy_with_logits(model(patches), (patches > 0.5).float())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 5 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.4f}", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
