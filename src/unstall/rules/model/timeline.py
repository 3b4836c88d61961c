"""Where a run's time, cores and memory went."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.events import Attached, ChildStarted, LoaderSeen, LoaderUsed, ScriptEnded
from ...evidence.gpu import CudaStarted
from ...evidence.ranks import Rank
from ...evidence.run import Evidence
from ...evidence.samples import Profile, Progress, Sample, Tick
from ...findings import Job, TimeSplit

BACKGROUND = 1 / 4  # of the cores. Every machine has daemons, and its counters are no more exact.


def loop_of(evidence: Evidence) -> Progress | None:
    return next((evidence.progress(pid) for pid in evidence.trainers), None)


def missed_bytes(before: Sample | None, sample: Sample) -> int:
    """How far a process's high-water mark shows it to have risen, and fallen again, between two ticks."""
    if before is None or sample.peak_rss_bytes <= before.peak_rss_bytes:
        return 0
    return max(0, sample.peak_rss_bytes - max(before.rss_bytes, sample.rss_bytes))


def peak_bytes(evidence: Evidence) -> int:
    peak, before = 0, dict[int, Sample]()
    for tick in evidence.of(Tick):
        missed = max((missed_bytes(before.get(sample.pid), sample) for sample in tick.samples), default=0)
        peak, before = max(peak, tick.pss_bytes + missed), {sample.pid: sample for sample in tick.samples}
    return peak


def _workers(evidence: Evidence) -> dict[tuple[int, int | None], list[int]]:
    found: dict[tuple[int, int | None], list[int]] = {}
    for child in evidence.of(ChildStarted):
        for loader in (None, child.loader) if child.loader else ():
            found.setdefault((child.pid, loader), []).append(child.child)
    return found


def workers_of(evidence: Evidence, pid: int, loader: int | None = None) -> list[int]:
    return list(evidence.remembered(_workers).get((pid, loader), ()))


def loaders_of(evidence: Evidence, pid: int) -> list[tuple[LoaderSeen, LoaderUsed]]:
    """A process's loaders with their totals, the one waited for longest first."""
    totals = {used.loader: used for used in evidence.of(LoaderUsed) if used.pid == pid}
    progress, seen = evidence.progress(pid), [s for s in evidence.of(LoaderSeen) if s.pid == pid]
    pairs = [(s, totals.get(s.loader, LoaderUsed(0, pid, s.loader))) for s in seen]
    untold_s = progress.wait_s - sum(used.wait_s for used in totals.values())  # That of the epoch under way.
    return sorted(pairs, key=lambda p: -p[1].wait_s - untold_s * (p[0].loader == progress.loader))


@dataclass
class Usage:
    """Core-seconds over a stretch of the run."""

    ticks: list[Tick]
    cpu_s: Counter[int] = field(default_factory=Counter)
    queued_s: Counter[int] = field(default_factory=Counter)
    main_cpu_s: Counter[int] = field(default_factory=Counter)
    main_queued_s: Counter[int] = field(default_factory=Counter)

    others_core_s: float = 0  # what went to programs outside the job, or to the hypervisor
    taken_core_s: float = 0  # the part of that for which the job was queueing

    def change(self, counter: Callable[[Tick], float]) -> float:
        return sum(max(0, counter(b) - counter(a)) for a, b in pairwise(self.ticks))

    @property
    def seconds(self) -> float:
        return self.change(lambda tick: tick.t)

    @property
    def idle_cores(self) -> float:
        """unstall's own sampling would not be there in a bare run, so what it takes counts as idle."""
        return (
            self.change(lambda tick: tick.idle_core_s + tick.own_cpu_s) / self.seconds if self.seconds else 0
        )


def usage(evidence: Evidence, from_t: float, to_t: float) -> Usage:
    used = Usage([tick for tick in evidence.of(Tick) if from_t <= tick.t <= to_t])
    first = {sample.pid: sample for tick in used.ticks[:1] for sample in tick.samples}
    last = {sample.pid: sample for tick in used.ticks[1:] for sample in tick.samples}
    for pid, sample in last.items():
        for name in ("cpu_s", "queued_s", "main_cpu_s", "main_queued_s"):
            getattr(used, name)[pid] = getattr(sample, name) - getattr(first.get(pid), name, 0)
    cores = len(evidence.start.machine.cores)
    for earlier, later in pairwise(used.ticks):
        spoken_for = (
            max(0, later.idle_core_s - earlier.idle_core_s)
            + max(0, later.job_cpu_s - earlier.job_cpu_s)
            + max(0, later.own_cpu_s - earlier.own_cpu_s)
        )
        others_s = max(0, cores * (later.t - earlier.t) - spoken_for)
        before = {sample.pid: sample.queued_s for sample in earlier.samples}
        used.others_core_s += others_s
        used.taken_core_s += min(others_s, sum([s.queued_s - before.get(s.pid, 0) for s in later.samples]))
    return used


def free_cores(evidence: Evidence, used: Usage) -> float:
    quota = evidence.start.machine.cpu_quota_cores
    if quota and used.seconds:
        return max(0, min(used.idle_cores, quota - sum(used.cpu_s.values()) / used.seconds))
    return used.idle_cores


