"""A custom function stores its result on ctx. The two refer to each other until the collector next runs."""

# ends: exit

import sys
import time

import torch

FIXED = "--fixed" in sys.argv
torch.set_num_threads(1)


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        if FIXED:
            ctx.save_for_backward(y)
        else:
            ctx.result = y  # blame
        return y

    @staticmethod
    def backward(ctx, gradient):
        y = ctx.saved_tensors[0] if FIXED else ctx.result.detach()
        return gradient * (1 - y * y)


model = torch.nn.Linear(16, 4096)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(330):
    optimizer.zero_grad()
    loss = Squash.apply(model(torch.randn(256, 16))).mean()
    loss.backward()
    optimizer.step()
    time.sleep(0.005)
