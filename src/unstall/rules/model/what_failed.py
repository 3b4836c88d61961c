"""The exceptions and deaths in a run, and which of them ended it or left it waiting."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.events import ChildFailed, ChildStarted, Error, FileState, LoaderSeen, Raised, TorchLoaded
from ...evidence.ranks import SubprocessFailed
from ...evidence.remedies import WorkersReplaced
from ...evidence.run import Evidence, Exited
from ...evidence.samples import Progress
from ..phrases import blame
from . import rank_roster
from .stall import Stall

LONG_AGO_S = 60  # a death this long before the last progress is blamed only if nothing else can be
MOST_FAILED_STARTS = 4  # After more than this, a pool is replacing workers that can never start.
JUST_BEFORE_S = 10  # A script that catches a failed load prints it and exits within this long.
_GAVE_UP_WAITING = re.compile(r"^(Empty|EOFError|TimeoutError|Broken\w+|Connection\w+)|timed out")
FULL_BYTES = 1 << 20  # A write that fails has taken all but the last few blocks.


def fatal(evidence: Evidence) -> Iterator[tuple[Raised, Error]]:
    """Each exception, and each of its causes, that ended a process and with it the training."""
    for raised in evidence.of(Raised):
        # A shell script may swallow the exit status of the Python in it.
        ended_training = raised.where == "main" and evidence.last(TorchLoaded, raised.pid) is not None
        if ended_training or (evidence.failed and raised.where in ("main", "process")):
            yield from ((raised, error) for error in raised.errors)


def gave_up_waiting(error: Error) -> bool:
    return bool(_GAVE_UP_WAITING.search(error.printed))


def last_progress_t(evidence: Evidence) -> float:
    return max((evidence.progress(pid).last_t for pid in evidence.trainers), default=0)


def _passes_on(final: Error, error: Error) -> bool:
    if error.message:
        return error.message[:200] in final.message
    return error.type == final.type or error.type in final.message


def led_to_failure(evidence: Evidence) -> list[Raised]:
    """The fatal exceptions, after those in workers and helpers that they pass on or that came just before."""
    last, since_t = list(fatal(evidence)), last_progress_t(evidence) - LONG_AGO_S

    def is_behind(raised: Raised) -> bool:
        if any(raised is each or _passes_on(error, raised.errors[0]) for each, error in last):
            return True
        # A worker with no descriptors left may be unable even to send its error.
        return raised.t > since_t and (raised.where in ("feeder", "thread") or bool(raised.descriptors))

    if last:
        return list(filter(is_behind, evidence.of(Raised)))
    # `raise SystemExit` leaves no exception behind: only a load that failed just before the job did.
    end = evidence.end
    if end is None or end.ended_by_unstall or not 0 < end.exit_code < 128:
        return []
    loads = (raised for raised in evidence.of(Raised) if raised.where == "load")
    return [r for r in loads if r.t > max(end.t - JUST_BEFORE_S, evidence.progress(r.pid).last_t)]


def loader_of_worker(evidence: Evidence, pid: int) -> LoaderSeen | None:
    started = next((child for child in reversed(evidence.of(ChildStarted)) if child.child == pid), None)
    return evidence.loader(started.pid, started.loader) if started else None


def bad_statuses(evidence: Evidence) -> dict[int, tuple[float, int]]:
    """When and how each child ended badly, as its parent saw it."""
    found = {failed.child: (failed.t, failed.status) for failed in evidence.of(ChildFailed)}
    return found | {failed.child: (failed.t, failed.status) for failed in evidence.of(SubprocessFailed)}


class Death(NamedTuple):
    t: float
    pid: int
    status: int
    stack: Stack
    raised: Raised | None
    progress: Progress
    origin: Stack


def healed(evidence: Evidence) -> set[int]:
    """The dead workers whose work `--fix` gave to others."""
    replaced = (each for each in evidence.of(WorkersReplaced) if each.successor != "none")
    return {worker.pid for each in replaced for worker in each.lost}


def deaths(evidence: Evidence) -> list[Death]:
    """The multiprocessing children, other than ranks, that ended badly and unasked, earliest first."""
    started = {child.child: child for child in evidence.of(ChildStarted)}
    exits = {exited.last.pid: exited for exited in evidence.of(Exited)}
    ends = {failed.child: (failed.t, failed.status) for failed in evidence.of(ChildFailed)}
    for pid, exited in exits.items():  # Its parent may never have looked.
        if pid in started and exited.status and exited.status != -signal.SIGTERM and pid not in ends:
            ends[pid] = (exited.t, exited.status)
    found = []
    ranks = {rank.pid for attempt in rank_roster.attempts(evidence) for rank in attempt}
    for pid, (t, status) in ends.items():
        if pid in ranks:
            continue
        raised = next(
            (r for r in evidence.of(Raised) if r.pid == pid and r.where in ("process", "main")), None
        )
        stack = raised.errors[0].stack if raised else exits[pid].crash if pid in exits else ()
        origin = started[pid].site if pid in started else ()
        found.append(Death(t, pid, status, stack, raised, evidence.progress(pid), origin))
    return sorted(found, key=lambda death: (death.status == -signal.SIGTERM, not death.stack, death.t))


def loader_in_use(evidence: Evidence, pid: int) -> LoaderSeen | None:
    """Return the loader that a process works for, or else the one that it last took a batch from."""
    return loader_of_worker(evidence, pid) or evidence.loader(pid, evidence.progress(pid).loader)


def failed_files(evidence: Evidence) -> list[tuple[Raised, FileState]]:
    return [(raised, raised.file) for raised in led_to_failure(evidence) if raised.file]


def is_full(file: FileState) -> bool:
    return bool(file.total_bytes) and (file.free_bytes < FULL_BYTES or file.free_inodes == 0)


def errors_behind(stall: Stall) -> tuple[list[Raised], Stack]:
    """Return the errors that may have cost the job a batch or a message, and where it waits for that."""
    waits = [w for w in stall.chain if w.kind in ("batch", "message", "signal") and blame(w.stack)]
    if not waits or not (stall.is_closed or stall.is_overdue or stall.is_abandoned(waits[0])):
        return [], ()
    return [raised for raised in stall.evidence.of(Raised) if raised.where != "load"], waits[0].stack
