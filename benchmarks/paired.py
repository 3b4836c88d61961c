"""What watching costs a step, from the steps of one run, with each part on and off in shuffled order.

python benchmarks/paired.py [--step-ms 20] [--seconds 120] [--one-core] [--gpu] [--python PYTHON]

Each round times one step under each condition. Two controls show what the measurement can resolve: a second
bare step must read 1.000, and one with a planted 1% must read 1.010.
"""

import argparse
import compileall
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import NormalDist, mean, stdev

import unstall

JOB = str(Path(__file__).with_name("paired_job.py"))
TRIMMED = 0.2  # at each end: a step that another program broke into says nothing of the hooks
Z = NormalDist().inv_cdf(0.975)


def estimate(values: list[float], trimmed: float = TRIMMED) -> tuple[float, float]:
    """Return the trimmed mean, and half of its 95% interval by Tukey and McLaughlin's formula."""
    ordered, cut = sorted(values), int(trimmed * len(values))
    kept = ordered[cut : len(ordered) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    return mean(kept), Z * stdev(winsorised) * len(values) ** 0.5 / len(kept)


def interval(middle: float, error: float, form: str) -> str:
    return f"{middle:{form}} ({middle - error:{form}} to {middle + error:{form}})"


def show(result: dict) -> None:
    rounds = result["rounds"]
    bare_s = mean(each["bare"] for each in rounds)

    def added(condition: str) -> list[float]:
        """The difference of two single steps has even tails, so trimming does not bias it."""
        return [(each[condition] - each["bare"]) / bare_s for each in rounds]

    # A stopped watcher catches up when it is let go, so all of its work falls into its own steps.
    # That work comes in rare lumps, and so nothing is trimmed.
    duty = sum(each["watcher"] for each in rounds) / result["seconds"]
    hooks, watcher = estimate(added("hooks")), estimate([duty * each for each in added("watcher")], 0)
    rows = {
        "nothing on": estimate(added("bare again")),
        "a planted 1%": estimate(added("planted")),
        "the probe's hooks": hooks,
        "the watcher and its readers": watcher,
        "both": (hooks[0] + watcher[0], math.hypot(hooks[1], watcher[1])),
    }
    step_us = 1e6 * bare_s
    print(f"{len(rounds)} rounds, a bare step of {step_us / 1000:.2f} ms, 95% intervals")
    for name, (share, error) in rows.items():
        print(f"  {name:30}{interval(1 + share, error, '.4f')}")
    print(f"  {'the hooks, µs a step':30}{interval(step_us * hooks[0], step_us * hooks[1], '.1f')}")
    print(f"  {'the watcher, share of a core':30}{result['watcher_share']:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=20)
    parser.add_argument("--seconds", type=float, default=120, help="of measuring, after 15 s of training")
    parser.add_argument(
        "--one-core", action="store_true", help="so that the watcher's time is taken from the job"
    )
    parser.add_argument("--gpu", action="store_true", help="have the step wait for kernels")
    parser.add_argument("--python", default=sys.executable, help="of the job")
    options = parser.parse_args()
    compileall.compile_dir(Path(unstall.__file__).parent, quiet=1)  # As pip does when it installs.
    if options.one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        job = [JOB, result, options.step_ms / 1000, options.seconds, "cuda" if options.gpu else "cpu"]
        done = subprocess.run(
            [sys.executable, "-m", "unstall", "run", options.python, *map(str, job)],
            env=os.environ | {"XDG_STATE_HOME": folder},
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(done.stderr)
        show(json.loads(result.read_text()))


if __name__ == "__main__":
    main()
