"""Causes on the GPU."""

from __future__ import annotations

from collections.abc import Callable

from ...evidence.run import Evidence
from ...findings import Finding
from . import memory, running

FAILURES: list[Callable[[Evidence], Finding | None]] = [running.cuda_failure, memory.out_of_memory]
COSTS: list[Callable[[Evidence], Finding | None]] = [
    running.cuda_jit,  # As a hang, it would have `--on-hang exit` end a job that was only slow.
    running.gpu_unused,
    running.stray_context,
    memory.memory_leak,
    memory.memory_spike,
]
