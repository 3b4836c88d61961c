# source: https://github.com/karpathy/nanoGPT/pull/236
# kind: out-of-memory
# blames: torch.load(
# advice: del state
# needs: gpu
# env: STAND_IN_GIB=1

import argparse
import copy
import os

import torch
from torch import nn

WIDTH, DEPTH, TOKENS = 1024, 24, 2560
PATH = "last.pt"


def build():
    layers = []
    for _ in range(DEPTH):
        layers += [nn.Linear(WIDTH, WIDTH, device="cuda"), nn.ReLU()]
    model = nn.Sequential(*layers)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def fit(until, fixed):
    model, optimizer = build()
    average = copy.deepcopy(model).requires_grad_(False)
    start = 0
    if os.path.exists(PATH):
        state = torch.load(PATH, map_location="cuda")
        model.load_state_dict(state["model"])
        average.load_state_dict(state["average"])
        optimizer.load_state_dict(state["optimizer"])
        start = state["step"]
        if fixed:
            del state
        print(f"continuing from step {start}", flush=True)

    for step in range(start, until):
        x = torch.randn(TOKENS, WIDTH, device="cuda")
        loss = nn.functional.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for kept, live in zip(average.parameters(), model.parameters()):
            kept.lerp_(live.detach(), 0.01)
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
    torch.save(
        {
            "model": model.state_dict(),
            "average": average.state_dict(),
            "optimizer": optimizer.state_dict(),
            "step": until,
        },
        PATH,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    if os.path.exists(PATH):
        os.remove(PATH)
    for until in (30, 60):
        fit(until, args.fixed)
    os.remove(PATH)


if __name__ == "__main__":
    main()
