"""A training loop that switches the probe's hooks and the watcher on and off. paired.py runs it.

paired_job.py RESULT STEP_SECONDS SECONDS DEVICE
"""

import gc
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

WARM_UP_S = 15
CONDITIONS = ("bare", "bare again", "planted", "hooks", "watcher")
WATCHER = sys.modules["_unstall_probe.channel"].watcher_pid


class Hooks:
    """The probe keeps each function's own code, so its hooks can be taken out and put back."""

    def __init__(self) -> None:
        hooked = sys.modules["_unstall_probe.patching"].hooked
        self._codes = [(function, function.__code__, known.bare) for function, known in hooked.items()]
        self._callbacks = list(gc.callbacks)

    def switch(self, is_on: bool) -> None:
        for function, with_hooks, bare in self._codes:
            function.__code__ = with_hooks if is_on else bare
        gc.callbacks[:] = self._callbacks * is_on


def readers() -> set[int]:
    lists = Path(f"/proc/{WATCHER}/task").glob("*/children")
    return {int(pid) for each in lists for pid in each.read_text().split()} - {os.getpid()}


def signal_watcher(number: int) -> None:
    """Its readers are signalled while it is stopped, so that it can neither start nor collect one."""
    if number == signal.SIGSTOP:
        os.kill(WATCHER, number)
        while status(WATCHER)[0] != "T":
            os.sched_yield()  # Had it slept, the probe would read its CPU clock more often.
    for pid in readers():
        os.kill(pid, number)
    os.kill(WATCHER, number)


def status(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def watcher_cpu_s() -> float:
    """With the readers that it has collected, and those that still run."""
    ticks = sum(int(each) for pid in (WATCHER, *readers()) for each in status(pid)[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


class Training:
    def __init__(self, device: str, step_s: float) -> None:
        torch.set_num_threads(1)
        self.device, self.step_s, self.depth = device, step_s, 1
        self.layer = torch.nn.Linear(256, 256).to(device)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=1e-4)
        rows = torch.utils.data.TensorDataset(torch.randn(256, 256))
        endless = torch.utils.data.RandomSampler(rows, replacement=True, num_samples=10**9)
        self.batches = iter(torch.utils.data.DataLoader(rows, batch_size=32, sampler=endless))
        if device == "cuda":
            sys.path.insert(0, str(Path(__file__).parents[1] / "tests/gpu/programs"))
            self.kernel = __import__("training").kernel
        for _ in range(4 * (device == "cpu")):
            self.depth = max(1, round(self.depth * step_s / min(self.step() for _ in range(9))))

    def step(self, planted: float = 0) -> float:
        began = time.perf_counter()
        values = next(self.batches)[0].to(self.device)
        for _ in range(self.depth):
            values = torch.tanh(self.layer(values))
        if self.device == "cuda":
            self.kernel(self.step_s)
        self.optimizer.zero_grad()
        loss = values.square().mean()
        loss.backward()
        self.optimizer.step()
        loss.item()
        until = began + (time.perf_counter() - began) * (1 + planted)
        while (now := time.perf_counter()) < until:
            continue
        return now - began


def main(result: str, step_s: float, seconds: float, device: str) -> None:
    training = Training(device, step_s)
    until = time.monotonic() + WARM_UP_S
    while time.monotonic() < until:
        training.step()
    hooks, rounds = Hooks(), []
    signal_watcher(signal.SIGSTOP)
    began, cpu_before = time.monotonic(), watcher_cpu_s()
    try:
        while time.monotonic() < began + seconds:
            rounds.append({})
            for condition in random.sample(CONDITIONS, len(CONDITIONS)):
                hooks.switch(condition == "hooks")
                training.step()  # In a real job, each step finds the caches as a like step left them.
                if condition == "watcher":
                    signal_watcher(signal.SIGCONT)
                rounds[-1][condition] = training.step(0.01 * (condition == "planted"))
                if condition == "watcher":
                    signal_watcher(signal.SIGSTOP)
        seconds = time.monotonic() - began
        share = (watcher_cpu_s() - cpu_before) / seconds
    finally:
        signal_watcher(signal.SIGCONT)
    figures = {"rounds": rounds, "seconds": seconds, "watcher_share": share}
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