def profiled(evidence: Evidence, pids: set[int], from_t: float, to_t: float) -> Iterator[tuple[Stack, float]]:
    """Sampled stacks, each with the seconds that it stands for: a burst lasts until the next.

    Samples of a remedy at work have no stack, so their time goes to none of the job's lines.
    """
    bursts = sorted(
        (p for p in evidence.of(Profile) if p.pid in pids and from_t <= p.t < to_t), key=lambda p: p.t
    )
    for burst, next_t in zip(bursts, [*(p.t for p in bursts[1:]), to_t], strict=False):
        each = (next_t - burst.t) / max(1, sum(hit.count for hit in burst.hits))
        yield from ((hit.stack, hit.count * each) for hit in burst.hits if hit.stack)


def after_loop_s(evidence: Evidence, pid: int) -> float:
    """Computing after the last step, such as a final evaluation with no loader."""
    ended = evidence.last(ScriptEnded, pid)
    used = usage(evidence, evidence.progress(pid).last_t, ended.t if ended else evidence.now)
    return (
        0
        if evidence.progress(pid).waiting_since_t
        else min(used.seconds, used.main_cpu_s[pid] + used.main_queued_s[pid])
    )


def time_split(evidence: Evidence, pid: int) -> TimeSplit:
    loop, wall, sample = evidence.progress(pid), evidence.now, evidence.latest[pid]
    waiting = loop.wait_s + (wall - loop.waiting_since_t if loop.waiting_since_t else 0)
    on_core = max(0, loop.loop_cpu_s - loop.wait_cpu_s - loop.backward_cpu_s)
    stretch = 1 + sample.main_queued_s / sample.main_cpu_s if sample.main_cpu_s else 1
    backward = loop.backward_s
    if evidence.last(Rank, pid) and not evidence.last(CudaStarted, pid):
        # DDP waits for other ranks inside backward. With a GPU, that cannot be told from its work.
        backward = min(backward, loop.backward_cpu_s * stretch)
    computing = max(0, min(on_core * stretch + backward, loop.last_t - loop.began_t - loop.wait_s))
    computing += after_loop_s(evidence, pid)
    parts = (loop.began_t, waiting, computing, max(0, wall - loop.began_t - waiting - computing))
    return TimeSplit(*(round(part, 2) for part in parts))


def steps(evidence: Evidence) -> int:
    """Loops that run one after another add up. Those that run side by side, as ranks do, are one loop."""
    loops = [evidence.progress(pid) for pid in evidence.trainers]
    loops = sorted([loop for loop in loops if loop.steps] or loops, key=lambda loop: loop.began_t)
    total = largest = 0
    until_t = -1.0
    for loop in loops:
        if loop.began_t > until_t:
            total, largest = total + largest, 0
        largest, until_t = max(largest, loop.iterations), max(until_t, loop.last_t)
    return total + largest


def environment_of(evidence: Evidence) -> dict[str, str]:
    return {name: value for event in evidence.of(Attached)[:16] for name, value in event.environment.items()}


def _root_is_in(evidence: Evidence, tick: Tick) -> bool:
    return any(sample.pid == evidence.start.pid for sample in tick.samples)


def summary(evidence: Evidence) -> Job:
    end, trainers = evidence.end, evidence.trainers
    return Job(
        exit_code=None if end is None else end.exit_code if end.exit_code >= 0 else 128 - end.exit_code,
        steps=steps(evidence),
        command=evidence.start.command,
        wall_seconds=round(evidence.now, 2),
        seconds=time_split(evidence, trainers[0]) if trainers else None,
        peak_memory_bytes=peak_bytes(evidence),
        # Once the job has ended, its own time is among that of the children that the watcher has collected.
        unstall_cpu_seconds=next(
            (tick.own_cpu_s for tick in reversed(evidence.of(Tick)) if _root_is_in(evidence, tick)), None
        ),
    )


def loop_usage(evidence: Evidence) -> Usage | None:
    """Return how the cores were used while the loop ran, if it ran for long enough to be measured."""
    loop = loop_of(evidence)
    used = loop and usage(evidence, loop.began_t, loop.last_t)
    return used if used and used.seconds else None


def main_loader(evidence: Evidence) -> LoaderSeen | None:
    """Return the loader that the training loop waited for longest."""
    return next((seen for pid in evidence.trainers[:1] for seen, _ in loaders_of(evidence, pid)), None)


class Contention(NamedTuple):
    taken_core_s: float = 0
    throttled_s: float = 0
    share: float = 0  # of the CPU time that the job asked for
    lost_s: float = 0  # by which the job took longer


def contention(evidence: Evidence, used: Usage) -> Contention:
    """Return how much of the CPU time that the job asked for was denied, by other programs or by a quota."""
    had_s, throttled_s = sum(used.cpu_s.values()), used.change(lambda tick: tick.throttled_s)
    if not had_s:
        return Contention()
    is_shared = used.others_core_s > BACKGROUND * len(evidence.start.machine.cores) * used.seconds
    taken_s = used.taken_core_s if is_shared else 0
    denied_s = max(0, taken_s, throttled_s)
    share = denied_s / (had_s + denied_s)
    # Time in which the job wanted no core at all is not slowed by having few.
    wanting_s = (
        used.main_cpu_s.total() + used.main_queued_s.total() if taken_s > throttled_s else used.seconds
    )
    return Contention(taken_s, throttled_s, share, min(min(used.seconds, wanting_s) * share, denied_s))
