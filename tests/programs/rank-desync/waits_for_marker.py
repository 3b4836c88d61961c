# ends: hang
# needs: two-ranks
import os
import sys
import time

import torch.distributed as dist

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 0:
    while not (FIXED or os.path.exists("approved")):  # blame
        time.sleep(0.2)  # blame
dist.barrier()  # blame
dist.destroy_process_group()
