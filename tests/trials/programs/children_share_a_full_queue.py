# source: https://github.com/pytorch/rl/pull/4198
# kind: blocked-io
# blames: worker.join()
# advice: queue.get()

import argparse
import multiprocessing as mp
import queue

import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()


def simulate(index, commands, results):
    rng = np.random.default_rng(index)
    for action in iter(commands.get, None):
        frames = rng.random((8, 64, 64), dtype="float32")
        results.put((index, frames, -abs(action - float(frames.mean()))))


class EnvPool:
    def __init__(self, size):
        self.results = mp.Queue()
        self.commands = [mp.Queue() for _ in range(size)]
        self.workers = [
            mp.Process(target=simulate, args=(i, c, self.results)) for i, c in enumerate(self.commands)
        ]
        for worker in self.workers:
            worker.start()

    def send(self, index, action):
        self.commands[index].put(action)

    def recv(self):
        return self.results.get()

    def shutdown(self):
        for commands in self.commands:
            commands.put(None)
        for worker in self.workers:
            while args.fixed and worker.is_alive():
                try:
                    self.results.get(timeout=0.05)
                except queue.Empty:
                    pass
            worker.join()


def main():
    policy = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(0), nn.Linear(512, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    pool = EnvPool(3)
    for index in range(3):
        pool.send(index, 0.0)
    previous = {}
    for step in range(300):
        index, frames, reward = pool.recv()
        frames = torch.from_numpy(frames)
        if index in previous:
            seen, action = previous[index]
            loss = -reward * torch.distributions.Normal(policy(seen), 0.3).log_prob(action).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            action = torch.normal(policy(frames), 0.3)
        previous[index] = frames, action
        pool.send(index, action.item())
        if step % 50 == 0:
            print(f"step {step} reward {reward:.3f}", flush=True)
    pool.shutdown()
    torch.save(policy.state_dict(), "policy.pt")
    print("saved policy.pt")


if __name__ == "__main__":
    main()
