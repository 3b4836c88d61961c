"""persistent-workers: keeps a loader's workers from one epoch to the next."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from .. import channel, wire
from ..introspect.frames import site
from ..patching import around
from . import dataset_state, names, scope
from .scope import stand_down

_kept: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # with each one's fingerprint


def _is_in_use(loader: Any) -> bool:
    """A persistent loader has one iterator. Restarting it would rob a loop that is still reading from it."""
    is_held = sys.getrefcount(loader._iterator) > 2
    return is_held and bool(loader._iterator._tasks_outstanding or loader._iterator._task_info)


def _let_go(loader: Any) -> None:
    _kept.pop(loader, None)
    vars(loader).update(persistent_workers=False, _iterator=None)


def _before_iter(args: tuple[Any, ...], _kwargs: Any) -> None:
    loader = args[0]
    if not loader.num_workers or (loader.persistent_workers and loader not in _kept):
        return
    is_stream = isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)
    if is_stream and (reader := dataset_state.open_reader(loader)):
        stand_down(names.PERSISTENT_WORKERS, f"A worker that is kept would have used up {reader}.")
        _let_go(loader)
        return
    before, _kept[loader] = _kept.get(loader), dataset_state.fingerprint(loader)
    if before is None:
        scope.afterwards(_let_go, loader)
    vars(loader)["persistent_workers"] = True  # torch refuses to have it assigned.
    if loader._iterator is None:
        return
    if before != _kept[loader]:
        why = "The job changed its dataset between epochs, and only new workers see that."
        stand_down(names.PERSISTENT_WORKERS, why)
        loader._iterator = None
    elif _is_in_use(loader):
        stand_down(
            names.PERSISTENT_WORKERS, "Two loops read one loader at once, so each got its own workers."
        )
        loader._iterator = None
    else:
        channel.emit(wire.WorkersKept, workers=loader.num_workers, site=site())


def install(torch: Any) -> None:
    around(torch.utils.data.DataLoader, "__iter__", scope.only(names.PERSISTENT_WORKERS, _before_iter))
