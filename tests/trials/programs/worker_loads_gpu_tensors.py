# source: https://github.com/pytorch/pytorch/issues/40403
# kind: known-error
# blames: torch.load(
# advice: map_location
# needs: gpu

import argparse
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

CLASSES = 8


@torch.no_grad()
def extract(backbone, root, device):
    os.makedirs(root, exist_ok=True)
    paths = []
    for index in range(192):
        frames = torch.randn(16, 512).to(device)
        paths.append(os.path.join(root, f"{index:04d}.pt"))
        torch.save({"features": backbone(frames), "label": index % CLASSES}, paths[-1])
    return paths


class Clips(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if args.fixed:
            record = torch.load(self.paths[index], map_location="cpu")
        else:
            record = torch.load(self.paths[index])
        return record["features"].mean(0), record["label"]


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = torch.device("cuda")
    backbone = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 256)).to(device).eval()
    loader = DataLoader(
        Clips(extract(backbone, "features", device)), batch_size=16, shuffle=True, num_workers=2
    )
    head = nn.Linear(256, CLASSES).to(device)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.05)
    start = time.time()
    for epoch in range(args.epochs):
        for features, labels in loader:
            loss = nn.functional.cross_entropy(head(features.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.3f}", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
