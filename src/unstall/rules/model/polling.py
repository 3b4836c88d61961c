"""Finds what a thread waits for when it keeps waking to ask, and whether it may give up by itself."""

from __future__ import annotations

from itertools import pairwise

from msgspec.structs import replace

from ...evidence.base import own_frames, passes_through, user_frames
from ...evidence.snapshots import Context, Thread
from ..phrases import library_part
from . import python_waits, thread_progress
from .two_looks import Node, TwoLooks
from .waits import Wait, names_object, runs_users_code

_ASKS_THE_DISK = ("exists", "isfile", "is_file", "isdir", "is_dir", "listdir", "glob", "iterdir")
_POOL_WORKERS = {
    "multiprocessing/pool.py": "worker",
    "concurrent/futures/process.py": "_process_worker",
    "concurrent/futures/thread.py": "_worker",
}


def _is_in_pool(thread: Thread) -> bool:
    return any(passes_through(own_frames(thread.stack), *worker) for worker in _POOL_WORKERS.items())


def _named_by(looks: TwoLooks, wait: Wait, loop: Context) -> tuple[Node, ...]:
    """Return the threads and processes that the loop asks about, or whose events and queues it does."""
    asked = [h for h in wait.thread.handles if h.depth == loop.depth and h.name in loop.tests]
    signals = [handle for handle in asked if handle.kind == "signal"]
    return (
        *looks.siblings_by_ident(wait.node, (h.target for h in asked if h.kind == "thread")),
        *((h.target, h.target) for h in asked if h.kind == "process" and h.target in looks.processes),
        *(n for n in looks.siblings(wait.node) if any(names_object(looks.thread(n), h) for h in signals)),
    )


def _has_work_in_hand(looks: TwoLooks, node: Node) -> bool:
    """A helper that sleeps, listens or waits on a queue may only be idle. One that waits otherwise is not."""
    wait = Wait(*looks.threads[node], "unknown")
    if not runs_users_code(wait.thread):
        return False
    if _is_in_pool(wait.thread):
        return True
    if known := python_waits.in_python(looks, wait):
        return known.kind in ("lock", "join", "child", "batch")
    listens = any(d.fd in wait.call.fds and d.local and not d.peer for d in wait.process.descriptors)
    return wait.call.kind in ("read", "write", "poll", "disk", "flock") and not listens


def asleep_in_loop(looks: TwoLooks, wait: Wait) -> Wait:
    """Add to a sleeping thread's wait those whom its loop is waiting for."""
    loop = next((context for context in wait.thread.contexts if context.loop), None)
    if loop is None or not loop.tests:
        return wait
    if not wait.thread.is_users(loop.depth) and user_frames(wait.stack[: loop.depth]):
        return (
            wait  # The loop is a library's, such as a pool's, and the task that it called sleeps by itself.
        )
    polled = _named_by(looks, wait, loop)
    if not polled and not any(name.rpartition(".")[2] in _ASKS_THE_DISK for name in loop.tests):
        # The loop asks a flag or a list, and nothing shows who changes that.
        helpers = (*looks.siblings(wait.node), *looks.descendants(wait.process))
        polled = tuple(node for node in helpers if node in looks.threads and _has_work_in_hand(looks, node))
    return replace(wait, on=(*wait.on, *polled), polls=bool(polled))


def of_idle_pool(looks: TwoLooks, wait: Wait) -> Wait | None:
    """A manager answers every poll of its queue. That is no progress while the pool has nothing to do."""
    if not passes_through(library_part(wait.stack), "multiprocessing/managers.py", "_callmethod"):
        return None
    others = [n for n in looks.descendants(wait.process) if n in looks.threads and n in looks.before]
    workers = [node for node in others if not python_waits.is_service(looks.thread(node))]

    def is_idle(node: Node) -> bool:
        thread = looks.thread(node)
        awaits_task = passes_through(own_frames(thread.stack), "multiprocessing/queues.py", "get")
        has_slept = thread.cpu_s == looks.before[node][1].cpu_s
        return _is_in_pool(thread) and awaits_task and has_slept and not runs_users_code(thread)

    if not workers or not all(map(is_idle, workers)) or thread_progress.variables_advance(wait.thread):
        return None
    on = python_waits.pool_members(looks, wait)
    return replace(wait, kind="message", on=on, or_on=looks.anyone_near(wait.process), polls=True)


def has_timeout(wait: Wait) -> bool:
    calls = list(pairwise(wait.stack))
    if wait.kind == "child":  # Without one, subprocess does not sleep and `join` goes straight to `poll`.
        return wait.call.kind == "sleep" or any(
            inner.is_in("multiprocessing/connection.py") and outer.is_in("multiprocessing/popen_fork.py")
            for inner, outer in calls
        )
    if wait.kind == "message":  # Without one, `get` and `recv` read at once.
        return passes_through(wait.stack, "multiprocessing/connection.py", "poll")
    return wait.call.kind == "futex" and not wait.call.endless


def _only_tries_again(wait: Wait) -> bool:
    """Return whether the timeout is the loader's own, or one that the job goes round a loop on."""
    thread = wait.thread
    if wait.kind in ("batch", "collective"):
        return True
    takes_item = wait.kind == "message" or passes_through(wait.stack[:2], "/queue.py", "get")
    loops = [
        context
        for context in thread.contexts
        if context.loop and (thread.is_users(context.depth) or context.loop[0].is_in("_utils/worker.py"))
    ]
    is_endless = bool(loops) and not thread_progress.may_run_out(thread, loops[0])
    return is_endless and (takes_item or wait.kind == "child")


def may_give_up(wait: Wait) -> bool:
    """A loop that polls may do anything else between its polls, so it counts too."""
    return wait.polls or wait.kind == "sleep" or (has_timeout(wait) and not _only_tries_again(wait))
