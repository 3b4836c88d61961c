"""Looks at a process that has no probe in it: one that was started without unstall."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable
from typing import NamedTuple

import msgspec
import psutil
from msgspec.structs import replace

from ..evidence.snapshots import Thread, Trend
from ..probe import linux
from ..probe.introspect.loop_variables import History
from . import lockfiles, processes, py_spy
from .py_spy import Local
from .syscalls import link


class Candidate(NamedTuple):
    pid: int
    command: str
    age_s: float
    is_kernel: bool


def _is_worker(candidate: Candidate) -> bool:
    found = processes.stat(candidate.pid)
    return found is None or found.forked or "from multiprocessing" in candidate.command


def training_processes(now: float) -> list[Candidate]:
    """This user's notebook kernels, and Pythons that have torch loaded, without their workers."""
    found: dict[int, tuple[int, Candidate]] = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real != os.getuid() or process.pid == os.getpid():
                continue
            words = process.cmdline()
            is_kernel = any(
                word in ("ipykernel", "ipykernel_launcher", "colab_kernel_launcher") for word in words
            )
            if is_kernel or "/libtorch_python" in linux.read(f"/proc/{process.pid}/maps"):
                command = " ".join([os.path.basename(words[0]), *words[1:]]) if words else process.name()
                age_s = now - process.create_time()
                found[process.pid] = (process.ppid(), Candidate(process.pid, command, age_s, is_kernel))
    return [each for parent, each in found.values() if not (parent in found and _is_worker(each))]


def _fingerprint(local: Local) -> Hashable:
    try:
        return float(local.repr or "")
    except ValueError:
        return ("text", local.repr)


def _paths(pid: int, frames: list[list[Local]]) -> tuple[str, ...]:
    """Attributes cannot be read from outside, so the folders that callers name are searched for locks."""
    paths: list[str] = []
    for depth, variables in enumerate(frames[:4]):
        for text in (local.repr[1:-1] for local in variables if local.repr and local.repr.startswith('"')):
            if text and text.isprintable():
                path = os.path.join(link(f"/proc/{pid}/cwd"), text)
                paths += [path] * (depth < 2) + list(lockfiles.named_locks_in(path))
    return tuple(paths)


class Reader:
    """Reads one process's stacks again and again, and remembers how its variables change."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._histories: dict[tuple[int, int, str], History] = {}

    def _trends(self, thread: Thread, frames: list[list[Local]]) -> tuple[Trend, ...]:
        trends = []
        for depth, (frame, variables) in enumerate(zip(thread.stack, frames, strict=True)):
            history = self._histories.setdefault(
                (thread.ident, len(frames) - depth, frame.function), History()
            )
            history.add(frame.line, ((local.name, _fingerprint(local)) for local in variables))
            trends.append(msgspec.convert({"depth": depth, **history.verdict()}, Trend))
        # Globals and attributes are out of sight, and may be advancing. The one loop that can be judged
        # without them is a loop that keeps one and the same batch from being loaded.
        fetch = next(
            (t for t, f in zip(trends, thread.stack, strict=True) if f.is_in("_utils/fetch.py", "fetch")),
            None,
        )
        if fetch is not None and not (fetch.rising or fetch.novel or fetch.cycling):
            return tuple(trends)
        return tuple(replace(trend, laps=0, cycling=()) for trend in trends if trend.rising or trend.novel)

    def threads(self, asleep: set[int]) -> list[Thread]:
        return [
            replace(
                thread,
                trends=self._trends(thread, frames),
                paths=_paths(self._pid, frames) if thread.tid in asleep else (),
            )
            for thread, frames in py_spy.dump(self._pid, with_locals=True)
        ]
