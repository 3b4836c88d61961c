"""Stores Python objects in memory that processes share. Both containers refuse writes and print briefly."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NoReturn

_SHOWN = 10


def refuse_writes(plain: str) -> Callable[..., NoReturn]:
    """A method to stand in for each one that would change a `plain` list or dict."""

    def refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"{name} is read-only: change a copy made with {plain}(...), then share that")

    return refuse


def preview(entries: Iterable[str], total: int) -> str:
    shown = ", ".join(islice(entries, _SHOWN))
    return shown if total <= _SHOWN else f"{shown}, ... {total - _SHOWN:,} more"
