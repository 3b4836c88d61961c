"""How each process's memory moved, in RAM or on a GPU, and whether its floor keeps rising."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.gpu import GpuMemory
from ...evidence.run import Evidence
from ...evidence.samples import Profile, Sample, Tick
from ..phrases import blame
from . import timeline

WARM_STEPS = 3  # By now gradients and optimizer state exist.
FEWEST_POINTS, FEWEST_STEPS = 4, 8  # With fewer, the quarters of a loop cannot be compared.
WEAKEST_QUARTER = 0.4  # of the usual rise. An allocator that is warming up rises less and less.
ONSET = 0.03  # of all the growth. Until the floor has risen by this much, it counts as level.
SHORTEST_LATE_S = 10  # A rise that begins late and has lasted less may be a new stage that is warming up.
LONGEST_REST = 1 / 8  # of the loop. Memory that has been level for longer has stopped growing.


class Point(NamedTuple):
    t: float
    step: int
    work: int  # every batch, whether or not it was trained on
    held: int
    shared: int = 0
    missed: int = 0  # how far above `held` the process went since the tick before
    files: int = 0  # pages of mapped files, which the kernel takes back when it needs them


class Rise(NamedTuple):
    grown: float
    steps: int
    per_second: float


def series_of(evidence: Evidence) -> dict[int, list[Point]]:
    """Return each looping process's own memory, from its first completed step on."""
    series: dict[int, list[Point]] = {}
    latest: dict[int, Sample] = {}
    until_t = {pid: math.inf if evidence.failed else evidence.progress(pid).last_t for pid in evidence.latest}
    for tick in evidence.of(Tick):
        for sample in tick.samples:
            pid, loop = sample.pid, sample.progress
            missed, latest[pid] = timeline.missed_bytes(latest.get(pid), sample), sample
            if loop and (step := loop.iterations or loop.fetches):
                points = series.setdefault(pid, [])
                if tick.t <= until_t.get(pid, 0):
                    held, shared = sample.anon_bytes, sample.shmem_bytes
                    files = max(0, sample.rss_bytes - held - shared)
                    points.append(Point(tick.t, step, loop.beats, held, shared, missed, files))
    return series


def gpu_series(evidence: Evidence) -> list[list[GpuMemory]]:
    """Return the readings of each process on each of its GPUs."""
    series: dict[tuple[int, int], list[GpuMemory]] = {}
    for reading in evidence.of(GpuMemory):
        series.setdefault((reading.pid, reading.device), []).append(reading)
    return list(series.values())


def gpu_points(readings: list[GpuMemory]) -> list[Point]:
    return [Point(r.t, r.step, r.work, r.low_bytes) for r in readings if r.step >= WARM_STEPS]


def _at_share(points: list[Point], values: Sequence[float], share: float) -> float:
    """Return the value that was reached when this share of the loop's work had been done."""
    work = points[0].work + share * (points[-1].work - points[0].work)
    after = max(1, bisect_left([point.work for point in points], work))
    span = max(1, points[after].work - points[after - 1].work)
    return values[after - 1] + (values[after] - values[after - 1]) * (work - points[after - 1].work) / span


def _has_levelled_off(points: list[Point], floors: list[float]) -> bool:
    """What grows once an epoch rests for an epoch each time, so the last rest must be the longest too."""
    low, span = _at_share(points, floors, 1 / 4), points[-1].work - points[0].work
    marks = [points[bisect_left(floors, low + (floors[-1] - low) * k / 20)].work for k in range(1, 20)]
    longest = max(later - earlier for earlier, later in pairwise(marks))
    return points[-1].work - marks[-1] > max(LONGEST_REST * span, 1.2 * longest)


def rising_floor(points: list[Point], levels: Sequence[float] = ()) -> Rise | None:
    """A leak raises the floor in every quarter of the loop, or of the time since it began, and still does.

    `levels` has a figure for each point, where that is not the memory that it holds.
    """
    if len(points) < FEWEST_POINTS:
        return None
    floors = list(accumulate(reversed(levels or [point.held for point in points]), min))[::-1]
    warm = _at_share(points, floors, LONGEST_REST)
    onset = max(0, bisect_left(floors, warm + ONSET * (floors[-1] - warm)) - 1)
    late = points[onset:]
    is_late = points[onset].work - points[0].work > 2 * LONGEST_REST * (points[-1].work - points[0].work)
    still_trains = late[-1].step - late[len(late) // 2].step >= FEWEST_STEPS
    if is_late and still_trains and late[-1].t - late[0].t > SHORTEST_LATE_S:
        return _steady_rise(late, floors[onset:]) or _steady_rise(points, floors)
    return _steady_rise(points, floors)


def _steady_rise(points: list[Point], floors: list[float]) -> Rise | None:
    if len(points) < FEWEST_POINTS or points[-1].step - points[0].step < FEWEST_STEPS:
        return None
    rises = [b - a for a, b in pairwise(_at_share(points, floors, k / 4) for k in range(5))]
    typical = median(rises)
    if typical <= 0 or min(rises[1:]) < WEAKEST_QUARTER * typical or _has_levelled_off(points, floors):
        return None
    rises = [min(rise, 2 * typical) for rise in rises]  # One jump is a spike or a warm-up.
    second_half_s = points[-1].t - _at_share(points, [point.t for point in points], 1 / 2)
    return Rise(sum(rises), points[-1].step - points[0].step, sum(rises[2:]) / max(0.1, second_half_s))


def hottest_line(evidence: Evidence, pid: int) -> Stack:
    bursts = (burst for burst in evidence.of(Profile)[-20:] if burst.t >= evidence.progress(pid).began_t)
    hits = [hit for burst in bursts if burst.pid == pid for hit in burst.hits]
    return blame(max(hits, key=lambda hit: hit.count).stack) if hits else ()
