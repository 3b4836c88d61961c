# source: https://github.com/pytorch/pytorch/issues/62152
# kind: known-error
# blames: DataLoader(
# advice: default device
# needs: gpu

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()


def setup():
    torch.manual_seed(0)
    if torch.cuda.is_available() and not args.fixed:
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
    return torch.device("cuda")


class Regions(Dataset):
    def __init__(self, count, seed):
        rng = np.random.default_rng(seed)
        self.features = rng.normal(size=(count, 256)).astype("float32")
        self.masks = (self.features[:, :196] > 0).astype("float32")

    def __len__(self):
        return len(self.features)

    def __getitem__(self, i):
        return torch.from_numpy(self.features[i]), torch.from_numpy(self.masks[i])


def mask_loss(model, batch, device):
    features, masks = (t.to(device) for t in batch)
    return nn.functional.binary_cross_entropy_with_logits(model(features), masks)


@torch.no_grad()
def validate(model, loader, device):
    return sum(mask_loss(model, batch, device).item() for batch in loader) / len(loader)


def main():
    device = setup()
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 196)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    train_loader = DataLoader(Regions(1024, 0), batch_size=32, shuffle=True)
    val_loader = DataLoader(Regions(128, 1), batch_size=32)
    print("Begin training!", flush=True)
    for epoch in range(3):
        for batch in train_loader:
            loss = mask_loss(model, batch, device)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} validation loss {validate(model, val_loader, device):.4f}", flush=True)


if __name__ == "__main__":
    main()
