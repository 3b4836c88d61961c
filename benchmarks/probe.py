"""What the probe adds to each step: one tiny loop with its hooks in and out, by turns, in one process."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median, quantiles

STEPS, PAIRS = 200, 300


def hooks() -> list[tuple[object, str, object]]:
    import torch

    data = torch.utils.data
    places = [
        (data.dataloader._BaseDataLoaderIter, "__next__"),
        (data._utils.fetch._MapDatasetFetcher, "fetch"),
        (torch.autograd, "_engine_run_backward"),
    ]
    return [(owner, name, getattr(owner, name)) for owner, name in places]


def bare(function: object) -> object:
    while "unstall" in function.__code__.co_filename:
        function = function.__wrapped__
    return function


def job() -> None:
    import torch

    torch.set_num_threads(1)
    weight, found = torch.ones(1, requires_grad=True), hooks()
    assert all(bare(hook) is not hook for _, _, hook in found), "the probe is not in this process"
    loader = torch.utils.data.DataLoader(range(32 * STEPS), batch_size=32, collate_fn=lambda _: weight)

    def step_us(is_hooked: bool) -> float:
        for owner, name, hook in found:
            setattr(owner, name, hook if is_hooked else bare(hook))
        batches = iter(loader)
        began = time.thread_time()
        for batch in batches:
            batch.sum().backward()
        return (time.thread_time() - began) / STEPS * 1e6

    pairs = [(step_us(True), step_us(False)) for _ in range(PAIRS)]
    low, middle, high = quantiles(hooked - plain for hooked, plain in pairs)
    print(f"a bare step, with a batch of 32 loaded in the same process: {median(p for _, p in pairs):.1f} µs")
    print(f"added by the probe: {middle:.1f} µs (quartiles {low:.1f} to {high:.1f})")


if sys.argv[1:]:
    job()
else:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "unstall", "run", sys.executable, __file__, "job"]
        done = subprocess.run(
            command,
            env=os.environ | {"XDG_STATE_HOME": folder},
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
        sys.exit(done.stderr if done.returncode else 0)
