# ends: hang
# needs: two-ranks
import sys
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

FIXED = "--fixed" in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(nn.Linear(8, 1))
lock = threading.Lock()


class Samples:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        with lock:  # blame
            return torch.ones(8)


if rank == 1 and not FIXED:
    held, done = threading.Event(), threading.Event()

    def refresh():
        with lock:
            held.set()
            done.wait()

    threading.Thread(target=refresh, daemon=True).start()
    held.wait()
for batch in DataLoader(Samples(), batch_size=4, num_workers=1):
    model(batch).sum().backward()
dist.destroy_process_group()
