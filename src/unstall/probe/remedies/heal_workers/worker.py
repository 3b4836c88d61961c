"""The worker's side: shows what it is loading, saves its random state, and takes up a lost worker's."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import struct
import weakref
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ...hooks import fetches
from ...patching import safely, wrapped
from .. import worker_hooks
from ..packed.segment import open_anonymous_file
from .catch_up import CatchUp, History, Order
from .stamps import Stamper

# For each worker: the number of the batch that it is making, the sample's place in it, and how many
# delivered batches it has made again.
BATCH, PLACE, REPEATS = range(3)
FIELDS = 3
LEAVE = -1  # The last counter tells them all to leave.
NONE = -1
EARLY = -2  # in place of the number of a batch from before the random state was saved


class Board:
    """The parent's side of a few counters that its workers write, and that outlast their deaths."""

    def __init__(self, workers: int) -> None:
        self._fd = open_anonymous_file()
        weakref.finalize(self, os.close, self._fd).atexit = False
        os.write(self._fd, struct.pack("q", NONE) * FIELDS * workers + bytes(8))
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        # It is mapped, as the watcher would take a read of the file for progress.
        self._counters = memoryview(mmap.mmap(self._fd, 0)).cast("q")

    def batch_and_place(self, worker: int) -> tuple[int, int]:
        return self._counters[FIELDS * worker + BATCH], self._counters[FIELDS * worker + PLACE]

    def repeats(self) -> list[int]:
        return self._counters[REPEATS::FIELDS].tolist()

    def tell_all_to_leave(self) -> None:
        self._counters[LEAVE] = 1


def open_counters(path: str) -> memoryview:
    fd = os.open(path, os.O_RDWR)
    try:
        return memoryview(mmap.mmap(fd, 0)).cast("q")
    finally:
        os.close(fd)


class Briefing(NamedTuple):
    """The first message to each worker."""

    board_path: str
    can_repeat: bool
    history: History | None  # that of the worker whose place it takes


class Leave:
    """The message that wakes an idle worker when its pool is being replaced."""


def _keep_one_poller(queue: Any) -> None:
    """`Queue.get` builds a selector each time that it waits, which costs more than all that healing adds."""
    ready = select.poll()
    ready.register(queue._reader, select.POLLIN)
    queue._poll = lambda timeout=0: ready.poll(max(0, 1000 * timeout))


class _Worker:
    """Stands in for both of the worker loop's queues."""

    def __init__(self, arguments: worker_hooks.Arguments) -> None:
        self._orders, self._results = arguments["index_queue"], arguments["data_queue"]
        self._dataset, self._collate_fn = arguments["dataset"], arguments["collate_fn"]
        row = FIELDS * arguments["worker_id"]
        self._batch, self._place, self._repeats = row + BATCH, row + PLACE, row + REPEATS
        # Its own, unless a healer sends a board.
        self._counters = memoryview(bytearray(8 * (row + FIELDS + 1))).cast("q")
        self._stamper: Stamper | None = None
        self._catch_up: CatchUp | None = None
        self._old_orders: Iterator[Order] = iter(())
        self._began_t = self._loading_s = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def _brief(self, briefing: Briefing) -> None:
        safely(_keep_one_poller, self._orders)
        if briefing.can_repeat:
            self._stamper = Stamper(self._dataset, self._collate_fn)
            if briefing.history is not None:
                self._catch_up = CatchUp(briefing.history, self._stamper.find_generators)
                self._old_orders = self._catch_up.orders()
        with contextlib.suppress(OSError):  # Its parent has gone, or has finished with the loader.
            self._counters = open_counters(briefing.board_path)
            fetches.before_sample.append(partial(self._counters.__setitem__, self._place))

    def before_collating(self, _args: Any, _kwargs: Any) -> None:
        """The last sample is not to blame for a crash from here on."""
        self._counters[self._place] = NONE

    def get(self, timeout: float) -> Any:
        counters = self._counters
        counters[self._batch] = counters[self._place] = NONE
        order: Any = self._catch_up and next(self._old_orders, None)
        if order is None:
            self._catch_up = None
            order = self._orders.get(timeout=timeout)
        if order is Leave or counters[LEAVE]:
            self._results.cancel_join_thread()
            raise SystemExit
        if type(order) is tuple:
            counters[self._batch] = EARLY if self._catch_up and self._catch_up.is_before_state else order[0]
            self._began_t = monotonic()
        elif type(order) is Briefing:
            self._brief(order)
            return self.get(timeout)
        return order

    def put(self, result: tuple[Any, Any]) -> None:
        number, batch = result
        if self._stamper is not None and type(number) is int:
            now = monotonic()
            self._loading_s += now - self._began_t
            if self._catch_up is not None:
                self._catch_up.made(batch)
                self._counters[self._repeats] += 1
                return
            result = self._stamper.stamp(number, batch, now, self._loading_s), batch
        self._results.put(result)


def attach(arguments: worker_hooks.Arguments) -> None:
    worker = _Worker(arguments)
    # Through a partial, since wrapping reads attributes, and this may be any object of the job's.
    arguments["collate_fn"] = wrapped(partial(arguments["collate_fn"]), worker.before_collating, None, None)
    arguments["index_queue"] = arguments["data_queue"] = worker
