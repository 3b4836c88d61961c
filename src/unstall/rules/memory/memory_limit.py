"""The job is at its cgroup's memory limit, where the kernel holds it back or kills it along with unstall."""

from __future__ import annotations

from msgspec.structs import replace

from ...evidence.run import Evidence
from ...evidence.samples import HeldForMemory, MemoryRose, Tick, WatcherLost
from ...findings import Finding
from ...units import duration, size
from ..certainty import proven_if_excluded
from ..model import timeline
from ..model.memory_series import hottest_line
from ..model.stall import Stall
from ..phrases import blame, locations
from ..registry import on_cost, on_hang
from ..severity import severity_of_time
from .memory_leak import memory_leak

FULL = 0.03  # With less than this share of the limit left, any request may be the last.
LAST_SECONDS = 5  # or with less than it has lately been taking in so long
HELD_SHARE = 0.5  # of a stall. A job that waits for memory for less has another reason to stand still.
_MORE = "Ask for more memory: a higher limit in Kubernetes, docker run --memory, or sbatch --mem."


def _was_running_out(evidence: Evidence) -> bool:
    ticks = evidence.of(Tick)[-3:]
    if len(ticks) < 2:
        return False
    first, last = ticks[0], ticks[-1]
    taken_per_s = (first.available_bytes - last.available_bytes) / max(0.1, last.t - first.t)
    return last.available_bytes < max(FULL * evidence.start.machine.memory_bytes, LAST_SECONDS * taken_per_s)


def _with_holder(evidence: Evidence, found: Finding) -> Finding:
    """Add what is known of where the memory went."""
    if leak := memory_leak(evidence):
        story, fixes = (*found.evidence, *leak.evidence), (*leak.fixes, *found.fixes)
        return replace(found, locations=leak.locations, variables=leak.variables, evidence=story, fixes=fixes)
    samples = [sample for tick in evidence.of(Tick)[-1:] for sample in tick.samples]
    pid = max(samples, key=lambda sample: sample.rss_bytes).pid if samples else evidence.start.pid
    rises = (blame(rise.stack) for rise in reversed(evidence.of(MemoryRose)) if rise.pid == pid)
    waits_at = hottest_line(evidence, pid) if evidence.of(HeldForMemory) else ()
    return replace(found, locations=locations(next(rises, ()) or waits_at))


@on_cost
def killed_with_its_watcher(evidence: Evidence) -> Finding | None:
    if not (evidence.of(WatcherLost) and _was_running_out(evidence)):
        return None
    machine, last = evidence.start.machine, evidence.of(Tick)[-1]
    story = (
        f"The recording stops after {duration(last.t)}, with {size(max(0, last.available_bytes))} left of the"
        f" {size(machine.memory_bytes)} that the job may use."
    )
    if machine.kills_whole_group:
        story += " When that runs out here, the kernel kills every process at once, unstall too."
    found = Finding(
        "out-of-memory",
        "problem",
        "likely",  # Whatever killed the watcher left no record of why.
        "The job ran out of memory, and unstall was killed with it",
        evidence=(story,),
        fixes=(_MORE,),
        cost_bytes=timeline.peak_bytes(evidence),
    )
    return _with_holder(evidence, found)


def _held_s(evidence: Evidence, since_t: float) -> float:
    readings = evidence.of(HeldForMemory)
    before = next((each.seconds for each in reversed(readings) if each.t <= since_t), 0)
    return readings[-1].seconds - before if readings else 0


def _held_back(evidence: Evidence, held_s: float, of_s: float) -> Finding:
    machine = evidence.start.machine
    how = (
        "Past that (memory.high), the kernel slows a job down instead of killing it."
        if machine.memory_is_throttled
        else "Near that, the kernel keeps dropping pages that the job must then read again."
    )
    story = (
        f"Its cgroup allows {size(machine.memory_bytes)}. {how} It has waited for memory for"
        f" {duration(min(held_s, of_s))} of {duration(of_s)}."
    )
    least_bytes = min((tick.available_bytes for tick in evidence.of(Tick)), default=machine.memory_bytes)
    certainty = proven_if_excluded(whole_machine_is_short=least_bytes <= 0 and machine.memory_is_throttled)
    summary = "The job is held back at its memory limit"
    found = Finding("out-of-memory", "problem", certainty, summary, evidence=(story,), fixes=(_MORE,))
    return _with_holder(evidence, found)


@on_cost
def slowed_at_the_limit(evidence: Evidence) -> Finding | None:
    held_s = _held_s(evidence, 0)
    if evidence.of(WatcherLost) and _was_running_out(evidence):
        return None
    if (severity := severity_of_time(held_s, evidence.now)) is None:
        return None
    return replace(
        _held_back(evidence, held_s, evidence.now), severity=severity, cost_seconds=round(held_s, 2)
    )


@on_hang
def stalled_at_the_limit(stall: Stall) -> Finding | None:
    since_t, quiet_s = stall.latest.since_t, stall.latest.t - stall.latest.since_t
    held_s = _held_s(stall.evidence, since_t)
    if held_s < HELD_SHARE * quiet_s or not stall.is_long(quiet_s):
        return None
    return _held_back(stall.evidence, held_s, quiet_s)
