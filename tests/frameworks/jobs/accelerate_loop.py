"""A loop under accelerate. Its argument names a fault, and `# blame: FAULT` marks the line."""

import sys
import time

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

fault = sys.argv[1]
torch.set_num_threads(1)


class Points(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        while fault == "retry" and index == 50:  # blame: retry
            torch.randn(32)
        return torch.randn(32), torch.randn(1)


def connect(_worker):
    time.sleep(1.5 if fault == "restart" else 0)


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(32, 1)
loader = DataLoader(Points(), 8, num_workers=1, worker_init_fn=connect)  # blame: restart
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
for _ in range(6):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
