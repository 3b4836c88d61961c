"""restore-cores: gives workers back the cores that the job started with, if its own code took them away."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import channel, linux, wire
from . import names, scope, worker_hooks

QUEUED_S = 0.1  # less than this is chance

_workers = 0


def _set_mask(thread: int, cores: Any) -> None:
    """Through posix, since the probe takes each call through os for the job's own."""
    import posix

    posix.sched_setaffinity(thread, cores)


def _is_cramped(count: int) -> bool:
    """A mask with a core for each worker and for the loop is a choice, such as one NUMA node."""
    mask = os.sched_getaffinity(0)
    return len(mask) <= count and mask < linux.given_cores


def _widen(by_init: bool) -> None:
    had = len(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            _set_mask(int(thread), linux.given_cores)
    channel.emit(wire.CoresRestored, had=had, has=len(os.sched_getaffinity(0)), in_worker=by_init)


@contextmanager
def _lend_cores(arguments: worker_hooks.Arguments, method: str) -> Iterator[None]:
    """Spawned workers import everything before they can widen their mask, so they start with a wide one."""
    mask = os.sched_getaffinity(0)
    if method != "spawn" or not _is_cramped(arguments["num_workers"]):
        yield
        return
    _set_mask(0, linux.given_cores)
    try:
        channel.emit(wire.CoresRestored, had=len(mask), has=len(os.sched_getaffinity(0)))
        yield
    finally:
        _set_mask(0, mask)


def _at_start(arguments: worker_hooks.Arguments) -> None:
    global _workers
    _workers = arguments["num_workers"]
    if _is_cramped(_workers):
        _widen(by_init=False)


def _after_batch(_count: int) -> None:
    """A worker that pins itself may mean to. It is only overruled once it is seen to queue for its core."""
    if _is_cramped(_workers - 1):
        ran_s, queued_s = linux.ran_and_queued_s()
        if queued_s > max(QUEUED_S, ran_s / 2):
            _widen(by_init=True)


def install(torch: Any) -> None:
    worker_hooks.install(torch)
    worker_hooks.while_starting.append(scope.only(names.RESTORE_CORES, _lend_cores))
    worker_hooks.at_start.append(scope.only(names.RESTORE_CORES, _at_start))
    worker_hooks.after_batch.append(scope.only(names.RESTORE_CORES, _after_batch))
