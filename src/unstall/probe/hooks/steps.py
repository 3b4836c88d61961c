"""Counts the job's steps and times its backward passes."""

from __future__ import annotations

import gc
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, repeat
from operator import setitem, sub
from time import monotonic_ns, thread_time_ns
from types import FrameType, ModuleType
from typing import Any

from .. import channel, wire
from ..channel import (
    ASK_KEEPERS,
    BACKWARD,
    BACKWARD_OFF_CORE,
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
    WAIT_OFF_CORE,
)
from ..introspect import holder_search
from ..introspect.frames import is_user_file
from ..patching import after_import, around, missing, safely
from . import fatal_signals

MOST_CALLS_A_STEP = 64
PLAIN_STEPS = 100
# Reading a thread's CPU clock is a system call, which costs as much as all else that a hook does. It
# tells where time off a core went, so it is read more rarely the longer the thread has stayed on one.
CHORES_EVERY_NS, RAREST_READING_NS = 1_000_000, 128_000_000
NOTICEABLE_NS, NOTICEABLE_SHARE = 200_000, 0.02  # Interrupts alone take less than either.
_gc_began, gc_total_ns = [monotonic_ns()], [0]
_clock = iter(monotonic_ns, None)
_gc_durations = map(sub, _clock, map(_gc_began.__getitem__, repeat(0)))


def _stepping(steps: Iterator[None]) -> Callable[..., Any]:
    """Return a function that takes one step of an iterator, whatever it is called with."""
    texts = map({None: ""}.get, steps)  # Formatting anything but a string would run the signal handlers.
    stepper = type("Stepper", (), {"__getitem__": staticmethod(partial(next, texts))})
    return partial("{0[0]}".format, stepper())


class _Phases:
    """gc passes the phase's name, and setting that attribute takes one step of its iterator.

    Reading the attribute would not do. The name is a new string each time, and Python's cache of attributes
    would keep thousands of them, scattered among the job's objects, whose memory could then not be returned.
    """

    start = property(fset=_stepping(map(setitem, repeat(_gc_began), repeat(0), _clock)))
    stop = property(fset=_stepping(map(setitem, repeat(gc_total_ns), repeat(0), accumulate(_gc_durations))))


def time_collections() -> None:
    """Time Python's garbage collections, with no Python code in the callback.

    A signal that arrives during a collection is handled by the first Python code that runs after it. In a
    callback, what its handler raises would be dropped: a Ctrl-C, or torch's word that a worker has died.
    """
    gc.callbacks.append(partial(setattr, _Phases()))


class _State:
    def __init__(self) -> None:
        self.thread = get_ident()  # the one that trains
        self.cpu_mark = self.wall_mark = self.wait_mark = self.backward_mark = 0  # at the last reading
        self.reading_due_ns = self.chores_due_ns = self.on_core_since_ns = 0
        self.sites: list[tuple[object, int]] = []  # the backward calls of the present step
        self.keepers_asked = self.plain_steps = 0
        self.gc_before_ns = 0


state = _State()
on_beat: list[Callable[[], None]] = []
on_better_sign: list[Callable[[], None]] = []
_later: dict[Callable[[], None], int] = {}  # each with the step after which to call it
_next_call_step = sys.maxsize
_graph_task: Callable[[], int] = lambda: -1  # noqa: E731


def forget_parent() -> None:
    global state
    state = _State()


def _mark(now: int, cpu: int) -> None:
    state.wall_mark, state.cpu_mark = now, cpu
    state.wait_mark, state.backward_mark = channel.slot[WAIT], channel.slot[BACKWARD]


def _train_here(now: int) -> None:
    state.thread, state.on_core_since_ns = get_ident(), now
    _mark(now, thread_time_ns())


def begin(now: int) -> None:
    if not channel.slot[BEGAN]:
        channel.slot[BEGAN], state.gc_before_ns = now, gc_total_ns[0]
        _train_here(now)
        safely(fatal_signals.trace)


