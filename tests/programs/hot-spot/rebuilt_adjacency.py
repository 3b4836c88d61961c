"""The forward pass fills the same adjacency matrix, edge by edge, at every step."""

# ends: exit

import sys

import torch
from torch import nn

torch.set_num_threads(1)
FIXED = "--fixed" in sys.argv


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(128, 256), nn.Linear(256, 7)
        self.links = None

    def forward(self, features, edges):
        if self.links is None or not FIXED:
            self.links = links = torch.eye(len(features))
            for start, end in edges:
                links[start, end] = links[end, start] = 1  # blame
        return self.outer(self.links @ self.inner(features).relu())


features, labels, edges = (
    torch.randn(500, 128),
    torch.randint(7, (500,)),
    torch.randint(500, (6000, 2)).tolist(),
)
model = GraphNet()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(150):
    nn.functional.cross_entropy(model(features, edges), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
