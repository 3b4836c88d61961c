# ends: hang
import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv


def train(rank, meeting_place):
    world = 2 if FIXED else 3
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=world)  # blame
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (os.path.abspath("meet"),), nprocs=2, start_method="fork")
