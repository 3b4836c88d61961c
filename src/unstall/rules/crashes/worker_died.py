"""A worker process or a helper thread died, and the job failed or hung for want of it."""

from __future__ import annotations

import re
import signal
from itertools import pairwise

from ...evidence.base import Stack, passes_through, user_frames
from ...evidence.events import ChildStarted, Error, Raised, ThreadStarted
from ...evidence.run import Evidence
from ...evidence.snapshots import Thread
from ...findings import Certainty, Finding, Severity
from ...probe import signatures
from ...probe.remedies import names
from ..certainty import proven_if_excluded
from ..model.python_waits import waits_for_pool
from ..model.stall import Stall
from ..model.waits import ON_THE_JOB_ITSELF, Wait, runs_users_code
from ..model.what_failed import (
    LONG_AGO_S,
    Death,
    deaths,
    fatal,
    gave_up_waiting,
    healed,
    last_progress_t,
    led_to_failure,
    loader_in_use,
    loader_of_worker,
)
from ..phrases import at, blame, ending, error_line, locations, sentence, thread_called
from ..registry import on_failure, on_hang, on_unexplained_hang

_NOTICED_WITHIN_S = 2  # A job that made progress for longer than this after a death did not fail of it.
_FOR_A_HELPER = ("signal", "message", "lock", "sleep", "looping")
_ASKS_FOR_A_MESSAGE = ("empty", "qsize", "poll")
_QUEUES = ("multiprocessing/queues.py", "multiprocessing/managers.py")
FOR_SIGNAL: dict[int | None, str] = {
    -signal.SIGSEGV: "Compiled code used memory that was freed or never its own. Look for a view or pointer"
    " that outlives the file or buffer behind it, and copy the data first. Or look for indices that nothing"
    " checks, as in a sparse tensor built without check_invariants=True.",
    -signal.SIGBUS: "A memory-mapped file was probably cut short or replaced while it was in use. Do not"
    " rewrite files that another process has mapped, and give each process that writes a file of its own.",
    -signal.SIGABRT: "Compiled code aborted it. Look above for the last thing that it printed.",
    -signal.SIGILL: "A library there was built for a newer CPU. Install a build that fits this one.",
    -signal.SIGFPE: "Compiled code divided by zero. Look for an empty input, or a size or stride of 0.",
}
_ADVICE = FOR_SIGNAL | {
    -signal.SIGKILL: "Something outside the worker killed it, often for using too much memory. Check the"
    " memory limit and the scheduler's log."
}
_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL)  # Its own code causes these.
REMOVE_IT = "Handle or remove the cause at that line."
_PASS_IT_ON = (
    "So that the next error is not a hang, have the thread pass it on:\n"
    "except Exception as error:\n    queue.put(error)"
)
RUN_IT = "Run the job under `unstall run`, which records the line and the sample."
_RENEW = "Let unstall start new workers. Run the cell again with this first line:\n%%unstall --fix"


def _sample(death: Death) -> str:
    progress = death.progress
    if progress.sample < 0:
        return ""
    return (
        f" while loading {'' if progress.sample_is_exact else 'the batch that starts with '}sample"
        f" {progress.sample}"
    )


def _process_died(
    evidence: Evidence,
    death: Death,
    severity: Severity,
    certainty: Certainty,
    outcome: str,
    waiting: Stack,
    hangs: bool = False,
) -> Finding:
    loader = loader_of_worker(evidence, death.pid)
    name = "loader worker" if loader else "worker process"
    how = f"raised {error_line(death.raised.errors[0])}" if death.raised else ending(death.status)
    fixes = [_ADVICE.get(death.status, REMOVE_IT)]
    if death.raised and death.raised.errors[0].type == "SystemExit":
        fixes = ["Do not exit in a worker, whose task is then lost. Skip the item, or raise an exception."]
    if loader and death.progress.sample >= 0:
        fixes[0] += f" To try it without workers:\ndataset[{death.progress.sample}]"
    elif not loader and hangs:
        fixes.append(
            "To get an error in place of a hang, use concurrent.futures.ProcessPoolExecutor, or wait"
            " with a timeout."
        )
    return Finding(
        "worker-died",
        severity,
        certainty,
        f"A {name} {'crashed' if death.stack else 'died'}",
        locations(blame(death.stack), blame(waiting), loader.site if loader else death.origin),
        evidence=(f"The {name} (process {death.pid}) {how}{_sample(death)}.", outcome),
        fixes=tuple(fixes),
    )


