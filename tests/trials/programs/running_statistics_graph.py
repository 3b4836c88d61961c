# source: https://github.com/bayesiains/nflows/pull/11
# kind: memory-leak
# blames: self.spread = (
# advice: detach()

import argparse
import time

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

DIM, BATCH = 256, 512


class Standardize(nn.Module):
    def __init__(self, momentum=0.05):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("center", torch.zeros(DIM))
        self.register_buffer("spread", torch.ones(DIM))

    def track(self, x):
        self.center = (1 - self.momentum) * self.center + self.momentum * x.mean(0)
        self.spread = (1 - self.momentum) * self.spread + self.momentum * x.var(0)

    def forward(self, x):
        if self.training:
            self.track(x.detach() if args.fixed else x)
            mean = x.mean(0)
            var = (x - mean).square().mean(0)
        else:
            mean, var = self.center, self.spread
        return (x - mean) * (var + 1e-5).rsqrt(), -0.5 * (var + 1e-5).log().sum()


class Coupling(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(DIM // 2, 128), nn.ReLU(), nn.Linear(128, DIM))

    def forward(self, x):
        left, right = x.chunk(2, dim=1)
        scale, shift = self.net(left).chunk(2, dim=1)
        scale = scale.tanh()
        return torch.cat([right * scale.exp() + shift, left], dim=1), scale.sum(1)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    flow = nn.ModuleList(layer for _ in range(4) for layer in (Coupling(), Standardize()))
    optimizer = torch.optim.Adam(flow.parameters(), lr=5e-4)
    data = torch.randn(16384, DIM) @ (torch.eye(DIM) + 0.05 * torch.randn(DIM, DIM))
    start = time.time()
    for step in range(args.steps):
        z, volume = data[torch.randint(len(data), (BATCH,))], 0
        for layer in flow:
            z, change = layer(z)
            volume = volume + change
        loss = (0.5 * z.square().sum(1) - volume).mean() / DIM
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step} nll {loss.item():.4f}", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
