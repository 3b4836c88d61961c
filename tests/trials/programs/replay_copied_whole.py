# source: https://github.com/TianhongDai/hindsight-experience-replay/issues/1
# kind: input-bound
# blames: .copy()
# advice: once

import argparse
import time

import numpy as np
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--cycles", type=int, default=50)
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()

OBS, ACT, HORIZON, ENVS = 48, 4, 50, 64
rng = np.random.default_rng(0)


class Replay:
    def __init__(self, episodes):
        self.size = 0
        self.store = {
            "obs": np.empty((episodes, HORIZON + 1, OBS), np.float32),
            "action": np.empty((episodes, HORIZON, ACT), np.float32),
        }

    def add(self, **episodes):
        for key, value in episodes.items():
            self.store[key][self.size : self.size + ENVS] = value
        self.size += ENVS

    def contents(self):
        if args.fixed:
            return {key: value[: self.size] for key, value in self.store.items()}
        return {key: value[: self.size].copy() for key, value in self.store.items()}

    def sample(self, count):
        data = self.contents()
        episode, t = rng.integers(self.size, size=count), rng.integers(HORIZON, size=count)
        goal = data["obs"][episode, rng.integers(t + 1, HORIZON + 1), :ACT]
        return torch.from_numpy(np.hstack([data["obs"][episode, t], goal])), torch.from_numpy(
            data["action"][episode, t]
        )


@torch.no_grad()
def rollout(policy):
    state, goal = torch.randn(ENVS, OBS), torch.randn(ENVS, ACT)
    states, actions = [state], []
    for _ in range(HORIZON):
        action = policy(torch.cat([state, goal], 1)) + 0.3 * torch.randn(ENVS, ACT)
        state = 0.98 * state + 0.1 * action.repeat(1, OBS // ACT)
        states.append(state)
        actions.append(action)
    return torch.stack(states, 1).numpy(), torch.stack(actions, 1).numpy()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = nn.Sequential(
        nn.Linear(OBS + ACT, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, ACT), nn.Tanh()
    )
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    replay = Replay(args.cycles * ENVS)
    start = time.time()
    for cycle in range(args.cycles):
        obs, action = rollout(policy)
        replay.add(obs=obs, action=action)
        for _ in range(20):
            inputs, taken = replay.sample(256)
            loss = nn.functional.mse_loss(policy(inputs), taken)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if cycle % 5 == 0:
            print(f"cycle {cycle} loss {loss.item():.4f} elapsed {time.time() - start:.1f}s", flush=True)
    print(f"finished in {time.time() - start:.1f}s")


if __name__ == "__main__":
    main()
