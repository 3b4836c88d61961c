"""The last resort: the main process makes each worker's batches, with that worker's random numbers."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ...introspect.objects import Found, is_dataset, nearby, user_functions
from .. import worker_hooks
from .catch_up import CatchUp
from .pending_batches import Ledger, Task
from .rng_state import Generators

_ABSENT = object()


class _Attributes:
    """Keeps what each worker assigns on the dataset, such as an open file, from the job and the others."""

    def __init__(self, roots: list[Found]) -> None:
        reached = (found.value for found in nearby(roots) if type(found.value).__dictoffset__)
        self._owners = [vars(each) for each in reached if is_dataset(each) or user_functions(type(each))]
        self._assigned: dict[int, list[dict[str, Any]]] = {}

    @contextmanager
    def of_worker(self, number: int) -> Iterator[None]:
        originals = [dict(owner) for owner in self._owners]
        for owner, assigned in zip(self._owners, self._assigned.get(number, ()), strict=False):
            owner.update(assigned)
        try:
            yield
        finally:
            self._assigned[number] = []
            for owner, original in zip(self._owners, originals, strict=True):
                assigned = {
                    name: item for name, item in owner.items() if original.get(name, _ABSENT) is not item
                }
                self._assigned[number].append(assigned)
                for name in assigned.keys() - original.keys():
                    del owner[name]
                owner.update(original)


class MainLoader:
    def __init__(self, arguments: worker_hooks.Arguments) -> None:
        self._torch, self._arguments = sys.modules["torch"], arguments
        if "numpy" in sys.modules:
            import_module("numpy.random")  # so that the job's own state is saved before a worker's is set
        self._own = self._find_generators()
        self._generators: dict[int, Generators] = {}
        self._attributes = _Attributes([Found(name, arguments[name]) for name in ("dataset", "collate_fn")])
        parts = ("dataset_kind", "dataset", "auto_collation", "collate_fn", "drop_last")
        self._fetcher = self._torch.utils.data._DatasetKind.create_fetcher(*map(arguments.get, parts))

    def _find_generators(self) -> Generators:
        return Generators(self._arguments["dataset"], self._arguments["collate_fn"])

    @contextmanager
    def _as_worker(self, number: int, seed: int) -> Iterator[None]:
        """For a worker_init_fn, which may ask who it is, and may set what should not outlast it here."""
        torch, module = self._torch, self._torch.utils.data._utils.worker
        before, cores, threads = module._worker_info, os.sched_getaffinity(0), torch.get_num_threads()
        count, dataset = self._arguments["num_workers"], self._arguments["dataset"]
        module._worker_info = module.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
        try:
            with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
                yield
                seeded = torch.get_rng_state()
            torch.set_rng_state(seeded)
        finally:
            module._worker_info = before
            os.sched_setaffinity(0, cores)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)

    def _start(self, number: int, ledger: Ledger) -> None:
        base = self._arguments["base_seed"]
        random.seed(base + number)
        self._torch.default_generator.manual_seed(base + number)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(self._torch.utils.data._utils.worker._generate_state(base, number))
        if (init := self._arguments["init_fn"]) is not None:
            with self._as_worker(number, base + number):
                init(number)
        catch_up = CatchUp(ledger.history(), self._find_generators)
        for _, indices in catch_up.orders():
            catch_up.made(self._repeat(indices))
        while ledger.tasks[0].arrived:
            ledger.tasks.popleft()
        self._generators[number] = self._find_generators()

    def _repeat(self, indices: Any) -> Any:
        try:
            return self._fetcher.fetch(indices)
        except Exception as error:  # The job has had this batch, or its error, already.
            return error

    def _fetch(self, number: int, ledger: Ledger, task: Task) -> Any:
        if number in self._generators:
            self._generators[number].restore(ledger.state)
        else:
            self._start(number, ledger)
        try:
            while ledger.tasks[0] is not task:
                self._repeat(ledger.tasks.popleft().order[1])
            return self._fetcher.fetch(task.order[1])
        finally:
            ledger.state = self._generators[number].save()

    def make(self, number: int, ledger: Ledger, task: Task) -> Any:
        """The batch for one of worker `number`'s tasks, or its error as a worker would send it."""
        own = self._own.save()
        try:
            with self._attributes.of_worker(number):
                batch = self._fetch(number, ledger, task)
        except Exception:
            batch = self._torch._utils.ExceptionWrapper(where=f"in the main process, for worker {number}")
        finally:
            self._own.restore(own)
        ledger.tasks.remove(task)
        return batch
