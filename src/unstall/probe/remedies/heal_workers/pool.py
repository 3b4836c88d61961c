"""One set of workers: starts them as torch did, ends them, and finds what the dead ones were doing."""

from __future__ import annotations

from time import monotonic
from typing import Any, NamedTuple

from .. import worker_hooks
from .result_reader import Line
from .worker import NONE, Board, Leave

LEAVE_S = 1  # for a worker that may be stuck
FINISH_S = 5  # for a healthy one, which may be half way through writing a cache file


class Death(NamedTuple):
    worker: int
    pid: int
    status: int
    batch: int  # NONE if it was not loading
    place: int  # of the sample in the batch; NONE if that is not known


class Pool:
    def __init__(self, processes: list[Any], results: Any, board: Board, *, guarded: bool) -> None:
        self.processes, self.board = processes, board
        self.line = Line(results, processes) if guarded else None

    def deaths(self) -> list[Death]:
        found = []
        for number, process in enumerate(self.processes):
            status = process.exitcode
            batch, place = self.board.batch_and_place(number)
            if status is not None and (status or batch != NONE):
                found.append(Death(number, process.pid, status, batch, place))
        return found

    def end(self, queues: list[Any], *, are_stuck: bool) -> list[Death]:
        """Returns those that had died by themselves."""
        if self.line is not None:
            self.line.is_cut = True
        self.board.tell_all_to_leave()
        for queue in queues:
            queue.put(Leave)
        deadline = monotonic() + (LEAVE_S if are_stuck else FINISH_S)
        for process in self.processes:
            process.join(max(0, deadline - monotonic()))
        deaths = self.deaths()
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join(LEAVE_S)
        return deaths


def start(
    context: Any, loop: Any, arguments: worker_hooks.Arguments
) -> tuple[list[Any], list[Any], Any, Any]:
    """New workers, their index queues, their result queue and the event that tells them to stop."""
    processes, queues, results, done = [], [], context.Queue(), context.Event()
    for number in range(arguments["num_workers"]):
        queues.append(context.Queue())
        queues[-1].cancel_join_thread()
        own = {"index_queue": queues[-1], "data_queue": results, "done_event": done, "worker_id": number}
        processes.append(
            context.Process(target=loop, args=worker_hooks.in_order({**arguments, **own}), daemon=True)
        )
        processes[-1].start()
    return processes, queues, results, done
