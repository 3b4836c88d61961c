"""Kills DataLoader workers in many ways, and compares the batches with those of an undisturbed run."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import torch
from remedy_checks import run_checks
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, get_worker_info

HEAL = sys.modules["_unstall_probe.remedies.heal_workers"]


class Noisy:
    """Draws from every kind of generator. `deaths` is a list of (sample, times, signal)."""

    def __init__(self, count=48, deaths=(), pause_s=0.0, padding=0):
        self.count, self.deaths, self.pause_s, self.padding = count, deaths, pause_s, padding
        self.died = multiprocessing.get_context("spawn").RawArray("i", count)
        self.own, self.lazy = random.Random(1), None

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        for sample, times, number in self.deaths:
            if sample == index and self.died[index] < times:
                self.died[index] += 1
                assert get_worker_info() is not None, "a deadly sample reached the main process"
                os.kill(os.getpid(), number)
        if self.lazy is None:
            self.lazy = np.random.default_rng(torch.initial_seed() % 2**32)
        time.sleep(self.pause_s)
        draws = [
            random.random(),
            np.random.rand(),
            torch.rand(()).item(),
            self.own.random(),
            self.lazy.random(),
        ]
        return torch.tensor([index, *draws], dtype=torch.float64), bytes([index % 256]) * self.padding


def seed_numpy(worker):
    np.random.seed(get_worker_info().seed % 1000 + worker)


def epochs(dataset, count=1, disturb=lambda *_: None, stop_at=None, **options):
    torch.manual_seed(0)
    loader = DataLoader(dataset, **{"batch_size": 4, "shuffle": True, "num_workers": 2, **options})
    seen = []
    for epoch in range(count):
        iterator = iter(loader)
        for step, (numbers, padding) in enumerate(iterator):
            seen.append((numbers.numpy().tobytes(), padding))
            disturb(iterator, epoch, step)
            if step == stop_at:
                break
    return seen, torch.rand(()).item()


def kill(process):
    os.kill(process.pid, signal.SIGKILL)


def kill_at(*moments):
    def disturb(iterator, epoch, step):
        if (epoch, step) in moments and iterator._workers[step % 2].is_alive():
            kill(iterator._workers[step % 2])
            iterator._workers[step % 2].join()

    return disturb


def random_kills(seeds):
    """A kill at any instant: while loading, half way through writing to the pipe, or with a batch unread."""
    shape = {"count": 96, "pause_s": 0.001, "padding": 40_000}
    expected = epochs(Noisy(**shape))
    for seed in seeds:
        rng = random.Random(seed)
        when, victim, delay_s = rng.randrange(18), rng.randrange(2), rng.random() / 100

        def disturb(iterator, _epoch, step, when=when, victim=victim, delay_s=delay_s):
            if step == when:
                time.sleep(delay_s)
                kill(iterator._workers[victim])

        assert epochs(Noisy(**shape), disturb=disturb) == expected, f"seed {seed}"


def check_random_kills():
    random_kills(range(6))


def hundred_random_kills():
    random_kills(range(100))


def check_a_sample_that_crashes_once():
    assert epochs(Noisy(deaths=[(17, 1, signal.SIGSEGV)])) == epochs(Noisy())


def check_two_samples_of_one_batch_that_each_crash_once():
    deaths = [(8, 1, signal.SIGKILL), (10, 1, signal.SIGKILL)]
    assert epochs(Noisy(deaths=deaths), shuffle=False) == epochs(Noisy(), shuffle=False)


def check_recurring_deaths_end_in_the_main_process():
    options = {"worker_init_fn": seed_numpy, "batch_size": 2}
    alive = []

    def disturb(iterator, epoch, step):
        kill_at((0, 1), (0, 6), (0, 11))(iterator, epoch, step)
        alive.append(any(worker.is_alive() for worker in iterator._workers))

    dataset = Noisy(pause_s=0.004)
    assert epochs(dataset, disturb=disturb, **options) == epochs(Noisy(), **options)
    assert not alive[-1] and dataset.lazy is None and dataset.own.random() == random.Random(1).random()


def check_persistent_workers():
    options = {"count": 3, "persistent_workers": True, "stop_at": 8}
    expected = epochs(Noisy(), **options)
    assert epochs(Noisy(pause_s=0.002), disturb=kill_at((0, 3), (2, 2)), **options) == expected
    options["stop_at"] = None
    disturb = kill_at((0, 3), (0, 11), (2, 2))
    assert epochs(Noisy(pause_s=0.002), disturb=disturb, **options) == epochs(Noisy(), **options)


def check_pinning_thread():
    """torch's own pinning thread runs, with a stand-in for the accelerator and for pinning itself."""
    accelerator = {
        "is_available": lambda: True,
        "current_accelerator": lambda: torch.device("cpu"),
        "current_device_index": lambda: 0,
        "set_device_index": lambda _: None,
    }
    threads = set()

    def pin(tensor):
        threads.add(threading.current_thread())
        return tensor.clone()

    expected = epochs(Noisy(), count=2, persistent_workers=True)
    with (
        mock.patch.multiple(torch.accelerator, **accelerator),
        mock.patch.object(torch.Tensor, "pin_memory", pin),
    ):
        disturb = kill_at((0, 2), (0, 11), (1, 4))
        assert epochs(Noisy(), 2, disturb, pin_memory=True, persistent_workers=True) == expected
    assert threads - {threading.main_thread()}


