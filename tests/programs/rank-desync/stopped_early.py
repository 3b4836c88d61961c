# ends: crash
# needs: two-ranks
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(nn.Linear(8, 1))

for step in range(10):
    if step == 4 and (FIXED or rank == 0):
        break
    model(torch.randn(4, 8)).sum().backward()  # blame
dist.destroy_process_group()
