"""Tells a loop that is getting somewhere from one that only goes round, by watching its variables."""

from __future__ import annotations

import opcode
import os
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import pairwise
from types import FrameType, FunctionType, ModuleType
from typing import Any

from .frames import is_a, is_user_file, nameable

KEPT_VALUES = 120
_SIZED = (list, dict, set, deque, bytearray)


def _content(address: int, size: int) -> Hashable:
    """Read through /proc, where memory that is gone or on a GPU is an error and not a crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            middle = os.pread(memory.fileno(), min(size // 2, 512), address + size // 2)
            return ("bytes", hash(os.pread(memory.fileno(), min(size, 512), address) + middle))
    except (OSError, OverflowError):
        return object()  # Unknown content has to count as new.


def _fingerprint(value: Any) -> Hashable:
    kind = type(value)
    if kind in (int, float) or is_a(value, "numpy", "number"):
        return ("nan",) if value != value else float(abs(value) < 1e300 and value.real)
    if kind in (str, bytes, bool, type(None)):
        return ("text", hash(value))
    for base in _SIZED:
        if issubclass(kind, base):
            return float(base.__len__(value))
    if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return _content(value.__array_interface__["data"][0], value.nbytes)
    if (kind.__module__, kind.__name__) in (("torch", "Tensor"), ("torch.nn.parameter", "Parameter")):
        try:
            size = value.numel() * value.element_size()  # Asking a fake tensor for its address warns.
            return _content(value.data_ptr(), size) if value.device.type == "cpu" else object()
        except RuntimeError:
            return object()
    return ("id", id(value))


class History:
    """One frame's variables over time."""

    def __init__(self) -> None:
        self.samples = self.laps = 0
        self.position = -1
        self._values: dict[str, deque[Hashable]] = {}

    def add(self, position: int, values: Iterable[tuple[str, Hashable]]) -> None:
        self.samples += 1
        self.laps += position < self.position
        self.position = position
        for name, value in values:
            self._values.setdefault(name, deque(maxlen=KEPT_VALUES)).append(value)

    def verdict(self) -> dict[str, Any]:
        """In the shape of `evidence.snapshots.Trend`."""
        kinds: dict[str, list[str]] = {"rising": [], "novel": [], "cycling": []}
        for name, kept in self._values.items():
            values = list(kept)
            earlier, later = values[: len(values) // 2], values[len(values) // 2 :]
            changes = [(a, b) for a, b in pairwise(values) if a != b]
            fresh = set(later) - set(earlier)
            numbers = [(a, b) for a, b in changes if isinstance(a, float) and isinstance(b, float)]
            if not changes or (not fresh and len(set(later)) == 1):
                continue
            if len(numbers) == len(changes) and len({a < b for a, b in numbers}) == 1:
                kinds["rising"].append(name)
            else:
                kinds["novel" if 2 * len(fresh) > len(set(later)) else "cycling"].append(name)
        return {"samples": self.samples, "laps": self.laps, **kinds}


class Watch:
    """Histories for the frames of every thread, for as long as the job makes no progress."""

    def __init__(self) -> None:
        self._histories: dict[tuple[int, int, object], History] = {}
        self._callees: dict[History, FrameType] = {}

    def _watched(self, ident: int, frames: list[FrameType]) -> Iterable[tuple[int, History]]:
        for depth, frame in enumerate(frames):
            if depth < 4 or is_user_file(frame.f_code.co_filename):
                key = (ident, len(frames) - depth, frame.f_code)
                yield depth, self._histories.setdefault(key, History())

    def sample(self, ident: int, frames: list[FrameType]) -> None:
        for depth, history in self._watched(ident, frames):
            frame, position = frames[depth], frames[depth].f_lasti
            if depth:
                called_again = self._callees.get(history, frames[depth - 1]) is not frames[depth - 1]
                history.laps += called_again and position == history.position
                self._callees[history] = frames[depth - 1]
            else:
                history.laps += _is_jump(frame)
            skipped = (ModuleType, FunctionType, type)
            values = [(name, _fingerprint(v)) for name, v in nameable(frame) if type(v) not in skipped]
            history.add(position, values)

    def verdicts(self, ident: int, frames: list[FrameType]) -> list[dict[str, Any]]:
        return [{"depth": depth, **history.verdict()} for depth, history in self._watched(ident, frames)]

    def release(self) -> None:
        self._callees.clear()


def _is_jump(frame: FrameType) -> bool:
    return frame.f_lasti >= 0 and "JUMP" in opcode.opname[frame.f_code.co_code[frame.f_lasti]]
