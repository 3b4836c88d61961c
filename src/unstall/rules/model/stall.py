"""Follows the waits from the training loop to the end of the chain."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property

from ...evidence.base import user_frames
from ...evidence.events import Raised
from ...evidence.run import Evidence
from ...evidence.snapshots import Process, Snapshot, Thread
from ...units import duration
from ..phrases import at, inside, sentence, signal_name, who, without_generated
from . import collectives, rank_roster, thread_progress
from .polling import may_give_up
from .two_looks import Node, node_of
from .wait_graph import Graph, graph_between
from .waits import ON_THE_JOB_ITSELF, Wait, WaitKind, keeps_house, runs_users_code

_FIRST_LOOK_S = 7  # The watcher looks within this long. A later first look leaves unknown what came before.
BLIND_PATIENCE = (
    2  # Where the driver does not say what a GPU does, only time tells a long kernel from a hang.
)
USUAL_STEPS = 3  # A pause shorter than this many of the job's usual steps is only a slow step.
_BY_SIGNAL = 128  # A shell adds this to the number of the signal that ended its command.
_POLLS_OR_SPINS: set[WaitKind] = {"collective", "device", "meeting", "launcher"}


def _known(wait: Wait) -> Sequence[tuple[Node, ...]]:
    return (wait.on,)


def _possible(wait: Wait) -> Sequence[tuple[Node, ...]]:
    return wait.on, wait.or_on


def _most_exact(wait: Wait) -> Sequence[tuple[Node, ...]]:
    return (wait.senders or wait.on,)


def _has_stayed(old: Thread, wait: Wait) -> bool:
    """Return whether a thread was then where it is now. All of a loop that it goes round is one place."""
    if wait.kind in ("meeting", "launcher"):
        return collectives.launcher_phase(old.stack) == wait.kind
    if user_frames(without_generated(old.stack)) == user_frames(without_generated(wait.stack)):
        return True
    loops = {context.loop for context in wait.thread.contexts if context.loop}
    goes_round = wait.loop is not None or wait.kind in ("file-lock", "working") or not wait.call.endless
    return goes_round and any(context.loop in loops for context in old.contexts)


class Stall:
    """A stretch with no progress, seen at least twice."""

    def __init__(self, evidence: Evidence, looks: Sequence[Snapshot] = ()) -> None:
        """With `looks`, it is the stall as it stood at the last of those."""
        self.evidence, self._looks = evidence, looks or evidence.stall
        self.latest = self._looks[-1]
        self.graph = graph_between(evidence, self._looks[-2], self.latest)
        self._waiter: dict[Node, Wait] = {}
        self._roots = roots = [
            (pid, pid)
            for pid in (
                *evidence.trainers,
                *(rank.pid for rank in rank_roster.current(evidence)),
                *(process.pid for process in self.latest.processes if process.followed),
                evidence.start.pid,
            )
        ]
        self.chain = self._follow(roots, _known)  # what the job is known to wait for, nearest first
        self.reach = self._follow(roots, _possible)

    @classmethod
    def of(cls, evidence: Evidence) -> Stall | None:
        stall = cls(evidence) if len(evidence.stall) >= 2 else None
        return stall if stall and stall.chain else None

    @property
    def was_outlived(self) -> bool:
        """Return whether the job went on to finish, or to fail somewhere else than where it had stood."""
        end = self.evidence.end
        if end is None or end.ended_by_unstall or not 0 <= end.exit_code < _BY_SIGNAL:
            return False
        stood = {frame.place for wait in self.chain for frame in user_frames(wait.stack)[:1]}
        errors = [
            error
            for raised in self.evidence.of(Raised)
            if raised.where == "main"
            for error in raised.errors
            if not collectives.launcher_phase(error.stack)
        ]
        failed_there = any(frame.place in stood for error in errors for frame in error.stack)
        return not end.exit_code or (bool(errors) and not failed_there)

    def wait(self, node: Node) -> Wait:
        return self.graph.wait(node)

    def _follow(self, roots: list[Node], edges: Callable[[Wait], Sequence[tuple[Node, ...]]]) -> list[Wait]:
        found: dict[Node, Wait] = {}
        pending = deque[tuple[Node, Wait | None]]((root, None) for root in roots)
        followed: set[int] = set()  # Many waits share one set of threads.
        while pending:
            node, waiter = pending.popleft()
            if node in self.graph.threads and node not in found:
                wait = found[node] = self.wait(node)
                if waiter is not None:
                    self._waiter.setdefault(node, waiter)
                for others in edges(wait):
                    if id(others) not in followed:
                        followed.add(id(others))
                        pending.extend((other, wait) for other in others if other not in found)
        return list(found.values())

    def waiters(self, wait: Wait) -> list[Wait]:
        """Return the thread that waits for this one, the one that waits for that, and so on to the loop."""
        path = [wait]
        while (waiter := self._waiter.get(path[-1].node)) and waiter not in path:
            path.append(waiter)
        return path[1:]

    def of_kind(self, *kinds: WaitKind) -> list[Wait]:
        """Return the chain's waits of these kinds, the furthest from the loop first."""
        return [wait for wait in reversed(self.chain) if wait.kind in kinds]

    @cached_property
    def first(self) -> Wait:
        """Return the thread of the user's that is nearest to the training loop."""
        return next((wait for wait in self.chain if user_frames(wait.stack)), self.chain[0])

    @cached_property
    def last(self) -> Wait:
        """Return the thread at the real end of the wait: the furthest that is not just idle."""
        trail = self._follow(self._roots, _most_exact)
        own = [wait for wait in trail if runs_users_code(wait.thread)]
        held_up = [wait for wait in own if wait.kind not in ON_THE_JOB_ITSELF and not wait.polls]
        stopped = [wait for wait in trail if wait.kind == "stopped" and user_frames(wait.stack)]
        waiting = [wait for wait in own if wait.kind not in ("message", "ended")]
        return (stopped or held_up or waiting or [self.first])[-1]

    @cached_property
    def worker(self) -> Wait | None:
        """Return a thread that is getting somewhere and that the job may be waiting for."""
        return _worker(self.chain, self.reach)

    def worker_for(self, wait: Wait) -> Wait | None:
        """Return a thread that is getting somewhere and that this one may be waiting for."""
        return _worker(self._follow([wait.node], _known), self._follow([wait.node], _possible))

    def _is_same(self, earlier: Snapshot, later: Snapshot) -> bool:
        graph = graph_between(self.evidence, earlier, later)
        for wait in self.chain:
            if wait.node not in graph.before or wait.node not in graph.threads:
                return False
            (old_process, old), (process, new) = graph.before[wait.node], graph.threads[wait.node]
            if process.groups != old_process.groups or _gpu_has_moved(graph, wait):
                return False
            is_asking = wait.kind in _POLLS_OR_SPINS or (wait.polls and wait.kind == "message")
            moved = (
                wait.kind != "working"
                and not is_asking
                and thread_progress.data_moved(old_process, old, process, new, graph.seconds)
            )
            if moved or not _has_stayed(old, wait):
                return False
        return not self._was_any_busy(graph)

    @cached_property
    def _quiet(self) -> set[Node]:
        quiet = {w.node for w in self.reach if w.kind not in ("looping", "working", "collective", "device")}
        near = {node[0] for wait in self.reach for node in wait.or_on[:1]}
        return quiet | {node for node in self.graph.dormant if node[0] in near}

    def _was_any_busy(self, graph: Graph) -> bool:
        """Return whether any of the threads that are quiet now was busy then."""
        return not self._quiet.isdisjoint(graph.busy)

    def _lasted(self, holds: Callable[[Snapshot, Snapshot], bool]) -> float:
        looks = self._looks
        first = len(looks) - 1
        while first and holds(looks[first - 1], looks[first]):
            first -= 1
        began = looks[first]
        from_start = not first and began.t - began.since_t < _FIRST_LOOK_S
        return self.latest.t - (max(began.since_t, began.busy_until_t) if from_start else began.t)

    @cached_property
    def seconds(self) -> float:
        """Return for how long the whole chain has been as it is now."""
        return self._lasted(self._is_same)

    def seconds_in(self, wait: Wait) -> float:
        """Return for how long a thread has stayed where it is, with nothing busy that it may wait for."""

        def stays(earlier: Snapshot, later: Snapshot) -> bool:
            graph = graph_between(self.evidence, earlier, later)
            process, thread = graph.before.get(wait.node, (None, None))
            was_there = (
                process and thread and (process.groups, thread.stack) == (wait.process.groups, wait.stack)
            )
            if not was_there or _gpu_has_moved(graph, wait):
                return False
            return wait.kind == "collective" or not self._was_any_busy(graph)

        return self._lasted(stays)

    def is_long(self, seconds: float) -> bool:
        start = self.evidence.start
        return seconds >= (
            self.latest.t
            if start.attached_late
            else max(start.stall_after_s, USUAL_STEPS * self.latest.step_s)
        )

    @property
    def is_still(self) -> bool:
        return self.worker is None and self.seconds > 0

    @property
    def is_blind_to_gpu(self) -> bool:
        devices = (each for wait in self.of_kind("device") for each in wait.process.devices)
        return any(device.has_work and device.memory_percent < 0 for device in devices)

    @property
    def is_overdue(self) -> bool:
        """Return whether it has been still for long enough to report a cause that is only likely."""
        return self.is_still and self.is_long(self.seconds / (BLIND_PATIENCE if self.is_blind_to_gpu else 1))

    @property
    def is_closed(self) -> bool:
        """Return whether every Python thread that could act is itself waiting, for good, on the job."""
        pids = {wait.process.pid for wait in self.reach if user_frames(wait.stack)}
        actors = [w for w in self.reach if w.process.pid in pids and w.stack and not keeps_house(w.thread)]
        return self.is_still and all(
            wait.kind in ON_THE_JOB_ITSELF and not may_give_up(wait) and not wait.thread.woken_by
            for wait in actors
        )

    def holds_up_for_good(self, wait: Wait) -> bool:
        """Return whether the loop is known to wait for this thread, with no timeout on the way."""
        if self.is_closed:
            return True
        waiters = (waiter for waiter in self.waiters(wait) if user_frames(waiter.stack))
        return any(each is wait for each in self.chain) and not any(map(may_give_up, waiters))

    def ways_out_excluded(self, wait: Wait) -> dict[str, bool]:
        """Return, for `proven_if_excluded`, what could end any hang at this thread and whether it cannot."""
        return {
            "timeout": wait.call.endless,
            "signal_handler": not any(thread.woken_by for thread in wait.process.threads),
            "loop_that_goes_on_without_it": self.holds_up_for_good(wait),
        }

    def others_that_may_act(self, wait: Wait) -> list[Thread]:
        """Return the other Python threads of its process that can wake without being signalled."""
        others = (t for t in wait.process.threads if t is not wait.thread and t.stack and not keeps_house(t))
        return [t for t in others if not (t.call and t.call.endless and t.call.private)]

    def is_abandoned(self, wait: Wait) -> bool:
        """Return whether it waits for a batch from a worker that has nothing left to do."""
        workers = [self.wait(node) for node in wait.on if node in self.graph.threads]
        return self.is_still and wait.kind == "batch" and {worker.kind for worker in workers} == {"message"}

    def no_thread_can_wake(self, process: Process) -> bool:
        """Return whether every thread sleeps, with no timeout, on what only another of them could signal."""

        def sleeps(thread: Thread) -> bool:
            before = self.graph.before.get(node_of(process, thread))
            if keeps_house(thread):
                return True
            call = thread.call
            return bool(call and call.endless and call.private and before and before[1].cpu_s == thread.cpu_s)

        return all(map(sleeps, process.threads))

    def story(self, wait: Wait) -> str:
        """Say how the wait of one thread holds up the training loop."""
        waiters = [waiter for waiter in self.waiters(wait) if user_frames(waiter.stack)]
        first = waiters[-1] if waiters else wait
        name, place = sentence(who(first.process, first.thread)), at(first.stack)
        lasted = f"for {duration(self.seconds)}"
        if self.evidence.start.attached_late:
            lasted += " of watching"
        if waiters:
            told = f"{name} has {'polled' if first.polls else 'waited'} for it{place} {lasted}"
        else:
            told = (
                f"{name} has stood{place} {lasted}" if inside(first.stack) else f"Nothing has moved {lasted}"
            )
        handlers = filter(None, (in_handler(each.thread) for each in (wait, *waiters)))
        return " ".join([f"{told}{inside(first.stack)}.", *handlers])


def in_handler(thread: Thread) -> str:
    """Say which signal's handler a thread is running, and where the signal broke in."""
    if not thread.handler_signal or thread.handler_depth >= len(thread.stack):
        return ""
    handler, broken = thread.stack[thread.handler_depth], thread.stack[thread.handler_depth + 1 :]
    return (
        f"{signal_name(thread.handler_signal)} broke in{at(broken)}, and that code cannot go on until its"
        f" handler, {handler.function}(), returns."
    )


def _gpu_has_moved(graph: Graph, wait: Wait) -> bool:
    is_on_gpu = wait.kind in ("device", "collective") and wait.node in graph.threads
    return is_on_gpu and graph.gpu_state(wait.node) == "moving"


def _worker(chain: list[Wait], reach: list[Wait]) -> Wait | None:
    chained = {wait.node for wait in chain}
    working = (w for w in reach if w.kind == "working" and not collectives.is_transport(w.thread))
    return next((w for w in working if w.node in chained or w.is_busy or w.call.kind != "sleep"), None)
