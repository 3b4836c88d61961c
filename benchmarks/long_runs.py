"""The watcher's memory and recording over a simulated week, and its CPU time with many real processes."""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from harness import UNSTALL, Bench
from simulated_week import Run

from unstall import recording, rules

MANY = """
import os, sys, time, torch
for _ in range(int(sys.argv[1]) - 1):
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
weight = torch.ones(1, requires_grad=True)
print(flush=True)
while True:
    weight.sum().backward()
    time.sleep(0.05)
"""


def week(folder: Path) -> None:
    writer = recording.Writer(folder)
    run, process = Run(writer.write, spike_t=400_001), psutil.Process()
    print("day  memory  recording")
    for day in range(1, 8):
        run.train_until(day * 86400)
        print(
            f"{day:3}  {process.memory_info().rss / 1e6:3.0f} MB  {writer.path.stat().st_size / 1e6:6.0f} MB",
            flush=True,
        )
    run.end(0)
    print("found in the recording:", *(finding.kind for finding in rules.diagnose(recording.read(folder)[0])))


def watcher_share(folder: Path, count: int) -> float:
    """From the 40th second on, when ticks are a second apart however many processes there are."""
    bench = Bench(folder)
    started = bench.start(*UNSTALL, "run", sys.executable, "-c", MANY, count, stdin=-1)
    try:
        started.stdout.readline()
        time.sleep(40)
        watcher = psutil.Process(started.pid)
        before = sum(watcher.cpu_times()[:4])
        time.sleep(30)
        return (sum(watcher.cpu_times()[:4]) - before) / 30
    finally:
        bench.close()


with tempfile.TemporaryDirectory() as scratch:
    os.environ["XDG_STATE_HOME"] = scratch
    week(Path(scratch, "week"))
    print("processes  watcher's CPU  for each")
    for count in (8, 20, 40, 80):
        share = watcher_share(Path(scratch), count)
        print(f"{count:9}  {share:13.2%}  {share / count:8.3%}", flush=True)
