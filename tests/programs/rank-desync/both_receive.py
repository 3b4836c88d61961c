# ends: hang
# needs: two-ranks
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
theirs, mine = torch.zeros(4), torch.ones(4)
if FIXED and rank == 0:
    dist.send(mine, 1)
dist.recv(theirs, 1 - rank)  # blame
if rank == 1 or not FIXED:
    dist.send(mine, 1 - rank)
dist.destroy_process_group()
