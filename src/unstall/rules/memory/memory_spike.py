"""Memory peaks for a moment, in RAM or on a GPU."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from ...evidence.base import Stack, passes_through
from ...evidence.events import BatchSeen, LoaderSeen
from ...evidence.gpu import GpuMemory
from ...evidence.run import Evidence
from ...evidence.samples import MemoryRose
from ...findings import Finding
from ...units import size
from .. import advice
from ..model import timeline
from ..model.memory_holders import Holder, Look, account, looks_at_gpu, looks_at_ram
from ..model.memory_series import (
    FEWEST_STEPS,
    WARM_STEPS,
    Point,
    gpu_points,
    gpu_series,
    hottest_line,
    series_of,
)
from ..phrases import blame, library_part, locations
from ..registry import on_cost
from ..severity import PROBLEM_BYTES, severity_of_memory
from . import holder_words

FEWEST_RETURNS = 3  # A peak that comes this often belongs to the step, and not to one batch or pass.
DOMINANT = 2 / 3  # of the job's peak. A temporary that takes less is plain computing, and only a note.
RISEN, HIGH = 1 / 4, 1 / 2  # of a spike's height: where it begins, and where it counts as being at its top
SUDDEN_STEPS, SUDDEN_SHARE = 2, 1 / 4  # A rise that takes more steps, and more of the loop, is growth.
PASS_BATCHES = 8  # This many batches for each step is a pass with no training in it.
FEWEST_POINTS = 4  # With fewer there is no usual level for a spike to stand out from.
NEARLY = 0.9  # of a peak. The rest of a climb may be read many steps later.
SMALLER_BY = 2  # A batch size must differ by this factor to be worth advising.
GRAPH_SHARE = 1 / 4  # of a spike. Graphs that were seen only once, on the way up, must weigh this much.
LAST_LOOK_S = 1  # A look that was asked for at the top is answered this much later at most.
GPU_SPIKE_RATIO = 1.5  # of the usual peak. The allocator's own rounding and workspaces take less.
_OF_MODELS = ("nn/modules/module.py", "autograd/__init__.py")
_IN_PIECES = "Work through the data in smaller pieces at this line."
_BY_LENGTH = "Cut or split the longest samples, or fill batches up to a total size and not a count."
_NO_GRAD = "Turn gradients off where you do not call backward():\nwith torch.no_grad():"
_TRAINER_GATHERS = (
    "With compute_metrics, the Trainer keeps the model's whole output for every sample. Reduce each batch"
    " to what the metric needs:\n"
    "Trainer(..., preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1))"
)


def _batch(evidence: Evidence, pid: int, by_t: float) -> BatchSeen | None:
    return next(
        (seen for seen in reversed(evidence.of(BatchSeen)) if seen.pid == pid and seen.t <= by_t), None
    )


def _smaller_batch_size(evidence: Evidence, loader: LoaderSeen) -> int:
    """That of an earlier loader of the same process, if it is at most half of this one's."""
    earlier = (s for s in evidence.of(LoaderSeen) if s.pid == loader.pid and s.t < loader.t)
    return max((s.batch_size for s in earlier if SMALLER_BY * s.batch_size <= loader.batch_size), default=0)


def _large_batches(loader: LoaderSeen, usual_size: int) -> tuple[str, str]:
    return (
        f"This loader's batches have {loader.batch_size:,} samples, against {usual_size:,} in another's.",
        f"If memory is short, make them smaller:\n{advice.loader_call(loader, batch_size=usual_size)}",
    )


