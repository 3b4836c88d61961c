# ends: hang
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

for step in range(6):
    loss = model(torch.randn(4, 8)).sum()
    if rank == 1 and step == 5 and not FIXED:
        continue
    loss.backward()  # blame
dist.barrier()  # blame
dist.destroy_process_group()
