"""What watching costs a healthy job, beside two other tools: shuffled rounds, each with a bare run.

python benchmarks/overhead.py [--rounds N] [--seconds S] [--traceml PROGRAM]
"""

import argparse
import compileall
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import unstall

JOB = str(Path(__file__).with_name("overhead_job.py"))
DEPTHS = (12, 1)  # about 20 ms and 2 ms a step


def command_for(tool: str, arguments: list[str], traceml: str) -> list[str]:
    job = [sys.executable, JOB, *arguments]
    if tool == "unstall":
        return [sys.executable, "-m", "unstall", "run", *job]
    if tool == "py-spy record":
        return [
            str(Path(sys.executable).with_name("py-spy")),
            "record",
            "--subprocesses",
            "-o",
            "out.svg",
            "--",
            *job,
        ]
    if tool == "traceml":
        loopback = ["--master-addr", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"]
        return [traceml, "run", *loopback, JOB, "--args", *arguments, "traceml"]
    return job


def measure(tool: str, steps: int, depth: int, traceml: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        settings = {"XDG_STATE_HOME": folder, "BENCHMARK_PID": str(os.getpid()), "DO_NOT_TRACK": "1"}
        command = command_for(tool, [str(result), str(steps), str(depth)], traceml)
        began = time.perf_counter()
        done = subprocess.run(
            command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, check=False
        )
        wall_s = time.perf_counter() - began
        if not result.exists():
            sys.exit(f"the job did not finish under {tool}:\n{done.stdout}{done.stderr}")
        figures = json.loads(result.read_text())
    return {**figures, "outside_s": wall_s - figures["inside_s"]}


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=15, help="of each loop")
    parser.add_argument("--traceml", default="", help="the traceml program, in an environment that has torch")
    parser.add_argument("--without-py-spy", action="store_true")
    options = parser.parse_args()
    compileall.compile_dir(Path(unstall.__file__).parent, quiet=1)  # As pip does when it installs.
    tools = [
        "unstall",
        *["traceml"] * bool(options.traceml),
        *["py-spy record"] * (not options.without_py_spy),
    ]
    for depth in DEPTHS:
        trial = 1000 // depth
        steps = round(options.seconds * trial / measure("bare", trial, depth, "")["loop_s"])
        orders = [random.sample(["bare", *tools], len(tools) + 1) for _ in range(options.rounds)]
        rounds = [{tool: measure(tool, steps, depth, options.traceml) for tool in order} for order in orders]
        print(
            "\nA bare step takes"
            f" {spread([1000 * each['bare']['loop_s'] / steps for each in rounds], '.2f')} ms."
        )
        for tool in tools:
            pairs = [(each[tool], each["bare"]) for each in rounds]
            print(tool)
            print("  loop's wall time    ", spread([a["loop_s"] / b["loop_s"] for a, b in pairs], ".3f"))
            print("  loop's CPU time     ", spread([a["cpu_s"] / b["cpu_s"] for a, b in pairs], ".3f"))
            print(
                "  start and exit, s   ", spread([a["outside_s"] - b["outside_s"] for a, b in pairs], "+.2f")
            )
            print("  memory, MB          ", spread([(a["pss"] - b["pss"]) / 1e6 for a, b in pairs], "+.0f"))
            print(
                "  its own CPU, a core ",
                spread([a["tool_cpu_s"] / a["loop_s"] for a, _ in pairs], ".1%"),
                flush=True,
            )


if __name__ == "__main__":
    main()
