"""Threads wait for each other, or for a lock that nobody will release."""

from __future__ import annotations

from typing import NamedTuple

from ...evidence.base import Stack, passes_through, user_frames
from ...findings import Certainty, Finding
from ...units import duration
from ..certainty import proven_if_excluded
from ..model import python_waits
from ..model.stall import Stall
from ..model.waits import Wait, held_at, runs_users_code
from ..phrases import at, blame, library_part, locations, sentence, who
from ..registry import on_hang, on_unexplained_hang

_EACH_OTHER = "Threads are waiting for each other"
_MOST_TOLD = 4  # More threads than this are nearly always copies of one another.
_BETWEEN_TASKS = ("/asyncio/queues.py", "/asyncio/locks.py")
_AWAIT_HELPERS = (
    "The task that should wake it has probably raised or ended, which asyncio does not show. Run them so that"
    " an error is passed on:\nawait asyncio.gather(producer(), consumer())"
)
_TASK_DONE = (
    "A queue's join() waits until every item is marked as done. Take every item out, and mark each however"
    " its work ends:\nfinally:\n    queue.task_done()"
)


def _is_due(stall: Stall, certainty: Certainty) -> bool:
    """A deadlock needs no stillness, as other threads may work on beside it."""
    return stall.seconds > 0 and (certainty == "proven" or stall.is_long(stall.seconds))


def _importing_line(owner: Wait) -> Stack:
    """Return the user's frames from the innermost import statement outwards."""
    depth = next((d for d, frame in enumerate(owner.stack) if frame.is_in("importlib._bootstrap>")), 0)
    return blame(owner.stack[depth:])


@on_hang
def import_deadlock(stall: Stall) -> Finding | None:
    """A module waits, while it is being imported, for a thread that needs that import to be over."""
    for wait in (each for each in stall.of_kind("lock") if each.is_for_import):
        owner = next((waiter for waiter in stall.waiters(wait) if waiter.node in wait.on), None)
        if owner is None:
            continue
        certainty = proven_if_excluded(
            **stall.ways_out_excluded(wait), answer_from_elsewhere=owner.kind == "join" or stall.is_closed
        )
        if not (_is_due(stall, certainty) and stall.is_still):
            continue
        importing = _importing_line(owner)
        need = "to pickle what it sends" if python_waits.hands_out_tasks(wait.thread) else "too"
        story = (
            f"{sentence(who(owner.process, owner.thread))} is importing {wait.name}{at(importing)}, and has"
            f" Python's lock on it until that is over. {sentence(who(wait.process, wait.thread))} must import"
            f" {wait.name} {need}, and waits for that lock."
        )
        fix = (
            f"Do not wait for threads or pools while {wait.name} is being imported. Move that work into a"
            " function, and call it after the import."
        )
        return Finding(
            "lock-deadlock",
            "problem",
            certainty,
            "A module that is being imported waits for a thread that must import it",
            locations(blame(owner.stack), importing, user_frames(wait.stack)),
            evidence=(story, stall.story(wait)),
            fixes=(fix,),
        )
    return None


def _cycle_from(stall: Stall, first: Wait) -> list[Wait]:
    path = [first]
    while path[-1].kind in ("lock", "join", "native") and path[-1].call.endless and len(path[-1].on) == 1:
        following = stall.wait(path[-1].on[0])
        if following in path:
            return path[path.index(following) :]
        path.append(following)
    return []


def _lock_name(wait: Wait) -> str:
    if wait.kind == "join":
        return "the end of"
    if wait.is_for_import:
        return f"the import of {wait.name}, begun by"
    if wait.thread.is_users(0) and wait.name:
        return f"{wait.name}, held by"
    return "logging's lock, held by" if _in_logging(wait) else "a lock, held by"


def _in_logging(wait: Wait) -> bool:
    return passes_through(wait.stack[:1], "/logging/__init__.py")


def _may_be_released(stall: Stall, cycle: list[Wait]) -> bool:
    """Any thread may release a plain lock, and some programs use one as a signal in that way."""
    plain = [wait for wait in cycle if wait.kind == "lock" and not (wait.handle and wait.handle.target)]
    return any(thread.releases for wait in plain for thread in stall.others_that_may_act(wait))


def _cycle_fix(cycle: list[Wait]) -> str:
    if any(map(_in_logging, cycle)):
        return (
            "Do not log while holding your own lock, and turn objects into text before you pass them"
            " to the logger."
        )
    if any(wait.kind == "join" for wait in cycle):
        return "Release the lock before joining the thread that needs it."
    return "Take the locks in the same order in every thread, or use one lock for both."


