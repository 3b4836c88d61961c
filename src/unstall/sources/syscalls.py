"""Asks the kernel what a thread is waiting in. Nothing here pauses the thread."""

from __future__ import annotations

import os
import platform
import re
import struct
from bisect import bisect
from functools import cached_property

from ..evidence.snapshots import Call
from ..probe.linux import read
from .processes import stat

_NUMBERS = {
    "x86_64": {
        "read": (0, 17, 19, 42, 43, 45, 47, 288), "write": (1, 18, 20, 40, 44, 46), "futex": (202,),
        "poll": (7, 271), "select": (23, 270), "epoll": (232, 281, 441), "wait4": (61,), "waitid": (247,),
        "sleep": (34, 35, 128, 130, 230), "flock": (72, 73), "openat": (257,),
    },
    "aarch64": {
        "read": (63, 65, 67, 202, 203, 207, 212, 242), "write": (64, 66, 68, 71, 206, 211), "futex": (98,),
        "poll": (73,), "select": (72,), "epoll": (22, 441), "wait4": (260,), "waitid": (95,),
        "sleep": (101, 115, 133, 137), "flock": (25, 32), "openat": (56,),
    },
}  # fmt: skip
_NAMES = {
    number: name for name, numbers in _NUMBERS.get(platform.machine(), {}).items() for number in numbers
}
# Without ptrace permission, the name of the kernel function still gives the kind of wait.
_CHANNELS = {
    "futex": "futex", "pipe_read": "read", "pipe_write": "write", "tty_read": "read", "wait_woken": "read",
    "sk_wait": "read", "unix_stream": "read", "poll": "poll", "select": "poll", "do_wait": "child",
    "nanosleep": "sleep", "lock_inode": "flock", "locks_": "flock", "setlk": "flock",
    "wait_for_partner": "open",
}  # fmt: skip
_FUTEX_PRIVATE = 0x80
_AT_CWD = -100
_RUNTIME = re.compile(r"libc[.-]|libpthread|libstdc\+\+|ld-")


def _signed(value: int) -> int:
    return int.from_bytes((value & 0xFFFFFFFF).to_bytes(4, "little"), "little", signed=True)


class Inspector:
    """Reads the calls of one process's threads."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def memory(self, address: int, size: int) -> bytes:
        try:
            with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), size, address)
        except (OSError, OverflowError):
            return b""

    @cached_property
    def _code(self) -> list[tuple[int, int, str]]:
        rows = (
            line.split(maxsplit=5) for line in read(f"/proc/{self.pid}/maps").splitlines() if " r-xp " in line
        )
        spans = ((*row[0].split("-"), row[-1]) for row in rows)
        return [(int(low, 16), int(high, 16), os.path.basename(path)) for low, high, path in spans]

    def _caller(self, stack_pointer: int, counter: int) -> str:
        """The library that is waiting: the nearest code address on the stack that is not the C runtime's."""
        top = self.memory(stack_pointer, 512)
        for address in (counter, *(word for (word,) in struct.iter_unpack("Q", top[: len(top) // 8 * 8]))):
            low, high, name = self._code[bisect(self._code, (address,)) - 1] if self._code else (0, 0, "")
            if low <= address < high and not _RUNTIME.match(name):
                return name
        return ""

    def _futex(self, args: list[int]) -> Call:
        mutex = self.memory(args[0], 12)
        state, _, owner = struct.unpack("iii", mutex) if len(mutex) == 12 else (0, 0, 0)
        is_mutex = state == 2 and args[2] == 2 and 0 < owner < 1 << 22  # A contended pthread mutex.
        return Call(
            "futex",
            endless=not args[3],
            private=bool(args[1] & _FUTEX_PRIVATE),
            owner_tid=owner if is_mutex else 0,
            library=self._caller(args[6], args[7]),
        )

    def _polled(self, name: str, args: list[int]) -> tuple[int, ...]:
        if name == "epoll":
            return tuple(map(int, re.findall(r"tfd:\s*(\d+)", read(f"/proc/{self.pid}/fdinfo/{args[0]}"))))
        if name == "poll":
            entries = self.memory(args[0], 8 * min(args[1], 256))
            return tuple(fd for fd, _ in struct.iter_unpack("ii", entries[: len(entries) // 8 * 8]))
        count = min(_signed(args[0]), 1024)
        sets = [int.from_bytes(self.memory(at, (count + 7) // 8), "little") for at in args[1:3] if at]
        return tuple(fd for fd in range(count) if any(bits >> fd & 1 for bits in sets))

    def _decode(self, name: str, args: list[int]) -> Call:
        if name == "futex":
            return self._futex(args)
        if name in ("read", "write", "flock"):
            return Call(name, fds=(_signed(args[0]),), endless=True)
        if name in ("poll", "select", "epoll"):
            fds = self._polled(name, args)
            return Call("poll" if fds or name == "epoll" else "sleep", fds=fds)
        if name in ("wait4", "waitid"):
            return Call("child", pid=max(0, _signed(args[name == "waitid"])), endless=True)
        if name == "openat":
            path = os.fsdecode(self.memory(args[1], 1024).partition(b"\0")[0])
            folder = "cwd" if _signed(args[0]) == _AT_CWD else f"fd/{args[0]}"
            return Call("open", path=os.path.join(link(f"/proc/{self.pid}/{folder}"), path), endless=True)
        return Call(name)

    def call(self, tid: int) -> Call:
        state = found.state if (found := stat(self.pid, tid)) else ""
        if state in ("R", "T", "t"):
            return Call("running" if state == "R" else "stopped")
        words = read(f"/proc/{self.pid}/task/{tid}/syscall").split()
        channel = read(f"/proc/{self.pid}/task/{tid}/wchan")
        if len(words) == 9 and int(words[0]) in _NAMES:
            call = self._decode(_NAMES[int(words[0])], [int(word, 16) for word in words[1:]])
        else:
            call = Call(next((kind for part, kind in _CHANNELS.items() if part in channel), "unknown"))
        if state == "D" or re.search("request_wait_answer|rpc_wait|fuse", channel):
            return Call("disk", fds=call.fds, path=call.path)
        return call


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