def _thread_died(
    raised: Raised, certainty: Certainty, outcome: str, waiting: Stack, sends: bool = True
) -> Finding:
    error = raised.errors[0]
    name = sentence(thread_called(raised.name)) if raised.where == "thread" else "A task in a thread pool"
    return Finding(
        "worker-died",
        "problem",
        certainty,
        "A thread that the job was waiting for crashed",
        locations(blame(error.stack), blame(waiting), raised.origin),
        evidence=(f"{name} raised {error_line(error)}", outcome),
        fixes=(f"{REMOVE_IT} {_PASS_IT_ON}" if sends else REMOVE_IT,),
    )


def _has_live_source(stall: Stall, wait: Wait) -> bool:
    """Return whether the wait ends at a thread that is alive, and held up by something outside the job."""
    last = stall.last
    is_behind = any(waiter is wait for waiter in stall.waiters(last))
    return is_behind and last.kind not in ON_THE_JOB_ITSELF


def _is_handing_over(wait: Wait) -> bool:
    return wait.call.kind == "write" or passes_through(wait.stack[:2], "/queue.py", "put", "join")


def _never_came(stall: Stall, wait: Wait) -> str:
    lack = "What it was to send never came."
    if wait.kind == "lock":
        lack = "A lock that it may have held stays locked."
    elif _is_handing_over(wait):
        lack = "What the job hands to it is no longer taken."
    return f"{lack} {stall.story(wait)}"


def _may_try_again(thread: Thread) -> bool:
    """Return whether it may yet start a dead thread's work again. A monitor that only goes round does not."""
    if runs_users_code(thread):
        goes_round = any(context.loop and thread.is_users(context.depth) for context in thread.contexts)
        supervises = any(h.kind in ("thread", "pool") and thread.is_users(h.depth) for h in thread.handles)
        return supervises or not goes_round
    # A Timer shows none of its function, and is the one thread that waits in `run` itself.
    callers = (outer for inner, outer in pairwise(thread.stack) if inner.is_in("/threading.py", "wait"))
    return any(frame.is_in("/threading.py", "run") for frame in callers)


def _dead_thread(stall: Stall, wait: Wait, since_t: float) -> Finding | None:
    dead = [
        r for r in stall.evidence.of(Raised) if r.where in ("thread", "future") and r.pid == wait.process.pid
    ]
    sources = [raised for raised in dead if wait.handle and wait.handle.id in raised.handles]
    recent = [r for r in dead if r.t > since_t or (r.where == "thread" and stall.is_closed)]
    suspects = sources or ([] if _has_live_source(stall, wait) else recent)
    if not suspects:
        return None
    may_send = wait.on or any(map(_may_try_again, stall.others_that_may_act(wait)))
    is_alone = stall.is_still and all(stall.ways_out_excluded(wait).values()) and not may_send
    certainty = proven_if_excluded(unrelated_crash=sources, another_sender=stall.is_closed or is_alone)
    if certainty == "proven" or stall.is_closed or stall.is_overdue:
        return _thread_died(
            suspects[-1], certainty, _never_came(stall, wait), wait.stack, sends=not _is_handing_over(wait)
        )
    return None


def _went_on_after(evidence: Evidence, death: Death) -> bool:
    """Return whether the job has since started other children, at another line, and so got past the death."""
    later = (child for child in evidence.of(ChildStarted) if child.t > death.t and not child.loader)
    return any(child.site and child.site != death.origin for child in later)


def _dead_children(stall: Stall, wait: Wait, since_t: float) -> list[Death]:
    evidence, family = stall.evidence, (wait.process.pid, wait.process.parent)
    children = {child.child for child in evidence.of(ChildStarted) if child.pid in family}
    if wait.kind != "lock":  # Its successor has made its batches, but cannot free what it held.
        children -= healed(evidence)
    found = [d for d in deaths(evidence) if d.pid in children and (stall.is_closed or d.t > since_t)]
    return found + [
        Death(evidence.now, ended.pid, ended.status, (), None, evidence.progress(ended.pid), ())
        for ended in stall.latest.processes
        if ended.status and ended.parent == wait.process.pid and ended.pid not in {d.pid for d in found}
    ]


