"""Finds the frames of an asyncio task that is waiting, which are on no thread's stack."""

from __future__ import annotations

import gc
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import Any

from .frames import MAX_DEPTH, attributes, is_a, local_variables


def _awaited_task(task: Any) -> Any:
    """Return the task that this one waits for, or the first unfinished one of those that it gathers."""
    awaited = task._fut_waiter
    futures = attributes(awaited).get("_children", [awaited])
    return next(
        (each for each in futures if is_a(each, "_asyncio", "Task") and each._state == "PENDING"), None
    )


def frames_of(task: Any) -> list[FrameType]:
    """Return the frames from a task's innermost `await` outwards."""
    frames: list[FrameType | None] = []
    while is_a(task, "_asyncio", "Task") and len(frames) < MAX_DEPTH:
        link = task._coro
        while link is not None:
            if type(link) is CoroutineType:
                frames.append(link.cr_frame)
                link = link.cr_await
            elif type(link) is AsyncGeneratorType:
                frames.append(link.ag_frame)
                link = link.ag_await
            else:  # An `async for` waits for its generator through an object that has no attribute for it.
                link = next(
                    (each for each in gc.get_referents(link) if type(each) is AsyncGeneratorType), None
                )
        task = _awaited_task(task)
    return [frame for frame in reversed(frames) if frame is not None]


def with_main_task(frames: list[FrameType]) -> list[FrameType]:
    """Put the task that an idle event loop is run for into its thread's stack, as if it had been called."""
    names = [frame.f_code.co_name for frame in frames[:4]]
    if names != ["select", "_run_once", "run_forever", "run_until_complete"]:
        return frames
    return [*frames[:3], *frames_of(local_variables(frames[3]).get("future")), *frames[3:]]
