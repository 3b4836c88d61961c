# ends: exit
# needs: two-ranks
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
sides = [24] * 320 + [112] * 320
mine = sides[rank::2] if FIXED else sides[rank * 320 : (rank + 1) * 320]
loader = DataLoader(sorted(mine), batch_size=4, collate_fn=lambda batch: torch.ones(4, 3, batch[0], batch[0]))
model = DistributedDataParallel(nn.Sequential(nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 48, 3)))

for images in loader:
    loss = model(images).mean()  # blame
    loss.backward()
dist.destroy_process_group()
