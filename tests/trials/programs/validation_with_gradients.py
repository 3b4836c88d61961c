# source: https://github.com/hszhao/semseg/issues/60
# kind: memory-spike
# blames: output = model(images)
# advice: no_grad

import argparse
import contextlib

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
parser.add_argument("--epochs", type=int, default=2)
args = parser.parse_args()
torch.manual_seed(0)
torch.set_num_threads(1)
CLASSES, WIDTH = 4, 12


class Streets(Dataset):
    def __init__(self, count, side):
        self.count, self.side = count, side

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        labels = torch.randint(0, CLASSES, (self.side // 16, self.side // 16))
        labels = labels.repeat_interleave(16, 0).repeat_interleave(16, 1)
        return labels / CLASSES + 0.2 * torch.randn(3, self.side, self.side), labels


def build_model():
    layers = [nn.Conv2d(3, WIDTH, 3, padding=1)]
    for _ in range(8):
        layers += [nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1)]
    return nn.Sequential(*layers, nn.Conv2d(WIDTH, CLASSES, 1))


def validate(model, loader):
    model.eval()
    total = 0.0
    for images, labels in loader:
        with torch.no_grad() if args.fixed else contextlib.nullcontext():
            output = model(images)
        loss = nn.functional.cross_entropy(output, labels)
        total += loss.item()
    return total / len(loader)


def main():
    train_loader = DataLoader(Streets(120, 64), batch_size=4, shuffle=True)
    valid_loader = DataLoader(Streets(4, 448), batch_size=2)
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for epoch in range(args.epochs):
        model.train()
        for images, labels in train_loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} train {loss.item():.4f} valid {validate(model, valid_loader):.4f}", flush=True)


if __name__ == "__main__":
    main()
