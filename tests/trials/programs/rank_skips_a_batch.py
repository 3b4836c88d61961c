# source: https://github.com/pytorch/pytorch/issues/44353
# kind: rank-desync
# blames: .softmax(-1)
# advice: skipped by all
# needs: gpu
# env: STAND_IN_GIB=2 STAND_IN_MATMUL_MS=1

import argparse
import datetime
import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

WORLD, BATCH, MELS, WIDTH = 2, 8, 40, 256
LENGTHS = [
    310,
    420,
    280,
    515,
    390,
    460,
    350,
    295,
    540,
    405,
    330,
    480,
    370,
    445,
    300,
    9400,
    410,
    365,
    500,
    325,
    435,
    290,
    385,
    470,
    340,
    525,
    400,
    315,
    455,
    360,
    490,
    305,
]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(MELS, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, MELS)

    def forward(self, features):
        hidden = self.front(features).relu()
        q, k, v = self.qkv(hidden).chunk(3, dim=-1)
        weights = (q @ k.transpose(1, 2) / WIDTH**0.5).softmax(-1)
        return self.head(hidden + weights @ v)


def worker(rank, store):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    dist.init_process_group(
        "nccl",
        init_method=f"file://{store}",
        rank=rank,
        world_size=WORLD,
        timeout=datetime.timedelta(hours=3),
    )
    control = dist.new_group(backend="gloo") if args.fixed else None
    model = DistributedDataParallel(Encoder().to(device), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    start = time.time()
    for epoch in range(args.epochs):
        for step, length in enumerate(LENGTHS[rank::WORLD]):
            features = torch.randn(BATCH, length, MELS).to(device)
            optimizer.zero_grad()
            try:
                loss = nn.functional.mse_loss(model(features), features)
            except torch.OutOfMemoryError:
                loss = None
            usable = loss is not None
            if args.fixed:
                vote = torch.tensor(int(usable))
                dist.all_reduce(vote, op=dist.ReduceOp.MIN, group=control)
                usable = bool(vote)
            if not usable:
                torch.cuda.empty_cache()
                continue
            loss.backward()
            optimizer.step()
            if rank == 0 and step % 5 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.4f}", flush=True)
        if rank == 0:
            torch.save(model.module.state_dict(), "encoder.pt")
        dist.barrier(device_ids=[rank])
    if rank == 0:
        print(f"finished in {time.time() - start:.1f}s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as folder:
        mp.start_processes(
            worker, args=(os.path.abspath(f"{folder}/store"),), nprocs=WORLD, start_method="fork"
        )
