"""Once steps have grown slower, sizes the containers and autograd graphs that the loop's code can reach."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Any

from .. import channel, wire
from ..introspect.frames import unobserved, walk
from ..introspect.objects import as_variable, explore, is_array, is_tensor, length, users_variables
from . import saved_files, steps

FIRST_STEPS, SPACING = 8, 1 / 4  # The pace is read at this step, and then after this share of all so far.
SLOWER, SHORTEST_S = 1.4, 0.3  # than its best pace, for at least this long
SEARCH_S, MOST_LOOKS = 0.02, 12
MOST_NODES, FEWEST_ITEMS, MOST_VARIABLES = 20_000, 16, 24
SAMPLED_NUMBERS, SMALLEST_NORMAL = 1024, 2.0**-126

_last: tuple[int, float] | None = None
_best_s, _looks = math.inf, 0


def _graph_nodes(tensor: Any) -> int:
    seen, pending = set[Any](), [tensor.grad_fn]
    while pending and len(seen) < MOST_NODES:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return len(seen)


def _size(value: Any) -> tuple[int, bool]:
    """Return the items or rows that a value holds, or else its graph's nodes, and whether it is a graph."""
    if is_tensor(value):
        if value.grad_fn is not None:
            return _graph_nodes(value), True
        is_plain = value.dim() and not value.is_nested and not value.requires_grad
        return value.shape[0] if is_plain else 0, False
    if is_array(value):
        return sum(sys.modules["numpy"].asarray(value).shape[:1]), False
    return len(value) if type(value) is str else length(value), False


@unobserved()
def _denormal_share(value: Any) -> float:
    """Read a tensor's first numbers through /proc, where memory that is gone is an error and not a crash."""
    torch = sys.modules["torch"]
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    if not (is_plain and value.is_cpu and value.dtype is torch.float32 and not value.is_nested):
        return 0
    with suppress(OSError, RuntimeError), open("/proc/self/mem", "rb", buffering=0) as memory:
        if value.is_contiguous() and value.numel() >= SAMPLED_NUMBERS:
            numbers = memoryview(os.pread(memory.fileno(), 4 * SAMPLED_NUMBERS, value.data_ptr())).cast("f")
            return sum(0 < abs(number) < SMALLEST_NORMAL for number in numbers) / SAMPLED_NUMBERS
    return 0


def _report() -> None:
    roots = users_variables(walk(sys._getframe()))
    sized = [(found, *_size(found.value)) for found in explore(roots, SEARCH_S)]
    large = sorted(
        (each for each in sized if each[1] >= FEWEST_ITEMS), key=lambda each: (not each[2], -each[1])
    )
    variables = [
        as_variable(found, items=items, has_graph=graph) for found, items, graph in large[:MOST_VARIABLES]
    ]
    tensors = (found.value for found, _, has_graph in sized if is_tensor(found.value) and not has_graph)
    channel.emit(
        wire.SizesSeen,
        steps=channel.slot[channel.STEPS],
        variables=wire.nested(variables),
        file_bytes=saved_files.written_sizes(),
        denormal_share=max(map(_denormal_share, islice(tensors, MOST_VARIABLES)), default=0),
    )


def _check_pace() -> None:
    global _last, _best_s, _looks
    count = channel.slot[channel.STEPS]
    if _last and count > _last[0]:
        seconds = monotonic() - _last[1]
        step_s = seconds / (count - _last[0])
        if step_s > SLOWER * _best_s and seconds > SHORTEST_S:
            _looks += 1
            _report()
        _best_s = min(_best_s, step_s)
    _last = count, monotonic()
    if _looks < MOST_LOOKS:
        steps.after_steps(max(FIRST_STEPS, int(count * SPACING)), _check_pace)


def install() -> None:
    """A notebook calls this again for each cell."""
    global _last, _best_s, _looks
    _last, _best_s, _looks = None, math.inf, 0
    steps.after_steps(FIRST_STEPS, _check_pace)
