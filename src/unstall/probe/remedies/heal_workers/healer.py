"""Stands between torch's iterator and its workers, and decides what to do when they fail.

The workers share their result queue and their stop event, and a dead one may hold the lock of either.
So all of them are replaced, with everything that they share.
"""

from __future__ import annotations

import os
import queue
import reprlib
import signal
import sys
import threading
import weakref
from collections import deque
from time import monotonic
from types import SimpleNamespace
from typing import Any

from ... import channel, wire
from ...hooks import loaders
from ...introspect.frames import site
from ...patching import safely
from .. import dataset_state, names, scope, worker_hooks
from ..scope import stand_down
from . import pool
from .load_in_main import MainLoader
from .pending_batches import Ledger, Task
from .pool import Death, Pool
from .result_reader import SLICE_S, PinFeed
from .worker import EARLY, NONE, Board

MOST_DEATHS, MOST_STALLS = 2, 1  # in one epoch. After one more, the main process loads.
MOST_IN_VAIN = 5  # restarts in a row that bring no batch
ITERABLE = (
    "An iterable dataset cannot be asked for the same batch again, so its workers are only replaced if they"
    " are stuck before the first batch."
)


def _ending(status: int) -> str:
    return (
        f"was killed by signal {-status}, {signal.strsignal(-status)}"
        if status < 0
        else f"exited with {status}"
    )


def _sample(task: Task, place: int) -> str:
    indices = task.order[1]
    if place != NONE and type(indices) is list and place < len(indices):
        return f"sample {reprlib.repr(indices[place])}"
    return f"one of the samples {indices!r:.600}" if type(indices) is list else f"sample {indices!r:.600}"


