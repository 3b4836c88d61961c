"""Times how long the loop waits for each DataLoader."""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic_ns, thread_time_ns
from types import ModuleType
from typing import Any, NamedTuple

from .. import channel, wire
from ..channel import BATCHES, BEATS, BEGAN, FETCHING_SINCE, LAST, LOADER, WAIT, WAITING_SINCE
from ..introspect import dataset_collections
from ..introspect.frames import attributes, is_a, site
from ..patching import after_import, around, missing, safely
from . import fetches, first_batches, loader_origin, settings, steps
from .loader_origin import Origin

REPORT_EVERY_NS = 10**9
EMPTY_EPOCHS = 8  # This many in a row, with no progress between them, are no accident.


class Parts(NamedTuple):
    """What torch's loader and fastai's keep in different places."""

    dataset: Any
    collate_fn: Any
    batch_size: object
    order: object  # tells a training loader from the validation loader that the same line built
    persistent: bool
    framework: str = ""


class _Use:
    """One DataLoader's running totals."""

    def __init__(self, origin: Origin) -> None:
        self.number, self.origin = next(_numbers), origin
        self.clear()

    def clear(self) -> None:
        self.epochs = self.batches = self.wait_ns = self.warming_ns = self.finishing_ns = 0
        self.cold_batches = self.largest = self.reported_ns = self.empty_epochs = self.last_beats = 0
        self.restarts = False
        self.look: first_batches.Look | None = None

    def end_look(self) -> None:
        look, self.look = self.look, None
        if look is not None:
            safely(look.see, None, True)

    def report(self) -> None:
        self.reported_ns = monotonic_ns()
        channel.emit(
            wire.LoaderUsed,
            loader=self.number,
            epochs=self.epochs,
            batches=self.batches,
            wait_s=self.wait_ns / 1e9,
            warming_s=self.warming_ns / 1e9,
            finishing_s=self.finishing_ns / 1e9,
            is_empty=self.empty_epochs >= EMPTY_EPOCHS,
        )

    def end_epoch(self) -> None:
        self.end_look()
        beats = channel.slot[BEATS]
        self.empty_epochs, self.last_beats = (self.empty_epochs + 1) * (beats == self.last_beats), beats
        is_due = monotonic_ns() - self.reported_ns > REPORT_EVERY_NS * (1 + self.epochs // 20)
        if is_due or self.empty_epochs == EMPTY_EPOCHS:
            self.report()


Wait = tuple["_Use | None", int]
_numbers = itertools.count(1)
_key = object.__hash__  # As unique as `id`, which would call the audit hook.
_uses: dict[int, _Use] = {}  # by the key of a loader or of its iterator
_by_site: dict[tuple[object, ...], _Use] = {}
_by_number: dict[int, _Use] = {}
_tensor: Any = None
_no_overrides: Any = None
_own_ns = 0  # of the training thread's present wait
starting = 0  # the loader whose workers are being started
on_built: list[Callable[[Any, Origin], None]] = []
on_epoch: list[Callable[[int, Any], None]] = []  # each is told the loader's number and its dataset


def forget_parent() -> None:
    _uses.clear()
    _by_site.clear()
    _by_number.clear()


def start_over() -> None:
    """Each cell of a notebook has totals of its own, also for the loaders of earlier cells."""
    _by_site.clear()
    for use in list(_uses.values()):
        use.clear()


def report_all() -> None:
    for use in list(_by_site.values()):
        use.report()


def _remember(owner: object, use: _Use) -> None:
    if _key(owner) not in _uses:
        weakref.finalize(owner, _uses.pop, _key(owner), None).atexit = False
    _uses[_key(owner)] = use


def register(loader: object, origin: Origin) -> None:
    _remember(loader, _Use(origin))
    for hook in on_built:
        safely(hook, loader, origin)


def _built(args: tuple[Any, ...], _result: None) -> None:
    copied = (
        _uses[_key(loader)].origin for loader in loader_origin.copied_loaders() if _key(loader) in _uses
    )
    register(args[0], next(copied, None) or loader_origin.of_new_loader())


def _start_method(loader: Any) -> str:
    context = loader.multiprocessing_context or sys.modules["multiprocessing"]
    default = sys.modules["multiprocessing"].get_all_start_methods()[0]
    return str(context.get_start_method(allow_none=True) or default)


def _use_of(loader: Any, parts: Parts) -> _Use:
    """A loader that is built anew each epoch, by the same line and alike, counts as one."""
    built = _uses.get(_key(loader)) or _Use(Origin([]))
    size = parts.batch_size if type(parts.batch_size) is int else 0
    lines = (tuple(line.values()) for line in built.origin.site)
    key = (*lines, size, loader.num_workers, type(parts.dataset), parts.order)
    use = _by_site.setdefault(key, built)
    if not use.epochs:
        _by_number[use.number] = use
        use.look = first_batches.Look(use.number, parts.dataset, loader.num_workers)
        channel.emit(
            wire.LoaderSeen,
            loader=use.number,
            site=wire.nested(use.origin.site),
            loop=site(),
            dataset=type(parts.dataset).__name__,
            workers=loader.num_workers,
            batch_size=size,
            persistent=parts.persistent,
            pin_memory=bool(loader.pin_memory),
            prefetch=loader.prefetch_factor or 0,
            start_method=_start_method(loader) if loader.num_workers else "",
            torch_threads=sys.modules["torch"].get_num_threads(),
            framework=parts.framework or use.origin.framework or loader_origin.driver(),
            evaluates=use.origin.evaluates,
            in_daemon=bool(sys.modules["multiprocessing"].process.current_process().daemon),
        )
    return use


def _begin_wait(use: _Use | None) -> Wait | None:
    slot, state, ident = channel.slot, steps.state, get_ident()
    if slot[FETCHING_SINCE] and ident == state.thread:
        return None  # A loader inside a dataset is part of that dataset's time.
    now = monotonic_ns()
    if not slot[BEGAN]:
        steps.begin(now)
    if ident == state.thread:
        slot[WAITING_SINCE] = now
        if now >= state.reading_due_ns:
            steps.read_cpu_clock(now)
    slot[LOADER] = use.number if use else 0
    return use, now


@contextmanager
def own_time() -> Iterator[None]:
    """Leave a remedy's work out of the wait for data in which it is done, so the job is not blamed for it."""
    global _own_ns
    began, cpu = monotonic_ns(), thread_time_ns()
    try:
        yield
    finally:
        if channel.slot[WAITING_SINCE] and get_ident() == steps.state.thread:
            spent = monotonic_ns() - began
            _own_ns += spent
            steps.state.wall_mark += spent
            steps.state.cpu_mark += thread_time_ns() - cpu


def _end_wait(wait: Wait, warming: bool, got_batch: bool = False) -> None:
    global _own_ns
    use, began = wait
    slot, state = channel.slot, steps.state
    slot[LAST] = now = monotonic_ns()
    if get_ident() == state.thread:  # A prefetching thread's wait is not the loop's.
        slot[WAITING_SINCE] = 0
        began, _own_ns = min(now, began + _own_ns), 0
        slot[WAIT] += now - began
        if got_batch:
            state.sites.clear()
        if use is not None:
            use.wait_ns += now - began
            if warming and use.restarts:
                use.warming_ns += now - began
    slot[BEATS] += got_batch  # An empty loader, iterated over and over, is not progress.
    if now >= state.chores_due_ns:
        steps.do_chores(now)


def _before_iter(args: tuple[Any, ...], _kwargs: Any) -> Wait | None:
    loader = args[0]
    batching = attributes(loader.batch_sampler)
    size = loader.batch_size or batching.get("batch_size", 0)
    order = type(batching.get("sampler", loader.sampler))
    parts = Parts(loader.dataset, loader.collate_fn, size, order, bool(loader.persistent_workers))
    return begin_epoch(loader, parts)


def begin_epoch(loader: Any, parts: Parts) -> Wait | None:
    global starting
    steps.found_better_sign()
    settings.check_cores()
    use = _use_of(loader, parts)
    for hook in on_epoch:
        safely(hook, use.number, parts.dataset)
    if use.epochs:  # An epoch that was broken off would mix its batches with the next one's.
        use.end_look()
    use.epochs += 1
    use.restarts = loader.num_workers > 0 and not (
        parts.persistent and getattr(loader, "_iterator", None) is not None
    )
    use.cold_batches = loader.num_workers
    if use.restarts and use.epochs & (use.epochs - 1) == 0:
        safely(dataset_collections.report, use.number, parts.dataset, parts.collate_fn)
    starting = use.number
    return _begin_wait(use)


def epoch_began(wait: Wait | None, result: object) -> None:
    global starting
    starting = 0
    if wait is not None and wait[0] is not None:
        _end_wait(wait, warming=True)
        if is_a(result, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
            _remember(result, wait[0])


def _before_next(args: tuple[Any, ...], _kwargs: Any) -> Wait | None:
    return _begin_wait(_uses.get(_key(args[0])))


def shape_of(batch: Any) -> tuple[int, ...]:
    for _ in range(4):
        kind = type(batch)
        if kind.__name__ in ("Tensor", "ndarray"):
            return () if getattr(batch, "is_nested", False) else tuple(batch.shape)
        if issubclass(kind, dict):
            batch = next(iter(dict.values(batch)), None)
        elif issubclass(kind, (list, tuple)):
            batch = next((list if issubclass(kind, list) else tuple).__iter__(batch), None)
        elif is_a(batch, "collections", "UserDict"):
            batch = vars(batch).get("data")
        elif is_a(batch, "torch", "Tensor"):  # A subclass would run its own code for `shape`.
            with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
                return () if batch.is_nested else tuple(batch.shape)
    return ()


def _after_next(wait: Wait | None, batch: object) -> None:
    if wait is None:
        return
    use = wait[0]
    channel.slot[BATCHES] += 1
    _end_wait(wait, use is not None and use.cold_batches > 0, True)
    if use is not None:
        use.batches += 1
        use.cold_batches -= 1
        if use.look and not safely(use.look.see, batch):
            use.look = None
        first: Any = batch[0] if type(batch) is list and batch else batch
        with _no_overrides():  # A mode or a subclass of the job's would run its own code for these.
            if type(first) is _tensor and first.numel() <= 1.5 * use.largest:
                return  # The usual case, told more quickly.
            shape = shape_of(batch)
        if shape and (size := math.prod(shape)) > 1.5 * use.largest:
            use.largest = size
            channel.emit(wire.BatchSeen, loader=use.number, step=channel.slot[channel.STEPS] + 1, shape=shape)


def finished_batch() -> None:
    """Counts as waiting what a loader has done to its batch since torch's iterator handed it over."""
    slot = channel.slot
    use = _by_number.get(slot[LOADER])
    if use is not None and get_ident() == steps.state.thread and not slot[FETCHING_SINCE]:
        use.finishing_ns += monotonic_ns() - slot[LAST]
        _end_wait((use, slot[LAST]), warming=False)


def _next_failed(wait: Wait | None, _error: BaseException) -> None:
    if wait is not None:
        _end_wait(wait, warming=True)
        if wait[0] is not None:
            wait[0].end_epoch()


def _watch_torch(torch: ModuleType) -> None:
    global _tensor, _no_overrides
    _no_overrides = torch._C.DisableTorchFunction
    data, _tensor = torch.utils.data, torch.Tensor
    try:
        around(data.DataLoader, "__init__", after=_built)
        around(data.DataLoader, "__iter__", _before_iter, epoch_began, epoch_began)
        around(data.dataloader._BaseDataLoaderIter, "__next__", _before_next, _after_next, _next_failed)
        fetches.watch(data._utils.fetch)
    except AttributeError as error:
        missing("data loading times", f"torch {torch.__version__} has changed: {error}")


def _watch_torchdata(module: ModuleType) -> None:
    """Its loader has its own `__init__` and `__iter__`, and iterators that end up in torch's `__next__`."""
    around(module.StatefulDataLoader, "__init__", after=_built)
    around(module.StatefulDataLoader, "__iter__", _before_iter, epoch_began, epoch_began)


def install() -> None:
    after_import("torchdata.stateful_dataloader.stateful_dataloader", _watch_torchdata)
    after_import("torch", _watch_torch)
