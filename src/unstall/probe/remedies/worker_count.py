"""worker-count: gives each loader a worker for each core that the job may use."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from .. import channel, linux, wire
from ..introspect.frames import site
from ..patching import around
from . import dataset_state, names, scope, worker_hooks
from .scope import stand_down

MOST_WORKERS = 16  # Each holds batches in memory, and one loop seldom consumes more.
PREFETCH = 2  # torch's default


def _obstacle(loader: Any) -> str:
    torch = sys.modules["torch"]
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return "An iterable dataset splits its data by the number of workers, or repeats it in each."
    if loader.num_workers:
        return ""
    if worker_hooks.start_method(loader) != "fork":
        return 'A loader has no workers, and new ones would need an if __name__ == "__main__": guard.'
    if torch.cuda.is_initialized():
        return "A loader has no workers, and its dataset may use CUDA, which forked workers cannot."
    if reader := dataset_state.open_reader(loader):
        return f"A loader has no workers, and new ones would upset each other's place in {reader}."
    if dataset_state.has_own_generator(loader):
        return "A loader has no workers, and new ones would all draw the same numbers from its own generator."
    return ""


def _put_back(loader: Any, count: int, prefetch: int | None) -> None:
    vars(loader).update(num_workers=count, prefetch_factor=prefetch, _iterator=None)


def _before_iter(args: tuple[Any, ...], _kwargs: Any) -> None:
    loader, wanted = args[0], min(linux.usable_cores(), MOST_WORKERS)
    had = loader.num_workers
    can_have_children = not multiprocessing.current_process().daemon
    if had == wanted or getattr(loader, "_iterator", None) is not None or not can_have_children:
        return
    if obstacle := _obstacle(loader):
        stand_down(names.WORKER_COUNT, obstacle)
        return
    scope.afterwards(_put_back, loader, had, loader.prefetch_factor)
    loader.num_workers, loader.prefetch_factor = wanted, loader.prefetch_factor or PREFETCH
    channel.emit(wire.WorkersRecounted, had=had, has=wanted, site=site())


def install(torch: Any) -> None:
    around(torch.utils.data.DataLoader, "__iter__", scope.only(names.WORKER_COUNT, _before_iter))
