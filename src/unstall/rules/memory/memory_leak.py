"""Memory keeps growing: in RAM, on a GPU, or through processes that pile up."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.events import Attached, ChildStarted, Forked
from ...evidence.gpu import CudaStarted, GpuLines, GpuMemory
from ...evidence.run import Evidence
from ...evidence.samples import Tick
from ...findings import Certainty, Finding, Severity
from ...units import duration, plural, size
from ..certainty import proven_if_excluded
from ..model import rank_roster, timeline
from ..model.memory_holders import (
    Account,
    Holder,
    account,
    looks_at_gpu,
    looks_at_ram,
    names_of,
    still_to_fill,
)
from ..model.memory_series import Point, Rise, gpu_points, gpu_series, hottest_line, rising_floor, series_of
from ..model.what_failed import loader_of_worker
from ..phrases import locations, quoted
from ..registry import on_cost
from ..severity import PROBLEM_BYTES, severity_of_memory
from . import holder_words

SOON_S = 1800  # A leak that will end the job within this is a problem, however small it is so far.
AT_ONCE_S = 60  # One that will end it within this is told before the loop has settled.
DRIFT_BYTES = 400e6  # Adam on a wide layer moves malloc's heap by up to 300 MB with no leak.
SURE_BYTES = PROBLEM_BYTES / 2  # Less growth is too little to forecast from.
MOST = 0.5  # The share of the growth that one sort of memory must be, to be called its cause.
FEWEST_PROCESSES = 4  # Fewer new ones are helpers that started late.
MOST_NAMED = 3
ALIKE = 0.5  # A rank that grew by this share of the most that any did is named too.
_FRAGMENTS = "Have malloc give large blocks straight back to the system:\nexport MALLOC_MMAP_THRESHOLD_=65536"
_PLAIN_NUMBERS = "Keep plain numbers, which take nothing from that heap:\nvalue.item()  # or value.tolist()"
_NATIVE = "Close or reuse the compiled objects that each step makes. To see which library allocates it:"
_ONLY_THE_LOOP = "The line shown is only where the loop runs."


class _Leak(NamedTuple):
    pid: int
    rise: Rise
    found: Account


def _leak_in(evidence: Evidence, pid: int, points: list[Point]) -> _Leak | None:
    """Shared memory counts only where a variable holds it: reading a shared dataset maps ever more of it."""
    looks = looks_at_ram(evidence, pid, points)
    rise = rising_floor(points, [point.held + point.shared for point in points])
    if rise and (found := account(looks, rise.grown)).holders:
        return _Leak(pid, rise, found)
    rise = rising_floor(points)
    return rise and _Leak(pid, rise, account(looks, rise.grown))


def _leaks(evidence: Evidence) -> list[_Leak]:
    found = (_leak_in(evidence, pid, points) for pid, points in series_of(evidence).items())
    return sorted(filter(None, found), key=lambda leak: (not leak.found.holders, -leak.rise.grown))


def _room(evidence: Evidence, leaks: list[_Leak]) -> tuple[float, list[_Leak]]:
    """Return the free memory when the first leak was last measured, and the leaks that ran beside it."""
    tick = next(t for t in reversed(evidence.of(Tick)) if any(s.pid == leaks[0].pid for s in t.samples))
    together = {sample.pid for sample in tick.samples}
    return max(0, tick.available_bytes), [leak for leak in leaks if leak.pid in together]


def _unbounded(holders: list[Holder], room: float, on_gpu: bool) -> list[Holder]:
    """Leave out the buffers and caches that are filling up to a bound that fits."""
    return [each for each in holders if (more := still_to_fill(each, on_gpu)) is None or more > room]


def _part(of: list[Holder], among: list[Holder]) -> float:
    return 1 if len(of) == len(among) else sum(each.share for each in of) / sum(each.share for each in among)


def _severity(evidence: Evidence, grown: float, peak: float, left_s: float) -> Severity | None:
    will_run_out = evidence.end is None and left_s < SOON_S and grown > SURE_BYTES
    return "problem" if will_run_out else severity_of_memory(grown, peak)


def _certainty(holders: list[Holder]) -> Certainty:
    """A collection may be meant to grow, or be emptied later. Nobody means to keep graphs or garbage."""
    first = holders[0] if holders else None
    return proven_if_excluded(
        allocator_drift=first and not first.is_unweighed,
        kept_on_purpose=first
        and (first.is_graph or (first.variable.kept_by == "cycles" and first.look.collector_is_off)),
    )


def _stories(holders: list[Holder]) -> list[str]:
    others = [f"{each.variable.name} ({size(each.variable.size_bytes)})" for each in holders[1:MOST_NAMED]]
    return [holder_words.story(holders[0]), *([f"Also growing: {', '.join(others)}."] if others else [])]


def _without_holder(leak: _Leak, script: str) -> tuple[list[str], tuple[str, ...]] | None:
    """Say what sort of memory it is. Return None if that is no leak, or if it may be mere drift."""
    split, grown = leak.found.split, leak.rise.grown
    lead = next((each for each in leak.found.leads if each.variable.sites and each.variable.items), None)
    fixes: tuple[str, ...] = ()
    if (split and split.reserved > MOST) or (
        grown < DRIFT_BYTES and not (split and split.native + split.python > MOST)
    ):
        return None
    if lead and lead.variable.gpu_bytes > MOST * grown:
        return None  # A GPU that shares the host's memory shows in both, and has a rule of its own.
    if split and split.free > MOST:
        story = (
            f"{split.free:.0%} of it is free space in malloc's heap, and not live objects: small blocks that"
            " stay split up the room that large ones leave."
        )
        keeps_tensors = lead and (lead.variable.has_graph or lead.variable.item_type == "Tensor")
        fixes = (_FRAGMENTS, _PLAIN_NUMBERS) if keeps_tensors else (_FRAGMENTS,)
    elif split and split.python > MOST:
        story = "Most of it is small Python objects, but no variable that was reached accounts for them."
    elif split and split.native > MOST:
        story = (
            f"{split.native:.0%} of it was taken from malloc and is still in use, but no Python object,"
            " tensor or array that was reached accounts for it. A compiled library probably holds it."
        )
        fixes = (f"{_NATIVE}\nmemray run --native {quoted(script) or 'train.py'}",)
    elif split:
        story = (
            "It is neither Python's objects nor in malloc's heap: a library maps it, or threads' stacks do."
        )
    else:
        story = "No variable was seen to account for it."
    if lead is None:
        return [story, _ONLY_THE_LOOP], fixes
    held = lead.variable
    meanwhile = (
        f"Meanwhile {held.name} has grown to {held.items:,} items, which show only {size(held.size_bytes)}."
    )
    return [story, meanwhile], fixes


def urgent_leaks(evidence: Evidence) -> list[Finding]:
    """Return a leak that is worth telling at once: a kept graph, or one that will soon end the job."""
    if not (leaks := _leaks(evidence)):
        return []
    room, together = _room(evidence, leaks)
    is_soon = room < AT_ONCE_S * sum(leak.rise.per_second for leak in together)
    is_urgent = is_soon or any(holder.is_graph for holder in leaks[0].found.holders)
    return list(filter(None, [memory_leak(evidence)])) if is_urgent else []


@on_cost
def memory_leak(evidence: Evidence) -> Finding | None:
    if not (leaks := _leaks(evidence)):
        return None
    pid, rise, found = leak = leaks[0]
    loader, (room, together) = loader_of_worker(evidence, pid), _room(evidence, leaks)
    holders = _unbounded(found.holders, room / len(together), on_gpu=False)
    total = rise.grown * _part(holders, found.holders) * (min(loader.workers, len(leaks)) if loader else 1)
    left_s = room / sum(each.rise.per_second for each in together)
    severity = _severity(evidence, total, timeline.peak_bytes(evidence), left_s)
    told: tuple[list[str], tuple[str, ...]] | None = None
    if holders:
        told = _stories(holders), (holder_words.advice(holders[0], in_worker=loader is not None),)
    elif not found.holders:
        attached = evidence.last(Attached, loader.pid if loader else pid)
        told = _without_holder(leak, attached.script.rpartition("/")[2] if attached else "")
    if severity is None or told is None:
        return None
    where, unit, units = (
        ("Each loader worker", "batch", "batches") if loader else ("The job", "step", "steps")
    )
    rate = (
        f"{where} grew by {size(rise.grown)} in {rise.steps:,} {units}, {size(rise.grown / rise.steps)} a"
        f" {unit}, and was still growing. At that rate memory runs out in {duration(left_s)}."
    )
    sites = next((each.variable.sites for each in holders or found.leads if each.variable.sites), ())
    loop = loader or evidence.loader(pid, evidence.progress(pid).loader)
    return Finding(
        "memory-leak",
        severity,
        _certainty(holders),
        "Memory grows with every step",
        locations(sites or (loop.loop if loop else hottest_line(evidence, pid))),
        variables=names_of(holders[:MOST_NAMED]),
        evidence=(rate, *told[0]),
        fixes=told[1],
        cost_bytes=round(total),
        ranks=rank_roster.ranks_of(
            evidence, (each.pid for each in leaks if each.rise.grown > ALIKE * rise.grown)
        ),
    )


@on_cost
def mapped_files(evidence: Evidence) -> Finding | None:
    """This looks like a leak in `top`, and is the first thing that a reader would otherwise chase."""
    for pid, points in series_of(evidence).items():
        rise = rising_floor(points, [point.files for point in points])
        if rise and rise.grown > max(DRIFT_BYTES, points[-1].held):
            story = (
                f"Process {pid} has read {size(rise.grown)} more of files that it maps into memory. That"
                " counts in its RSS, but the kernel takes those pages back when it needs them."
            )
            summary = "Memory seems to grow, but it is only mapped files"
            return Finding("memory-leak", "note", "likely", summary, evidence=(story,))
    return None


def _commonest_start(evidence: Evidence, pids: set[int]) -> ChildStarted | None:
    started = {each.child: each for each in evidence.of(ChildStarted) if each.child in pids}
    for fork in evidence.of(Forked):
        if fork.pid in pids:
            started.setdefault(fork.pid, ChildStarted(fork.t, fork.parent, fork.pid, fork.site))
    counts = Counter(each.site[:1] for each in started.values())
    return max(started.values(), key=lambda each: counts[each.site[:1]], default=None)


@on_cost
def piling_processes(evidence: Evidence) -> Finding | None:
    points = series_of(evidence).get(evidence.trainers[0], []) if evidence.trainers else []
    by_time = {tick.t: tick for tick in evidence.of(Tick)}
    ticks = [by_time[point.t] for point in points]
    more = rising_floor(points, [len(tick.samples) for tick in ticks])
    if more is None or more.grown < FEWEST_PROCESSES:
        return None
    # The loop's own growth is another finding's.
    sizes = [tick.pss_bytes - point.held for tick, point in zip(ticks, points, strict=True)]
    grown, seconds = sizes[-1] - sizes[0], max(0.1, ticks[-1].t - ticks[0].t)
    left_s = ticks[-1].available_bytes * seconds / max(1, grown)
    if (severity := _severity(evidence, grown, timeline.peak_bytes(evidence), left_s)) is None:
        return None
    start = _commonest_start(evidence, {s.pid for s in ticks[-1].samples} - {s.pid for s in ticks[0].samples})
    loader = evidence.loader(start.pid, start.loader) if start else None
    story = [
        f"The job went from {plural(len(ticks[0].samples), 'process', 'processes')} to"
        f" {len(ticks[-1].samples):,} in {more.steps:,} steps, and the new ones take {size(grown)}."
    ]
    fix = (
        "Start them once and reuse them, or end each when its work is done:\n"
        "with Pool() as pool:  # or process.join()"
    )
    if loader:
        story.append(
            f"This line builds loader after loader, and the {plural(loader.workers, 'worker')} of each stay."
        )
        fix = "Build the loader once, before the loop, and reuse it."
        if loader.persistent:
            fix += (
                " If it must be built anew each time, let its workers end with it:\npersistent_workers=False"
            )
    return Finding(
        "memory-leak",
        severity,
        "likely",
        "Processes pile up, and each takes memory",
        locations(loader.site if loader else (), start.site if start else ()),
        evidence=tuple(story),
        fixes=(fix,),
        cost_bytes=round(grown),
    )


def _line_that_grew(evidence: Evidence, reading: GpuMemory) -> Stack:
    looks = [
        look for look in evidence.of(GpuLines) if (look.pid, look.device) == (reading.pid, reading.device)
    ]
    if len(looks) < 2:
        return ()
    before = {line.site: line.size_bytes for line in looks[0].lines}
    growth = {line.site: line.size_bytes - before.get(line.site, 0) for line in looks[-1].lines}
    return max((site for site in growth if growth[site] > 0), key=growth.__getitem__, default=())


def _capacity(evidence: Evidence, reading: GpuMemory) -> int:
    started = evidence.last(CudaStarted, reading.pid)
    return next((gpu.total_bytes for gpu in started.gpus if gpu.index == reading.device), 0) if started else 0


@on_cost
def gpu_memory_leak(evidence: Evidence) -> Finding | None:
    rises = [(rise, each) for each in gpu_series(evidence) if (rise := rising_floor(gpu_points(each)))]
    if not rises:
        return None
    rise, readings = max(rises, key=lambda pair: pair[0].grown)
    last = readings[-1]
    found = account(looks_at_gpu(evidence, last.pid, gpu_points(readings)), rise.grown, on_gpu=True)
    room = max(0, _capacity(evidence, last) - last.peak_bytes)
    holders = _unbounded(found.holders, room, on_gpu=True)
    grown, left_s = rise.grown * _part(holders, found.holders), room / rise.per_second
    if (severity := _severity(evidence, grown, last.peak_bytes, left_s)) is None:
        return None
    story = [
        f"Tensors on cuda:{last.device} grew by {size(rise.grown)} in {rise.steps:,} steps,"
        f" {size(rise.grown / rise.steps)} a step, and were still growing. At that rate the GPU is full in"
        f" {duration(left_s)} at most.",
        *(_stories(holders) if holders else ()),
    ]
    if line := _line_that_grew(evidence, last):
        story.append(f"The tensors that pile up are made at {line[0].place}.")
    return Finding(
        "memory-leak",
        severity,
        _certainty(holders),
        "GPU memory grows with every step",
        locations(holders[0].variable.sites[:1] if holders else (), line or last.site),
        names_of(holders[:MOST_NAMED]),
        tuple(story),
        (holder_words.advice(holders[0], on_gpu=True) if holders else holder_words.KEEP_OFF_GPU,),
        cost_bytes=round(grown),
    )
