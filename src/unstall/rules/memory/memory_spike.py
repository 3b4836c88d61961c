"""Memory peaks for a moment in RAM. A GPU's peaks are explained in the same terms."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from statistics import median

from ...evidence.base import Stack, passes_through
from ...evidence.events import BatchSeen, LoaderSeen
from ...evidence.run import Evidence
from ...evidence.samples import MemoryRose
from ...findings import Finding
from ...units import size
from .. import advice
from ..model import time_account, timeline
from ..model.known_frames import marks_of
from ..model.memory_holders import Holder, Look, account, looks_at_ram, names_of
from ..model.memory_series import (
    FEWEST_STEPS,
    Point,
    hottest_line,
    series_of,
)
from ..phrases import blame, library_part, locations
from ..registry import on_cost
from ..severity import PROBLEM_BYTES, severity_of_memory
from . import holder_words

FEWEST_RETURNS = 3  # A peak that comes this often belongs to the step, and not to one batch or pass.
DOMINANT = 2 / 3  # of the job's peak. A temporary that takes less is plain computing, and only a note.
DOMINANT_ASIDE = 1 / 2  # The same for a line that does not train the model.
RISEN, HIGH = 1 / 4, 1 / 2  # of a spike's height: where it begins, and where it counts as being at its top
SUDDEN_STEPS, SUDDEN_SHARE = 2, 1 / 4  # A rise that takes more steps, and more of the loop, is growth.
PASS_BATCHES = 8  # This many batches for each step is a pass with no training in it.
FEWEST_POINTS = 4  # With fewer there is no usual level for a spike to stand out from.
SMALLER_BY = 2  # A batch size must differ by this factor to be worth advising.
GRAPH_SHARE = 1 / 4  # of a spike. Graphs that were seen only once, on the way up, must weigh this much.
LAST_LOOK_S = 1  # A look that was asked for at the top is answered this much later at most.
_OF_MODELS = ("nn/modules/module.py", "autograd/__init__.py")
_IN_PIECES = "Work through the data in smaller pieces at this line."
BY_LENGTH = "Cut or split the longest samples, or fill batches up to a total size and not a count."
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


def smaller_batch_size(evidence: Evidence, loader: LoaderSeen) -> int:
    """That of an earlier loader of the same process, if it is at most half of this one's."""
    earlier = (s for s in evidence.of(LoaderSeen) if s.pid == loader.pid and s.t < loader.t)
    return max((s.batch_size for s in earlier if SMALLER_BY * s.batch_size <= loader.batch_size), default=0)


def large_batches(loader: LoaderSeen, usual_size: int) -> tuple[str, str]:
    return (
        f"This loader's batches have {loader.batch_size:,} samples, against {usual_size:,} in another's.",
        f"If memory is short, make them smaller:\n{advice.loader_call(loader, batch_size=usual_size)}",
    )


def _rises_in(evidence: Evidence, pid: int, *phases: str) -> list[MemoryRose]:
    loops = [account.loop for account in time_account.all_to_judge(evidence) if account.pid == pid][:1]
    rises = (rise for rise in evidence.of(MemoryRose) if rise.pid == pid)
    return [rise for rise in rises for loop in loops if loop.purpose(rise.stack).phase in phases]


def _evaluating(evidence: Evidence, pid: int) -> list[MemoryRose]:
    return [rise for rise in _rises_in(evidence, pid, "evaluation") if "model" in marks_of(rise.stack)]


def _spike_in(points: list[Point], evaluating: list[MemoryRose]) -> tuple[float, Point, Point] | None:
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
    is_a_pass |= any(before.t <= rise.t <= top.t for rise in evaluating)
    return (height, before, top) if is_sudden and ((is_brief and is_unusual) or is_a_pass) else None


def gatherer(looks: list[Look], height: float, until_t: float, on_gpu: bool = False) -> Holder | None:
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


def gathered(holder: Holder, loader: LoaderSeen | None, on_gpu: bool = False) -> tuple[str, str]:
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
    if len(_evaluating(evidence, pid)) > len(rises) / 2:
        return None
    for line, count in Counter(blame(stack)[:1] for stack in plain).most_common(1):
        if line and min(returns, count) >= FEWEST_RETURNS and count > len(rises) / 2:
            return height, line
    return None


def _in_every_step(evidence: Evidence, pid: int, height: float, line: Stack) -> Finding | None:
    peak = timeline.peak_bytes(evidence)
    if height < PROBLEM_BYTES or severity_of_memory(height, peak) != "problem":
        return None
    is_aside = any(blame(rise.stack)[:1] == line for rise in _rises_in(evidence, pid, "evaluation", "other"))
    return Finding(
        "memory-spike",
        "problem" if height > (DOMINANT_ASIDE if is_aside else DOMINANT) * peak else "note",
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
    evaluating = [rise for rise in _evaluating(evidence, pid) if before.t <= rise.t <= top.t]
    if evaluating and len(timeline.loaders_of(evidence, pid)) == 1:
        batch = loader = None  # They are training's.
    usual = next(
        (seen for seen in evidence.of(BatchSeen) if batch and (seen.pid, seen.loader) == (pid, batch.loader)),
        None,
    )
    is_outlier = batch is not None and usual is not None and usual is not batch and batch.step >= before.step
    looks = looks_at_ram(evidence, pid, points)
    holder = gatherer(looks, height, top.t + LAST_LOOK_S)
    graphs = (
        each for look in looks for each in look.found.variables if each.graph_bytes > GRAPH_SHARE * height
    )
    rises = (r for r in evidence.of(MemoryRose) if r.pid == pid and before.t <= r.t <= top.t)
    step = batch.step if batch and is_outlier else top.step
    story = [f"At about step {step:,} memory rose by {size(height)}, to {size(top.held + top.missed)}."]
    if batch:
        against = f", against {list(usual.shape)} at first" if usual and is_outlier else ""
        story[0] += f" The batch had shape {list(batch.shape)}{against}."
    fix = _IN_PIECES
    if holder:
        told, fix = gathered(holder, loader)
        story.append(told)
    elif evaluating and (graph := next(graphs, None)):
        story.append(f"That was in evaluation, with gradients on: {graph.name} kept all of its activations.")
        fix = _NO_GRAD
    elif is_outlier:
        fix = BY_LENGTH
    elif loader and (usual_size := smaller_batch_size(evidence, loader)) and not _is_gradual(points, spike):
        told, fix = large_batches(loader, usual_size)
        story.append(told)
    elif evaluating:
        story.append("That was in evaluation, which gives the model more at once than training does.")
        fix = "Evaluate in smaller batches, or on a sample of the data, and under torch.no_grad()."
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
        variables=names_of([holder]),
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
            found.append(_in_every_step(evidence, pid, *temporary))
        elif len(points) >= FEWEST_POINTS and (spike := _spike_in(points, _evaluating(evidence, pid))):
            found.append(_in_one_pass(evidence, pid, points, spike))
    return max(filter(None, found), key=lambda each: each.cost_bytes or 0, default=None)
