"""Measurements of the job, the machine and its limits. Counters are totals since the process began."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from .base import Fact, Record, Stack

Core = Annotated[int, Meta(ge=0, lt=8192)]  # the most that Linux can be built for
EXACT_SAMPLES = "exact stack samples"  # what is said to be missing when the probe stands in for py-spy


class Progress(Fact, frozen=True):
    """The probe's counters in one process."""

    beats: int = 0  # anything that counts as getting on
    steps: int = 0  # iterations with a backward pass
    batches: int = 0
    passes: int = 0  # model calls and gradient calls, in loops that have neither of the above
    began_t: float = 0
    first_step_t: float = 0
    last_t: float = 0
    loop_cpu_s: float = 0
    wait_s: float = 0
    wait_cpu_s: float = 0
    wait_before_step_s: float = 0
    waiting_since_t: float = 0
    backward_s: float = 0
    backward_cpu_s: float = 0
    gc_s: float = 0
    fetches: int = 0
    fetch_s: float = 0
    fetch_cpu_s: float = 0
    first_fetch_s: float = 0
    fetching_since_t: float = 0
    sample: int = -1  # index being loaded, or the first of its batch
    sample_is_exact: bool = False
    loader: int = 0
    peer_wait_s: float = 0  # for other ranks, leaving out rare long waits

    @property
    def iterations(self) -> int:
        return self.steps or self.batches or self.passes


class Sample(Fact, frozen=True):
    pid: int
    rss_bytes: int = 0
    anon_bytes: int = 0
    shmem_bytes: int = 0
    peak_rss_bytes: int = 0
    cpu_s: float = 0
    queued_s: float = 0  # ready to run with no core, summed over threads
    main_cpu_s: float = 0
    main_queued_s: float = 0
    busy_threads: int = 0  # threads that have lately wanted a core
    cores: tuple[tuple[Core, Core], ...] = ()  # ranges that its threads may run on
    progress: Progress | None = None

    @property
    def core_set(self) -> frozenset[int]:
        return frozenset(core for low, high in self.cores for core in range(low, high + 1))


class Tick(Record, frozen=True):
    samples: tuple[Sample, ...] = ()
    pss_bytes: int = 0
    available_bytes: int = 0
    job_cpu_s: float = 0  # including processes too short-lived to be sampled
    idle_core_s: float = 0  # on the cores that the job was given
    own_cpu_s: float = 0  # the watcher and its stack readers
    throttled_s: float = 0
    oom_kills: int = 0


class Hit(Fact, frozen=True):
    stack: Stack
    count: int


class Profile(Record, frozen=True):
    """A burst of stack samples of the thread that trains, or else of a process's main thread, from `t` on."""

    pid: int
    seconds: float
    hits: tuple[Hit, ...] = ()
    order: tuple[Annotated[int, Meta(ge=0)], ...] = ()  # for each sample in turn, its place in `hits`
    threads: tuple[Hit, ...] = ()  # the user's code in the process's other threads


class MemoryRose(Record, frozen=True):
    """Where a process was just after its memory jumped."""

    pid: int
    stack: Stack = ()


class Copied(Record, frozen=True):
    """For each holding of a loader, the share of its pages that each worker has made its own."""

    pid: int
    loader: int
    shares: dict[str, tuple[float, ...]]


class WatcherLost(Record, frozen=True):
    """The watcher died before the job's end. Whoever reads the recording finds that out, and adds this."""


class HeldForMemory(Record, frozen=True):
    """So far, the kernel has kept all of the job's cgroup waiting for memory for this long."""

    seconds: float


class Traffic(Record, frozen=True):
    """All that the job has read and its sandbox has received, where no descriptor shows its own count."""

    total_bytes: int
