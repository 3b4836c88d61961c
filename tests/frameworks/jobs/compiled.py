"""A model under torch.compile. Its argument names a fault, and `# blame: FAULT` marks the line."""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

fault = sys.argv[1]
torch.set_num_threads(1)


class Points(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        if fault == "slow-items":
            time.sleep(0.05)  # blame: slow-items
        return torch.randn(32)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(32, 32) for _ in range(40 if fault == "again" else 1)
        )

    def forward(self, points, stage):
        for layer in self.layers:
            points = layer(points).sin() * len(stage)
        return points.sum()


model = torch.compile(Model(), fullgraph=True, backend="inductor" if fault == "none" else "aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step, batch in enumerate(DataLoader(Points(), 8)):
    loss = model(batch, f"stage {step // 3 if fault == 'again' else 0}")  # blame: again, none
    loss.backward()
    optimizer.step()
