"""Notes who starts each thread and process, what a fork leaves behind, and how each of them dies."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import agent, channel, ranks, wire
from ..introspect import dataset_collections, threads
from ..introspect.frames import callers, is_user_file, site, unwind
from ..patching import after_import, around, safely, wrapped
from . import exceptions, fatal_signals, loaders

_at_fork: dict[str, Any] = {}
_thread_sites: set[tuple[object, int]] = set()


def before_fork() -> None:
    agent.stop()
    if not loaders.starting:
        safely(dataset_collections.report_at_fork)
    count = os.stat("/proc/self/task").st_nlink - 2
    _at_fork.update(
        parent=os.getpid(), site=site(), thread_count=count, others=threads.describe(threads.unlike())
    )


def announce_fork() -> None:
    channel.emit(wire.Forked, **_at_fork)


def _thread_starts(args: tuple[Any, ...], _kwargs: Any) -> None:
    thread = args[0]
    threads.origins[thread] = origin = site()
    caller = callers()[0]
    if is_user_file(caller.f_code.co_filename) and (caller.f_code, caller.f_lasti) not in _thread_sites:
        _thread_sites.add((caller.f_code, caller.f_lasti))
        channel.emit(wire.ThreadStarted, site=origin)
    if hasattr(thread, "_invoke_excepthook"):
        around(thread, "_invoke_excepthook", _thread_died)


def _helper_raised(error: BaseException, where: str, **details: object) -> None:
    handles = threads.handle_ids([frame for frame, _ in unwind(error.__traceback__)])
    exceptions.report(error, where, handles=handles, **details)


def _thread_died(args: tuple[Any, ...], _kwargs: Any) -> None:
    error = sys.exc_info()[1]
    if error is not None:
        _helper_raised(error, "thread", name=args[0].name, origin=threads.origins.get(args[0], []))


def _task_failed(args: tuple[Any, ...], _kwargs: Any) -> None:
    _helper_raised(args[1], "future")


def _process_started(args: tuple[Any, ...], _result: None) -> None:
    channel.emit(wire.ChildStarted, child=args[0].pid, site=site(), loader=loaders.starting)


def _process_raised(_token: object, error: BaseException) -> None:
    if isinstance(error, Exception):
        exceptions.report(error, "process")
        ranks.left(error)
    elif isinstance(error, SystemExit) and error.code not in (None, 0):
        innermost, _ = unwind(error.__traceback__)[0]
        if is_user_file(innermost.f_code.co_filename) or innermost.f_code.co_name == "__call__":  # exit()
            exceptions.report(error, "process")
    loaders.report_all()


def _process_begins(args: tuple[Any, ...], _kwargs: Any) -> None:
    process = args[0]
    vars(process)["run"] = wrapped(process.run, None, lambda *_: loaders.report_all(), _process_raised)
    agent.start()
    safely(fatal_signals.trace)


def _signalled(args: tuple[Any, ...], _kwargs: Any) -> None:
    """Ending a child is not a failure of that child, unless it had died already."""
    popen = args[0]
    try:
        running = os.waitid(os.P_PID, popen.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        running = popen.returncode is None
    if running:
        popen._unstall_accounted = True


def _polled(args: tuple[Any, ...], status: int | None) -> None:
    if status and not getattr(args[0], "_unstall_accounted", False):
        args[0]._unstall_accounted = True
        channel.emit(wire.ChildFailed, child=args[0].pid, status=status)


def _feeder_failed(args: tuple[Any, ...], _kwargs: Any) -> None:
    exceptions.report(args[0], "feeder", batch=args[1])


def _feeder_gave_up(args: tuple[Any, ...], _kwargs: Any) -> None:
    """In a process that is exiting, a feeder only logs its error, and drops all that is queued."""
    has_failed = (
        len(args) == 2 and isinstance(args[1], Exception) and not isinstance(args[1], BrokenPipeError)
    )
    if has_failed and callers()[0].f_code.co_name == "_feed":
        exceptions.report(args[1], "feeder")


def _watch_processes(module: Any) -> None:
    around(module.BaseProcess, "start", after=_process_started)
    around(module.BaseProcess, "_bootstrap", _process_begins)


def _watch_popen(module: Any) -> None:
    around(module.Popen, "poll", after=_polled)
    if "_send_signal" in vars(module.Popen):
        around(module.Popen, "_send_signal", _signalled)


def _watch_feeder(module: Any) -> None:
    around(module.Queue, "_on_queue_feeder_error", _feeder_failed)
    around(module, "info", _feeder_gave_up)


def install() -> None:
    after_import("threading", lambda module: around(module.Thread, "start", _thread_starts))
    after_import("concurrent.futures._base", lambda m: around(m.Future, "set_exception", _task_failed))
    for package in threads.MULTIPROCESSING:
        after_import(f"{package}.process", _watch_processes)
        after_import(f"{package}.popen_fork", _watch_popen)
        after_import(f"{package}.popen_forkserver", _watch_popen)
    after_import("multiprocessing.queues", _watch_feeder)
