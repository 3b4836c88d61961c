"""Compares a healthy DataLoader's throughput under `unstall run --fix` with that of a bare run.

    python benchmarks/fix.py [--rounds N]

Needs torch and an idle machine. Exits with 1 if the target is missed. The jobs and their workers stay
alive and take turns at an epoch, so that a change in the machine's speed falls on all alike.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from statistics import median

from paired import estimate, interval

TARGET = 0.98
# Name: samples in an epoch, samples in a batch, and the side of each sample's image.
LOADERS = {"images": (640, 32, 160), "tiny batches": (800, 4, 8)}


def serve() -> None:
    """Times one epoch for each loader that is named on stdin."""
    import torch
    from torch.utils.data import DataLoader

    class Images(torch.utils.data.Dataset):
        def __init__(self, count: int, side: int) -> None:
            self.names, self.side = [f"train/{n % 10}/{n}.png" for n in range(count)], side

        def __len__(self) -> int:
            return len(self.names)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            image = torch.rand(3, self.side, self.side).flip(2)
            return (image - image.mean()) / image.std(), int(self.names[index].split("/")[1])

    torch.set_num_threads(1)
    loaders = {
        name: DataLoader(Images(count, side), batch_size, True, num_workers=2, persistent_workers=True)
        for name, (count, batch_size, side) in LOADERS.items()
    }
    for line in sys.stdin:
        began = time.perf_counter()
        for _ in loaders[line.strip()]:
            pass
        print(time.perf_counter() - began, flush=True)


def epoch_s(job: subprocess.Popen[str], loader: str) -> float:
    assert job.stdin and job.stdout
    print(loader, file=job.stdin, flush=True)
    return float(job.stdout.readline())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
        return 0
    own, watch = [sys.executable, __file__, "--serve"], [sys.executable, "-m", "unstall", "run"]
    commands = {"bare": own, "run": [*watch, *own], "--fix": [*watch, "--fix", *own]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    jobs = {name: subprocess.Popen(command, text=True, **pipes) for name, command in commands.items()}
    worst = float("inf")
    for loader, (count, batch_size, _) in LOADERS.items():
        order, rounds = list(jobs), []
        for _ in range(1 + options.rounds):
            rounds.append({name: epoch_s(jobs[name], loader) for name in order})
            order.append(order.pop(0))
        rate = count / batch_size / median(each["bare"] for each in rounds[1:])
        print(f"{loader}: {rate:.0f} bare batches a second, 95% intervals")
        ratios = {name: estimate([each["bare"] / each[name] for each in rounds[1:]]) for name in jobs}
        print(*(f"  {name:8}{interval(*ratios[name], '.3f')}" for name in ("run", "--fix")), sep="\n")
        worst = min(worst, ratios["--fix"][0])
    for job in jobs.values():
        job.communicate()
    print(f"--fix keeps at least {worst:.3f} of the throughput; the target is {TARGET}")
    return int(worst < TARGET)


if __name__ == "__main__":
    sys.exit(main())
