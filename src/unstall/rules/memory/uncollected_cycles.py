"""Steps leave garbage in reference cycles, which piles up until Python's collector gets to it.

The collector counts objects and not bytes, so a few large tensors can wait for hundreds of steps. Memory then
rises and levels off, or falls back, and so is no leak.
"""

from __future__ import annotations

from ...evidence.events import Keepers
from ...evidence.gpu import GpuMemory
from ...evidence.run import Evidence
from ...findings import Finding
from ..model import timeline
from ..model.memory_holders import Holder, bytes_of
from ..phrases import locations
from ..registry import on_cost
from ..severity import severity_of_memory
from . import holder_words

FEWEST_SIZES = 3  # Garbage of fewer different sizes was left once, as by a model that was replaced.
APART_BYTES = 20e6  # Estimates that differ by less may be of the same garbage.


def _in_process(evidence: Evidence, pid: int, on_gpu: bool) -> Finding | None:
    looks = [look for look in evidence.of(Keepers) if look.pid == pid]
    piles = [Holder(held, 1, look) for look in looks for held in look.variables if held.kept_by == "cycles"]
    sizes = [bytes_of(pile.variable, on_gpu) for pile in piles]
    if len({each // APART_BYTES for each in sizes}) < FEWEST_SIZES:
        return None
    gpu_peak = max((each.peak_bytes for each in evidence.of(GpuMemory) if each.pid == pid), default=0)
    severity = severity_of_memory(max(sizes), gpu_peak if on_gpu else timeline.peak_bytes(evidence))
    largest = piles[sizes.index(max(sizes))]
    return severity and Finding(
        "memory-spike",
        severity,
        "likely",
        f"Garbage piles up {'on the GPU' if on_gpu else 'in memory'} between collections",
        locations(largest.variable.sites or largest.look.site),
        evidence=(holder_words.story(largest),),
        fixes=(holder_words.advice(largest, on_gpu, in_worker=pid not in evidence.trainers),),
        cost_bytes=max(sizes),
    )


@on_cost
def uncollected_cycles(evidence: Evidence) -> Finding | None:
    pids = {look.pid for look in evidence.of(Keepers)}
    found = (_in_process(evidence, pid, on_gpu) for pid in sorted(pids) for on_gpu in (False, True))
    return max(filter(None, found), key=lambda each: each.cost_bytes or 0, default=None)