@contextlib.contextmanager
def from_saved_state():
    """As late in a long epoch: successors do not go back to the first batch. State is saved often."""
    with (
        mock.patch.multiple(HEAL.stamps, SAVE_EVERY_S=0.005, SHARE=1e9),
        mock.patch.object(HEAL.pending_batches, "MOST_REPLAY_S", 0),
    ):
        yield


class Part(Dataset):
    def __init__(self, seed):
        self.own = random.Random(seed)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([self.own.random()]), b""


def check_the_generators_of_many_parts_are_all_restored():
    parts = ConcatDataset(map(Part, range(300)))
    with from_saved_state():
        assert epochs(parts, batch_size=16, disturb=kill_at((0, 40))) == epochs(parts, batch_size=16)


def check_a_loader_runs_on_if_it_cannot_be_looked_after():
    expected = epochs(Noisy())
    with mock.patch.object(HEAL.worker, "open_anonymous_file", side_effect=OSError(12, "No memory")):
        assert epochs(Noisy()) == expected


def check_unordered_batches_all_come_once():
    seen, _ = epochs(Noisy(), disturb=kill_at((0, 3)), in_order=False)
    indices = [row[0] for numbers, _ in seen for row in np.frombuffer(numbers).reshape(-1, 6)]
    assert sorted(indices) == list(range(48))


def check_dropping_an_iterator_ends_its_workers():
    iterator = iter(DataLoader(Noisy(), num_workers=2))
    kill(iterator._workers[0])
    [next(iterator) for _ in range(6)]
    workers = list(iterator._workers)
    del iterator
    assert not any(worker.is_alive() for worker in workers)


class Stream(IterableDataset):
    def __iter__(self):
        # Not tensors: torch fetches those from the worker, and fails in other ways if it has died by then.
        yield from "abcde"
        os.kill(os.getpid(), signal.SIGKILL)


def check_an_iterable_dataset_fails_as_it_would_have():
    try:
        list(DataLoader(Stream(), num_workers=1))
    except RuntimeError as error:
        assert "DataLoader worker" in str(error)
    else:
        raise AssertionError("the death went unnoticed")


def crashing_twice():
    dataset = Noisy(deaths=[(21, 99, signal.SIGSEGV)])
    try:
        epochs(dataset)
    except RuntimeError as error:
        assert "sample 21 has ended a worker twice" in str(error) and dataset.died[21] in (2, 3)
    else:
        raise AssertionError("the sample was skipped")
    # The error left the iterator in a cycle. As that is collected, torch waits 5 s for each worker in vain.
    gc.collect()


def crashing_in_collate():
    try:
        list(
            DataLoader(range(3), 3, num_workers=1, collate_fn=lambda _: os.kill(os.getpid(), signal.SIGKILL))
        )
    except RuntimeError as error:
        assert "one of the samples [0, 1, 2] has ended a worker twice" in str(error)
    else:
        raise AssertionError("the batch was skipped")


def started_afresh():
    expected = epochs(Noisy())
    for method in ("spawn", "forkserver"):
        assert epochs(Noisy(), disturb=kill_at((0, 3)), multiprocessing_context=method) == expected


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_checks(globals())
