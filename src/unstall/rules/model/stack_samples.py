"""Turns bursts of stack samples into seconds, for the loop and for the helpers that it waits for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.run import Evidence
from ...evidence.samples import Profile
from ..phrases import library_part
from .known_frames import marks_of

_STARTERS = ("/multiprocessing/process.py", "/threading.py")
FEWEST_SAMPLES = 8  # of a producer at work, before a wait is put down to its lines


class Sampled(NamedTuple):
    stack: Stack
    count_s: float  # what one sample stands for
    samples: float

    @property
    def seconds(self) -> float:
        return self.count_s * self.samples


def _counts(burst: Profile, from_t: float, to_t: float) -> Iterator[tuple[Stack, float]]:
    """Older recordings lack the order of a burst's samples, which are then taken to be evenly mixed."""
    length_s = max(burst.seconds, 1e-3)
    first, last = (min(1, max(0, (t - burst.t) / length_s)) for t in (from_t, to_t))
    if burst.order:
        within = Counter(burst.order[round(first * len(burst.order)) : round(last * len(burst.order))])
        yield from ((hit.stack, within[n]) for n, hit in enumerate(burst.hits) if n in within)
    elif last > first:
        yield from ((hit.stack, hit.count * (last - first)) for hit in burst.hits)


def between(bursts: Sequence[Profile], from_t: float, to_t: float) -> Iterator[Sampled]:
    """Yield one process's samples in a stretch of time. A burst also stands for the gap after it."""
    for burst, next_t in zip(bursts, [*(each.t for each in bursts[1:]), to_t], strict=False):
        if burst.t < to_t and from_t < burst.t + burst.seconds:
            gap_s = max(0, min(next_t, to_t) - burst.t - burst.seconds)
            inside_s = min(to_t, burst.t + burst.seconds) - max(from_t, burst.t)
            counts = list(_counts(burst, from_t, to_t))
            count_s = (inside_s + gap_s) / max(1e-9, sum(count for _, count in counts))
            yield from (Sampled(stack, count_s, count) for stack, count in counts)


def _own_work(stack: Stack) -> Stack:
    """Return a stack without the frames that started its thread or process, or nothing if it was idle."""
    is_waiting = stack[:1] and stack[0].file.endswith(("/threading.py", "/multiprocessing/queues.py"))
    own = tuple(takewhile(lambda frame: not frame.file.endswith(_STARTERS), stack))
    return () if is_waiting or "queue" in marks_of(library_part(own)) else own


def work_of(evidence: Evidence, pid: int, from_t: float, to_t: float, of_loaders: bool) -> dict[Stack, float]:
    """Return each stack's share of the work done for a loop, by its loaders' workers or by all else."""
    counts: Counter[Stack] = Counter()
    trainers = set(evidence.trainers)
    for burst in evidence.of(Profile):
        if burst.t < to_t and from_t < burst.t + burst.seconds:
            hits = burst.threads if burst.pid == pid else () if burst.pid in trainers else burst.hits
            for hit in hits:
                own = _own_work(hit.stack)
                if own and ("loader" in marks_of(own)) == of_loaders:
                    counts[own] += hit.count
    total = counts.total()
    return {stack: count / total for stack, count in counts.items()} if total >= FEWEST_SAMPLES else {}
