"""What the machine and its cgroups allow the job, and how much of that is in use."""

from __future__ import annotations

import getpass
import os
import platform
import re
import shutil
from functools import cache, cached_property
from pathlib import Path

import psutil

from ..evidence.run import Machine
from ..probe.linux import cgroup_folders, fields, quota_cores, read

_CAP_SYS_PTRACE = 19


def _number(path: Path) -> int | None:
    words = read(str(path)).split()
    return int(words[0]) if words and words[0].isdecimal() else None


class Cgroups:
    """Version 1 or 2. A limit may sit on any ancestor, so each is read and the tightest wins."""

    def __init__(self, process: Path = Path("/proc/self")) -> None:
        self._folders = list(map(Path, cgroup_folders(str(process))))
        self._throttler: Path | None
        self._limiter: Path | None
        quotas = [(quota, folder) for folder in self._folders if (quota := quota_cores(str(folder)))]
        self.quota_cores, self._throttler = min(quotas, default=(0.0, None))
        limits = [
            (limit, folder)
            for folder in self._folders
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
            if (limit := _number(folder / name))
        ]
        self.memory_bytes, self._limiter = min(limits, default=(1 << 62, None))
        highs = (_number(folder / "memory.high") for folder in self._folders)
        self.memory_is_throttled = self.memory_bytes in highs
        self.kills_whole_group = any(_number(folder / "memory.oom.group") for folder in self._folders)

    def throttled_s(self) -> float:
        counts = fields(f"{self._throttler}/cpu.stat") if self._throttler else {}
        return counts.get("throttled_usec", 0) / 1e6 + counts.get("throttled_time", 0) / 1e9

    def held_for_memory_s(self) -> float:
        """Return how long everything under the memory limit has spent waiting for memory."""
        pressure = read(f"{self._limiter}/memory.pressure") if self._limiter else ""
        found = re.search(r"full .*total=(\d+)", pressure)
        return int(found[1]) / 1e6 if found else 0

    def free_bytes(self) -> int:
        if self._limiter is None:
            return self.memory_bytes
        used = (
            _number(self._limiter / "memory.current") or _number(self._limiter / "memory.usage_in_bytes") or 0
        )
        counts = fields(f"{self._limiter}/memory.stat", r"\w*active_file")
        cache = sum(
            counts.get(f"total_{name}", counts.get(name, 0)) for name in ("inactive_file", "active_file")
        )
        return self.memory_bytes - used + cache

    @cached_property
    def _kill_counter(self) -> str:
        files = [f"{f}/{name}" for f in self._folders for name in ("memory.events", "memory.oom_control")]
        return next((file for file in files if fields(file, "oom_kill")), "/proc/vmstat")

    def oom_kills(self) -> int:
        return fields(self._kill_counter, "oom_kill").get("oom_kill", 0)


def could_get_ptrace() -> bool:
    """Tell whether sudo would allow more. It cannot give what a container has taken from root."""
    bounds = re.search(r"CapBnd:\s*(\w+)", read("/proc/self/status"))
    is_forbidden_to_all = read("/proc/sys/kernel/yama/ptrace_scope").strip() == "3"
    is_withheld = bounds is not None and not int(bounds[1], 16) >> _CAP_SYS_PTRACE & 1
    return os.geteuid() != 0 and not is_withheld and not is_forbidden_to_all


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""


def describe(cgroups: Cgroups) -> Machine:
    model = re.search(r"^model name\s*: (.*)", read("/proc/cpuinfo"), re.MULTILINE)
    return Machine(
        cores=tuple(sorted(os.sched_getaffinity(0))),
        cpu_model=model[1] if model else platform.machine(),
        cpu_quota_cores=cgroups.quota_cores,
        memory_bytes=min(psutil.virtual_memory().total, cgroups.memory_bytes),
        shm_bytes=shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0,
        glibc=platform.libc_ver()[1],
        user=user_name(),
        home=os.path.expanduser("~"),
        memory_is_throttled=cgroups.memory_is_throttled,
        kills_whole_group=cgroups.kills_whole_group,
    )


def available_bytes(cgroups: Cgroups) -> int:
    return min(fields("/proc/meminfo", "MemAvailable").get("MemAvailable", 1 << 62), cgroups.free_bytes())


def idle_s(cores: tuple[int, ...]) -> float:
    """Core-seconds since boot in which these cores had nothing to do."""
    names = {f"cpu{core}" for core in cores}
    rows = [
        row
        for line in read("/proc/stat").partition("\nintr")[0].splitlines()
        if (row := line.split(maxsplit=6))[0] in names
    ]
    return sum(int(row[4]) + int(row[5]) for row in rows) / os.sysconf("SC_CLK_TCK")


@cache
def cgroups() -> Cgroups:
    """This process's own."""
    return Cgroups()


def scheduled_as() -> tuple[str, int]:
    """Slurm's name for this start of the job, and its number for this machine."""
    job, restarts = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_RESTART_COUNT", "0")
    node = os.environ.get("SLURM_NODEID", "")
    return job and f"{job}.{restarts}", int(node) if node.isdecimal() else -1
