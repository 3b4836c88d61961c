"""A dataset simulates each sample with a generator of its own, of which every worker gets a copy."""

# ends: exit

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Simulated(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 400

    def __getitem__(self, _):  # blame
        return self.rng.normal(size=4).astype("float32")


def seed_worker(_):
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


model = torch.nn.Linear(4, 1)
start = seed_worker if "--fixed" in sys.argv else None
for batch in DataLoader(Simulated(), batch_size=8, num_workers=2, worker_init_fn=start):
    model(batch).sum().backward()
