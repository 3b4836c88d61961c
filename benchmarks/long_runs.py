"""The watcher's memory and recording over a simulated week, and its CPU time with many real processes."""

import argparse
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


def own_cpu_s(relay_pid: int) -> float:
    relay = psutil.Process(relay_pid)
    watcher = max(relay.children(), key=lambda child: len(child.children()))
    readers = [child for child in watcher.children() if child.name() == "py-spy"]
    return sum(sum(process.cpu_times()[:4]) for process in (relay, watcher, *readers))


def watcher_share(folder: Path, count: int) -> float:
    """Of the relay, the watcher and its readers, in the minute after the loop's first 15 s."""
    bench = Bench(folder)
    started = bench.start(*UNSTALL, "run", sys.executable, "-c", MANY, count, stdin=-1)
    try:
        started.stdout.readline()
        time.sleep(15)
        before = own_cpu_s(started.pid)
        time.sleep(60)
        return (own_cpu_s(started.pid) - before) / 60
    finally:
        bench.close()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--processes", type=int, nargs="+", default=[1, 8, 20, 80])
parser.add_argument("--without-week", action="store_true")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    os.environ["XDG_STATE_HOME"] = scratch
    if not options.without_week:
        week(Path(scratch, "week"))
    print("processes  watcher's CPU")
    for count in options.processes:
        print(f"{count:9}  {watcher_share(Path(scratch), count):13.2%}", flush=True)