def _dead_process(stall: Stall, wait: Wait, since_t: float) -> Finding | None:
    found = _dead_children(stall, wait, since_t)
    fresh = [death for death in found if not _went_on_after(stall.evidence, death)]
    if not found or (not fresh and _has_live_source(stall, wait)):
        return None
    is_for_process = any(w.kind == "message" and runs_users_code(w.thread) for w in stall.chain)
    certainty = proven_if_excluded(
        another_sender=stall.is_closed,
        wait_for_a_thread=is_for_process or waits_for_pool(wait.stack),
        lock_that_another_left_locked=wait.kind != "lock",
        death_that_the_job_got_over=fresh,
    )
    if certainty == "proven" or stall.is_closed or stall.is_overdue:
        death, outcome = (fresh or found)[0], _never_came(stall, wait)
        return _process_died(stall.evidence, death, "problem", certainty, outcome, wait.stack, hangs=True)
    return None


@on_hang
def worker_died_hang(stall: Stall) -> Finding | None:
    since_t = stall.latest.since_t - LONG_AGO_S
    waits = [wait for wait in stall.chain if wait.kind in _FOR_A_HELPER and blame(wait.stack)]
    found = (rule(stall, wait, since_t) for wait in waits for rule in (_dead_thread, _dead_process))
    return next(filter(None, found), None)


def _polled_queues(wait: Wait) -> set[str]:
    """Return the names of the queues and pipes that the thread's loop keeps asking for a message."""
    asked = (name.rpartition(".") for name in (wait.loop.tests if wait.loop else ()))
    return {owner for owner, _, method in asked if method in _ASKS_FOR_A_MESSAGE}


def _awaits_a_thread(wait: Wait) -> bool:
    """Return whether it waits on a queue that only a thread of its own process can fill."""
    is_polled = any(h.kind == "signal" and h.name in _polled_queues(wait) for h in wait.thread.handles)
    return is_polled or passes_through(wait.stack[:2], "/queue.py", "get")


def _awaits_a_message(wait: Wait) -> bool:
    if wait.loop is not None:
        return bool(_polled_queues(wait)) and not _awaits_a_thread(wait)
    return wait.kind == "message" and wait.call.kind != "write" and not waits_for_pool(wait.stack)


@on_unexplained_hang
def sender_exited(stall: Stall) -> Finding | None:
    """The job waits for a message, and the child that was to send it has exited without an error."""
    alive = {process.pid for process in stall.latest.processes if process.status is None}
    for wait in stall.of_kind("message", "sleep", "looping") if stall.is_overdue else ():
        children = stall.evidence.of(ChildStarted)
        started = [c for c in children if c.pid == wait.process.pid and c.site and not c.loader]
        # Children that another line started earlier belong to work that is over.
        gone = [child for child in started if child.child not in alive and child.site == started[-1].site]
        if not (gone and _awaits_a_message(wait) and runs_users_code(wait.thread)):
            continue
        if wait.polls or _has_live_source(stall, wait):
            continue
        story = (
            f"Child process {gone[-1].child}{at(gone[-1].site, ', started at ')}, has exited with no error:"
            " it returned, caught one or called exit. No other process is about to send."
        )
        fix = "Have the child send its end marker however it ends:\nfinally:\n    queue.put(None)"
        if wait.descriptor and not any(passes_through(wait.stack, file) for file in _QUEUES):
            fix = "Close your copy of the child's end once it has started. The wait then ends with EOFError."
        return Finding(
            "worker-died",
            "problem",
            "likely",
            "The job waits for a message from a process that has exited",
            locations(blame(wait.stack), gone[-1].site),
            evidence=(story, stall.story(wait)),
            fixes=(fix,),
        )
    return None


@on_unexplained_hang
def producer_gone(stall: Stall) -> Finding | None:
    """No thread is left to fill a queue, and no exception was seen."""
    evidence = stall.evidence
    for wait in stall.of_kind("signal", "sleep", "looping") if stall.is_overdue else ():
        others = [t for t in wait.process.threads if t is not wait.thread and user_frames(t.stack)]
        started = [event.site for event in evidence.of(ThreadStarted) if event.pid == wait.process.pid]
        if others or not _awaits_a_thread(wait):
            continue
        if started:
            story = (
                f"The thread{at(started[-1], ' started at ')} has ended with no error: it returned,"
                " or caught one."
            )
        elif evidence.start.attached_late:
            story = (
                "Only `unstall run` can see whether a thread died, and of what: look for a traceback"
                " in the output."
            )
        else:
            continue
        return Finding(
            "worker-died",
            "problem",
            "likely",
            "The job waits on a queue that no thread is left to fill",
            locations(blame(wait.stack), *started[-1:]),
            evidence=(story, stall.story(wait)),
            fixes=("Have the thread put its end marker however it ends:\nfinally:\n    queue.put(None)",),
        )
    return None


def _reports_a_death(error: Error) -> bool:
    return any(each.search(error.printed) for each in (signatures.WORKER_DIED, signatures.BUS_ERROR))


