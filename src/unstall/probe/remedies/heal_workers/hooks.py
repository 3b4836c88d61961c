"""Puts a healer into each of torch's own multi-process iterators, as it is built."""

from __future__ import annotations

import functools
import os
import sys
import threading
from multiprocessing.process import BaseProcess
from multiprocessing.util import is_exiting
from typing import Any

from ... import channel, wire
from ...introspect.frames import site
from ...patching import around, replace
from .. import names, scope, worker_hooks
from ..scope import stand_down
from . import worker
from .healer import Healer
from .result_reader import PinFeed
from .worker import Board

_SHARED = ("index_queue", "data_queue", "done_event")


def _drop_if_ended(args: tuple[Any, ...], _kwargs: Any) -> None:
    """torch builds a new iterator for a loader that has none. With the old one the epoch would fail."""
    loader = args[0]
    iterator = getattr(loader, "_iterator", None)
    if iterator is None or type(getattr(iterator, "_data_queue", None)) is Healer:
        return
    if ended := sum(not worker.is_alive() for worker in getattr(iterator, "_workers", ())):
        loader._iterator = None
        channel.emit(wire.WorkersRenewed, ended=ended, site=site())


class _Building(threading.local):
    """What is known of the iterator that this thread is building, and whether it can be healed."""

    board: Board | None = None  # None if it cannot
    is_map = False
    arguments: worker_hooks.Arguments | None = None
    feed: PinFeed | None = None


_building = _Building()


def _obstacle(iterator: Any, loader: Any, stock: type) -> str:
    if type(iterator) is not stock:
        return f"{type(iterator).__name__} is not torch's own iterator, so its workers are not looked after."
    if not worker_hooks.will_have_probe(worker_hooks.start_method(loader)):
        return "unstall's files have been removed, so workers that are not forked run without it."
    return ""


def _process_starts(args: tuple[Any, ...], _kwargs: Any) -> None:
    """A process forgets its arguments once it has started, and a successor needs them."""
    if _building.board and (arguments := worker_hooks.arguments_of(args[0])):
        _building.arguments = {**arguments, **dict.fromkeys(_SHARED)}


def _before_reset(args: tuple[Any, ...], _kwargs: Any) -> None:
    iterator, loader = args[:2]
    if type(iterator._data_queue) is Healer:
        iterator._data_queue.new_epoch()
    elif (board := _building.board) and _building.arguments:
        _building.board = None  # The job's sampler runs next, and may have a loader of its own.
        Healer(iterator, loader, _building.arguments, board, _building.feed)


def _before_shutdown(args: tuple[Any, ...], _kwargs: Any) -> None:
    if sys.is_finalizing() or is_exiting():  # multiprocessing has ended the workers itself.
        return
    healer = getattr(args[0], "_data_queue", None)
    if type(healer) is Healer and healer.pid == os.getpid() and not args[0]._shutdown:
        healer.before_shutdown(args[0])


def _built(_token: object, _outcome: object) -> None:
    vars(_building).clear()


def install(torch: Any) -> None:
    data = torch.utils.data
    stock, signals = data.dataloader._MultiProcessingDataLoaderIter, data._utils.signal_handling
    pin_loop, set_pids = data._utils.pin_memory._pin_memory_loop, signals._set_worker_pids

    def before_init(args: tuple[Any, ...], _kwargs: Any) -> None:
        iterator, loader = args[:2]
        _building.is_map = not isinstance(loader.dataset, data.IterableDataset)
        if obstacle := _obstacle(iterator, loader, stock):
            stand_down(names.HEAL_WORKERS, obstacle)
            return
        try:  # Now, while torch's iterator is still untouched.
            _building.board = Board(loader.num_workers)
        except OSError as error:
            stand_down(names.HEAL_WORKERS, f"It could not open a file for its counters: {error.strerror}.")

    def thread_starts(args: tuple[Any, ...], _kwargs: Any) -> None:
        thread = args[0]
        if _building.board and _building.is_map and thread._target is pin_loop:
            _building.feed = PinFeed()
            thread._args = (_building.feed, *thread._args[1:])

    @functools.wraps(set_pids)
    def watch_pids(key: int, pids: tuple[int, ...]) -> None:
        """torch's SIGCHLD handler raises in the job, wherever it is, when one of these dies."""
        set_pids(key, () if _building.is_map and _building.board and _building.arguments else pids)

    worker_hooks.install(torch)
    around(data.DataLoader, "__iter__", scope.only(names.HEAL_WORKERS, _drop_if_ended))
    around(stock, "_reset", _before_reset)
    around(stock, "_shutdown_workers", _before_shutdown)
    around(stock, "__init__", scope.only(names.HEAL_WORKERS, before_init), _built, _built)
    around(BaseProcess, "start", _process_starts)
    around(threading.Thread, "start", thread_starts)
    replace(signals, "_set_worker_pids", watch_pids)
    worker_hooks.at_start.append(worker.attach)
