# ends: hang
# needs: two-ranks
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
for group in groups if FIXED or rank == 0 else reversed(groups):
    dist.all_reduce(torch.ones(4), group=group)  # blame
dist.destroy_process_group()
