"""The job waits on a pipe, a socket, a disk or another program's lock file."""

from __future__ import annotations

from ...evidence.base import passes_through
from ...evidence.snapshots import Process
from ...findings import Certainty, Finding
from ...units import size
from ..certainty import proven_if_excluded
from ..model.polling import may_give_up
from ..model.stall import Stall
from ..model.waits import Wait, runs_users_code
from ..phrases import at, blame, locations, sentence, who
from ..registry import on_hang, on_unexplained_hang


def _blocked(stall: Stall, wait: Wait, certainty: Certainty, summary: str, story: str, fix: str) -> Finding:
    stacks = [blame(each.stack) for each in (wait, *stall.waiters(wait))]
    evidence = (story, stall.story(wait))
    return Finding("blocked-io", "problem", certainty, summary, locations(*stacks), (), evidence, (fix,))


def _for_good(stall: Stall, waiter: Wait) -> dict[str, bool]:
    """Return what could still make a parent turn to its child's pipe, and whether that is ruled out."""
    return {
        "another_thread_that_serves_it": not stall.others_that_may_act(waiter),
        "timeout": not may_give_up(waiter) and (waiter.kind == "child" or waiter.call.endless),
        "signal_handler": not waiter.thread.woken_by,
        "loop_that_goes_on_without_it": stall.holds_up_for_good(waiter),
    }


def _neglected_pipe(wait: Wait, waiter: Wait) -> tuple[str, str, str]:
    child = sentence(who(wait.process, wait.thread, may_be_main=False))
    parent = who(waiter.process, waiter.thread)
    instead = f"waits{at(waiter.stack)} for {'it on another pipe' if waiter.kind == 'pipe' else 'it to exit'}"
    if wait.call.kind == "write":
        story = (
            f"{child} has filled its output pipe ({size(wait.thread.moved_bytes)} read and written so far)."
            f" {sentence(parent)} should be reading it, but {instead}."
        )
        fix = "Read its output while you wait, or send that to a file:\nout, err = process.communicate()"
        return "A subprocess is stuck on a pipe that nobody reads", story, fix
    story = f"{child} waits for more input, which {parent} should write or close, but that {instead}."
    fix = "Flush or close its input before you wait for it:\nout, err = process.communicate(data)"
    return "A subprocess is waiting for input that never comes", story, fix


@on_hang
def unread_pipe(stall: Stall) -> Finding | None:
    """The process at the other end of a pipe is itself waiting for the one at this end."""
    for wait in stall.of_kind("pipe") if stall.is_still else ():
        # In a pipeline the parent may have an end open too, but it is the next program that uses it.
        pids = stall.graph.other_ends(wait.descriptor) if wait.descriptor else []
        ends = {pid: stall.graph.processes[pid] for pid in pids if pid != wait.process.pid}
        for waiter in stall.waiters(wait) if wait.call.kind in ("read", "write") else ():
            if waiter.process.pid not in ends or not (waiter.kind in ("child", "pipe") or waiter.polls):
                continue
            if any(end is not waiter.process and not end.forked for end in ends.values()):
                continue
            certainty = proven_if_excluded(
                **_for_good(stall, waiter), another_process_at_that_end=len(ends) == 1
            )
            if certainty == "proven" or stall.is_overdue:
                return _blocked(stall, wait, certainty, *_neglected_pipe(wait, waiter))
    return None


def _other_readers(stall: Stall, exiting: Wait) -> list[Wait]:
    """Return the threads that run the user's code in processes that could read what this one is sending."""
    sending = (stall.wait(node) for node in exiting.on if node in stall.graph.threads)
    pids = (pid for each in sending if each.descriptor for pid in stall.graph.other_ends(each.descriptor))
    mains = (stall.wait((pid, pid)) for pid in pids if (pid, pid) in stall.graph.threads)
    return [main for main in mains if runs_users_code(main.thread)]


def _feeder_calls(process: Process) -> list[str]:
    return [t.call.kind for t in process.threads if t.call and passes_through(t.stack, "/queues.py", "_feed")]


@on_hang
def unread_queue(stall: Stall) -> Finding | None:
    """A child cannot exit until what it has put on a queue is read, and its parent waits for it first."""
    for wait in stall.of_kind("exit"):
        waiter = next((each for each in stall.waiters(wait)[:1] if each.kind == "child" or each.polls), None)
        if waiter is None or not _feeder_calls(wait.process):
            continue
        # Children that share a queue take turns, so the one that is stuck writing may be another.
        children = (each for each in stall.latest.processes if each.parent == wait.process.parent)
        if not any("write" in _feeder_calls(child) for child in children):
            continue
        certainty = proven_if_excluded(**_for_good(stall, waiter), another_reader=stall.is_closed)
        if certainty == "proven" or stall.is_overdue:
            story = (
                f"Child process {wait.process.pid} cannot exit until what it put on a queue has been read."
                f" Its parent should be reading, but waits{at(waiter.stack)} for it to exit."
            )
            if others := [each for each in _other_readers(stall, wait) if each.process is not waiter.process]:
                story += f" Process {others[0].process.pid} has the queue open too, and may yet read it."
            fix = "Call queue.get() for every result before you call join()."
            return _blocked(
                stall, waiter, certainty, "A child is stuck on a queue that nobody reads", story, fix
            )
    return None


