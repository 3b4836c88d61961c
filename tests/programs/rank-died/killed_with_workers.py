# ends: crash
# needs: two-ranks
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
model = torch.nn.Linear(8, 1)

for step, batch in enumerate(DataLoader(torch.randn(80, 8), batch_size=4, num_workers=1)):  # blame
    model(batch).sum().backward()
    if (dist.get_rank(), step) == (0, 5) and not FIXED:
        os.system(f"kill -9 {os.getpid()}")
    dist.all_reduce(model.weight.grad)
dist.destroy_process_group()
