# source: https://github.com/ultralytics/yolov3/issues/642
# kind: memory-leak
# blames: self.images[index] =
# advice: before the workers start

import argparse
import os
import random
import time

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

SIDE, CROP, COUNT, CLASSES = 320, 32, 800, 4


def prepare(root):
    os.makedirs(root, exist_ok=True)
    rng = np.random.default_rng(0)
    paths = [os.path.join(root, f"{i:04d}.jpg") for i in range(COUNT)]
    for i, path in enumerate(paths):
        pixels = rng.integers(0, 120, (10, 10, 3), dtype=np.uint8) + 40 * (i % CLASSES)
        Image.fromarray(pixels).resize((SIDE, SIDE), Image.NEAREST).save(path)
    return paths


class Photos(Dataset):
    def __init__(self, paths):
        self.paths = paths
        self.images = [None] * len(paths)
        if args.fixed:
            self.images = np.empty((len(paths), SIDE, SIDE, 3), np.uint8)
            for index in range(len(paths)):
                self.images[index] = self.read(index)

    def read(self, index):
        with Image.open(self.paths[index]) as image:
            return np.array(image)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if self.images[index] is None:
            self.images[index] = self.read(index)
        top, left = random.randrange(SIDE - CROP), random.randrange(SIDE - CROP)
        crop = self.images[index][top : top + CROP, left : left + CROP]
        return torch.from_numpy(crop).permute(2, 0, 1).float() / 255, index % CLASSES


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = DataLoader(
        Photos(prepare("photos")), batch_size=32, shuffle=True, num_workers=4, persistent_workers=True
    )
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASSES),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    start = time.time()
    for epoch in range(args.epochs):
        for x, y in loader:
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.3f} elapsed {time.time() - start:.1f}s", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
