"""size-threads: shrinks thread pools that have more threads than there are cores for them.

A worker's share follows from the number of workers. The training process may need every thread that
it has, so its pools shrink only when it queues for a core, and stay so only if steps get faster.
"""

from __future__ import annotations

import os
import sys
import threading
from time import monotonic, process_time
from typing import Any

from .. import channel, linux, wire
from ..hooks import fetches, steps
from ..introspect import thread_pools
from ..patching import around, safely
from . import names, scope, worker_hooks
from .scope import stand_down

WINDOW_S, WINDOW_STEPS = 0.3, 3
CROWDED = 0.5  # seconds in the queue for each second on a core
GAIN = 1.25
MOST_FAILED_TRIALS = 3

DETERMINISTIC = "the job asks for deterministic results, and the number of threads can change rounding"


class _InWorker:
    def __init__(self, count: int) -> None:
        self._count = count
        self._looked_at = 0

    def look(self) -> None:
        """A pool starts its threads when it is first used, so an unused one is left alone."""
        native = os.stat("/proc/self/task").st_nlink - 2 - threading.active_count() - 1  # less the agent
        if native <= self._looked_at:
            return
        self._looked_at, share = native, max(1, linux.usable_cores() // self._count)
        crowded = thread_pools.larger_than(share)
        if crowded and worker_hooks.wants_determinism():
            stand_down(names.SIZE_THREADS, f"The workers' thread pools stay as they are: {DETERMINISTIC}.")
        elif crowded:
            thread_pools.resize(crowded, share)
            channel.emit(wire.PoolsShrunk, sizes=thread_pools.sizes(crowded), size=share, workers=self._count)

    def before_sample(self, place: int) -> None:
        if place == 1 and not channel.slot[channel.FETCHES]:
            safely(self.look)

    def after_batch(self, count: int) -> None:
        if count == 1:
            fetches.before_sample.remove(self.before_sample)
        self.look()


def _worker_starts(arguments: worker_hooks.Arguments) -> None:
    worker = _InWorker(arguments["num_workers"])
    fetches.before_sample.append(worker.before_sample)
    worker_hooks.after_batch.append(worker.after_batch)


class _Trainer:
    """Times windows of steps. After a crowded one it tries smaller pools for one window."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._began_t, self._began_step, self._times = 0.0, 0, (0.0, 0.0, 0.0)
        self._on_trial: list[thread_pools.Pool] = []
        self._size, self._step_s = 0, 0.0
        self._failures = 0

    def _obstacle(self) -> str:
        if worker_hooks.wants_determinism():
            return DETERMINISTIC
        if "torch._inductor.compile_fx" in sys.modules:
            return "torch.compile would compile the model again"
        return ""

    def _begin_trial(self, step_s: float) -> None:
        present = thread_pools.larger_than(1)
        if present and (obstacle := self._obstacle()):
            why = f"The training process queues for cores, but its pools stay as they are: {obstacle}."
            stand_down(names.SIZE_THREADS, why)
        elif present:
            largest = max(pool.size for pool in present)
            self._size = min(largest // 2, linux.usable_cores())
            self._on_trial, self._step_s = [pool for pool in present if pool.size > self._size], step_s
            thread_pools.resize(self._on_trial, self._size)
            channel.emit(wire.PoolsTried, size=self._size)
            scope.afterwards(thread_pools.restore, self._on_trial)
            return
        self._failures = MOST_FAILED_TRIALS

    def _end_trial(self, step_s: float) -> bool:
        tried, self._on_trial = self._on_trial, []
        if step_s * GAIN > self._step_s:
            # A size that the job has set in the meantime is its own choice.
            untouched = {pool.name for pool in thread_pools.larger_than(0) if pool.size == self._size}
            thread_pools.restore([pool for pool in tried if pool.name in untouched])
            self._failures += 1
            return False
        sizes = thread_pools.sizes(tried)
        channel.emit(wire.PoolsShrunk, sizes=sizes, size=self._size, step_s=(self._step_s, step_s))
        return True

    def step(self) -> float:
        """Returns the time until which no step need be looked at."""
        now, step = monotonic(), channel.slot[channel.STEPS] or channel.slot[channel.BATCHES]
        seconds, steps = now - self._began_t, step - self._began_step
        if self._began_t and 0 <= steps < WINDOW_STEPS:
            return now
        times = (*linux.ran_and_queued_s(), process_time())
        if self._began_t and steps > 0:
            ran_s, queued_s, all_threads_s = (new - old for new, old in zip(times, self._times, strict=True))
            may_try = self._end_trial(seconds / steps) if self._on_trial else True
            is_crowded = queued_s > max(CROWDED * ran_s, seconds / 10)
            uses_pools = all_threads_s > 1.25 * ran_s
            if may_try and is_crowded and uses_pools and self._failures < MOST_FAILED_TRIALS:
                self._begin_trial(seconds / steps)
        self._began_t, self._began_step, self._times = monotonic(), step, times
        return self._began_t + (WINDOW_S if self._on_trial else WINDOW_S * 4**self._failures)


def install(torch: Any) -> None:
    trainer: _Trainer | None = None
    due_t = 0.0

    def forget() -> None:
        nonlocal trainer, due_t
        trainer, due_t = None, 0.0

    def look() -> None:
        nonlocal trainer, due_t
        if trainer is None or trainer.pid != os.getpid():
            trainer = _Trainer()
            scope.afterwards(forget)
        is_outermost = not channel.slot[channel.FETCHING_SINCE] and torch._C._current_graph_task_id() == -1
        if is_outermost and threading.get_ident() == steps.state.thread:
            due_t = trainer.step()

    # These two run in every step, so they ask for the scope themselves.
    def stepped(_args: object, _result: object) -> None:
        if monotonic() >= due_t and names.SIZE_THREADS in scope.chosen:
            look()

    def batch_came(args: object, batch: object) -> None:
        if monotonic() >= due_t and not channel.slot[channel.STEPS] and channel.slot[channel.BATCHES] > 2:
            stepped(args, batch)

    worker_hooks.install(torch)
    worker_hooks.at_start.append(scope.only(names.SIZE_THREADS, _worker_starts))
    around(torch.autograd, "_engine_run_backward", after=stepped)
    around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", after=batch_came)