def _spike_in(points: list[Point]) -> tuple[float, Point, Point] | None:
    """The height of the highest peak, the last point before it, and its top."""
    top_at = max(range(len(points)), key=lambda n: points[n].held + points[n].missed)
    top = points[top_at]
    by_step = {point.step: point.held for point in reversed(points)}  # Time spent at the peak must not count.
    steady = median(held for step, held in by_step.items() if step <= top.step)
    height = top.held + top.missed - steady
    before = next((p for p in reversed(points[:top_at]) if p.held < steady + RISEN * height), None)
    if before is None or height <= 0:
        return None
    risen = (p.step for p in points if p.t > before.t and p.held + p.missed > steady + HIGH * height)
    top = top._replace(step=next(risen, top.step))
    after = next((p for p in points[top_at:] if p.held < steady + HIGH * height), None)
    total_steps = points[-1].step
    is_brief = after is not None and sum(p.held > steady + HIGH * height for p in points) < len(points) / 2
    is_sudden = top.step - before.step <= max(SUDDEN_STEPS, SUDDEN_SHARE * total_steps) or bool(top.missed)
    # A peak that most steps reach is their activations, and a few steps show no usual level at all.
    reached = {p.step for p in points if p.held + p.missed > steady + HIGH * height}
    is_unusual = total_steps >= FEWEST_STEPS and len(reached) < len(by_step) / 2
    is_a_pass = top.work - before.work > PASS_BATCHES * (1 + top.step - before.step)
    return (height, before, top) if is_sudden and ((is_brief and is_unusual) or is_a_pass) else None


def _gatherer(looks: list[Look], height: float, until_t: float, on_gpu: bool = False) -> Holder | None:
    """Return the variable in which the peak's memory gathered, if one was seen to."""
    looks = [look for look in looks if look.found.t <= until_t]
    if not looks:
        return None
    looks = looks[: looks.index(max(looks, key=lambda look: look.level)) + 1]
    # A library's variable may have been out of sight at an earlier look. The job's own was not there yet.
    may_be_new = all(look.found.heap and not look.found.covers_libraries for look in looks)
    if holders := account(looks, height, on_gpu, may_be_new).holders:
        return holders[0]
    # In a quick pass there is time for one look, and graphs are never meant to be kept.
    last = looks[-1].found
    graphs = (Holder(each, 1, last) for each in last.variables if each.has_graph and each.copies == 1)
    large = [
        each
        for each in graphs
        if each.variable.graph_bytes > GRAPH_SHARE * height and each.variable.items > 1
    ]
    return next((each for each in large if each.variable.container != "Tensor"), None)


def _gathered(holder: Holder, loader: LoaderSeen | None, on_gpu: bool = False) -> tuple[str, str]:
    """Return the story of results that gather over a pass, and the fix."""
    held = holder.variable
    if holder.is_graph:
        story = (
            f"{held.name} kept every batch's result with its graph, and so its activations: gradients were"
            " on."
        )
        return story, _NO_GRAD
    story = f"The results of one batch after another gathered. {holder_words.story(holder)}"
    if loader and loader.framework == "transformers" and not held.sites:
        more = (
            "\nTrainingArguments(..., eval_accumulation_steps=1)  # or move them off the GPU"
            if on_gpu
            else ""
        )
        return story, _TRAINER_GATHERS + more
    if held.container in ("list", "Tensor", "ndarray") and not held.release:
        fix = "Reduce each batch's result to what you need, such as its argmax or a sum, before you keep it"
        # In RAM, small tensors that stay among large temporaries keep malloc from reusing their room.
        return story, f"{fix}." if on_gpu else f"{fix}, and keep plain numbers:\nscores.argmax(-1).tolist()"
    return story, holder_words.advice(holder, on_gpu)


