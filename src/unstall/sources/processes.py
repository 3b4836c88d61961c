"""Follows a tree of processes, measures each cheaply, and ends them when asked."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ..evidence.samples import Progress, Sample
from ..probe.linux import fields, ranges, read

_FORKED_WITHOUT_EXEC = 0x40
GRACE_S = 3
MOST_TICKS_UNREAD = 4  # A process's counters only ever add up, so one that is read late loses nothing.


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    forked: bool
    threads: int
    started: int
    cpu_s: float  # its own, and that of the children it has collected
    status: int | None  # once it has ended; negative for a signal


def stat(pid: int, tid: int | None = None) -> Stat | None:
    head, _, tail = read(f"/proc/{pid}/task/{tid}/stat" if tid else f"/proc/{pid}/stat").rpartition(")")
    if not tail:
        return None
    row = tail.split()
    status = None
    if row[0] in "ZX" and int(row[17]) <= 1:
        raw = int(row[49]) if len(row) > 49 else 0
        status = -(raw & 0x7F) or raw >> 8
    forked = bool(int(row[6]) & _FORKED_WITHOUT_EXEC)
    cpu_s = sum(map(int, row[11:15])) / os.sysconf("SC_CLK_TCK")
    return Stat(
        head.partition("(")[2], row[0], int(row[1]), forked, int(row[17]), int(row[19]), cpu_s, status
    )


def is_alive(pid: int, started: int | None = None) -> bool:
    """With the time at which it `started`, a later process that has the same id does not count."""
    found = stat(pid)
    return found is not None and found.status is None and started in (None, found.started)


def thread_ids(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def thread_times(pid: int, tid: int) -> tuple[float, float]:
    """Seconds on a core, and seconds ready to run without one."""
    if row := read(f"/proc/{pid}/task/{tid}/schedstat").split():
        return int(row[0]) / 1e9, int(row[1]) / 1e9
    row = read(f"/proc/{pid}/task/{tid}/stat").rpartition(")")[2].split()  # A kernel without schedstat.
    return sum(map(int, row[11:13])) / os.sysconf("SC_CLK_TCK"), 0


def is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python"):
            return True
    return "/libpython" in read(f"/proc/{pid}/maps")


class Member:
    """One process of the job."""

    def __init__(self, pid: int, first: Stat) -> None:
        self.pid, self.stat = pid, first
        self.last = Sample(pid)
        self.headroom_bytes: int | None = None
        self._threads: dict[int, tuple[float, float]] = {}
        self._cpu_s = self._queued_s = 0.0
        self._measured_at = time.monotonic() - 0.2
        self._stat_then: Stat | None = None
        self._ticks_unread = 0

    def _headroom(self, status: dict[str, int]) -> int | None:
        rooms = []
        for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            with contextlib.suppress(OSError):
                if (soft := resource.prlimit(self.pid, limit)[0]) != resource.RLIM_INFINITY:
                    rooms.append(soft - status.get(used, 0))
        return min(rooms, default=None)

    def measure_unless_asleep(self, progress: Progress | None) -> Sample:
        """Spare a process that sleeps, and has used no CPU time that the kernel's coarse count would show."""
        is_asleep = self.stat == self._stat_then and self.stat.state == "S" and not self.last.busy_threads
        if not is_asleep or self._ticks_unread >= MOST_TICKS_UNREAD:
            return self.measure(progress)
        self._ticks_unread += 1
        self.last = replace(self.last, progress=progress)
        return self.last

    def measure(self, progress: Progress | None) -> Sample:
        self._stat_then, self._ticks_unread = self.stat, 0
        status = fields(f"/proc/{self.pid}/status", r"(?:Vm|Rss)\w+")
        elapsed, self._measured_at = time.monotonic() - self._measured_at, time.monotonic()
        before, self._threads = self._threads, {t: thread_times(self.pid, t) for t in thread_ids(self.pid)}
        if "VmRSS" not in status:
            return self.last
        busy, cores = 0, set[int]()
        for tid, (cpu, queued) in self._threads.items():
            cpu_before, queued_before = before.get(tid, (0, 0))
            ran, waited = max(0, cpu - cpu_before), max(0, queued - queued_before)
            self._cpu_s += ran
            self._queued_s += waited
            is_busy = ran + waited > 0.25 * elapsed
            busy += is_busy
            if is_busy or tid == self.pid:
                with contextlib.suppress(OSError):
                    cores |= os.sched_getaffinity(tid)
        main_cpu, main_queued = self._threads.get(self.pid, (0, 0))
        self.headroom_bytes = self._headroom(status)
        self.last = Sample(
            self.pid,
            rss_bytes=status["VmRSS"],
            anon_bytes=status.get("RssAnon", status["VmRSS"]) + status.get("VmSwap", 0),
            shmem_bytes=status.get("RssShmem", 0),
            peak_rss_bytes=status.get("VmHWM", 0),
            cpu_s=round(self._cpu_s, 3),
            queued_s=round(self._queued_s, 3),
            main_cpu_s=round(main_cpu, 3),
            main_queued_s=round(main_queued, 3),
            busy_threads=busy,
            cores=ranges(cores),
            progress=progress,
        )
        return self.last


