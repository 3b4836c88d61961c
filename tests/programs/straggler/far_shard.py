# ends: exit
# needs: two-ranks
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.Linear(8, 1)


class Shard:
    def __len__(self):
        return 240

    def __getitem__(self, index):
        if rank == 1 and not FIXED:
            time.sleep(0.02)  # blame
        return torch.ones(8)


for batch in DataLoader(Shard(), batch_size=4):
    model(batch).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
dist.destroy_process_group()
