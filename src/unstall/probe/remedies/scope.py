"""Which remedies are on. Under `unstall run` that never changes; in a notebook it does from cell to cell.

A remedy's hooks stay once they are in, so each one that would begin something asks here first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

chosen: set[str] = set()
undoings: list[Callable[[], object]] | None = None  # None where remedies are on for good


def only(name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def gated(*args: Any) -> Any:
        return hook(*args) if name in chosen else None

    return gated


def afterwards(undo: Callable[..., object], *args: object) -> None:
    if undoings is not None:
        undoings.append(functools.partial(undo, *args))
