"""Shared memory (/dev/shm) has no room for the batches."""

from __future__ import annotations

import errno
import re
import signal
from collections.abc import Iterable

from ...evidence.base import Stack, passes_through
from ...evidence.events import Error, Raised, SharedMemory
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ...units import size
from ..advice import LARGER_SHM, fewer_batches
from ..certainty import proven_if_excluded
from ..model.stall import Stall
from ..model.what_failed import FULL_BYTES, deaths, errors_behind, fatal, led_to_failure, loader_in_use
from ..pasted.cleaning import Text
from ..phrases import blame, locations
from ..registry import on_check, on_failure, on_hang, on_message, problem, proven_if_raised
from .worker_died import RUN_IT

_SHARING_FILES = ("/storage.py", "/collate.py", "/reductions.py", "/shared_memory.py", "/queues.py")
# Two workers with two batches each on their way, of 64 ImageNet-sized pictures, take 154 MB.
TOO_LITTLE_SHM_BYTES, LITTLE_SHM_BYTES = 160e6, 1e9


def _is_sharing(stack: Stack) -> bool:
    return any(passes_through(stack[:4], file) for file in _SHARING_FILES)


def _too_small(evidence: Evidence, pid: int, space: SharedMemory, stack: Stack, waiting: Stack) -> Finding:
    loader = loader_in_use(evidence, pid)
    in_flight = loader.workers * loader.prefetch if loader else 1
    story = [f"/dev/shm holds {size(space.total_bytes)}, with {size(space.free_bytes)} free when it failed."]
    fixes = []
    if space.storage_bytes:
        story[0] += f" One batch needs {size(space.storage_bytes)}"
        story[0] += (
            f", and {in_flight} can be on their way at once: {size(in_flight * space.storage_bytes)}."
            if in_flight > 1
            else "."
        )
    drags = space.storage_bytes > 2 * space.batch_bytes and passes_through(stack, "/queues.py")
    if drags:
        story.append(
            f"Its tensors come to only {size(space.batch_bytes)}, but they are views, and a view is sent"
            " with the whole tensor that it was cut from."
        )
        fixes.append("Copy each slice before the dataset returns it:\nreturn patch.clone()")
    fixes += [fewer_batches(loader), LARGER_SHM]
    return Finding(
        "shm-exhausted",
        "problem",
        proven_if_excluded(truncated_mapping=_is_sharing(stack) or space.storage_bytes > space.free_bytes),
        "Shared memory (/dev/shm) is too small for the batches"
        if loader
        else "Shared memory (/dev/shm) is full",
        locations(loader.site if loader else (), blame(stack), blame(waiting)),
        evidence=tuple(story),
        fixes=tuple(fixes[:2] if drags else fixes),
    )


def _shared_memory(evidence: Evidence, exceptions: Iterable[Raised], waiting: Stack = ()) -> Finding | None:
    for raised in exceptions:
        for error in raised.errors if raised.shared_memory else ():
            is_full = error.errno == errno.ENOSPC or signatures.NO_SPACE.search(error.message)
            is_shm = signatures.SHARED_MEMORY_FULL.search(error.message) or (
                is_full and _is_sharing(error.stack)
            )
            if raised.shared_memory and is_shm:
                return _too_small(evidence, raised.pid, raised.shared_memory, error.stack, waiting)
    return None


@on_failure
def shm_exhausted(evidence: Evidence) -> Finding | None:
    space = next((raised.shared_memory for raised, _ in fatal(evidence) if raised.shared_memory), None)
    for death in deaths(evidence):
        # torch blames shared memory for any SIGBUS, but a truncated memory-mapped file gives one too.
        if (
            space
            and death.status == -signal.SIGBUS
            and (_is_sharing(death.stack) or space.free_bytes < FULL_BYTES)
        ):
            return _too_small(evidence, death.pid, space, death.stack, ())
    return _shared_memory(evidence, led_to_failure(evidence))


@on_message(signatures.SHARED_MEMORY_FULL)
def _in_text(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    return problem(
        "shm-exhausted",
        proven_if_raised(error),
        "Shared memory (/dev/shm) is full",
        error,
        "A loader worker could not put a batch there.",
        fewer_batches(None),
        LARGER_SHM,
    )


@on_message(signatures.NO_SPACE)
def _semaphore_in_text(_text: Text, error: Error, _found: re.Match[str]) -> Finding | None:
    if not passes_through(error.stack[:1], "multiprocessing/synchronize.py"):
        return None
    story = (
        "multiprocessing could not make a lock. Linux keeps those there, and not on a disk:\ndf -h /dev/shm"
    )
    return problem("shm-exhausted", "likely", "Shared memory (/dev/shm) is full", error, story, LARGER_SHM)


@on_message(signatures.BUS_ERROR)
def _bus_error(text: Text, error: Error, _found: re.Match[str]) -> Finding:
    mapped = "A memory-mapped file that is cut short or replaced while in use gives"
    if re.search(r" (?:\d{2,}(?:\.\d)?G|[\d.]+T) [0-4]?\d% /dev/shm", text.flat):
        return problem(
            "worker-died",
            "likely",
            "A loader worker crashed with a bus error",
            error,
            f"torch blames shared memory, but /dev/shm has room. {mapped} this signal.",
            "Do not rewrite files that workers have mapped.",
            RUN_IT,
        )
    return problem(
        "shm-exhausted",
        "likely",
        "Shared memory (/dev/shm) is probably too small",
        error,
        f"A loader worker died of a bus error, and this is the usual cause. {mapped} the same signal, so"
        " look first:\ndf -h /dev/shm",
        fewer_batches(None),
        LARGER_SHM,
    )


@on_hang
def _as_a_hang(stall: Stall) -> Finding | None:
    return _shared_memory(stall.evidence, *errors_behind(stall))


@on_check
def _on_this_machine(found: Installation) -> Finding | None:
    total, free = found.limits.machine.shm_bytes, found.limits.shm_free_bytes
    if free >= LITTLE_SHM_BYTES:
        return None
    story = (
        f"It holds {size(total)}, with {size(free)} free. Loader workers pass every batch through it, two"
        " each at a time, and 64 pictures of 224 by 224 take 39 MB."
    )
    return Finding(
        "shm-exhausted",
        "problem" if free < TOO_LITTLE_SHM_BYTES else "note",
        "likely",
        "Shared memory (/dev/shm) has little room for batches",
        evidence=(story,),
        fixes=(
            "See what fills it:\nls -lS /dev/shm" if free < total / 2 else LARGER_SHM,
            fewer_batches(None),
        ),
    )
