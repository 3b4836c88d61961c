"""Switches on the remedies that UNSTALL_FIX names, once the job has imported torch."""

from __future__ import annotations

import os
from importlib import import_module
from types import ModuleType

from .. import linux
from ..patching import after_import, safely
from . import names, scope
from .scope import stand_down

_MODULES = {
    names.RAISE_FILE_LIMIT: ".raise_file_limit",
    names.BYPASS_SHM: ".bypass_shm",
    names.RESTORE_CORES: ".restore_cores",
    names.SIZE_THREADS: ".size_threads",
    names.SHARE_DATA: ".share_data.offer",
    names.HEAL_WORKERS: ".heal_workers.hooks",
    names.WORKER_COUNT: ".worker_count",
    names.PERSISTENT_WORKERS: ".persistent_workers",
}


_installed: set[str] = set()


def _apply(torch: ModuleType) -> None:
    for name, module in _MODULES.items():
        if name not in scope.chosen:
            continue
        try:
            remedy = import_module(module, __package__)
            if name not in _installed:
                _installed.add(name)
                remedy.install(torch)
            if hasattr(remedy, "switch_on"):
                remedy.switch_on()
        except (AttributeError, ImportError, ValueError) as error:
            stand_down(name, f"It does not know the insides of torch {torch.__version__}: {error}.")


def install() -> None:
    linux.note_cores()
    scope.chosen.update(os.environ["UNSTALL_FIX"].split(","))
    after_import("torch", _apply)


def in_worker(chosen: set[str], cores: frozenset[int], wants_determinism: bool) -> None:
    """Give a worker that was not forked what a forked one inherits, whatever its environment says."""
    from . import worker_hooks  # It imports multiprocessing, which most Pythons of a job never need.

    worker_hooks.parent_wants_determinism = wants_determinism
    scope.chosen, linux.given_cores = chosen, cores
    _apply(import_module("torch"))


def for_now(chosen: tuple[str, ...]) -> None:
    os.environ["UNSTALL_FIX"] = ",".join(chosen)  # for the Pythons that the cell starts
    scope.chosen, scope.undoings = set(chosen), []
    after_import("torch", _apply)


def no_longer() -> None:
    if scope.undoings is not None:
        undoings, scope.chosen, scope.undoings = scope.undoings, set(), None
        os.environ.pop("UNSTALL_FIX", None)
        for undo in reversed(undoings):
            safely(undo)
