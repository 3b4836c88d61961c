# source: https://github.com/MLI-lab/DeepDeWedge/pull/41
# kind: file-race
# blames: torch.load(path)
# advice: barrier
# needs: two-ranks

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

ROOT, COUNT, SIDE = Path("subtomos"), 48, 64


class Subtomos(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        path = ROOT / f"{index}.pt"
        return torch.load(path), str(path)


def wedge_mask():
    angle = torch.linspace(-90, 90, SIDE)
    return (angle.abs() < 60).float()


@torch.no_grad()
def refine(net, dataset, mask):
    for volumes, paths in DataLoader(dataset, batch_size=1):
        filled = volumes * mask + net(volumes * mask) * (1 - mask)
        for volume, path in zip(filled, paths):
            torch.save(volume.clone(), path)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    if rank == 0:
        ROOT.mkdir(exist_ok=True)
        for index in range(COUNT):
            torch.save(torch.randn(SIDE, SIDE, SIDE).cumsum(-1) / 8, ROOT / f"{index}.pt")
    dist.barrier()

    dataset, mask = Subtomos(), wedge_mask()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=2, sampler=sampler)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(SIDE, 16), nn.ReLU(), nn.Linear(16, SIDE)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for volumes, _ in loader:
            loss = nn.functional.mse_loss(model(volumes * mask), volumes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch} loss {loss.item():.4f}", flush=True)
        if rank == 0 or not args.fixed:
            refine(model.module, dataset, mask)
        if args.fixed:
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
