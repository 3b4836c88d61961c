"""The moments at which remedies act on a DataLoader's workers: as they start, and inside each."""

from __future__ import annotations

import functools
import multiprocessing
import operator
import os
import runpy
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from multiprocessing.process import BaseProcess
from typing import Any

from .. import linux
from ..patching import around, replace, safely
from . import scope

Arguments = dict[str, Any]  # of torch's worker loop, by name
_NEEDED = {"dataset", "collate_fn", "init_fn", "base_seed", "worker_id", "num_workers"}
_NEEDED |= {"index_queue", "data_queue", "done_event"}

# In the parent. Each is given the first worker's arguments and the start method.
while_starting: list[Callable[[Arguments, str], AbstractContextManager[None] | None]] = []
# In the worker. A hook at its start may replace arguments.
at_start: list[Callable[[Arguments], None]] = []
after_batch: list[Callable[[int], None]] = []  # told how many it has made, at 1, 2, 4, 8 and so on
at_end: list[Callable[[], None]] = []

argument_names: tuple[str, ...] = ()
parent_wants_determinism = False
_is_dataset_in_a_list = False  # Since torch 2.14, whose worker takes it out again.
_ENTRY = os.path.join(os.path.dirname(__file__), "worker_entry.py")
_loop: object = object()
_batches = -1  # in any process that is not a worker


def _default_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def start_method(loader: Any) -> str:
    context = loader.multiprocessing_context
    return str(context.get_start_method()) if context else _default_method()


def will_have_probe(method: str) -> bool:
    """A worker that is not forked reads our code from disk, from which it may have been removed since."""
    return method == "fork" or os.path.exists(_ENTRY)


def wants_determinism() -> bool:
    """Whether the job has asked torch for the same results in every run, here or in this worker's parent."""
    torch = sys.modules["torch"]
    is_asked = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    return bool(is_asked or parent_wants_determinism)


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Any, *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

    def __call__(self, *args: Any) -> None:
        """A process class of the job's own may fork after all, and then this is its target as it stands."""
        sys.modules["torch"].utils.data._utils.worker._worker_loop(*args)


def _loop_with_remedies() -> _Call:
    """A process's target is unpickled before its arguments, and this one needs only the standard library."""
    inherited = (scope.chosen, linux.given_cores, wants_determinism())
    given = {"PACKAGE": __name__.partition(".")[0], "INHERITED": inherited}
    return _Call(operator.getitem, _Call(runpy.run_path, _ENTRY, given), "LOOP")


class _Starting(threading.local):
    def __init__(self) -> None:
        self.stack = ExitStack()


_starting = _Starting()


def _by_name(args: tuple[Any, ...]) -> Arguments:
    arguments = dict(zip(argument_names, args, strict=True))
    return {**arguments, "dataset": arguments["dataset"][0]} if _is_dataset_in_a_list else arguments


def in_order(arguments: Arguments) -> tuple[Any, ...]:
    """As torch's worker loop takes them."""
    dataset = [arguments["dataset"]] if _is_dataset_in_a_list else arguments["dataset"]
    return tuple({**arguments, "dataset": dataset}.values())


def arguments_of(process: Any) -> Arguments | None:
    """None for a process that is not a loader's worker, or that has started."""
    target = getattr(process, "_target", None)
    if (target is _loop or type(target) is _Call) and len(process._args) == len(argument_names):
        return _by_name(process._args)
    return None


def _before_start(args: tuple[Any, ...], _kwargs: Any) -> Arguments | None:
    """Not earlier: torch first runs the job's sampler, which may change the dataset."""
    arguments = arguments_of(args[0])
    if arguments is None:
        return None
    method = getattr(args[0], "_start_method", None) or _default_method()
    if method != "fork" and will_have_probe(method):
        args[0]._target = _loop_with_remedies()
    if arguments["worker_id"] == 0:
        try:
            for hook in while_starting:
                safely(_starting.stack.enter_context, hook(arguments, method) or nullcontext())
        except BaseException:
            _starting.stack.close()
            raise
    return arguments


def _after_start(arguments: Arguments | None, error: BaseException | None) -> None:
    if arguments and (error is not None or arguments["worker_id"] == arguments["num_workers"] - 1):
        _starting.stack.close()


def _fetched(_args: Any, _batch: object) -> None:
    global _batches
    if _batches >= 0:
        _batches += 1
        if not _batches & (_batches - 1):
            for hook in after_batch:
                safely(hook, _batches)


def _hooked(loop: Callable[..., None], fetchers: tuple[type, ...]) -> Callable[..., None]:
    @functools.wraps(loop)
    def worker_loop(*args: Any, **kwargs: Any) -> None:
        global _batches
        if kwargs or len(args) != len(argument_names):
            return loop(*args, **kwargs)
        _batches, arguments = 0, _by_name(args)
        if _is_dataset_in_a_list:
            args[argument_names.index("dataset")].clear()
        for fetcher in fetchers:
            safely(around, fetcher, "fetch", None, _fetched)
        for hook in at_start:
            safely(hook, arguments)
        try:
            return loop(*in_order(arguments))
        finally:
            for last in at_end:
                safely(last)

    return worker_loop


def install(torch: Any) -> None:
    global argument_names, _is_dataset_in_a_list, _loop
    if argument_names:
        return
    data = torch.utils.data
    worker = data._utils.worker
    code = worker._worker_loop.__code__
    given = code.co_varnames[: code.co_argcount]
    names = tuple("dataset" if name == "dataset_holder" else name for name in given)
    if absent := _NEEDED.difference(names):
        raise AttributeError(f"its worker loop takes no {min(absent)}")
    fetchers = (data._utils.fetch._MapDatasetFetcher, data._utils.fetch._IterableDatasetFetcher)
    argument_names, _is_dataset_in_a_list = names, names != given
    _loop = _hooked(worker._worker_loop, fetchers)
    replace(worker, "_worker_loop", _loop)
    around(BaseProcess, "start", _before_start, _after_start, _after_start)
