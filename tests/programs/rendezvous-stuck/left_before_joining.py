# ends: hang
# needs: two-ranks
import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv
if os.environ["RANK"] == "1" and not FIXED:
    sys.exit()  # blame
dist.init_process_group("gloo")  # blame
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
