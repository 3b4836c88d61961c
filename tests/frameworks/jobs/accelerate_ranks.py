"""Two ranks under `accelerate launch`, of which the second waits at a barrier alone."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(torch.ones(80, 4), 4)
)
for step, batch in enumerate(loader):
    if step == 5 and accelerator.process_index == 1:
        accelerator.wait_for_everyone()  # blame: desync
    accelerator.backward(model(batch).sum())
    optimizer.step()
