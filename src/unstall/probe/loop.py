"""Counts the job's steps and times its backward passes."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable
from time import monotonic_ns, thread_time_ns
from types import FrameType, ModuleType
from typing import Any

from . import channel, garbage, keepers
from .channel import (
    ASK_KEEPERS,
    BACKWARD,
    BACKWARD_CPU,
    BEATS,
    BEGAN,
    FIRST_STEP,
    GC,
    LAST,
    LOOP_CPU,
    PASSES,
    STEPS,
    WAIT,
    WAIT_BEFORE_STEP,
)
from .frames import is_user_file
from .patching import after_import, around, missing, safely

MOST_CALLS_A_STEP = 64
PLAIN_STEPS = 100


class _State:
    def __init__(self) -> None:
        self.thread = get_ident()  # the one that trains
        self.cpu_mark = 0
        self.sites: list[tuple[object, int]] = []  # the backward calls of the present step
        self.keepers_asked = self.plain_steps = 0
        self.gc_before_ns = 0


state = _State()
on_beat: list[Callable[[], None]] = []
on_better_sign: list[Callable[[], None]] = []
_graph_task: Callable[[], int] = lambda: -1  # noqa: E731


def forget_parent() -> None:
    global state
    state = _State()


def begin(now: int, cpu: int) -> None:
    if not channel.slot[BEGAN]:
        channel.slot[BEGAN], state.cpu_mark, state.thread = now, cpu, get_ident()
        state.gc_before_ns = garbage.total_ns[0]


def beat(now: int, cpu: int, is_progress: bool = True) -> None:
    slot = channel.slot
    slot[BEATS] += is_progress
    slot[LAST], slot[GC] = now, garbage.total_ns[0] - state.gc_before_ns
    if get_ident() == state.thread:
        slot[LOOP_CPU] += cpu - state.cpu_mark
        state.cpu_mark = cpu
        for listener in on_beat:
            safely(listener)
    if slot[ASK_KEEPERS] != state.keepers_asked:
        # Done here and not by the agent: walking autograd graphs is only safe in the thread that makes them.
        state.keepers_asked = slot[ASK_KEEPERS]
        safely(keepers.report)


def _user_site() -> tuple[object, int]:
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (None, 0) if frame is None else (frame.f_code, frame.f_lasti)


def rounds_begun(calls: list[Any], call: object) -> int:
    """A step may hold several backward calls, as in a GAN: it ends with a new batch, or when one recurs."""
    if calls and call not in calls:
        calls.append(call)
        del calls[MOST_CALLS_A_STEP:]
        return 0
    begun = 2 if calls and call != calls[0] else 1  # 2: a second loop began during what seemed one step
    calls[:] = [call]
    return begun


def has_better_sign() -> bool:
    return not on_better_sign


def found_better_sign() -> None:
    """Batches and backward passes say more than model calls do, and cost less to count."""
    while on_better_sign:
        on_better_sign.pop()()


def _before_backward(_args: Any, kwargs: dict[str, Any]) -> tuple[int, int, int] | None:
    if _graph_task() != -1:
        return None  # Activation checkpointing runs backward inside backward.
    now, cpu = monotonic_ns(), thread_time_ns()
    slot = channel.slot
    if not kwargs.get("accumulate_grad", True):
        begin(now, cpu)
        slot[PASSES] += has_better_sign()
        return now, cpu, 0
    if not slot[FIRST_STEP]:
        begin(now, cpu)
        slot[FIRST_STEP], slot[WAIT_BEFORE_STEP] = now, slot[WAIT]
        found_better_sign()
    if get_ident() != state.thread:
        state.thread, state.cpu_mark = get_ident(), cpu
    if state.sites:
        state.plain_steps = 0
    elif state.plain_steps < PLAIN_STEPS:
        state.plain_steps += 1
    else:  # The loop has long made one call for each batch, so the search for its line is spared.
        state.sites.append((None, 0))
        return now, cpu, 1
    return now, cpu, rounds_begun(state.sites, _user_site())


def _after_backward(token: tuple[int, int, int] | None, _result: object) -> None:
    if token is not None:
        now, cpu = monotonic_ns(), thread_time_ns()
        slot = channel.slot
        slot[BACKWARD] += now - token[0]
        slot[BACKWARD_CPU] += cpu - token[1]
        slot[STEPS] += token[2]
        beat(now, cpu)


def _watch_torch(torch: ModuleType) -> None:
    global _graph_task
    channel.emit("TorchLoaded", version=str(torch.__version__), cuda=torch.version.cuda or "")
    _graph_task = getattr(torch._C, "_current_graph_task_id", _graph_task)
    entry = next((n for n in ("_engine_run_backward", "backward") if hasattr(torch.autograd, n)), None)
    if entry is None:
        missing("steps", "this torch has no autograd.backward")
    else:
        around(torch.autograd, entry, _before_backward, _after_backward)
    garbage.time_collections()


def install() -> None:
    after_import("torch", _watch_torch)
