"""What this kernel's /proc leaves out, as gVisor's does, and the coarser figures that it has instead."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from ..evidence.snapshots import Call, Thread
from ..probe.linux import fields, read

_SHOWS = {
    "syscall": "which file, pipe or socket a thread waits for",
    "schedstat": "waits for a core",
    "pagemap": "pages that workers share or copy",
}
WHY = "this kernel's /proc does not show them, as under gVisor"
_WITH_NO_TIMEOUT = re.compile(r"^with [^(]*:|\.(acquire|__enter__)\(\)")


@cache
def lacks(name: str) -> bool:
    return not os.path.exists(f"/proc/self/{name}")


def unmeasured() -> str:
    return "; ".join(what for name, what in _SHOWS.items() if lacks(name))


def traffic_bytes(pids: Iterable[int]) -> int:
    """Return all that these processes have read, and all that has come over the network."""
    received = re.findall(r"(?m)^\s*\w+:\s*(\d+)", read("/proc/net/dev"))
    return sum(map(int, received)) + sum(sum(fields(f"/proc/{pid}/io", "r?char").values()) for pid in pids)


def used_bytes() -> int:
    """Return the memory of the whole sandbox, which counts a shared page once."""
    counts = fields("/proc/meminfo", "MemTotal|MemFree")
    return counts.get("MemTotal", 1 << 62) - counts.get("MemFree", 0)


def with_call_from_its_line(thread: Thread) -> Thread:
    """A thread that is asleep on a line that takes a lock, or that sleeps, can be in only one system call."""
    if not (lacks("syscall") and thread.stack and thread.call and thread.call.kind == "unknown"):
        return thread
    text = thread.stack[0].text
    wanted = {name for context in thread.contexts if context.depth == 0 for name in context.wants}
    kinds = {each.kind for each in thread.handles if each.depth == 0 and each.name in wanted}
    if kinds and kinds <= {"lock", "shared-lock"}:
        call = Call("futex", endless=bool(_WITH_NO_TIMEOUT.search(text)), private=kinds == {"lock"})
        return replace(thread, call=call)
    return replace(thread, call=Call("sleep")) if re.match(r"(time\.)?sleep\(", text) else thread
