"""The job's real memory: summed PSS, its peak against a budget, and the pages that a worker has copied."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import time
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from ..evidence.samples import Sample
from ..probe.linux import fields, read
from . import sandbox

# Reading smaps_rollup stalls the job's mmap calls for as long as it takes, so it is rationed.
FIRST_ALLOWANCE_S = 0.5
SHARE_OF_WALL_TIME, SHARE_WHILE_STEADY = 0.003, 0.001
SHORTEST_REST_S, LONGEST_REST_S = 0.5, 10
STEADY = 0.02
NEWCOMER_BYTES = 20 << 20  # What a forked Python copies just by starting is less than this.
_SIZES = re.compile(r"^(Pss|Private_Dirty): +(\d+)", re.MULTILINE)
_PRESENT_AND_EXCLUSIVE = 1 << 63 | 1 << 56
TRIALS_SHARE_OF_TIME = 0.03  # for reading smaps_rollup, which stalls the job's mmap calls


class _Weight(NamedTuple):
    pss_bytes: int
    private_bytes: int
    sample: Sample  # at the time


def _weigh(sample: Sample) -> _Weight:
    name = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"  # Before Linux 4.14.
    rows = _SIZES.findall(read(f"/proc/{sample.pid}/{name}"))
    pss, private = (
        1024 * sum(int(kb) for row, kb in rows if row == each) for each in ("Pss", "Private_Dirty")
    )
    return _Weight(pss, private, sample)


class Scale:
    """Weighs all processes at once now and then, and follows their own allocations in between."""

    def __init__(self) -> None:
        self._weighed: dict[int, _Weight] = {}
        self._newcomer_bytes = 0  # Until it is weighed, a new process counts as a usual one of the others.
        self._rss_bytes = 0
        self._spent_s = self._cost_s = 0.0
        self._last_t, self._rest_s = -1.0, SHORTEST_REST_S

    def _is_due(self, t: float, samples: Sequence[Sample]) -> bool:
        rss = sum(sample.rss_bytes for sample in samples)
        grew = len(samples) > 1 and abs(rss - self._rss_bytes) > 0.1 * rss
        changed = grew or {s.pid for s in samples} != self._weighed.keys()
        # Copied pages show in no cheaper figure, so several processes are weighed even if nothing moved.
        wanted = changed or t - self._last_t > (self._rest_s if len(samples) > 1 else LONGEST_REST_S)
        allowance = FIRST_ALLOWANCE_S * min(1, 0.1 + t / 15) + SHARE_OF_WALL_TIME * t
        return wanted and self._spent_s + self._cost_s / 2 <= allowance

    def total_bytes(self, t: float, samples: Sequence[Sample]) -> int:
        if self._is_due(t, samples):
            began, expected = time.thread_time(), self._estimate(samples)
            self._weighed = {sample.pid: _weigh(sample) for sample in samples}
            if len(samples) > 1:
                usual = median_low(weight.private_bytes for weight in self._weighed.values())
                self._newcomer_bytes = min(NEWCOMER_BYTES, usual)
            self._cost_s, self._last_t = time.thread_time() - began, t
            self._spent_s += self._cost_s
            self._rss_bytes = sum(sample.rss_bytes for sample in samples)
            was_steady = abs(self._estimate(samples) - expected) < STEADY * expected
            longest_s = max(LONGEST_REST_S, self._cost_s / SHARE_WHILE_STEADY)
            steady_s = max(4 * self._rest_s, self._cost_s / SHARE_OF_WALL_TIME)
            self._rest_s = min(longest_s, steady_s) if was_steady else SHORTEST_REST_S
        return self._estimate(samples)

    def _estimate(self, samples: Sequence[Sample]) -> int:
        total = 0
        for sample in samples:
            pss, _, then = self._weighed.setdefault(sample.pid, _Weight(self._newcomer_bytes, 0, sample))
            # A process that is alone shares none of what it has since mapped with another of the job.
            gained = (
                sample.rss_bytes - then.rss_bytes
                if len(samples) == 1
                else sample.anon_bytes - then.anon_bytes
            )
            total += max(0, pss + gained)
        # With no page tables to go by, a kernel counts a shared page once for each process.
        return min(total, sandbox.used_bytes()) if len(samples) > 1 and sandbox.lacks("pagemap") else total


def private_share(pid: int, addresses: Sequence[int]) -> float | None:
    """Of these addresses, the share that lie on pages which no other process maps."""
    try:
        with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pages:
            entries = [os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8) for address in addresses]
    except OSError:
        return None
    if not all(entries):
        return None
    flags = [int.from_bytes(entry, "little") & _PRESENT_AND_EXCLUSIVE for entry in entries]
    return round(flags.count(_PRESENT_AND_EXCLUSIVE) / len(flags), 3)


def _queued_batch_bytes(pids: Sequence[int]) -> int:
    """A batch that waits in a DataLoader's queue is open in a worker and mapped by nobody, so not in PSS."""
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    if os.readlink(entry).startswith("/dev/shm/torch_"):
                        sizes[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sum(sizes.values())


def _statuses(pids: Sequence[int]) -> dict[int, dict[str, int]]:
    """Of live processes. Between vfork and exec a child shows its parent's memory, and is left out."""
    found = {pid: status for pid in pids if "VmHWM" in (status := fields(f"/proc/{pid}/status"))}

    def is_twin(status: dict[str, int]) -> bool:
        parent = found.get(status["PPid"], {})
        return all(status.get(name) == parent.get(name) for name in ("VmSize", "VmHWM", "RssFile"))

    return {pid: status for pid, status in found.items() if not is_twin(status)}


class Footprint:
    """Summed PSS as it would be with the machine to itself.

    Libraries count once and in whole: their share would otherwise change with whatever else is running.
    """

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._marks: dict[int, int] = {}  # the kernel's high-water mark of each process
        self._shared_anon: dict[int, int] = {}  # anonymous bytes that are another process's share
        self._shmem_bytes = 0
        self._due = 0.0

    def _weigh(self, pids: Sequence[int]) -> None:
        began = time.thread_time()
        rollups = {pid: fields(f"/proc/{pid}/smaps_rollup") for pid in pids}
        self._shared_anon = {
            pid: r["Anonymous"] - r["Pss_Anon"] if "Pss_Anon" in r else r.get("Rss", 0) - r.get("Pss", 0)
            for pid, r in rollups.items()
        }
        mapped = sum(rollup.get("Pss_Shmem", 0) for rollup in rollups.values())
        self._shmem_bytes = max(mapped, _queued_batch_bytes(pids))
        self._due = time.monotonic() + (time.thread_time() - began) / TRIALS_SHARE_OF_TIME

    def measure(self, pids: Sequence[int]) -> None:
        statuses = _statuses(pids)
        if len(statuses) <= 1:
            self._shared_anon, self._shmem_bytes = {}, 0
        elif statuses.keys() != self._shared_anon.keys() or time.monotonic() > self._due:
            self._weigh(list(statuses))
            if (statuses := _statuses(pids)).keys() != self._shared_anon.keys():
                return  # One ended meanwhile, so the shares do not add up.
        total = max((status.get("RssFile", 0) for status in statuses.values()), default=0)
        total += max([self._shmem_bytes, *(status.get("RssShmem", 0) for status in statuses.values())])
        for pid, status in statuses.items():
            total += max(0, status.get("RssAnon", status["VmRSS"]) - self._shared_anon.get(pid, 0))
            total += status.get("VmSwap", 0)
            if status["VmHWM"] > self._marks.get(pid, 0):  # A peak has come, and may have gone, unseen.
                total += status["VmHWM"] - status["VmRSS"]
            self._marks[pid] = status["VmHWM"]
        self.peak_bytes = max(self.peak_bytes, total)


def forget_own_peak() -> None:
    """Where the kernel refuses, the old mark stays and `Footprint` sees only what it samples."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")
