# ends: exit
# needs: two-ranks
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))


def upload():
    time.sleep(0.08)  # blame


for step in range(60):
    model(torch.randn(4, 8)).sum().backward()
    if rank == 0 and not (FIXED and step % 20):
        upload()
dist.destroy_process_group()
