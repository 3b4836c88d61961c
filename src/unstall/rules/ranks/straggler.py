"""The rank that the others wait for at every step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import mean, median, median_high

from ...evidence.base import Stack
from ...findings import Finding
from ...units import duration
from ..certainty import proven_if_excluded
from ..phrases import at, locations, sentence
from ..severity import severity_of_time
from .node_summary import Pace, Standing
from .world import World, named, numbered, verb

_EVEN_OUT = (
    "Give every rank a like share of the work. To deal sorted data out in turn:\n"
    "mine = data[rank::world_size]"
)
_SHUFFLE = (
    "If {}'s share is slower to load, as with larger files, deal every rank some of each:\n"
    "sampler = DistributedSampler(whole_dataset, shuffle=True)"
)
_LESS_OFTEN = "Do what only this rank does less often:\nif step % 100 == 0:"
_IN_BACKGROUND = (
    "Let a thread do the waiting, if the step does not need the result:\n"
    "pool = concurrent.futures.ThreadPoolExecutor(1)  # before the loop\n"
    "pool.submit(function, *arguments)"
)
_SAME_GPUS = (
    "If {}'s work is like the others', see whether its GPU is slowed or shared:\n"
    "nvidia-smi -q -d PERFORMANCE,PIDS"
)
_SAME_LENGTHS = "Give the ranks like batches in each step, by grouping samples by length or size."
LARGER_BATCH = 1.3  # times another rank's. Padding alone makes batches differ by less.
QUEUED_FOR_COMPUTED = 3  # On shared cores more work also means more queueing, but not this many times more.
FEWEST_TIMED_STEPS = 16  # Among fewer, one step that validates or saves would look like the rule.


def _usual(seconds: Iterable[float]) -> float:
    """Return the mean, leaving out the longest eighth: those are a rank validating or saving."""
    ordered = sorted(seconds)
    return mean(ordered[: len(ordered) - len(ordered) // 8])


def _waits_on_gpu(paced: list[tuple[Standing, Pace]]) -> list[list[float]]:
    """Return, for each step that all have timed, how much longer each rank waited than the last to come."""
    steps = set.intersection(*(set(pace.gpu_waits) for _, pace in paced))
    times = [[pace.gpu_waits[step] for _, pace in paced] for step in sorted(steps)]
    waits = [[each - least for each in step] for step, least in zip(times, map(min, times), strict=True)]
    return waits if len(waits) >= FEWEST_TIMED_STEPS else []


def _cause(
    slow: Pace, usual: Pace, cost_s: float, on_gpu: bool, numbers: tuple[int, int]
) -> tuple[str, list[Stack], tuple[str, ...]] | None:
    """Return why the slow rank is slow, its lines and the fixes. `numbers` are the two ranks'."""
    late, other = (f"rank {number}" for number in numbers)
    data_s, cpu_s = slow.data_wait_s - usual.data_wait_s, slow.cpu_s - usual.cpu_s
    sizes = ""
    if slow.shape and usual.shape and math.prod(slow.shape) > LARGER_BATCH * math.prod(usual.shape):
        sizes = (
            f" The first batch had shape {list(slow.shape)} on {late}, and {list(usual.shape)} on {other}."
        )
    if data_s > cost_s / 2:
        line = at(slow.loading[0], ", most of it at ") if slow.loading else ""
        story = (
            f"{sentence(late)} waits {duration(slow.data_wait_s)} a step for its data{line}, and {other}"
            f" waits {duration(usual.data_wait_s)}."
        )
        ahead = (
            f"If {late} has cores to spare or waits for a disk, load in more workers:\n{slow.more_workers}"
        )
        return (
            story + sizes,
            [*slow.loading, slow.loader],
            (_SHUFFLE.format(late), *[ahead] * bool(slow.more_workers)),
        )
    if slow.queued_s - usual.queued_s > max(cost_s / 2, QUEUED_FOR_COMPUTED * cpu_s):
        return None  # It is short of a core, which is for the rules on cores to explain.
    if on_gpu:  # Its CPU time says nothing, as the ranks that wait spin.
        story = (
            f"By the GPUs' own clocks {late} is that much later at the exchange. Its forward pass is longer,"
            " its GPU is slower, or it does something else between steps."
        )
        return (
            story + sizes,
            [*slow.lines[:2], slow.loader],
            (_EVEN_OUT, _LESS_OFTEN, _SAME_GPUS.format(late)),
        )
    line = at(slow.lines[0], ", most of all at ") if slow.lines else ""
    if cpu_s > cost_s / 4:
        story = (
            f"{sentence(late)} computes for {duration(slow.cpu_s)} a step{line}, and {other} for"
            f" {duration(usual.cpu_s)}."
        )
        fixes = (_LESS_OFTEN, _EVEN_OUT)
    else:
        story = f"{sentence(late)} computes no more than {other}, so it waits for something of its own{line}."
        fixes = (_LESS_OFTEN, _IN_BACKGROUND)
    stacks = [*slow.lines[:2], slow.loader, *slow.lines[2:]]
    return story + sizes, stacks, (_EVEN_OUT,) if sizes else fixes


