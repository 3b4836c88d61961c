"""Counts the machine instructions that the probe's hooks add to a step. It needs valgrind.

Unlike times, these counts do not depend on what else the machine is doing. The probe's occasional
readings of the CPU clock are left out, since they are due by the time, which valgrind stretches.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 300
MARK = "getloadavg"  # valgrind writes out its counts whenever the job calls this function of libc's


def job() -> None:
    import torch
    from paired_job import Hooks

    weight = torch.ones(1, requires_grad=True)
    rows = torch.utils.data.DataLoader(range(10**9), collate_fn=lambda _: weight)
    batches, hooks = iter(rows), Hooks()
    state = sys.modules["_unstall_probe.hooks.steps"].state
    subprocess.run(["callgrind_control", "--instr=on", str(os.getpid())], check=True)
    for is_on in (True, True, False):  # The first pass is a warm-up.
        hooks.switch(is_on)
        state.reading_due_ns = state.chores_due_ns = sys.maxsize
        for _ in range(STEPS):
            next(batches).sum().backward()
        os.getloadavg()
    os._exit(0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", f"--dump-before={MARK}"]
        valgrind += [f"--callgrind-out-file={folder}/counts"]
        subprocess.run(
            [sys.executable, "-m", "unstall", "run", "--", *valgrind, sys.executable, __file__, "--job"],
            env=os.environ | {"XDG_STATE_HOME": folder},
            capture_output=True,
            check=True,
        )
        hooked, bare = (
            int(re.findall(r"^totals: (\d+)", Path(folder, f"counts.{part}").read_text(), re.MULTILINE)[0])
            for part in (2, 3)
        )
    print(f"The hooks add {(hooked - bare) / STEPS:,.0f} instructions to a step.")
    print(f"torch takes {bare / STEPS:,.0f} for a batch, a sum and a backward pass of one number.")


if __name__ == "__main__":
    job() if "--job" in sys.argv else main()