class Healer:
    """It is the iterator's `_data_queue`. It holds the iterator weakly: dropping that ends the workers."""

    def __init__(
        self,
        iterator: Any,
        loader: Any,
        arguments: worker_hooks.Arguments,
        board: Board,
        feed: PinFeed | None,
    ) -> None:
        self._torch, self.pid, self._key = sys.modules["torch"], os.getpid(), id(iterator)
        self._iterator: Any = weakref.proxy(iterator)
        self._arguments = arguments
        self._context = loader.multiprocessing_context or self._torch.multiprocessing
        self.is_map = not isinstance(loader.dataset, self._torch.utils.data.IterableDataset)
        self._feed, self._source = feed, iterator._data_queue
        self._ledgers = [Ledger(can_repeat=self.is_map) for _ in iterator._index_queues]
        self._pool = Pool(list(iterator._workers), iterator._worker_result_queue, board, guarded=self.is_map)
        self._in_main: MainLoader | None = None
        self._ready: deque[tuple[Any, Any]] = deque()
        self._suspects: set[tuple[Task, int]] = set()  # what workers were loading when they died
        self._deaths = self._stalls = self._in_vain = self._arrived = 0
        self._has_poison = self._has_given_up = False
        self._crashed_early = False  # before it had loaded anything
        self._repeats = board.repeats()
        self._loader = loaders.starting
        self._dataset_at_start = self._fingerprint()
        for ledger, each in zip(self._ledgers, iterator._index_queues, strict=True):
            ledger.hand_over(each, board.path)
        iterator._index_queues, iterator._data_queue = self._ledgers, self
        if feed is not None and self._pool.line is not None:
            feed.connect(self._pool.line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def _fingerprint(self) -> object:
        """Successors start from the main process's dataset as it is then, not as the old workers had it."""
        dataset, collate_fn = self._arguments["dataset"], self._arguments["collate_fn"]
        parts = SimpleNamespace(dataset=dataset, collate_fn=collate_fn, num_workers=len(self._ledgers))
        return safely(lambda: dataset_state.fingerprint(parts, is_glance=True))

    def new_epoch(self) -> None:
        self._deaths = self._stalls = 0

    def _read(self, timeout: float) -> Any:
        if self._feed is None and self._pool.line is not None:
            return self._pool.line.get(timeout)
        try:
            return self._source.get(timeout=timeout)
        except queue.Empty:
            return None

    def _note_resumed(self) -> None:
        """A worker has answered the call for a new epoch. The answer does not say which."""
        waiting = [ledger for ledger in self._ledgers if ledger.resumes]
        waiting[0].resumes.pop()
        if len(waiting) == 1:
            for ledger in self._ledgers:
                ledger.write_off()

    def _accept(self, number: int) -> bool:
        """Whether that batch was owed. torch forgets whom it asked when it abandons an epoch."""
        info = self._iterator._task_info.get(number)
        for ledger in (self._ledgers[info[0]],) if info else self._ledgers:
            if ledger.receive(number):
                self._arrived, self._in_vain = self._arrived + 1, 0
                return True
        return False

    def get(self, timeout: float) -> tuple[Any, Any]:
        """torch takes a dead worker for fatal whenever this times out, so it does so only when it must."""
        iterator, began, asked = self._iterator, monotonic(), channel.slot[channel.ASK_RESTART]
        while not self._has_given_up:
            if self._ready:
                return self._ready.popleft()
            if self._in_main is not None:
                return self._load_here(self._in_main)
            if (self._deaths or self._stalls) and self._is_mains_turn():
                self._replace("recurring")
                continue
            if (result := self._read(min(timeout, SLICE_S))) is not None:
                number, batch = result
                if not isinstance(number, int):
                    self._note_resumed()
                    return number, batch
                if self._accept(number):
                    return int(number), batch
                continue
            line, is_asked = self._pool.line, asked != channel.slot[channel.ASK_RESTART]
            if is_asked or (line is not None and line.is_cut):
                self._replace("stuck" if is_asked else "died")
                asked, began = channel.slot[channel.ASK_RESTART], monotonic()
                continue
            if (repeats := self._pool.board.repeats()) != self._repeats:
                self._repeats, began = repeats, monotonic()  # Catching up is not the job's timeout to pay.
            must_return = iterator._timeout > 0 or line is None
            if must_return and monotonic() - began >= timeout:
                break
            if self._feed is not None and not iterator._pin_memory_thread.is_alive():
                break
        if self._has_given_up:
            raise RuntimeError("DataLoader workers exited unexpectedly, again and again")
        raise queue.Empty

    def _is_mains_turn(self) -> bool:
        if self._crashed_early and not self._arrived:  # Such a crash would take the main process with it.
            return False
        # A sample that may crash is tried in a worker first, never in the job itself.
        is_safe = not self._has_poison and all(task.arrived for task, _ in self._suspects)
        return is_safe and (self._deaths > MOST_DEATHS or self._stalls > MOST_STALLS)

    def _pinned(self, batch: Any) -> Any:
        if not self._iterator._pin_memory or isinstance(batch, self._torch._utils.ExceptionWrapper):
            return batch
        return self._torch.utils.data._utils.pin_memory.pin_memory(batch, self._iterator._pin_memory_device)

    def _answer_resumes(self) -> None:
        if any(ledger.resumes for ledger in self._ledgers):
            for ledger in self._ledgers:
                ledger.write_off()
                self._ready.extend((message, None) for message in ledger.resumes)
                ledger.resumes.clear()

    def _load_here(self, loader: MainLoader) -> tuple[Any, Any]:
        self._answer_resumes()
        if self._ready:
            return self._ready.popleft()
        owed = [(task, number) for number, ledger in enumerate(self._ledgers) for task in ledger.owed]
        task, number = min(owed, key=lambda pair: pair[0].serial)
        return task.order[0], self._pinned(loader.make(number, self._ledgers[number], task))

    def _give_up_replays(self) -> None:
        for ledger in self._ledgers:
            ledger.give_up_replay()

    def _judge(self, death: Death) -> str:
        """Names the sample that a worker died on. If one has died on it before, the job gets an error."""
        ledger = self._ledgers[death.worker]
        if death.batch == EARLY:
            self._give_up_replays()
        task = ledger.find(death.batch) if death.batch >= 0 else None
        if task is None:
            return ""
        sample = _sample(task, death.place)
        if (task, death.place) not in self._suspects:
            self._suspects.add((task, death.place))
            return sample
        if ledger.is_replayed:  # The replay may have built up again what ended the first, such as a leak.
            self._give_up_replays()
            return sample
        self._has_poison, self._in_vain = True, 0
        ledger.tasks.remove(task)
        if not task.arrived:
            task.arrived = True
            error = RuntimeError(
                f"Loading {sample} has ended a worker twice. The second time, DataLoader worker"
                f" (pid {death.pid}) {_ending(death.status)}."
            )
            where = f"in DataLoader worker process {death.worker}"
            wrapper = self._torch._utils.ExceptionWrapper((RuntimeError, error, None), where)
            self._ready.append((task.order[0], wrapper))
            channel.emit(wire.SampleCrashed, sample=sample, child=death.pid)
        return sample

    def _end_pool(self, *, are_stuck: bool) -> list[Death]:
        deaths = self._pool.end([ledger.queue for ledger in self._ledgers], are_stuck=are_stuck)
        if self._feed is not None and self._pool.line is not None:
            # Nothing of the old pool's may come later: its numbers could be taken for the next epoch's.
            while not self._feed.parked.wait(SLICE_S) and self._iterator._pin_memory_thread.is_alive():
                continue
            while self._read(0) is not None:
                continue
        return deaths

    def _start_pool(self) -> None:
        loop, iterator = self._torch.utils.data._utils.worker._worker_loop, self._iterator
        board, loaders.starting = Board(len(self._ledgers)), self._loader
        # In a notebook, the cell that asked for healing may be over, and these workers still need the hooks.
        chosen, scope.chosen = scope.chosen, scope.chosen | {names.HEAL_WORKERS}
        try:
            processes, queues, results, done = pool.start(self._context, loop, self._arguments)
        finally:
            loaders.starting, scope.chosen = 0, chosen
        self._pool = Pool(processes, results, board, guarded=self.is_map)
        iterator._workers[:], iterator._workers_done_event = processes, done
        iterator._worker_result_queue = results
        for ledger, each in zip(self._ledgers, queues, strict=True):
            ledger.hand_over(each, board.path)
        if self._feed is None:
            self._source = results
        elif self._pool.line is not None:
            self._feed.connect(self._pool.line)
            self._feed.parked.clear()

    def _retire(self, iterator: Any) -> None:
        for ledger in self._ledgers:
            ledger.close()
            ledger.queue = None
        iterator._workers_done_event = threading.Event()

    def _may_restart_iterable(self) -> bool:
        iterator = self._iterator
        if self._arrived or self._stalls or iterator._pin_memory:
            stand_down(names.HEAL_WORKERS, ITERABLE)
            return False
        if iterator._worker_pids_set:
            self._torch.utils.data._utils.signal_handling._remove_worker_pids(self._key)
            iterator._worker_pids_set = False
        return True

    def _replace(self, cause: str) -> None:
        if not self.is_map and not self._may_restart_iterable():
            return
        began = monotonic()
        deaths = self._end_pool(are_stuck=cause == "stuck")
        self._answer_resumes()
        self._in_vain += cause != "recurring"
        self._deaths, self._stalls = self._deaths + (cause == "died"), self._stalls + (cause == "stuck")
        lost = [{"pid": each.pid, "status": each.status, "sample": self._judge(each)} for each in deaths]
        self._crashed_early |= any(each.batch == NONE and each.status != -signal.SIGKILL for each in deaths)
        to_main = self._is_mains_turn()
        self._has_given_up = not to_main and self._in_vain > MOST_IN_VAIN
        if to_main or self._has_given_up:
            self._retire(self._iterator)
            self._in_main = MainLoader(self._arguments) if to_main else None
        else:
            self._start_pool()
        channel.emit(
            wire.WorkersReplaced,
            cause=cause,
            lost=wire.nested(lost),
            successor="main" if to_main else "none" if self._has_given_up else "workers",
            batches=sum(len(ledger.owed) for ledger in self._ledgers),
            seconds=monotonic() - began,
            iterable=not self.is_map,
            dataset_changed=self._fingerprint() != self._dataset_at_start,
            site=site(),
        )

    def before_shutdown(self, iterator: Any) -> None:
        """A worker that died after the last batch may hold the lock of the event that torch now sets."""
        is_running = self._ledgers[0].queue is not None
        if self.is_map and is_running and not all(process.is_alive() for process in self._pool.processes):
            deaths = self._pool.end([ledger.queue for ledger in self._ledgers], are_stuck=False)
            self._retire(iterator)  # This may be its __del__, by when the weak reference is dead.
            if lost := [{"pid": death.pid, "status": death.status} for death in deaths if death.status]:
                channel.emit(
                    wire.WorkersReplaced,
                    cause="died",
                    lost=wire.nested(lost),
                    successor="unneeded",
                    site=site(),
                )
        elif not self.is_map and self._pool.deaths():
            stand_down(names.HEAL_WORKERS, ITERABLE)
