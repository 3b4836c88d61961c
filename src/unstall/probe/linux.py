"""What Linux tells of a process: its cgroups, cores, libraries and heap. The watcher reads this way too."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from functools import cache, partial
from itertools import groupby
from typing import Any

given_cores: frozenset[int] = frozenset()


def read(path: str) -> str:
    """Return a file in /proc or /sys, or "" if it is gone or forbidden."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.fsdecode(b"".join(iter(partial(os.read, fd, 65536), b"")))
    except OSError:
        return ""
    finally:
        os.close(fd)


@cache
def _rows(names: str) -> re.Pattern[str]:
    return re.compile(rf"\n({names}):?[ \t]+(\d+)( kB)?(?=\s)")


def fields(path: str, names: str = r"[^\s:]+") -> dict[str, int]:
    """Return the numbers in a file of "name value" lines, with kB as bytes. `names` is a pattern."""
    rows = _rows(names).findall(f"\n{read(path)}\n")
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in rows}


def cgroup_folders(process: str = "/proc/self") -> list[str]:
    """Return a process's cgroups of version 1 or 2, and their ancestors, as any of them may set a limit."""
    entries = [line.split(":", 2) for line in read(f"{process}/cgroup").splitlines()]
    paths = {name: path for _, names, path in entries for name in names.split(",")}
    found = []
    for line in read(f"{process}/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        names = {"cgroup2": [""], "cgroup": filesystem[-1].split(",")}.get(filesystem[0], [])
        for name in {"", "cpu", "memory"}.intersection(names, paths):
            own, root = (f"{path.rstrip('/')}/" for path in (paths[name], mount[3]))
            parts = own.removeprefix(root).split("/")[:-1] if own.startswith(root) else []
            found += [os.path.join(mount[4], *parts[:depth]) for depth in range(len(parts), -1, -1)]
    return found


def quota_cores(folder: str) -> float:
    """Return the CPU time that one cgroup allows, in cores, or 0 if it sets no limit."""
    words = read(f"{folder}/cpu.max").split()
    words = words or [read(f"{folder}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
    return int(words[0]) / int(words[1]) if words[0].isdecimal() else 0


def loaded_libraries(process: int | str = "self") -> set[str]:
    lines = read(f"/proc/{process}/maps").split("\n")
    return {line[line.index("/") :] for line in lines if ".so" in line and "/" in line}


def ranges(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Return a set of cores or ranks as the first and last of each unbroken run."""
    numbered = enumerate(sorted(set(numbers)))
    runs = ([number for _, number in run] for _, run in groupby(numbered, lambda pair: pair[1] - pair[0]))
    return tuple((run[0], run[-1]) for run in runs)


def note_cores() -> None:
    """Called before any of the job's code runs, so only a scheduler or launcher has had its say."""
    global given_cores
    given_cores = frozenset(os.sched_getaffinity(0))


def usable_cores() -> int:
    """This process's share: within a container's quota, and split between the ranks that have them too."""
    quotas = filter(None, map(quota_cores, cgroup_folders()))
    count = min([len(given_cores), *map(math.ceil, quotas)])
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, count // max(1, int(ranks) if ranks.isdigit() else 1))


def ran_and_queued_s() -> tuple[float, float]:
    """The calling thread's time on a core, and its time ready to run without one."""
    ran, queued, *_ = read("/proc/thread-self/schedstat").split() or ("0", "0")
    return int(ran) / 1e9, int(queued) / 1e9


@cache
def _mallinfo() -> Any:
    """Only glibc 2.33 and later can tell, as the older call overflows at 2 GB."""
    import ctypes

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    if ask := getattr(ctypes.CDLL(None), "mallinfo2", None):
        ask.restype = Info
    return ask


def malloc_used_and_free() -> tuple[int, int]:
    """Return the bytes that are allocated, and the freed ones that malloc keeps. Both are 0 if unknown."""
    _, _, _, _, mapped_blocks, _, _, in_use, free, _ = ask().counts if (ask := _mallinfo()) else [0] * 10
    return mapped_blocks + in_use, free
