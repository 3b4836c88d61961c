"""Which remedies are on. Under `unstall run` that never changes; in a notebook it does from cell to cell.

A remedy's hooks stay once they are in, so each one that would begin something asks here first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .. import channel, wire

chosen: set[str] = set()
undoings: list[Callable[[], object]] | None = None  # None where remedies are on for good
_told: set[tuple[str, str]] = set()


def only(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def gated(*args: Any) -> Any:
        return hook(*args) if name in chosen else None

    return gated


def afterwards(undo: Callable[..., object], *args: object) -> None:
    if undoings is not None:
        undoings.append(functools.partial(undo, *args))


def forget_what_was_told() -> None:
    _told.clear()


def stand_down(remedy: str, why: str, advice: str = "") -> None:
    """Say, once, that a remedy has left something alone."""
    if (remedy, why) not in _told and len(_told) < 100:
        _told.add((remedy, why))
        channel.emit(wire.StoodDown, remedy=remedy, why=why, advice=advice)
