"""`unstall.largest_fit`: the search of `unstall tune`, inside a notebook or program."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable

from ..errors import UserError
from ..probe.linux import fields
from ..sources import machine
from .arguments import SMALLEST_BUDGET_BYTES, BadArgument, parse_size
from .budget import RAM_LEFT_FREE, Budget, amount
from .in_process_trial import Attempts, release
from .search import BACK_OFF, Reading, Search

CONFIRM_CALLS = 3


class NothingFits(UserError, MemoryError):
    """Even the lowest value needs more than the budget."""


def _bounds(low: int, high: int) -> tuple[int, int]:
    try:
        low, high = operator.index(low), operator.index(high)
    except TypeError:
        raise BadArgument(f"low and high must be whole numbers, not {low!r} and {high!r}") from None
    if not 1 <= low <= high:
        raise BadArgument(f"low must be at least 1 and no more than high, but they are {low} and {high}")
    return low, high


def _bytes(memory: float | str | None) -> int | None:
    if isinstance(memory, str):
        return parse_size(memory)
    if memory is None:
        return None
    if not isinstance(memory, (int, float)) or not SMALLEST_BUDGET_BYTES <= memory < 1e18:
        raise BadArgument(f'memory must be a size such as "4GB" or a number of bytes, not {memory!r}')
    return int(memory)


class _Fitter:
    def __init__(self, attempts: Attempts, low: int, quiet: bool) -> None:
        self._attempts, self._low, self._quiet = attempts, low, quiet
        self._last: tuple[Reading, bool] | None = None

    def _try(self, value: int, calls: int) -> Reading | None:
        past_budget = self._last is None or value == self._low
        reading, finished = self._attempts.measure(value, calls, past_budget)
        if finished and self._last is None:  # An optimizer makes its state in the very first call.
            reading, finished = self._attempts.measure(value, calls, past_budget)
        self._last = reading, finished
        if not self._quiet:
            verdict = f"takes {amount(reading.peak_bytes)}" if finished else "is too large"
            again = f" over {calls} calls" if calls == CONFIRM_CALLS else ""
            print(f"unstall: {value} {verdict}{again}", file=sys.stderr)
        return reading if finished else None

    def find(self, search: Search) -> int:
        attempts = self._attempts
        while (value := search.next_value(attempts.budget.aim_bytes, will_confirm=True)) is not None:
            search.add(value, self._try(value, 1))
        best = search.answer(attempts.budget.aim_bytes)
        for share in (*BACK_OFF, 0, 0) if best else ():
            assert best is not None
            reading = self._try(best, CONFIRM_CALLS)
            if reading and reading.peak_bytes <= attempts.budget.confirm_bytes:
                return best
            if best == self._low:
                break
            best = max(self._low, int(best * share))
        needs, finished = self._last or (Reading(0), False)
        need = f"needs {'' if finished else 'more than '}{amount(needs.peak_bytes)}"
        if not finished and needs.peak_bytes < attempts.budget.aim_bytes:  # An allocation was refused.
            need = "ran out of memory before its need could be measured"
        raise NothingFits(
            f"nothing in this range fits: {self._low} {need},"
            f" and the budget is {attempts.budget.describe()}, less {attempts.budget.margin * 100:g}%"
        )


def largest_fit(
    step: Callable[[int], object],
    low: int,
    high: int,
    memory: float | str | None = None,
    *,
    margin: float | None = None,
    quiet: bool = False,
) -> int:
    """Return the largest value from `low` to `high` for which `step(value)` fits in memory.

    `step` runs one whole training step, and is really called, so it changes the weights. `memory` is a
    size such as "4GB" or a number of bytes, for the whole process; the default is what is free. It is GPU
    memory if the step uses a GPU. `margin` is the percentage of it to leave free: 1, or 5 on a GPU.

    Raises MemoryError if even `low` does not fit. An error that is not about memory is passed on.
    """
    if not callable(step):
        raise BadArgument(f"step must be a function that takes the value to try, not {type(step).__name__}")
    if margin is not None and not (isinstance(margin, (int, float)) and 0 <= margin <= 90):
        raise BadArgument(f"margin must be a percentage from 0 to 90, not {margin!r}")
    low, high = _bounds(low, high)
    asked = _bytes(memory)
    release()
    room = machine.available_bytes(machine.Cgroups())
    budget = Budget(asked, room + fields("/proc/self/status").get("VmRSS", 0), margin and margin / 100)
    try:
        attempts = Attempts(step, budget, int(room * (1 - RAM_LEFT_FREE / 2)))
        return _Fitter(attempts, low, quiet).find(Search(low, high))
    finally:
        release()
