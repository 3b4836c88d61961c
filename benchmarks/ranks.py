"""Time and memory for `unstall report` to merge and diagnose simulated recordings of a large hung job.

Each node has 8 ranks and ran for 10 minutes. The least of two runs is given.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated_ranks import waits_in, write_job

ODD_RANK = 77


def stuck(rank: int) -> tuple[object, ...]:
    return (waits_in("barrier", 6000, 30) if rank == ODD_RANK else waits_in("all_reduce", 6000, 20),)


def measure(folders: list[Path]) -> tuple[float, float]:
    began = time.perf_counter()
    command = [sys.executable, "-m", "unstall", "report", "--format", "json", *folders]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        [finding] = json.load(process.stdout)["findings"]
        usage = os.wait4(process.pid, 0)[2]
    assert (finding["kind"], finding["ranks"]) == ("rank-desync", [ODD_RANK]), finding
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


print("ranks  recordings  seconds  ms a rank  peak memory")
for world in (128, 256, 512, 1024):
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_job(Path(scratch), world, seconds=600, stuck=stuck)
        size_mb = sum(path.stat().st_size for path in Path(scratch).rglob("*.jsonl")) / 1e6
        seconds, peak_mb = min(measure(folders) for _ in range(2))
    print(f"{world:5}  {size_mb:7.0f} MB  {seconds:7.1f}  {1000 * seconds / world:9.1f}  {peak_mb:8.0f} MB")
