"""A worker that died, as far as a log shows it."""

from __future__ import annotations

import re

from ...evidence.base import passes_through
from ...evidence.events import Error
from ...findings import Finding
from ...probe import signatures
from ..model.what_failed import (
    gave_up_waiting,
)
from ..pasted import tracebacks
from ..pasted.cleaning import Text
from ..phrases import error_line
from ..registry import on_message, on_unexplained_text, problem, proven_if_raised
from .worker_died import REMOVE_IT, RUN_IT

# These are named as torch prints them.
_OWN_FAULTS = ("segmentation", "aborted", "floating", "illegal")
_ASKED_TO_STOP = ("terminated", "interrupt", "hangup")


@on_message(signatures.WORKER_DIED)
def _in_text(text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    signal = re.search(r"killed by signal: ([A-Z][a-z]+(?: [a-z]+){0,2})", text.flat)
    how = (signal[1] if signal else found["signal"] or "").lower()
    is_leaving = "KeyboardInterrupt" in text.flat or passes_through(error.stack, "/dataloader.py", "__del__")
    if how in _ASKED_TO_STOP and is_leaving:
        return None  # A job that is on its way out ends its own workers.
    story = f"It ended with the signal '{how}'." if how else "The text does not say why."
    if how.startswith("killed"):
        story = "Something outside killed it. Most often that is the system, when memory runs out."
    if how in _ASKED_TO_STOP:
        story += " That is a request to stop: a scheduler, a launcher or the job itself may have sent it."
    return problem(
        "worker-died",
        # Any other signal was sent to it, and a bare exit may follow from any error above it.
        proven_if_raised(error, ended_from_outside=how.startswith(_OWN_FAULTS)),
        f"A {'worker process' if found['pool'] else 'loader worker'} died",
        error,
        story,
        RUN_IT,
        "To see an error in place of the death, load in the main process:\nDataLoader(..., num_workers=0)",
    )


@on_unexplained_text
def _helper_in_text(text: Text) -> Finding | None:
    """A child or a thread prints its own traceback, and what waited for it then fails in another way."""
    errors = [printed.error for printed in tracebacks.all_errors(text)]
    for number, error in enumerate(errors):
        is_child = passes_through(error.stack, "multiprocessing/process.py", "_bootstrap")
        is_helper = is_child or passes_through(error.stack, "/threading.py", "_bootstrap_inner")
        waiter = next(filter(gave_up_waiting, reversed(errors[number + 1 :])), None)
        if is_helper and waiter and not gave_up_waiting(error):
            story = f"It raised {error_line(error)}. The {waiter.type} below it only follows from that."
            summary = (
                "A worker process crashed" if is_child else "A thread that the job was waiting for crashed"
            )
            return problem("worker-died", "likely", summary, error, story, REMOVE_IT)
    for error in errors:  # A batch's tensors are fetched from its worker after the batch itself has arrived.
        if passes_through(error.stack, "torch/multiprocessing/reductions.py", "rebuild_storage_fd"):
            story = f"It was gone when the loop came for its tensors, which raised {error_line(error)}"
            return problem("worker-died", "likely", "A worker process has ended", error, story, RUN_IT)
    return None