@on_hang
def lock_cycle(stall: Stall) -> Finding | None:
    cycle = next(filter(None, (_cycle_from(stall, wait) for wait in stall.chain)), None)
    if cycle is None:
        return None
    has_handles = all(wait.kind != "lock" or wait.handle for wait in cycle)
    certainty = proven_if_excluded(
        **stall.ways_out_excluded(cycle[0]),
        another_lock_of_that_name=has_handles or stall.no_thread_can_wake(cycle[0].process),
        release_by_another_thread=not _may_be_released(stall, cycle),
    )
    if not _is_due(stall, certainty):
        return None
    names = [who(wait.process, wait.thread) for wait in cycle]
    steps = [
        f"{sentence(name)} waits{at(wait.stack)} for {_lock_name(wait)} {holder}."
        for wait, name, holder in zip(cycle, names, [*names[1:], names[0]], strict=True)
    ]
    return Finding(
        "lock-deadlock",
        "problem",
        certainty,
        _EACH_OTHER,
        locations(*(blame(wait.stack) for wait in cycle)),
        variables=tuple(wait.name for wait in cycle if wait.name and wait.thread.is_users(0)),
        evidence=(*steps, stall.story(cycle[0])),
        fixes=(_cycle_fix(cycle),),
    )


class _Account(NamedTuple):
    summary: str
    stacks: list[Stack]
    story: str
    fix: str


def _lone_waiter(wait: Wait) -> _Account:
    own, name = held_at(wait.thread, wait.name, wait.handle), wait.name
    stacks = [blame(wait.stack), blame(own)]
    if not own:
        fix = f"Take it so that every path releases it:\nwith {name}:"
        story = f"No running code holds {name}."
        return _Account("A thread waits for a lock that is never released", stacks, story, fix)
    # The frame that waits shows only its present line, and not the one at which it took the lock.
    taken = " earlier in the same function" if len(own) == len(wait.stack) else at(own)
    story = f"It took {name}{taken}, and asks for it again."
    if wait.thread.handler_signal and len(wait.stack) - len(own) > wait.thread.handler_depth:
        fix = "Let the handler only set a flag, and do its work in the loop, where the lock is free."
        return _Account("A signal handler waits for a lock that its own thread holds", stacks, story, fix)
    fix = "Use threading.RLock(), which one thread may take twice."
    return _Account("A thread waits for a lock that it holds itself", stacks, story, fix)


def _all_waiting(stuck: list[Wait]) -> _Account:
    places = " ".join(f"{sentence(who(w.process, w.thread))} waits{at(w.stack)}." for w in stuck[:_MOST_TOLD])
    story = f"{places} None has a timeout, and no other thread is left to wake them."
    fix = (
        "Do not wait for a thread or queue while holding back what it needs: a lock, room in its"
        " queue or its stop signal."
    )
    joins_queue = any(passes_through(each.stack[:2], "/queue.py", "join") for each in stuck)
    return _Account(_EACH_OTHER, [blame(w.stack) for w in stuck], story, _TASK_DONE if joins_queue else fix)


@on_unexplained_hang
def lock_never_released(stall: Stall) -> Finding | None:
    """A thread waits for a lock that it holds or that nobody will release, or all wait for each other."""
    for wait in stall.of_kind("lock", "signal", "join"):
        is_lone = wait.kind == "lock" and not wait.on
        is_own = is_lone and bool(held_at(wait.thread, wait.name, wait.handle))
        # A thread that takes its own lock twice is stuck, whatever monitors and loggers run beside it.
        is_sealed = stall.no_thread_can_wake(wait.process)
        if not (is_sealed or (is_own and wait.call.endless and not _may_be_released(stall, [wait]))):
            continue
        stuck = [w for w in stall.reach if w.process is wait.process and runs_users_code(w.thread)]
        if is_lone and (wait.handle or len(stuck) <= 1):
            account = _lone_waiter(wait)
        elif is_sealed and len(stuck) > 1:
            account = _all_waiting(stuck)
        else:
            continue
        certainty = proven_if_excluded(
            **stall.ways_out_excluded(wait),
            release_by_another_thread=is_sealed,
            message_that_was_never_sent=is_lone or any(each.kind in ("lock", "join") for each in stuck),
        )
        if stall.is_overdue or (certainty == "proven" and stall.seconds):
            return Finding(
                "lock-deadlock",
                "problem",
                certainty,
                account.summary,
                locations(*account.stacks),
                variables=(wait.name,) if wait.name else (),
                evidence=(account.story, stall.story(wait)),
                fixes=(account.fix,),
            )
    return None


@on_unexplained_hang
def task_never_woken(stall: Stall) -> Finding | None:
    """An event loop has nothing to run and no connection, while its main task waits for another task."""
    for wait in stall.chain if stall.is_overdue else ():
        library = library_part(wait.stack)
        joins_queue = passes_through(library, "/asyncio/queues.py", "join")
        if wait.kind not in ("socket", "pipe") and any(
            passes_through(library, file) for file in _BETWEEN_TASKS
        ):
            story = f"It has waited {duration(stall.seconds)} for a queue, lock or event of asyncio's."
            return Finding(
                "lock-deadlock",
                "problem",
                "likely",  # Another task may be waiting for a timer or a thread.
                "An asyncio task waits for other tasks that are not running",
                locations(blame(wait.stack)),
                evidence=(story,),
                fixes=(_TASK_DONE if joins_queue else _AWAIT_HELPERS,),
            )
    return None
