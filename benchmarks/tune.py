"""Compares `unstall tune` with exhaustive search, doubling, bisection and shrinking by 0.9.

    python benchmarks/tune.py [JOB...] [--cache DIR]

Exits with 1 if the target is missed. Every run is kept in the cache folder, so the benchmark can be
interrupted and resumed; delete the folder to measure again.

The true maximum owes nothing to unstall's measurements. A batch size fits if the bare job completes
STEPS steps with its peak RSS, as the kernel reports it, within the budget. Starting from unstall's answer,
every larger size is run until MISSES in a row have failed, and the largest that fitted is the maximum.
The other searches only ask whether a size fits, so they are replayed against that maximum.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

JOB = [sys.executable, str(Path(__file__).with_name("tune_models.py"))]
BUDGETS = {"mlp": 900_000_000, "conv": 1_500_000_000, "lstm": 750_000_000, "transformer": 750_000_000}
USUAL = list(BUDGETS)
# Run when named. Its tensors are small enough to fragment glibc's heap, and the true maximum itself then
# differs between runs by more than the target allows.
BUDGETS["conv-tight"] = 750_000_000
LOW, HIGH = 1, 4096
STEPS = 15
MISSES = 3
TARGET_SHARE, TARGET_TRIALS, TARGET_OVER = 0.95, 6, 1

Fits = Callable[[int], bool]


def job_command(name: str) -> list[str]:
    return [*JOB, name.removesuffix("-tight")]


def bare_peak(model: str, batch: int) -> int:
    """The job's peak RSS, or the first figure above the budget."""
    job = subprocess.Popen([*job_command(model), "--batch-size", str(batch), "--steps", str(STEPS)])
    while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{job.pid}/status").read_text()
        if int((status.partition("VmHWM:")[2] or "0").split()[0]) * 1024 > BUDGETS[model]:
            os.kill(job.pid, 9)
        time.sleep(0.02)
    job.returncode = os.waitstatus_to_exitcode(ended[1])
    peak = ended[2].ru_maxrss * 1024
    if job.returncode and peak <= BUDGETS[model]:
        sys.exit(f"{model} failed at batch size {batch}")
    return peak


def measured(model: str, cache: Path) -> Fits:
    def fits(batch: int) -> bool:
        path = cache / f"{model}-{batch}.peak"
        if not path.exists():
            path.write_text(str(bare_peak(model, batch)))
        return int(path.read_text()) <= BUDGETS[model]

    return fits


def tuned(model: str, cache: Path) -> dict:
    path = cache / f"{model}.json"
    if not path.exists() or json.loads(path.read_text())["status"] != "done":
        options = ["--vary", f"batch={LOW}:{HIGH}", "--memory", str(BUDGETS[model]), "--json", str(path)]
        job = [*job_command(model), "--batch-size={batch}"]
        command = [sys.executable, "-m", "unstall", "tune", *options, "--", *job]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads(path.read_text())


def true_maximum(fits: Fits, start: int) -> int:
    while not fits(start):
        start -= 1
    batch = largest = start
    while (batch := batch + 1) <= largest + MISSES:
        if fits(batch):
            largest = batch
    return largest


def exhaustive(fits: Fits) -> int:
    return next(batch for batch in range(LOW, HIGH + 1) if not fits(batch)) - 1


def doubling(fits: Fits) -> int:
    batch = 2
    while fits(batch):
        batch *= 2
    return batch // 2


def bisection(fits: Fits) -> int:
    low, high = LOW, HIGH
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


def shrinking(fits: Fits) -> int:
    batch = HIGH
    while not fits(batch):
        batch = int(batch * 0.9)
    return batch


def replay(search: Callable[[Fits], int], maximum: int) -> tuple[int, int, int]:
    asked: list[int] = []
    found = search(lambda batch: asked.append(batch) or batch <= maximum)
    return found, len(asked), sum(batch > maximum for batch in asked)


def compare(model: str, cache: Path) -> bool:
    result, fits = tuned(model, cache), measured(model, cache)
    found = result["best"]["batch"]
    maximum = true_maximum(fits, found)
    outcomes = {
        purpose: [trial["outcome"] for trial in result["trials"] if trial["purpose"] == purpose]
        for purpose in ("search", "confirm")
    }
    trials, over = len(outcomes["search"]), outcomes["search"].count("over")
    rows = {"unstall": (found, trials, over)}
    rows |= {
        search.__name__: replay(search, maximum) for search in (exhaustive, doubling, bisection, shrinking)
    }
    print(f"\n{model}: budget {BUDGETS[model] / 1e6:.0f} MB, true maximum {maximum}")
    print(f"  {'search':12}{'found':>6}{'share':>8}{'trials':>8}{'over':>6}")
    for name, (value, count, failed) in rows.items():
        print(f"  {name:12}{value:6}{value / maximum:8.1%}{count:8}{failed:6}")
    met = fits(found) and found >= TARGET_SHARE * maximum and trials <= TARGET_TRIALS and over <= TARGET_OVER
    print(f"  confirming runs: {', '.join(outcomes['confirm'])}; target {'met' if met else 'MISSED'}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="JOB", help=", ".join(BUDGETS))
    parser.add_argument("--cache", type=Path, default=Path("build/tune-benchmark"))
    args = parser.parse_args()
    if unknown := set(args.models) - set(BUDGETS):
        parser.error(f"no such job: {', '.join(unknown)}")
    args.cache.mkdir(parents=True, exist_ok=True)
    verdicts = [compare(model, args.cache) for model in args.models or USUAL]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