def read_cpu_clock(now: int) -> None:
    """Time off a core since the last reading goes to the waits in it first, and then to backward."""
    if get_ident() == state.thread:
        slot, cpu = channel.slot, thread_time_ns()
        slot[LOOP_CPU] += cpu - state.cpu_mark
        if (off := now - state.wall_mark - (cpu - state.cpu_mark)) > 0:
            waiting = min(off, slot[WAIT] - state.wait_mark)
            slot[WAIT_OFF_CORE] += waiting
            slot[BACKWARD_OFF_CORE] += min(off - waiting, slot[BACKWARD] - state.backward_mark)
        if off > max(NOTICEABLE_NS, NOTICEABLE_SHARE * (now - state.wall_mark)):
            state.on_core_since_ns = now
        _mark(now, cpu)
        pause = min(RAREST_READING_NS, CHORES_EVERY_NS + (now - state.on_core_since_ns) // 64)
        state.reading_due_ns = now + pause


def count_as_computing(wait_ns: int) -> None:
    """For a part of the waits that the GPU turns out to have been busy in."""
    for wait, backward in ((WAIT, BACKWARD), (WAIT_OFF_CORE, BACKWARD_OFF_CORE)):
        channel.slot[wait] -= wait_ns
        channel.slot[backward] += wait_ns
    state.wait_mark -= wait_ns
    state.backward_mark += wait_ns


def do_chores(now: int) -> None:
    """Due after a batch or a backward pass, at most once a millisecond unless something listens."""
    slot = channel.slot
    slot[GC] = gc_total_ns[0] - state.gc_before_ns
    if get_ident() == state.thread:
        if now >= state.reading_due_ns:
            read_cpu_clock(now)
        state.chores_due_ns = now if on_beat else state.reading_due_ns
        for listener in on_beat:
            safely(listener)
    if slot[ASK_KEEPERS] != state.keepers_asked:
        # Done here and not by the agent: walking autograd graphs is only safe in the thread that makes them.
        state.keepers_asked = slot[ASK_KEEPERS]
        safely(holder_search.report)


def beat(now: int) -> None:
    slot = channel.slot
    slot[BEATS] += 1
    slot[LAST] = now
    if now >= state.chores_due_ns:
        do_chores(now)


def _user_site() -> tuple[object, int]:
    frame: FrameType | None = sys._getframe(2)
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


def _before_backward(_args: Any, kwargs: dict[str, Any]) -> tuple[int, int] | None:
    """When it began, and how many steps it begins."""
    if _graph_task() != -1:
        return None  # Activation checkpointing runs backward inside backward.
    now, slot = monotonic_ns(), channel.slot
    if now >= state.reading_due_ns and slot[BEGAN]:
        read_cpu_clock(now)
    if not kwargs.get("accumulate_grad", True):
        begin(now)
        slot[PASSES] += has_better_sign()
        return now, 0
    if not slot[FIRST_STEP]:
        begin(now)
        slot[FIRST_STEP], slot[WAIT_BEFORE_STEP] = now, slot[WAIT]
        found_better_sign()
    if get_ident() != state.thread:
        _train_here(now)
    if state.sites:
        state.plain_steps = 0
    elif state.plain_steps < PLAIN_STEPS:
        state.plain_steps += 1
    else:  # The loop has long made one call for each batch, so the search for its line is spared.
        state.sites.append((None, 0))
        return now, 1
    return now, rounds_begun(state.sites, _user_site())


def after_steps(count: int, call: Callable[[], None]) -> None:
    """Have something called once, in the thread that trains, when this many more steps have been taken."""
    global _next_call_step
    _later[call] = channel.slot[STEPS] + count
    _next_call_step = min(_later.values())


def _call_those_due() -> None:
    global _next_call_step
    for call in [call for call, step in _later.items() if step <= channel.slot[STEPS]]:
        if _later.pop(call, 0) and channel.watcher_pid:
            safely(call)
    _next_call_step = min(_later.values(), default=sys.maxsize)


def _after_backward(token: tuple[int, int] | None, _result: object) -> None:
    if token is not None:
        now, slot = monotonic_ns(), channel.slot
        slot[BACKWARD] += now - token[0]
        slot[STEPS] += token[1]
        slot[BEATS] += 1
        slot[LAST] = now
        if now >= state.chores_due_ns:
            do_chores(now)
        if _later and slot[STEPS] >= _next_call_step:
            _call_those_due()


def _watch_torch(torch: ModuleType) -> None:
    global _graph_task
    channel.emit(wire.TorchLoaded, version=str(torch.__version__), cuda=torch.version.cuda or "")
    _graph_task = getattr(torch._C, "_current_graph_task_id", _graph_task)
    entry = next((n for n in ("_engine_run_backward", "backward") if hasattr(torch.autograd, n)), None)
    if entry is None:
        missing("steps", "this torch has no autograd.backward")
    else:
        around(torch.autograd, entry, _before_backward, _after_backward)
    time_collections()


def install() -> None:
    after_import("torch", _watch_torch)
