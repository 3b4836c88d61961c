# source: https://github.com/pytorch/pytorch/issues/65418
# kind: worker-died
# blames: batches.get()
# advice: Keep the sender alive

import argparse

import torch
import torch.multiprocessing as mp
from torch import nn


def simulate(seed, count, batches, finished):
    torch.manual_seed(seed)
    for _ in range(count):
        start = torch.randn(256, 64)
        state = start
        for _ in range(5):
            state = state + 0.1 * (state.roll(1, 1) + state.roll(-1, 1) - 2 * state)
        batches.put((start, state))
    batches.put(None)
    if finished is not None:
        finished.wait()


def stream(seed, count, fixed):
    batches = mp.Queue(maxsize=24)
    finished = mp.Event() if fixed else None
    process = mp.Process(target=simulate, args=(seed, count, batches, finished), daemon=True)
    process.start()
    while (batch := batches.get()) is not None:
        yield batch
    if finished is not None:
        finished.set()
    process.join()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(64, 768), nn.GELU(), nn.Linear(768, 768), nn.GELU(), nn.Linear(768, 64))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(2):
        for step, (x, y) in enumerate(stream(epoch, 120, args.fixed)):
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
