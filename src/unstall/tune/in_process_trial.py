"""Calls a function in this process under a memory budget, and frees what it leaves behind."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import resource
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..evidence.trials import CardUse
from ..probe.linux import fields
from ..probe.signatures import is_about_memory
from ..probe.trial_memory import Card, cards_in_use, held_bytes, used_and_peak
from ..sources.nvml import free_gpu_bytes
from ..sources.pss import Footprint, forget_own_peak
from .budget import Budget
from .search import Reading

POLL_S = 0.005


class _PastBudget(BaseException):
    """Not an Exception, so that the step's own handlers let it through."""


class _Guard(threading.Thread):
    """Interrupts the calling thread between two operations, once the process has passed `stop_bytes`."""

    def __init__(self, stop_bytes: Callable[[], int]) -> None:
        super().__init__(daemon=True)
        self.footprint = Footprint()
        self._stop_bytes, self._caller = stop_bytes, threading.get_ident()
        self._lock, self._done = threading.Lock(), threading.Event()

    def run(self) -> None:
        while not self._done.wait(POLL_S):
            self.footprint.measure([os.getpid()])
            if self.footprint.peak_bytes > self._stop_bytes():
                with self._lock:
                    if not self._done.is_set():
                        interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                        interrupt(ctypes.c_ulong(self._caller), ctypes.py_object(_PastBudget))
                return

    def dismiss(self) -> None:
        """The interruption comes at most once, and never after this has returned."""
        with self._lock:
            self._done.set()
        self.join()


@contextlib.contextmanager
def _allocation_limit(room_bytes: int) -> Iterator[None]:
    """One huge operation cannot be interrupted, so an allocation that the machine cannot hold must fail.

    The limit is not set at the budget: it counts address space, and a thread pool that is refused its
    stacks ends the process.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = fields("/proc/self/status").get("VmData", 1 << 60) + room_bytes
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


class _Pass(NamedTuple):
    """A backward pass. Where the step runs on a GPU, the sizes are the GPU's."""

    held_bytes: int  # as it began
    used_bytes: int  # the same, with the process's fixed memory
    freed_bytes: int
    peak_bytes: int  # of the attempt, up to its end


def _used_and_peak(cards: list[Card], held: int) -> tuple[int, int]:
    if not cards:
        return used_and_peak()
    peak, context = max((card.peak_bytes(), card.context_bytes) for card in cards)
    return held + context, peak


def _reading(peak: int, passes: list[_Pass]) -> Reading:
    """Whatever rises above the passes is the optimizer's, and would hide how they grow."""
    if not passes:
        return Reading(peak)
    largest, steady = max(passes), min(peak, passes[-1].peak_bytes)
    below_peak = steady - largest.used_bytes
    return Reading(peak, largest.held_bytes, largest.freed_bytes, below_peak, covered_bytes=peak - steady)


@contextlib.contextmanager
def _noting_backward(passes: list[_Pass], cards: list[Card]) -> Iterator[None]:
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*args: object, **kwargs: object) -> None:
        held = held_bytes(torch)
        used, _ = _used_and_peak(cards, held)
        original(*args, **kwargs)
        passes.append(_Pass(held, used, held - held_bytes(torch), _used_and_peak(cards, held)[1]))

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = original


def _ran_out(error: BaseException) -> bool:
    return isinstance(error, (_PastBudget, MemoryError)) or is_about_memory(
        f"{type(error).__name__}: {error}"
    )


def release() -> None:
    """Give back what nothing refers to. Both malloc and torch keep freed memory unless they are asked."""
    gc.collect()
    if cards_in_use(torch := sys.modules.get("torch")) and torch:
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Attempts:
    def __init__(self, step: Callable[[int], object], budget: Budget, ram_room_bytes: int) -> None:
        self._step, self.budget, self._ram_room_bytes = step, budget, ram_room_bytes
        self._cards: list[Card] = []
        self._idle: dict[int, int] = {}  # allocated on each GPU before the attempt
        self._gpu_free = {} if self._indices() else free_gpu_bytes()

    @staticmethod
    def _indices() -> list[int]:
        return cards_in_use(sys.modules.get("torch"))

    def _card_use(self) -> CardUse | None:
        """None unless the step has allocated on a GPU: a notebook may hold other tensors there."""
        torch = sys.modules.get("torch")
        if torch and not self._cards:
            used = [i for i in self._indices() if torch.cuda.max_memory_allocated(i) > self._idle.get(i, 0)]
            self._cards = [Card(torch, index, self._gpu_free) for index in used]
        uses = (CardUse(c.name, c.peak_bytes(), c.context_bytes, c.available_bytes) for c in self._cards)
        return max(uses, key=lambda use: use.peak_bytes, default=None)

    def _prepare(self, past_budget: bool) -> None:
        release()
        forget_own_peak()
        self._idle = {}
        for index in self._indices():
            sys.modules["torch"].cuda.reset_peak_memory_stats(index)
            self._idle[index] = sys.modules["torch"].cuda.memory_allocated(index)
        for card in self._cards if self.budget.asked_bytes and not past_budget else ():
            card.cap(self.budget.total_bytes)

    def _call(self, value: int, calls: int, guard: _Guard) -> None:
        try:
            guard.start()
            for _ in range(calls):
                self._step(value)
        finally:
            try:
                guard.dismiss()
            except _PastBudget:
                guard.dismiss()
                raise

    def measure(self, value: int, calls: int, past_budget: bool) -> tuple[Reading, bool]:
        """The memory taken, and whether the calls got to their end."""
        self._prepare(past_budget)
        stop, safe = self.budget.ram_stop_bytes(past_budget), self.budget.safe_ram_bytes
        # Until an attempt shows where the step runs, a budget meant for its GPU must not limit its RAM.
        guard = _Guard(lambda: safe if past_budget and self._indices() else stop)
        finished, passes = True, list[_Pass]()
        try:
            with _allocation_limit(self._ram_room_bytes), _noting_backward(passes, self._cards):
                self._call(value, calls, guard)
        except (Exception, _PastBudget) as error:
            if not _ran_out(error):
                raise
            traceback.clear_frames(error.__traceback__)
            finished = False
        finally:
            for card in self._cards:
                card.uncap()
        guard.footprint.measure([os.getpid()])
        use = self._card_use()
        self.budget = self.budget.on(use)
        return _reading(use.peak_bytes if use else guard.footprint.peak_bytes, passes), finished
