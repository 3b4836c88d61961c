"""A healthy job that keeps two cores busy, and measures whatever it was started under.

overhead_job.py RESULT STEPS DEPTH [traceml]; a step takes roughly DEPTH times 2 ms.
"""

import contextlib
import json
import os
import sys
import time

import psutil
import torch

result, steps, depth = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
torch.manual_seed(0)


class Samples(torch.utils.data.Dataset):
    mixing = torch.randn(256, 256)

    def __len__(self) -> int:
        return 32 * steps

    def __getitem__(self, index: int) -> torch.Tensor:
        sample = self.mixing[index % 256]
        for _ in range(depth):
            sample = torch.tanh(self.mixing @ sample)
        return sample


def family() -> list[psutil.Process]:
    line = [psutil.Process(), *psutil.Process().parents()]
    root = next(each for each in line if each.ppid() == int(os.environ["BENCHMARK_PID"]))
    return [root, *root.children(recursive=True)]


def tool_cpu_s() -> float:
    """Of every process but this one and its workers, with the children that they have collected."""
    own = {os.getpid(), *(child.pid for child in psutil.Process().children())}
    total = 0.0
    for process in family():
        with contextlib.suppress(psutil.Error):
            total += 0 if process.pid in own else sum(process.cpu_times()[:4])
    return total


def pss_bytes() -> int:
    total = 0
    for process in family():
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


layer = torch.nn.Linear(256, 256)
model = torch.nn.Sequential(*(part for _ in range(5 * depth) for part in (layer, torch.nn.Tanh())))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
each_step = contextlib.nullcontext
if sys.argv[4:]:
    import traceml_ai

    traceml_ai.init(mode="auto")
    each_step = lambda: traceml_ai.trace_step(model)  # noqa: E731
loader = torch.utils.data.DataLoader(Samples(), batch_size=32, num_workers=1, persistent_workers=True)

entered, tool_before = time.perf_counter(), tool_cpu_s()
began, cpu_before = time.perf_counter(), time.process_time()
for batch in loader:
    with each_step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
loop_s, cpu_s = time.perf_counter() - began, time.process_time() - cpu_before
figures = {"loop_s": loop_s, "cpu_s": cpu_s, "tool_cpu_s": tool_cpu_s() - tool_before, "pss": pss_bytes()}
with open(result, "w") as file:
    json.dump({**figures, "inside_s": time.perf_counter() - entered}, file)
