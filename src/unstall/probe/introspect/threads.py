"""Describes the job's Python threads: their stacks, and the locks, queues and workers they can name."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import weakref
from _thread import LockType, RLock, get_ident
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from . import signal_handlers, tasks, trainers
from .frames import Line, attributes, is_a, is_user_file, line_of, nameable, walk
from .loop_variables import Watch

# Describing a thread takes about 0.3 ms, and at a fork the job waits for it.
MOST_ALIKE, MOST_UNLIKE = 8, 100
MOST_IN_A_LIST = 64  # A list of helpers has about one for each core.
MULTIPROCESSING = ("multiprocessing", "multiprocess")  # The second is a copy that datasets uses.
origins: weakref.WeakKeyDictionary[Any, list[Line]] = weakref.WeakKeyDictionary()

_SIGNALS = (
    ("queue", "Queue"),
    ("_queue", "SimpleQueue"),
    ("threading", "Event"),
    ("threading", "Semaphore"),
    ("threading", "Barrier"),
    ("concurrent.futures._base", "Future"),
)
_POOLS = (
    ("concurrent.futures.thread", "ThreadPoolExecutor"),
    ("multiprocessing.pool", "ThreadPool"),
)


def _awaited_worker(iterator: dict[str, Any]) -> int:
    """DataLoader hands out batches in order, so it is waiting for one worker in particular."""
    task = iterator.get("_task_info", {}).get(iterator.get("_rcvd_idx"))
    return int(iterator["_workers"][task[0]]._popen.pid) if task else 0


def _is_multiprocessings(value: Any, module: str, name: str) -> bool:
    return any(is_a(value, f"{package}.{module}", name) for package in MULTIPROCESSING)


def _handle(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if kind.__module__ == "builtins":
        return None
    if is_a(value, "threading", "Condition"):
        return _handle(attributes(value).get("_lock"))
    if kind is LockType:
        return {"kind": "lock", "id": id(value), "locked": value.locked()}
    if kind is RLock:
        owner = re.search(r"^<locked .*owner=(\d+)", repr(value))
        return {
            "kind": "lock",
            "id": id(value),
            "locked": bool(owner),
            "target": int(owner[1]) if owner else 0,
        }
    if kind.__name__ == "_ModuleLock":
        facts = attributes(value)
        if not {"name", "owner"} <= facts.keys():  # It is still being made.
            return None
        return {"kind": "import-lock", "id": id(value), "name": facts["name"], "target": facts["owner"] or 0}
    if _is_multiprocessings(value, "synchronize", "SemLock"):
        return {"kind": "shared-lock", "id": id(value)}
    if is_a(value, "threading", "Thread"):
        return {"kind": "thread", "id": id(value), "target": attributes(value).get("_ident") or 0}
    if is_a(value, "subprocess", "Popen") or _is_multiprocessings(value, "popen_fork", "Popen"):
        return {"kind": "process", "target": attributes(value).get("pid") or 0}
    if _is_multiprocessings(value, "process", "BaseProcess"):
        return _handle(attributes(value).get("_popen"))
    if is_a(value, "torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"):
        return {"kind": "process", "target": _awaited_worker(attributes(value))}
    for name, classes in (("signal", _SIGNALS), ("pool", _POOLS)):
        if any(is_a(value, *known) for known in classes):
            return {"kind": name, "id": id(value)}
    return None


def _handles(value: Any) -> list[dict[str, Any]]:
    """Return the value's handle, or those of the threads and processes in a list of them."""
    if type(value) not in (list, tuple):
        return [found] if (found := _handle(value)) else []
    items = value[:MOST_IN_A_LIST]
    first = _handle(items[0]) if items else None
    return list(filter(None, map(_handle, items))) if first and first["kind"] in ("thread", "process") else []


def path_in(value: Any) -> str:
    """The value as a file name, if it could be one."""
    if type(value).__name__ == "PosixPath" and type(value).__module__.startswith("pathlib"):
        value = str(value)
    if type(value) is str and 0 < len(value) < 1024 and value.isprintable():
        with contextlib.suppress(FileNotFoundError):  # The working folder has been deleted.
            return os.path.abspath(value)
    return ""


def _describe(frames: list[FrameType], with_paths: bool) -> dict[str, Any]:
    stack = [line_of(frame) for frame in frames]
    handles: list[dict[str, Any]] = []
    paths: list[str] = []
    releases = False
    for depth, frame in enumerate(frames):
        if depth > 12 and not is_user_file(frame.f_code.co_filename):
            continue
        named = list(nameable(frame))
        handles += [{"depth": depth, "name": name, **found} for name, v in named for found in _handles(v)]
        if with_paths and not releases:
            releases = signal_handlers.releases(frame, (value for _, value in named))
        if with_paths and depth < 2:
            paths += map(path_in, [*(value for _, value in named), *frame.f_code.co_consts])
    paths = sorted(set(paths) - {""})[:100]
    return {"stack": stack, "handles": handles[:200], "paths": paths, "releases": releases}


def handle_ids(frames: list[FrameType]) -> list[int]:
    return [handle["id"] for handle in _describe(frames, with_paths=False)["handles"] if "id" in handle]


def others() -> Iterator[tuple[int, list[FrameType]]]:
    for ident, frame in sys._current_frames().items():
        if ident != get_ident() and (frames := walk(frame)):
            yield ident, tasks.with_main_task(frames)


def _place(frame: FrameType | None) -> Iterator[tuple[int, int]]:
    while frame is not None:
        yield frame.f_lineno, frame.f_lasti
        frame = frame.f_back


def unlike() -> list[tuple[int, list[FrameType]]]:
    """Return the other threads, but only a few of those that stand at the same lines, the rarest first."""
    alike: dict[object, list[tuple[int, FrameType]]] = {}
    innermost = sys._current_frames()
    del innermost[get_ident()]  # A frame that held itself would keep all its callers' variables alive.
    for ident, frame in innermost.items():
        alike.setdefault(tuple(_place(frame)), []).append((ident, frame))
    chosen = [thread for group in sorted(alike.values(), key=len) for thread in group[:MOST_ALIKE]]
    return [
        (ident, tasks.with_main_task(frames))
        for ident, frame in chosen[:MOST_UNLIKE]
        if (frames := walk(frame))
    ]


def describe(
    threads: Iterable[tuple[int, list[FrameType]]], watch: Watch | None = None, with_paths: bool = False
) -> list[dict[str, Any]]:
    known = dict(getattr(sys.modules.get("threading"), "_active", {}))
    described = []
    for ident, frames in threads:
        entry = {"ident": ident, **_describe(frames, with_paths)}
        if watch is not None:
            entry["trends"] = watch.verdicts(ident, frames)
        if (thread := known.get(ident)) is not None:
            facts = attributes(thread)
            entry["name"], entry["daemon"] = facts.get("_name", ""), bool(facts.get("_daemonic"))
            entry["tid"], entry["origin"] = facts.get("_native_id") or 0, origins.get(thread, [])
        described.append(entry)
    return described


def describe_stall(main: int, watch: Watch | None) -> list[dict[str, Any]]:
    """Describe every other thread, with what is worth knowing only when the job stands still."""
    threads = dict(others())
    described = describe(threads.items(), watch, with_paths=True)
    for entry in described:
        if entry["ident"] == main:
            entry.update(signal_handlers.of_main_thread(main, threads[main]))
            entry.update(tid=os.getpid(), decisions=trainers.decisions(threads[main]))
    return described