def _slowest(world: World, ranks: list[tuple[Standing, Pace]], slacks: Iterable[float]) -> Finding | None:
    """A rank's slack is how much slower it could be without slowing the job, give or take a constant."""
    paced = sorted(((slack, *each) for slack, each in zip(slacks, ranks, strict=True)), key=lambda e: e[0])
    least_s, rank, pace = paced[0]
    usual_s = median(slack for slack, _, _ in paced[len(paced) // 2 :])
    slow = [each for slack, each, _ in paced if slack - least_s < (usual_s - least_s) / 4]
    waiters = [entry for entry in paced if entry[0] - least_s >= (usual_s - least_s) / 2]
    if not slow:
        return None
    typical_s, typical, usual = waiters[(len(waiters) - 1) // 2]
    cost_s = typical_s - least_s
    lost_s = cost_s * min(each.steps for _, each, _ in paced)
    severity = severity_of_time(lost_s, pace.wall_s)
    cause = (
        _cause(pace, usual, cost_s, "nccl" in rank.backend, (rank.rank, typical.rank)) if severity else None
    )
    if severity is None or cause is None:
        return None
    story, stacks, fixes = cause
    others = [each for _, each, _ in waiters]
    return Finding(
        "straggler",
        severity,
        proven_if_excluded(occasional_long_step=rank.steps >= FEWEST_TIMED_STEPS),
        sentence(f"{named(slow)} {verb(slow, 'holds', 'hold')} up every step"),
        locations(*stacks),
        evidence=(
            sentence(
                f"{named(others)} {verb(others, 'waits', 'wait')} {duration(cost_s)} of each"
                f" {duration(usual.step_s)}"
                f" step for rank {rank.rank}{world.where(rank)}: {duration(lost_s)} of"
                f" {duration(pace.wall_s)}."
            ),
            story,
        ),
        fixes=fixes,
        cost_seconds=round(lost_s, 2),
        ranks=tuple(sorted(each.rank for each in slow)),
    )


def _taking_turns(paced: list[tuple[Standing, Pace]], waits: list[list[float]]) -> Finding | None:
    pace, cost_s = paced[0][1], _usual(map(median_high, waits))
    lost_s = cost_s * min(rank.steps for rank, _ in paced)
    # Steps always differ a little, so only a large loss is worth a word.
    if severity_of_time(lost_s, pace.wall_s) != "problem":
        return None
    last = {paced[step.index(0)][0].rank for step in waits if median_high(step) >= cost_s / 2}
    if len(last) < 2:
        return None
    return Finding(
        "straggler",
        "problem",
        "likely",
        "The ranks take turns to hold up the step",
        locations(pace.loader, *pace.lines[:1]),
        evidence=(
            f"In a usual step of {duration(pace.step_s)}, the GPUs wait {duration(cost_s)} for the last rank:"
            f" {duration(lost_s)} of {duration(pace.wall_s)}.",
            f"In the {len(waits)} steps that were timed, that was each of {numbered(last)} in turn.",
        ),
        fixes=(_SAME_LENGTHS,),
        cost_seconds=round(lost_s, 2),
        ranks=tuple(sorted(last)),
    )


def straggler(world: World) -> Finding | None:
    paced = [(rank, rank.pace) for rank in world.ranks if rank.pace]
    if len(paced) < 2:
        return None
    if not any("nccl" in rank.backend for rank, _ in paced):
        return _slowest(world, paced, (pace.peer_wait_s for _, pace in paced))
    waits = _waits_on_gpu(paced)
    found = _slowest(world, paced, map(_usual, zip(*waits, strict=True))) if waits else None
    # A collective that the job calls itself is not timed, and may be where the others wait for late data.
    found = found or _slowest(world, paced, (-pace.data_wait_s for _, pace in paced))
    return found or (_taking_turns(paced, waits) if waits else None)