def _is_tied(evidence: Evidence, error: Error, death: Death) -> bool:
    """Return whether the job's error is about this death. torch gives the worker's number, and pools none."""
    if not _reports_a_death(error):
        return False
    is_recent = death.t > last_progress_t(evidence) - LONG_AGO_S and not _went_on_after(evidence, death)
    if not passes_through(error.stack, "/dataloader.py") and "DataLoader" not in error.message:
        return is_recent
    is_worker = loader_of_worker(evidence, death.pid) is not None
    return str(death.pid) in re.findall(r"\d+", error.message) or (is_worker and is_recent)


@on_failure
def worker_died(evidence: Evidence) -> Finding | None:
    errors = [error for raised, error in fatal(evidence) if raised.where == "main"]
    told = next((e for e in errors if _reports_a_death(e)), None)
    gave_up = next(filter(gave_up_waiting, errors), None)
    last_t = last_progress_t(evidence)
    if (error := told or gave_up) is not None:
        outcome = f"The job then failed with {error.type}."
        for death in sorted(deaths(evidence), key=lambda each: not _is_tied(evidence, error, each)):
            if told or (death.t > last_t - LONG_AGO_S and (death.raised or death.status < 0)):
                certainty = proven_if_excluded(unrelated_death=_is_tied(evidence, error, death))
                return _process_died(evidence, death, "problem", certainty, outcome, error.stack)
        for raised in led_to_failure(evidence):
            if raised.where == "thread":
                return _thread_died(raised, "likely", outcome, error.stack)
    was_interrupted = evidence.end is not None and evidence.end.exit_code < 0
    unexplained = [] if was_interrupted else deaths(evidence)
    for death in unexplained:
        # The job's error says nothing of a worker, so only the timing ties the two together.
        if evidence.failed and death.t > last_t - _NOTICED_WITHIN_S and (death.raised or death.stack):
            return _process_died(evidence, death, "problem", "likely", "The job then failed.", ())
    for death in unexplained:
        if death.stack and not death.raised:
            certainty = proven_if_excluded(signal_from_outside=death.status in _FAULTS)
            outcome = "The job kept running, but that process's results never arrived."
            return _process_died(evidence, death, "note", certainty, outcome, ())
    return None


@on_failure
def ended_workers(evidence: Evidence) -> Finding | None:
    """torch waits for workers inside `_reset` only when it uses them for a further epoch."""
    for raised, error in fatal(evidence):
        is_reuse = passes_through(error.stack, "/utils/data/dataloader.py", "_reset")
        if is_reuse and signatures.WORKER_DIED.search(error.printed):
            loader = loader_in_use(evidence, raised.pid)
            site = loader.site if loader else ()
            can_renew = evidence.start.in_notebook and names.HEAL_WORKERS not in evidence.start.fixes
            return Finding(
                "worker-died",
                "problem",
                "likely",
                "The loader's persistent workers have ended",
                locations(site, blame(error.stack)),
                evidence=(
                    f"The loader{at(site, ' built at ')} keeps its workers from one epoch to the next, and"
                    " they were gone when this one began. An interrupt ends them, and torch does not start"
                    " new ones.",
                ),
                fixes=("Build the loader again.", *([_RENEW] if can_renew else [])),
            )
    return None


@on_failure
def sender_left_early(evidence: Evidence) -> Finding | None:
    """A tensor on a queue is only a ticket, which the receiver must redeem with the living sender."""
    for raised, error in fatal(evidence):
        is_redeeming = passes_through(error.stack, "/multiprocessing/reductions.py", "rebuild_storage_fd")
        is_gone = error.type in ("FileNotFoundError", "EOFError") or error.type.startswith("Connection")
        if is_redeeming and is_gone and not passes_through(error.stack, "/utils/data/dataloader.py"):
            started = [c.site for c in evidence.of(ChildStarted) if c.pid == raised.pid and not c.loader]
            return Finding(
                "worker-died",
                "problem",
                "likely",
                "A process exited while its tensors were still on the queue",
                locations(blame(error.stack)[:1], *started[-1:]),
                evidence=(
                    "A tensor's memory is fetched from its sender as it is taken off the queue, and the"
                    f" sender was gone: {error_line(error)}",
                ),
                fixes=(
                    "Keep the sender alive until all has been received:\n"
                    "done.wait()  # its last line; the receiver calls done.set()",
                    "Send arrays, which are copied:\nqueue.put(tensor.numpy())",
                ),
            )
    return None