class Tree:
    """Holds `root` and everything below it.

    With `adopter`, the job is one that this process launched. Then the orphans that this process inherits
    belong to it, and so does any process that it is told to follow.
    """

    def __init__(self, root: int, adopter: int = 0, outsiders: Iterable[int] = ()) -> None:
        self.root, self._adopter = root, adopter
        self.members: dict[int, Member] = {}
        self.followed: set[int] = set()
        self._outsiders = set(outsiders)
        self._claimed: set[int] = set()

    def leave_out(self, pid: int) -> None:
        self._outsiders.add(pid)

    def follow(self, pid: int) -> None:
        """Take in a process that has the job's probe, even if a server started it and not the job."""
        if self._adopter and pid not in self.members:
            self._claimed.add(pid)
            self._outsiders.discard(pid)

    def refresh(self) -> list[Member]:
        """Take in new processes, and return those that are gone."""
        gone = []
        for pid, member in list(self.members.items()):
            now = stat(pid)
            if now is None or now.started != member.stat.started:
                gone.append(self.members.pop(pid))
            else:
                member.stat = now
        pids = set(map(int, filter(str.isdecimal, os.listdir("/proc"))))
        self._outsiders &= pids
        new = {pid: found for pid in pids - self._outsiders - self.members.keys() if (found := stat(pid))}

        def belongs(pid: int) -> bool:
            parent = new[pid].parent
            return pid == self.root or parent in self.members or 0 < parent == self._adopter

        def take_in(joining: list[int]) -> None:
            while joining:
                self.members.update((pid, Member(pid, new.pop(pid))) for pid in joining)
                joining = list(filter(belongs, new))

        take_in(list(filter(belongs, new)))
        # The parent of one that is left is a stranger, unless it has only just died.
        strays = [pid for pid in self._claimed & new.keys() if new[pid].parent not in self._claimed]
        strays = [pid for pid in strays if (now := stat(pid)) and now.parent == new[pid].parent]
        take_in(strays)
        self.followed = self.followed.union(strays) & self.members.keys()
        self._claimed.clear()
        # One whose parent has just died is looked at again, when it has been adopted.
        self._outsiders.update(pid for pid, found in new.items() if not found.parent or stat(found.parent))
        return gone

    @property
    def alive(self) -> list[Member]:
        return [member for member in self.members.values() if member.stat.status is None]

    def collect_orphans(self) -> None:
        for pid, member in self.members.items():
            if member.stat.status is not None and member.stat.parent == self._adopter and pid != self.root:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)

    def _signal(self, *numbers: int) -> bool:
        self.refresh()
        for member in self.alive:
            for number in numbers:
                with contextlib.suppress(OSError):
                    os.kill(member.pid, number)
        return bool(self.alive)

    def end(self) -> list[int]:
        """Ask, then force. Returns the processes that even SIGKILL did not end."""
        self._signal(signal.SIGTERM, signal.SIGCONT)
        for numbers in ((), (signal.SIGKILL,)):
            deadline = time.monotonic() + GRACE_S
            while self._signal(*numbers) and time.monotonic() < deadline:
                time.sleep(0.05)
        self.collect_orphans()
        return [member.pid for member in self.alive]
