"""Measures memory from inside the process that uses it, and caps it on a GPU."""

from __future__ import annotations

from typing import Any

from .linux import fields, malloc_used_and_free

LARGEST_CONTEXT_BYTES = 1 << 30


def cards_in_use(torch: Any) -> list[int]:
    """Asking a card about its memory makes a context on it, so only those that hold tensors are asked."""
    if torch is None or not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]


def used_and_peak() -> tuple[int, int]:
    """Resident bytes, less those that malloc keeps for reuse; and the most that were ever resident."""
    sizes = fields("/proc/self/status", "VmRSS|VmHWM")
    return max(0, sizes["VmRSS"] - malloc_used_and_free()[1]), sizes["VmHWM"]


def held_bytes(torch: Any) -> int:
    """What is allocated now, on the GPU if one is in use."""
    if indices := cards_in_use(torch):
        return int(max(map(torch.cuda.memory_allocated, indices)))
    return malloc_used_and_free()[0]


class Card:
    """`free_before` is each GPU's free memory by UUID, from before this process made its context."""

    def __init__(self, torch: Any, index: int, free_before: dict[str, int]) -> None:
        self._cuda, self._index = torch.cuda, index
        properties = torch.cuda.get_device_properties(index)
        free, self._total = torch.cuda.mem_get_info(index)
        room = free + torch.cuda.memory_reserved(index)
        # Other programs' memory cannot be told from the context without the earlier figure.
        before = free_before.get(f"GPU-{getattr(properties, 'uuid', '')}")
        unexplained = self._total - room if before is None else max(0, before - room)
        self.context_bytes = int(min(unexplained, LARGEST_CONTEXT_BYTES))
        self.available_bytes = int(room + self.context_bytes)
        self.name = str(properties.name)
        self._step_end: Any = None
        self._fraction = 1.0
        if hasattr(torch.cuda, "get_per_process_memory_fraction"):
            self._fraction = torch.cuda.get_per_process_memory_fraction(index)
        self.available_bytes = min(
            self.available_bytes, int(self._fraction * self._total) + self.context_bytes
        )

    def cap(self, budget_bytes: int) -> None:
        """Make the allocator fail where it would on a card of this size."""
        self._cuda.empty_cache()
        share = max(0, budget_bytes - self.context_bytes) / self._total
        self._cuda.set_per_process_memory_fraction(float(min(self._fraction, share)), self._index)

    def uncap(self) -> None:
        self._cuda.set_per_process_memory_fraction(float(self._fraction), self._index)

    def forget_peak(self) -> None:
        self._cuda.reset_peak_memory_stats(self._index)

    def peak_so_far_bytes(self) -> int:
        """Reserved memory grows to fill any cap, so it is the allocated peak that tells what is needed."""
        return int(self._cuda.max_memory_allocated(self._index)) + self.context_bytes

    def peak_bytes(self) -> int:
        """Return the peak once all kernels have run, so that any error of theirs is raised here."""
        self._cuda.synchronize(self._index)
        return self.peak_so_far_bytes()

    def await_previous_step(self) -> None:
        """Let the host be one step ahead of the card, so that steps are counted at the card's pace.

        Waiting for this step too would stop the next batch from loading while the card works.
        """
        with self._cuda.device(self._index):
            previous, self._step_end = self._step_end, self._cuda.Event()
            self._step_end.record()
            if previous is not None:
                previous.synchronize()
