"""Failures of loader workers that a text decides."""

from __future__ import annotations

import re

from ...evidence.base import passes_through
from ...evidence.events import Error
from ...findings import Finding
from .. import crashes
from ..limits import FEWER_BATCHES, LARGER_SHM
from .cleaning import Text
from .signs import on, problem

CLUES = (
    "shared memory", "</torch_", "open files", "ancdata", "worker (pid", "terminated abruptly", "pickle",
    "local object", "bootstrapping", "get attribute",
)  # fmt: skip
_RUN_IT = "Run the job under `unstall run`, which records the line and the sample."


@on(
    r"(?:\[Errno 24\]|: |\()\s?Too many open files(?! in system)|Too many open files\. Communication"
    r"|received 0 items of ancdata"
)
def _descriptors(_text: Text, error: Error, found: re.Match[str]) -> Finding:
    return problem(
        "fd-exhausted",
        "likely" if "ancdata" in found[0] else "proven",
        "The job has too many files open",
        error,
        "Each tensor that comes from a loader worker holds a file open for as long as it is kept, as does"
        " each file that is never closed.",
        "Close files when you have read them, and keep only copies of batches:\ntensor.clone()",
        'Raise the limit, which needs no root:\nulimit -n "$(ulimit -Hn)"',
    )


@on(
    r"unable to (?:write to|allocate shared memory ?\(shm\) for) file <?/torch_\w+>?(?:: (?=No space)"
    r"|(?!>?:|\w))"
)
def _shared_memory(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    return problem(
        "shm-exhausted",
        "proven",
        "Shared memory (/dev/shm) is full",
        error,
        "A loader worker could not put a batch there.",
        FEWER_BATCHES,
        LARGER_SHM,
    )


@on(r"worker \(pid \d+\) is killed by signal: Bus error|Unexpected bus error encountered in worker")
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
            _RUN_IT,
        )
    return problem(
        "shm-exhausted",
        "likely",
        "Shared memory (/dev/shm) is probably too small",
        error,
        f"A loader worker died of a bus error, and this is the usual cause. {mapped} the same signal, so"
        " look first:\ndf -h /dev/shm",
        FEWER_BATCHES,
        LARGER_SHM,
    )


@on(r"An attempt has been made to start a new process before the current process has finished")
def _no_guard(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    return crashes.no_main_guard(error.stack)


@on(r"Can't get attribute '(\w+)' on <module '__(?:mp_)?main__'")
def _not_importable(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if not passes_through(error.stack, "multiprocessing/spawn.py"):
        return None
    return crashes.not_importable(found[1])


@on(
    r"(?:[Cc]an't|cannot) (?:pickle|get local object) (?:local object )?(?:<function \S+|'[^']+'|\S+)"
    r"|\b\w{1,40} objects cannot be pickled"
)
def _unpicklable(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if passes_through(error.stack, "multiprocessing/queues.py", "_feed"):
        return problem(
            "lost-batch",
            "likely",
            "A batch was dropped on its way from a worker",
            Error("", ""),
            f"It could not be pickled, so the loop waits for it for ever: {found[0]}",
            "Return only finished data from the dataset and collate function: tensors, arrays, numbers and"
            " strings.",
        )
    if not any(
        re.search(r"popen_(spawn|forkserver)|data/dataloader\.py", frame.file) for frame in error.stack
    ):
        return None
    return problem(
        "unpicklable-dataset",
        "proven",
        "Something cannot be sent to the workers",
        error,
        f"With spawn or forkserver, workers get their data by pickle: {found[0]}",
        "Make it a function or class at the top level of a module. functools.partial can bind its arguments."
        if re.search("local|lambda", found[0])
        else "Store None there, and create it in each worker on first use, inside __getitem__.",
    )


@on(
    r"DataLoader worker \(pid(?:\(s\))? [\d, ]+\) (?:is killed by signal: (?!Bus)([A-Z][a-z ]+)"
    r"|exited unexpectedly)"
    r"|Unexpected (segmentation fault) encountered in worker"
    r"|A (?:child )?process (?:in the process pool was )?terminated abruptly"
)
def _worker_died(text: Text, error: Error, found: re.Match[str]) -> Finding:
    signal = re.search(r"killed by signal: ([A-Z][a-z]+(?: [a-z]+){0,2})", text.flat)
    how = (signal[1] if signal else found[2] or "").lower()
    story = f"It ended with the signal '{how}'." if how else "The text does not say why."
    if how.startswith("killed"):
        story = "Something outside killed it. Most often that is the system, when memory runs out."
    return problem(
        "worker-died",
        "proven",
        f"A {'worker process' if 'abruptly' in found[0] else 'loader worker'} died",
        error,
        story,
        _RUN_IT,
        "To see an error in place of the death, load in the main process:\nDataLoader(..., num_workers=0)",
    )


SIGNS = (_descriptors, _shared_memory, _bus_error, _no_guard, _not_importable, _unpicklable, _worker_died)
