"""A GPU's memory peaks for a moment."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from ...evidence.events import BatchSeen
from ...evidence.gpu import GpuMemory
from ...evidence.run import Evidence
from ...findings import Finding
from ...units import size
from ..model.memory_holders import looks_at_gpu, names_of
from ..model.memory_series import (
    WARM_STEPS,
    gpu_points,
    gpu_series,
)
from ..phrases import locations
from ..registry import on_cost
from ..severity import PROBLEM_BYTES, severity_of_memory
from .memory_spike import (
    BY_LENGTH,
    LAST_LOOK_S,
    PASS_BATCHES,
    RISEN,
    gathered,
    gatherer,
    large_batches,
    smaller_batch_size,
)

NEARLY = 0.9  # of a peak. The rest of a climb may be read many steps later.
GPU_SPIKE_RATIO = 1.5  # of the usual peak. The allocator's own rounding and workspaces take less.


class _GpuSpike(NamedTuple):
    height: float
    top: GpuMemory
    before: GpuMemory | None  # None for a spike in the first steps


def _gpu_spike_in(readings: list[GpuMemory]) -> _GpuSpike | None:
    most = max(reading.peak_bytes for reading in readings)
    top = replace(next(each for each in readings if each.peak_bytes >= NEARLY * most), peak_bytes=most)
    later = [reading for reading in readings if reading.step > max(top.step + 1, WARM_STEPS)]
    warm = [reading for reading in readings if WARM_STEPS <= reading.step < top.step]
    # An evaluation pass may be the last thing that the job does.
    is_a_pass = top.work - next(each.work for each in readings if each.step == top.step) > PASS_BATCHES
    if len(later) < 2 and not (warm and is_a_pass):
        return None
    if warm:
        height = top.peak_bytes - warm[0].peak_bytes
        settled = is_a_pass or median(each.high_bytes for each in later) < warm[0].peak_bytes + RISEN * height
        before = [reading for reading in warm if reading.peak_bytes < top.peak_bytes - RISEN * height][-1:]
        return (
            _GpuSpike(height, top, before[0])
            if settled and before and top.peak_bytes > GPU_SPIKE_RATIO * warm[0].peak_bytes
            else None
        )
    # The peak may recur inside every step. It does not if torch has since made do with less, returning none.
    usual = max(reading.reserved_bytes for reading in later)
    is_over = later[-1].returned_bytes == later[0].returned_bytes and top.peak_bytes > GPU_SPIKE_RATIO * usual
    return _GpuSpike(top.peak_bytes - usual, top, None) if is_over else None


@on_cost
def gpu_memory_spike(evidence: Evidence) -> Finding | None:
    spike = max(
        filter(None, map(_gpu_spike_in, gpu_series(evidence))), key=lambda each: each.height, default=None
    )
    if spike is None or spike.height < PROBLEM_BYTES:
        return None
    height, top, before = spike
    severity = severity_of_memory(height, top.peak_bytes)
    if severity is None:
        return None
    when = f"At about step {top.step + 1:,}" if before else "Before the loop had settled,"
    story = f"{when} tensors on cuda:{top.device} rose by {size(height)}, to {size(top.peak_bytes)}."
    batches = [seen for seen in evidence.of(BatchSeen) if seen.pid == top.pid and seen.t <= top.t]
    own = [seen for seen in batches if seen.loader == batches[-1].loader]
    fix = (
        "Work through the data in smaller pieces there. If it is evaluation, turn gradients off:\n"
        "with torch.no_grad():"
    )
    variables: tuple[str, ...] = ()
    readings = next(
        each for each in gpu_series(evidence) if (each[0].pid, each[0].device) == (top.pid, top.device)
    )
    loader = evidence.loader(top.pid, own[-1].loader) if own else None
    holder = gatherer(
        looks_at_gpu(evidence, top.pid, gpu_points(readings)), height, top.t + LAST_LOOK_S, on_gpu=True
    )
    if holder:
        told, fix = gathered(holder, loader, on_gpu=True)
        story, variables = f"{story} {told}", names_of([holder])
    elif before is None and top.benchmark:
        story += (
            " cudnn.benchmark is on, and it tries each algorithm, with its workspace, on the first batches."
        )
        fix = (
            "This is harmless unless the GPU is shared. To avoid it:\ntorch.backends.cudnn.benchmark = False"
        )
        variables = ("torch.backends.cudnn.benchmark",)
    elif before and len(own) > 1 and own[-1].step >= top.step - 1:
        story += f" The batch had shape {list(own[-1].shape)}, against {list(own[0].shape)} at first."
        fix = BY_LENGTH
    elif loader and (usual_size := smaller_batch_size(evidence, loader)):
        told, fix = large_batches(loader, usual_size)
        story += f" {told}"
    elif own:
        story += f" The largest batch so far had shape {list(own[-1].shape)}."
    if top.site and not holder:
        story += " The peak came at or shortly before the line shown."
    return Finding(
        "memory-spike",
        severity,
        "likely",
        "GPU memory peaks far above its usual level",
        locations(holder.variable.sites[:1] if holder else (), top.site),
        variables,
        (story,),
        (fix,),
        cost_bytes=round(height),
    )
