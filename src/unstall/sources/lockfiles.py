"""Finds the lock file that a waiting thread is after, and who has it."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator

import psutil

from ..evidence.snapshots import LockFile
from ..probe import linux
from . import processes
from .descriptors import open_files

LARGEST_BYTES = 256
_NAMED_AS_LOCK = re.compile(r"(^|[._-])(lock|lck|pid)(file)?s?($|[._-])", re.IGNORECASE)


def _could_be_lock(path: str) -> bool:
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        if stat.S_ISDIR(found.st_mode):
            with os.scandir(path) as entries:
                is_empty = next(entries, None) is None
            return bool(_NAMED_AS_LOCK.search(os.path.basename(path))) or (is_empty and found.st_size > 0)
        return found.st_size <= LARGEST_BYTES and (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode))
    return False


def named_locks_in(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for _, entry in zip(range(500), entries, strict=False):
            if _NAMED_AS_LOCK.search(entry.name):
                yield entry.path


def _kernel_lockers(found: os.stat_result) -> list[int]:
    rows = [line.split() for line in linux.read("/proc/locks").splitlines() if "->" not in line]
    return [int(row[4]) for row in rows if row[5].endswith(f":{found.st_ino}")]


def describe(path: str, waiter: int) -> LockFile | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    real, lockers = os.path.realpath(path), _kernel_lockers(found)
    is_small_file = stat.S_ISREG(found.st_mode) and found.st_size <= LARGEST_BYTES
    written = re.match(r"\s*(\d{2,7})\s", linux.read(path) + " ") if is_small_file else None
    owners = lockers or ([int(written[1])] if written else [])
    holders = [pid for pid in owners if processes.is_alive(pid)]
    if not holders:  # A kernel lock outlives its owner in any child that inherited the descriptor.
        holders = [pid for pid in psutil.pids() if pid != waiter and real in open_files(pid).values()]
    return LockFile(
        path,
        age_s=round(time.time() - found.st_mtime, 1),
        is_directory=stat.S_ISDIR(found.st_mode),
        holders=tuple(holders),
        gone=next((pid for pid in owners if pid > 0 and not processes.is_alive(pid)), 0),
        kernel_lock=bool(lockers),
    )


def among(paths: Iterable[str], waiter: int, by_name_only: bool) -> LockFile | None:
    """The lock among the paths that a polling loop can name: one that exists and holds next to nothing."""
    candidates = list(filter(_could_be_lock, paths))
    named = [path for path in candidates if _NAMED_AS_LOCK.search(os.path.basename(path))]
    chosen = named or ([] if by_name_only else candidates)
    return describe(chosen[0], waiter) if chosen else None
