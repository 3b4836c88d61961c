"""Picks the next value to try, from the memory that the earlier ones took.

Peak memory is the highest of several curves, one for each phase of a step. The optimizer's is flat and
hides the others at small values, so a line through two peaks can point far past the real limit. The first
forward and backward pass comes before that phase, and before the heap has fragments, so its peak is used
to see behind both. What a step holds as its backward pass begins sees behind a peak at start-up too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

CLOSE_ENOUGH = 0.015  # a larger value is not worth a trial unless it is larger by this share
NOISE = 0.005  # of the limit: a smaller difference between two peaks tells nothing
BLIND_GROWTH = 8
GUIDED_GROWTH = 64
STEEPEST = 3.6  # A backward pass seldom needs more than this many times what it began with.
NEAR_MISS = 0.05  # this share below a value that ran but was too large, a line is as good as a trial
BORROWED_DRIFT = 0.02  # of the limit: the most that another trial's drift may add to a value's own
COARSEST = 0.06  # However much the peaks wander, a larger value is worth a trial if larger by this share.
FAR = 1.6  # a limit that seems this many times further on is approached in two moves
BACK_OFF = (0.97, 0.93, 0.85, 0.7, 0.5)  # of the winner, each time that it fails a longer run


@dataclass(frozen=True)
class Reading:
    """The memory of a trial that ran to its end. Only the peak is always known."""

    peak_bytes: int
    held_bytes: int = 0
    freed_bytes: int = 0
    below_peak_bytes: int = 0  # how far the start of the backward pass lay below `steady_bytes`
    drift_bytes: int = 0  # what later passes added: on a CPU, mostly fragments of malloc's
    covered_bytes: int = 0  # how far the optimizer's phase lay above the first pass

    @property
    def steady_bytes(self) -> int:
        """The peak of a forward and backward pass. The rest comes and goes, so slopes are taken without."""
        return self.peak_bytes - self.drift_bytes - self.covered_bytes


class _Axis:
    """Straightens memory that grows faster than the value, as attention does with length."""

    def __init__(self, curve: list[tuple[int, int]], noise: float) -> None:
        self._bend = 0.0
        if len(curve) == 3:
            (a, at_a), (b, at_b), (c, at_c) = curve
            first, second = max(at_b - at_a, noise) / (b - a), (at_c - at_b) / (c - b)
            square = (second - first) / (c - a)
            if square > 0:
                self._bend = square / max(first - square * (a + b), square)

    def position(self, value: float) -> float:
        return value + self._bend * value * value

    def value(self, position: float) -> float:
        return 2 * position / (1 + math.sqrt(1 + 4 * self._bend * max(0, position)))


def _is_straight(curve: list[tuple[float, int]], noise: float) -> bool:
    """Whether the middle of three points lies on the rising part, so that the last slope is the real one."""
    if len(curve) < 3:
        return False
    (a, at_a), (b, at_b), (c, at_c) = curve
    return (at_b - at_a + noise / 4) / (b - a) >= 0.8 * (at_c - at_b) / (c - b) and at_b > at_a


class Search:
    """Ask `next_value`, try it, and tell `add`, until `next_value` is None.

    `first` is a guess to start from, and `floor_bytes` what the job takes at a negligible value.
    """

    def __init__(self, low: int, high: int, first: int | None = None, floor_bytes: int = 0) -> None:
        self.low, self.high = low, high
        # Not 1 unless it must be: batch normalisation refuses a batch of one.
        self._first = min(high, max(low, first or 2))
        self._floor = {0: Reading(floor_bytes)} if floor_bytes else {}
        self._tried: dict[int, Reading | None] = {}

    def add(self, value: int, reading: Reading | None) -> None:
        """None means that it did not get through."""
        self._tried[value] = reading

    def best(self, limit: float) -> int | None:
        return max((v for v, r in self._tried.items() if r and r.peak_bytes <= limit), default=None)

    def next_value(self, limit: float, *, will_confirm: bool = False) -> int | None:
        """With `will_confirm`, the caller goes on to try `answer`, so that may be left untried."""
        best = self.best(limit)
        if best is None:
            return self._retreat() if self._tried else self._first
        too_large = self._next_tried(best)
        ceiling = self.high if too_large is None else too_large - 1
        worth_trying = max(best + 1, best * (1 + (self._resolution(best) if too_large else CLOSE_ENOUGH)))
        if ceiling == best or (too_large and ceiling < worth_trying):
            return None
        guess = self._between(best, too_large, limit) or self._beyond(best, limit)
        if guess < min(ceiling, worth_trying) or (will_confirm and self._near_miss(best, limit)):
            return None
        if too_large and guess >= too_large:  # The curve promised room that is not there.
            guess = max(best + 1, best * (too_large / best) ** (0.4 if too_large > 3 * best else 0.55))
            if sum(value > best for value in self._tried) == 1:
                guess = max(guess, too_large / 2)  # It is seldom out by more than that.
        return int(min(guess, ceiling))

    def answer(self, limit: float) -> int | None:
        """The value to confirm. Just under one that only just missed, it needs no trial of its own."""
        best = self.best(limit)
        return best and (self._near_miss(best, limit) or best)

    def _next_tried(self, best: int) -> int | None:
        return min((value for value in self._tried if value > best), default=None)

    def _near_miss(self, best: int, limit: float) -> int | None:
        too_large = self._next_tried(best)
        guess = self._between(best, too_large, limit)
        return int(guess) if too_large and guess and guess > (1 - NEAR_MISS) * too_large else None

    def _resolution(self, best: int) -> float:
        """Of two values whose peaks differ by less than the peaks wander, which one fits is luck."""
        readings = {value: r for value, r in self._tried.items() if r and value <= best}
        first = min(readings)
        rise = readings[best].steady_bytes - readings[first].steady_bytes
        if rise <= 0:
            return CLOSE_ENOUGH
        wander = 2 * max(r.drift_bytes for r in readings.values())
        return min(COARSEST, max(CLOSE_ENOUGH, wander / rise * (best - first) / best))

    def _retreat(self) -> int | None:
        smallest = min(self._tried)
        if smallest == self.low:
            return None
        share = (0.95 if self._tried[smallest] else 0.7) ** (len(self._tried) ** 2)
        return max(self.low, int(smallest * share))

    def _between(self, best: int, too_large: int | None, limit: float) -> float | None:
        below, above = self._tried[best], self._tried.get(too_large or 0)
        if not (too_large and below and above):
            return None
        room = limit * (1 - NOISE / 2) - below.peak_bytes
        return best + (too_large - best) * max(0, room) / (above.peak_bytes - below.peak_bytes)

    def _spaced(self, best: int) -> list[tuple[int, Reading]]:
        """Up to three readings, ending with the best, far enough apart to give slopes."""
        chosen: list[tuple[int, Reading]] = []
        for value, reading in sorted({**self._floor, **self._tried}.items(), reverse=True):
            if reading and value <= (0.85 * chosen[0][0] if chosen else best):
                chosen.insert(0, (value, reading))
        return chosen[-3:]

    def _second(self, value: int, reading: Reading, limit: float) -> float:
        guess = min(value * BLIND_GROWTH, max(2 * value, math.sqrt(value * self.high)))
        if reading.freed_bytes > 0:
            guess = min(guess, value * (1 + (limit - reading.peak_bytes) / reading.freed_bytes / 3))
        return max(value + 1, guess)

    def _beyond(self, best: int, limit: float) -> float:
        points, noise = self._spaced(best), NOISE * limit
        top = points[-1][1]
        if len(points) == 1:
            return self._second(best, top, limit)
        before, under = points[-2]
        guided = 0 < under.held_bytes < top.held_bytes - noise / 50
        if guided:
            axis = _Axis([(value, r.held_bytes) for value, r in points if r.held_bytes], 0)
        else:
            axis = _Axis([(value, r.steady_bytes) for value, r in points], noise)
        here, run = axis.position(best), axis.position(best) - axis.position(before)
        # This trial may have been lucky, so expect as much drift as any of its neighbours had.
        nearby = max(r.drift_bytes for value, r in self._tried.items() if r and value >= 0.4 * best)
        drift = min(nearby, top.drift_bytes + BORROWED_DRIFT * limit)
        room = limit - noise / 2 - top.steady_bytes - drift
        # Growth never slows for long. It seems to where tensors get too large for malloc's heap.
        rise = run * max(
            (top.steady_bytes - r.steady_bytes) / (here - axis.position(v)) for v, r in points[:-1]
        )
        reach, likely = room * run / max(rise, noise), 0.0
        # What lies above the first pass may grow with the value too, as a second model's pass does.
        spare, climb = limit - noise / 2 - top.peak_bytes, top.peak_bytes - under.peak_bytes
        furthest = axis.value(here + max(0, spare) * run / climb) if climb > noise else math.inf
        if guided:
            slope = (top.held_bytes - under.held_bytes) / run
            # A line from the job's fixed memory through this peak is at least as steep as the real curve.
            safe = room / (slope + max(0, top.below_peak_bytes) / here)
            if rise < max(noise, STEEPEST * slope * run):
                at_most = here + (room + drift + top.below_peak_bytes) / slope
                likely = min(axis.value(at_most / STEEPEST), best * GUIDED_GROWTH)
            if rise < max(noise, 0.9 * slope * run):  # The peak is still in a flat phase.
                return min(furthest, max(likely, min(axis.value(here + safe), best * GUIDED_GROWTH)))
            curve = [(axis.position(value), r.steady_bytes) for value, r in points]
            if reach > here or not _is_straight(curve, noise):  # Noise on a flat phase can look straight.
                reach = min(reach, safe)
        guess = min(furthest, axis.value(here + max(0, reach)))
        if guess > FAR * best:
            growth = GUIDED_GROWTH if rise > 4 * noise else 2 * BLIND_GROWTH
            guess = min(best + 0.75 * (guess - best), best * growth)
        return max(guess, min(likely, furthest))
