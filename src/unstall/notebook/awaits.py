"""Tells where a cell stands during an `await`, when its frames are on no thread's stack."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

from ..embedded.connection import Awaiting
from ..evidence.base import Frame, Stack
from ..probe.introspect import tasks
from ..probe.introspect.frames import is_user_file, line_of

LOOK_S = 1


def _stack(task: asyncio.Task[Any]) -> Stack:
    frames = (Frame(**line_of(frame)) for frame in tasks.frames_of(task))
    return tuple(frame for frame in frames if is_user_file(frame.file))


class Awaits:
    """Its timer can only fire while the cell has handed over to the event loop, so others never meet it."""

    def __init__(self, tell: Callable[[Awaiting], None]) -> None:
        self._tell = tell
        self._timer: asyncio.TimerHandle | None = None
        self._told: Callable[[], object] = lambda: None  # weak, as a future keeps its result alive

    def follow(self) -> None:
        self.stop()
        try:
            task = asyncio.current_task()
        except RuntimeError:  # No event loop is running, so this cell cannot await.
            return
        if task is not None:
            self._timer = task.get_loop().call_later(LOOK_S, self._look, task)

    def _look(self, task: asyncio.Task[Any]) -> None:
        self._timer = task.get_loop().call_later(LOOK_S, self._look, task)
        future = getattr(task, "_fut_waiter", None)
        if future is not None and future is not self._told():
            self._told = weakref.ref(future)
            self._tell(Awaiting(_stack(task)))

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._told = None, lambda: None
