"""Sets of cores or ranks, written as ranges."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby


def ranges(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """The first and last of each unbroken run."""
    numbered = enumerate(sorted(set(numbers)))
    runs = ([number for _, number in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0]))
    return tuple((run[0], run[-1]) for run in runs)
