"""Counts as waiting for data only the time in which the GPU, too, had nothing to do.

Kernels run after the call that queued them has returned, so the GPU may be busy for the whole of a wait.
An event is queued on each side of it: the time between them on the GPU's own clock is its idle time.
They are read only once they are known to have passed.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from collections import deque
from typing import Any

from .. import channel
from ..hooks import loaders, steps
from ..patching import around
from . import allocator, graph_capture

SHORTEST_NS = 500_000  # a shorter wait is not worth its events
MOST_PENDING = 64
QUICK_BATCHES = 256  # After this many short waits in a row no event is queued, until the next long one.

batch_shape: tuple[int, ...] = ()
hidden_ns = 0  # all the waiting that has been counted as computing
_pending: deque[tuple[int, Any, Any, int]] = deque()
_spare: dict[int, Any] = {}
_quick_in_a_row = 0


def _settle(device: int) -> None:
    global hidden_ns
    while _pending and (_pending[0][0] != device or _pending[0][2].query()):
        owner, first, second, waited_ns = _pending.popleft()
        if owner == device and first.query():
            busy_ns = max(0, waited_ns - round(first.elapsed_time(second) * 1e6))
            steps.count_as_computing(busy_ns)
            hidden_ns += busy_ns


def _mark(device: int) -> Any:
    cuda = sys.modules["torch"].cuda
    with cuda.device(device):  # On the current device these calls could make a stray context.
        if graph_capture.is_under_way() or cuda.is_current_stream_capturing():
            return None
        _settle(device)
        event = _spare.pop(device) if device in _spare else cuda.Event(enable_timing=True)
        event.record()
        return event


def _before_next(_args: Any, _kwargs: Any) -> tuple[int, Any, int] | None:
    device, slot = allocator.busiest(), channel.slot
    is_loop = get_ident() == steps.state.thread and not slot[channel.FETCHING_SINCE]
    if device is None or not is_loop or not sys.modules["torch"].cuda.is_initialized():
        return None
    is_wanted = _pending or _quick_in_a_row < QUICK_BATCHES
    return device, _mark(device) if is_wanted else None, slot[channel.WAIT]


def _after_next(token: tuple[int, Any, int] | None, batch: object) -> None:
    global batch_shape, _quick_in_a_row
    batch_shape = loaders.shape_of(batch)
    if token is None:
        return
    device, first, wait_before_ns = token
    waited_ns = channel.slot[channel.WAIT] - wait_before_ns
    _quick_in_a_row = _quick_in_a_row + 1 if waited_ns < SHORTEST_NS else 0
    if first is None:
        return
    if waited_ns < SHORTEST_NS or len(_pending) >= MOST_PENDING:
        _spare[device] = first
    elif (second := _mark(device)) is not None:
        _pending.append((device, first, second, waited_ns))


def start(torch: Any) -> None:
    around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _before_next, _after_next)
