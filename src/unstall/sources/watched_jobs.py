"""Finds the status files of watched jobs, and tells whether their watchers still live."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ..errors import UserError
from ..probe import linux
from ..recording import status_file
from ..recording.status_file import Status, Watcher
from . import processes
from .syscalls import link

SILENT_S = 60  # A watcher writes every few seconds. This also allows for clocks that differ a little.


def _pid_space() -> str:
    boot = linux.read("/proc/sys/kernel/random/boot_id").strip()
    return f"{os.uname().nodename} {boot} {link('/proc/self/ns/pid')}"


def this_watcher() -> Watcher:
    own = processes.stat(os.getpid())
    return Watcher(os.getpid(), own.started if own else 0, _pid_space())


def has_died(watcher: Watcher) -> bool:
    """Tell whether the process is known to be gone, which can be seen only on its own machine."""
    return watcher.pid_space == _pid_space() and not processes.is_alive(watcher.pid, watcher.started)


def _judged(path: Path) -> Status:
    status = status_file.read(path)
    if status.state != "finished" and has_died(status.watcher):
        status = status_file.read(path)  # It may have finished since the first reading.
    is_gone = has_died(status.watcher) or time.time() - status.updated_unix_time > SILENT_S
    if status.state != "finished" and is_gone:
        status = replace(status, state="lost", steps_per_second=0)
    return replace(status, folder=str(path.parent))


def in_folders(folders: Iterable[Path]) -> tuple[list[Status], list[str]]:
    """Return every job that has been watched there, the newest first, and what could not be read."""
    found, faults = [], []
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        for path in Path(folder).glob(status_file.PATTERN) if os.path.isdir(folder) else ():
            try:
                found.append(_judged(path))
            except UserError as error:
                faults.append(str(error))
    return sorted(found, key=lambda status: -status.began_unix_time), faults


def current(jobs: list[Status]) -> list[Status]:
    """Choose the live jobs, or else the newest, with their other nodes and any that was lost meanwhile."""
    chosen = [job for job in jobs if job.state in ("running", "stalled")] or jobs[:1]
    since, folders = min((job.began_unix_time for job in chosen), default=0), {job.folder for job in chosen}
    overlapping = [job for job in jobs if job not in chosen and job.updated_unix_time >= since]
    return chosen + [job for job in overlapping if job.state == "lost" or job.folder in folders]