def _socket(wait: Wait) -> tuple[str, str, str]:
    link = wait.descriptor
    if link is not None and link.local and not link.peer:
        story = f"It listens on {link.local}, and nobody has connected."
        return (
            "The job is waiting for a connection",
            story,
            "Start the program that should connect, or check its address.",
        )
    story = "Nothing is arriving on a socket."
    if link is not None and link.peer:
        moved = (
            f"{size(link.sent_bytes)} sent"
            if wait.call.kind == "write"
            else f"{size(link.offset_bytes)} received"
        )
        story = f"The connection to {link.peer} has gone silent, with {moved} so far."
    fix = "Give the request a timeout and try again. For code that takes none:\nsocket.setdefaulttimeout(60)"
    return "A download or connection has stalled", story, fix


def _pipe(stall: Stall, wait: Wait) -> tuple[str, str, str]:
    if wait.call.kind == "open":
        story = (
            f"{wait.call.path or 'The file'} is a named pipe (FIFO), and nothing has opened its other end."
        )
        return (
            "The job waits to open a named pipe",
            story,
            "Start the program for the other end, or use a regular file.",
        )
    link, writes = wait.descriptor, wait.call.kind == "write"
    streams = {0: "its standard input", 1: "its standard output", 2: "its standard error"}
    name = (
        "a pipe" if link is None else link.target if link.kind == "file" else streams.get(link.fd, "a pipe")
    )
    act, needed = ("writing to", "reading") if writes else ("reading from", "writing")
    summary = f"The job is stuck on {'a full' if writes else 'an empty'} pipe"
    story = f"{sentence(who(wait.process, wait.thread))} is {act} {name}."
    # A process that only inherited the other end, and waits on this same pipe, is not the one to use it.
    ends = [end for end in map(stall.wait, wait.senders) if not _is_on_same_pipe(end, wait)]
    waiting = {waiter.process.pid for waiter in stall.waiters(wait)}
    ends.sort(key=lambda end: end.process.pid in waiting)  # A pipeline's parent often keeps an end open too.
    if not ends and link and wait.process.pid in stall.graph.other_ends(link):
        story += f" No other process is {needed} it, but its own copy of that end keeps the pipe open."
        return summary, story, "Close your own copy of the child's end as soon as the child has started."
    other, moved = "A program outside the job", ""
    if ends:
        other = sentence(who(ends[0].process, ends[0].thread, may_be_main=False))
        moved = f", having read and written {size(ends[0].thread.moved_bytes)} in all"
    fix = "Find out why the other end has stopped."
    if ends and not ends[0].process.forked:
        fix += " Give the wait a timeout:\nprocess.communicate(timeout=60)"
    return summary, f"{story} {other} should be {needed} it, and has stopped{moved}.", fix


def _is_on_same_pipe(end: Wait, wait: Wait) -> bool:
    own, other = wait.descriptor, end.descriptor
    return bool(own and other and (own.target, own.reads) == (other.target, other.reads))


def _is_only_a_symptom(stall: Stall, wait: Wait) -> bool:
    """Return whether the user's own code is held up behind this pipe, which is then the place to show."""
    return (
        wait.kind == "pipe"
        and wait is not stall.last
        and runs_users_code(stall.last.thread)
        and (any(waiter is wait for waiter in stall.waiters(stall.last)))
    )


@on_unexplained_hang
def blocked_io(stall: Stall) -> Finding | None:
    waits = stall.of_kind("disk", "socket", "pipe", "file-lock") if stall.is_overdue else []
    for wait in sorted(waits, key=lambda each: (each is not stall.last, not blame(each.stack))):
        if _is_only_a_symptom(stall, wait):
            continue
        if wait.kind == "socket":
            return _blocked(stall, wait, "likely", *_socket(wait))
        if wait.kind == "pipe":
            return _blocked(stall, wait, "likely", *_pipe(stall, wait))
        if lock := wait.thread.lock_file:
            if own := next((w for w in stall.waiters(wait) if w.process.pid in lock.holders), None):
                story = (
                    f"{lock.path} is locked by the job's own process {own.process.pid}, which is waiting too."
                )
                fix = "Release the lock before this wait. Each open() of the file takes a lock of its own."
                return _blocked(
                    stall, wait, "likely", "The job waits for a lock file that it holds itself", story, fix
                )
            story = (
                f"{lock.path} is held by process {', '.join(map(str, lock.holders))}, which is still alive."
            )
            fix = "Let that process finish or end it, or give this job a folder of its own."
            return _blocked(
                stall, wait, "likely", "Another process holds a lock file that the job needs", story, fix
            )
        path = wait.call.path or (wait.descriptor.target if wait.descriptor else "a file")
        story = f"The kernel has not answered a request for {path}. A network mount that has hung does this."
        fix = "Check the mount from another shell, and copy the data to a local disk."
        return _blocked(stall, wait, "likely", "A disk or mount is not answering", story, fix)
    return None
