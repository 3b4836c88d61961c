"""The worker's side: shows what it is loading, saves its random state, and takes up a lost worker's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from ... import fetches
from ...patching import safely
from .. import workers
from . import board
from .randomness import Generators

# Saving the state takes about 0.1 ms, so it is not done for every batch: a successor first makes the
# batches since then again, and throws them away.
SAVE_EVERY_S = 0.05
FIND_EVERY_S = 30

Order = tuple[int, Any]  # a batch's number and its indices


class Briefing(NamedTuple):
    """The first message to each worker."""

    board_path: str
    state: bytes = b""
    first: Order | None = None  # Loading it makes a dataset create what it creates on first use.
    repeats: tuple[Order, ...] = ()


class Leave:
    """The message that wakes an idle worker when its pool is being replaced."""


class Stamped(int):
    """A batch's number, with the worker's random state after making it. It passes through torch unseen."""

    state = b""


class _Worker:
    """Stands in for both of the worker loop's queues."""

    def __init__(self, arguments: workers.Arguments) -> None:
        self._orders, self._results = arguments["index_queue"], arguments["data_queue"]
        self._dataset, self._collate_fn = arguments["dataset"], arguments["collate_fn"]
        self._row = board.FIELDS * arguments["worker_id"]
        self._counters: memoryview | None = None
        self._generators: Generators | None = None
        self._catching_up: Iterator[Order] = iter(())
        self._is_repeat = False
        self._save_t = self._find_t = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def _found(self) -> Generators:
        self._generators = Generators(self._dataset, self._collate_fn)
        self._find_t = monotonic() + FIND_EVERY_S
        return self._generators

    def _catch_up(self, briefing: Briefing) -> Iterator[Order]:
        if briefing.state:
            generators = safely(self._found)
            if generators and briefing.first and not generators.can_restore(briefing.state):
                yield briefing.first
                generators = safely(self._found)
            if generators:
                safely(generators.restore, briefing.state)
        yield from briefing.repeats

    def _brief(self, briefing: Briefing) -> None:
        self._catching_up = self._catch_up(briefing)
        with contextlib.suppress(OSError):  # Its parent has gone, or has finished with the loader.
            self._counters = counters = board.open_counters(briefing.board_path)
            place = self._row + board.PLACE

            def before_sample(at: int) -> None:
                if counters[place - board.PLACE + board.BATCH]:
                    counters[place] = at + 1

            fetches.before_sample.append(before_sample)

    def _show(self, batch: int) -> None:
        if self._counters is not None:
            self._counters[self._row + board.PLACE] = 0
            self._counters[self._row + board.BATCH] = batch + 1

    def get(self, timeout: float) -> Any:
        self._show(-1)
        order: Any = next(self._catching_up, None)
        self._is_repeat = order is not None
        if order is None:
            order = self._orders.get(timeout=timeout)
        if type(order) is Briefing:
            self._brief(order)
            return self.get(timeout)
        if order is Leave or (self._counters is not None and self._counters[-1]):
            self._results.cancel_join_thread()
            raise SystemExit
        if type(order) is tuple:
            self._show(order[0])
        return order

    def _stamped(self, number: int) -> Stamped:
        generators = self._generators if self._generators and monotonic() < self._find_t else self._found()
        began, stamped = monotonic(), Stamped(number)
        stamped.state = generators.save()
        self._save_t = began + max(SAVE_EVERY_S, 200 * (monotonic() - began))
        return stamped

    def put(self, result: tuple[Any, Any]) -> None:
        if self._is_repeat:
            return
        number, batch = result
        if type(number) is int and self._counters is not None:
            self._save_t = self._save_t or monotonic() + SAVE_EVERY_S
            if monotonic() >= self._save_t:
                result = safely(self._stamped, number) or number, batch
        self._results.put(result)


def attach(arguments: workers.Arguments) -> None:
    arguments["index_queue"] = arguments["data_queue"] = _Worker(arguments)