def _temporary(evidence: Evidence, pid: int, points: list[Point]) -> tuple[float, Stack] | None:
    """Return the size and line of what one line takes and gives back in step after step."""
    half = points[len(points) // 2 :]
    low = min(point.held for point in half)
    height = max(point.held + point.missed for point in half) - low
    returns = len({a.step for a, b in pairwise(points) if a.held > low + HIGH * height >= b.held})
    rises = [rise.stack for rise in evidence.of(MemoryRose) if rise.pid == pid]
    # What a model's layers or backward take are activations, which every job needs.
    plain = (s for s in rises if not any(passes_through(library_part(s), each) for each in _OF_MODELS))
    for line, count in Counter(blame(stack)[:1] for stack in plain).most_common(1):
        if line and min(returns, count) >= FEWEST_RETURNS and count > len(rises) / 2:
            return height, line
    return None


def _in_every_step(evidence: Evidence, height: float, line: Stack) -> Finding | None:
    peak = timeline.peak_bytes(evidence)
    if height < PROBLEM_BYTES or severity_of_memory(height, peak) != "problem":
        return None
    return Finding(
        "memory-spike",
        "problem" if height > DOMINANT * peak else "note",
        "likely",
        "One line takes a large temporary in step after step",
        locations(line),
        evidence=(
            f"Memory rises by {size(height)} at this line and falls again, which sets the job's peak of"
            f" {size(peak)}.",
        ),
        fixes=(
            f"{_IN_PIECES} If it broadcasts two tensors against each other, a matrix product or torch.cdist"
            " needs no such temporary.",
        ),
        cost_bytes=round(height),
    )


def _in_one_pass(
    evidence: Evidence, pid: int, points: list[Point], spike: tuple[float, Point, Point]
) -> Finding | None:
    height, before, top = spike
    severity = severity_of_memory(height, timeline.peak_bytes(evidence))
    if severity is None or height < PROBLEM_BYTES:
        return None
    batch = _batch(evidence, pid, top.t)
    loader = evidence.loader(pid, batch.loader) if batch else None
    usual = next(
        (seen for seen in evidence.of(BatchSeen) if batch and (seen.pid, seen.loader) == (pid, batch.loader)),
        None,
    )
    is_outlier = batch is not None and usual is not None and usual is not batch and batch.step >= before.step
    holder = _gatherer(looks_at_ram(evidence, pid, points), height, top.t + LAST_LOOK_S)
    rises = (r for r in evidence.of(MemoryRose) if r.pid == pid and before.t <= r.t <= top.t)
    step = batch.step if batch and is_outlier else top.step
    story = [f"At about step {step:,} memory rose by {size(height)}, to {size(top.held + top.missed)}."]
    if batch:
        against = f", against {list(usual.shape)} at first" if usual and is_outlier else ""
        story[0] += f" The batch had shape {list(batch.shape)}{against}."
    fix = _IN_PIECES
    if holder:
        told, fix = _gathered(holder, loader)
        story.append(told)
    elif is_outlier:
        fix = _BY_LENGTH
    elif loader and (usual_size := _smaller_batch_size(evidence, loader)) and not _is_gradual(points, spike):
        told, fix = _large_batches(loader, usual_size)
        story.append(told)
    return Finding(
        "memory-spike",
        severity,
        "likely",
        "Memory peaks far above its usual level",
        locations(
            holder.variable.sites[:1] if holder else (),
            next((blame(rise.stack) for rise in rises), ()),
            loader.site if loader else hottest_line(evidence, pid),
        ),
        variables=(holder.variable.name,) if holder and not holder.variable.kept_by else (),
        evidence=tuple(story),
        fixes=(fix,),
        cost_bytes=round(height),
    )


def _is_gradual(points: list[Point], spike: tuple[float, Point, Point]) -> bool:
    """A large batch takes its memory at once. If the floor climbs through the pass, something gathers."""
    height, before, top = spike
    climb = [point.held for point in points if before.t < point.t <= top.t]
    return (
        len(climb) > FEWEST_RETURNS
        and climb == sorted(climb)
        and climb[len(climb) // 2] < climb[-1] - RISEN * height
    )


@on_cost
def memory_spike(evidence: Evidence) -> Finding | None:
    found = []
    for pid, points in series_of(evidence).items():
        if len(points) >= FEWEST_POINTS and (temporary := _temporary(evidence, pid, points)):
            found.append(_in_every_step(evidence, *temporary))
        elif len(points) >= FEWEST_POINTS and (spike := _spike_in(points)):
            found.append(_in_one_pass(evidence, pid, points, spike))
    return max(filter(None, found), key=lambda each: each.cost_bytes or 0, default=None)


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
    holder = _gatherer(
        looks_at_gpu(evidence, top.pid, gpu_points(readings)), height, top.t + LAST_LOOK_S, on_gpu=True
    )
    if holder:
        told, fix = _gathered(holder, loader, on_gpu=True)
        story, variables = f"{story} {told}", () if holder.variable.kept_by else (holder.variable.name,)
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
        fix = _BY_LENGTH
    elif loader and (usual_size := _smaller_batch_size(evidence, loader)):
        told, fix = _large_batches(loader, usual_size)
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
