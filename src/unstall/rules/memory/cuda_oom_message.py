"""Reads the figures in torch's message that a GPU had no room, in any version, and says why."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...evidence.events import Error
from ...findings import Finding
from ...probe import signatures
from ...units import size
from ..certainty import proven_if_excluded
from ..phrases import blame, locations

SMALLER_BATCH = (
    "Make the batch, or each sample, smaller. Gradient accumulation keeps the effective batch size, and"
    " torch.autocast or activation checkpointing makes each sample cheaper."
)
CONTEXT_BYTES = 1.5e9  # CUDA's own code and workspaces in one process rarely take more
OTHERS_SHARE = 1 / 5  # of the GPU. Other processes that hold less are a desktop or a monitor.
FRAGMENTED_SHARE = 1 / 10  # of the GPU. A healthy allocator keeps less than this idle when it is full.
ROUNDED = 0.99  # The message gives two decimals.
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_SIZE = r"(\d{1,12}(?:\.\d+)?) ?(bytes|[KMGT]iB)"


class Figures(NamedTuple):
    """None where the message does not say."""

    requested: float | None
    total: float | None
    free: float | None
    allocated: float | None
    idle: float | None  # reserved by torch, and in pieces too small for the request
    allowed: float | None
    others: float | None  # held by other processes, where the message lists them

    @property
    def outside(self) -> float:
        """In use on the GPU, but not by this process's allocator."""
        if self.total is None or self.free is None or self.allocated is None:
            return 0
        return max(0, self.total - self.free - self.allocated - (self.idle or 0))

    @property
    def spare(self) -> float:
        """How much more this process's allocator could have taken."""
        if self.allowed is None:
            return self.free or 0
        return min(self.free or 0, max(0, self.allowed - (self.allocated or 0) - (self.idle or 0)))


def _sizes(message: str, pattern: str) -> list[float]:
    found = (float(number) * _UNITS[unit] for number, unit in re.findall(pattern.format(_SIZE), message))
    return [count for count in found if count < 1 << 60]  # NVML's "unknown" is printed as 2^64 bytes.


def figures(message: str) -> Figures:
    def first(*patterns: str) -> float | None:
        return next((count for pattern in patterns for count in _sizes(message, pattern)), None)

    allocated = first("{} already allocated", "{} is allocated by PyTorch", "Currently allocated ?: {}")
    reserved, idle = first("{} reserved in total"), first("{} is reserved by PyTorch but", "{} cached")
    if reserved is not None and allocated is not None:
        idle = max(0, reserved - allocated)
    listed = _sizes(message, r"Process \d+ has {} memory in use")
    if listed and first("this process has {}") is None:
        # In a container torch does not know its own number, and lists itself among the others.
        own = [count for count in listed if count >= ROUNDED * ((allocated or 0) + (idle or 0))]
        listed.remove(min(own, default=max(listed)))
    return Figures(
        first("Tried to allocate {}", "Requested(?: size)? ?: {}"),
        first("{} total capacity", "total capaci?ty of {}", "Device limit ?: {}"),
        first("{} (?:is )?free", r"Free \(according to CUDA\) ?: {}"),
        allocated,
        idle,
        first("{} allowed"),
        sum(listed) if "memory in use" in message and "17179869184" not in message else None,
    )


def _account(seen: Figures) -> str:
    parts = (
        ("{} in this process's tensors", seen.allocated),
        ("{} reserved by torch but unused", seen.idle or None),
        ("{} in other processes", seen.others or None),
        (
            "{} in CUDA itself and other libraries"
            if seen.others is not None
            else "{} in CUDA itself and any other processes",
            max(0, seen.outside - (seen.others or 0)) or None,
        ),
        ("{} free", seen.free),
    )
    told = ", ".join(text.format(size(count)) for text, count in parts if count is not None)
    asked = (
        f"A request for {size(seen.requested)} was refused." if seen.requested else "A request was refused."
    )
    return f"{asked} The GPU holds {size(seen.total)}: {told}." if seen.total and told else asked


class Cause(NamedTuple):
    summary: str
    story: str = ""
    fix: str = ""  # none where the job's own tensors are the cause
    variables: tuple[str, ...] = ()
    is_a_limit: bool = False

    @property
    def is_own_tensors(self) -> bool:
        return self.is_a_limit or not self.fix


def cause(message: str) -> Cause:
    seen = figures(message)
    monitor = "rocm-smi" if message.startswith("HIP") else "nvidia-smi"
    requested, total, free, idle = seen.requested or 0, seen.total or 0, seen.free or 0, seen.idle or 0
    if limit := re.match(r"MPS backend.*?max allowed: ([\d.]+ \w+)", message):
        story = f"torch may use {limit[1]} of the Mac's memory, which the GPU shares with all other programs."
        return Cause("The Mac's GPU ran out of memory", story)
    if "more than 1EB" in message or requested > total > 0:
        return Cause(
            "One tensor is larger than the whole GPU",
            "Freeing memory cannot help.",
            "Check the shapes at this line for a size or a broadcast that you did not mean. If they are"
            " right, work through the data in pieces.",
        )
    if "preemptively" in message or (seen.allowed and free >= requested):
        return Cause(
            "The job reached the limit that was set on its GPU memory",
            f"It may use only {size(seen.allowed)}." if seen.allowed else "",
            "Raise the fraction given to torch.cuda.set_per_process_memory_fraction, or make the batch"
            " smaller.",
            is_a_limit=True,
        )
    others = max(0, seen.outside - CONTEXT_BYTES) if seen.others is None else seen.others
    if others > OTHERS_SHARE * total and others + free >= requested:
        return Cause(
            "Other processes are using the GPU's memory"
            if seen.others
            else "Much of the GPU's memory is not torch's",
            "Without them the request would have fitted."
            if seen.others
            else "Other processes hold it, or another framework in this one, such as TensorFlow or JAX.",
            "See what they are, then close your own (often an old notebook) or choose another GPU:\n"
            f"{monitor}",
        )
    if idle > FRAGMENTED_SHARE * total > 0 and idle + free >= requested > free:
        return Cause(
            "The GPU's free memory is in pieces too small to use",
            "There was room in all, but not in one piece: the memory is fragmented.",
            "Let torch join the pieces (2.1 or newer; before that, use max_split_size_mb:128):\n"
            "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            ("PYTORCH_CUDA_ALLOC_CONF",),
        )
    if not requested:
        return Cause(
            "The GPU ran out of memory",
            "The message has no figures. If this was the first use of the GPU, other processes had"
            " filled it.",
            f"See who holds its memory. If it is this job, make the batch smaller:\n{monitor}",
        )
    return Cause("The GPU ran out of memory")


def explain(error: Error) -> Finding | None:
    if not (found := signatures.GPU_REFUSED.search(error.printed)):
        return None
    why = cause(error.message)
    return Finding(
        "out-of-memory",
        "problem",
        # cuBLAS and cuDNN say that an allocation failed after other faults too.
        proven_if_excluded(
            earlier_fault=not found["library"], only_quoted=signatures.FROM_AN_ALLOCATOR.search(error.type)
        ),
        why.summary,
        locations(blame(error.stack)),
        why.variables,
        (f"{_account(figures(error.message))} {why.story}".strip(),),
        (why.fix or SMALLER_BATCH,),
    )
