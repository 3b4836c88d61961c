# source: https://github.com/InternLM/xtuner/pull/1229
# kind: memory-leak
# blames: self.pool.submit(
# advice: pending

import argparse
import gzip
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


class Checkpoints:
    def __init__(self, path, fixed):
        self.path = path
        self.pool = ThreadPoolExecutor(1)
        self.last = None
        self.fixed = fixed

    def write(self, state):
        buffer = io.BytesIO()
        torch.save(state, buffer)
        with gzip.open(self.path + ".tmp", "wb", compresslevel=6) as out:
            out.write(buffer.getbuffer())
        os.replace(self.path + ".tmp", self.path)

    def save(self, model):
        if self.fixed and self.last is not None and not self.last.done():
            return
        state = {name: value.clone() for name, value in model.state_dict().items()}
        self.last = self.pool.submit(self.write, state)

    def close(self, model):
        self.pool.shutdown(cancel_futures=True)
        self.write(model.state_dict())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=140)
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(512, 1280), nn.GELU(), nn.Linear(1280, 1280), nn.GELU(), nn.Linear(1280, 16)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    checkpoints = Checkpoints("latest.pt.gz", args.fixed)
    began = time.time()
    for step in range(args.steps):
        x = torch.randn(128, 512)
        loss = nn.functional.mse_loss(model(x), x[:, :16].tanh())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 2 == 0:
            checkpoints.save(model)
        if step % 50 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
    print(f"trained in {time.time() - began:.1f} s")
    checkpoints.close(model)


if __name__ == "__main__":
    main()
