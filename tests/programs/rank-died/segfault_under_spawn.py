# ends: crash
import ctypes
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv


def train(rank, meeting_place):
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    model = DistributedDataParallel(nn.Linear(8, 1))
    for step in range(10):
        if (rank, step) == (1, 5) and not FIXED:
            ctypes.string_at(8)  # blame
        model(torch.randn(4, 8)).sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (os.path.abspath("meet"),), nprocs=2)
