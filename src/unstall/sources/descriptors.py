"""A process's open files, pipes and sockets, with how far each has got."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..evidence.snapshots import Descriptor
from ..probe.linux import read
from .syscalls import link

MAX_DESCRIPTORS = 512
_NETLINK_SOCK_DIAG, _DUMP_REQUEST, _BY_FAMILY, _TCP_INFO = 4, 0x301, 20, 2
_SHOW_UNIX_PEER, _UNIX_PEER = 4, 2


class Connection(NamedTuple):
    local: str
    peer: str
    sent_bytes: int
    received_bytes: int
    other_end: str = ""


def _messages(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(struct.pack("IHHII", 16 + len(request), _BY_FAMILY, _DUMP_REQUEST, 1, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                size, kind = struct.unpack_from("IH", data)
                if kind != _BY_FAMILY:
                    return
                yield data[16:size]
                data = data[(size + 3) & ~3 :]


def _connection(family: int, message: bytes) -> Connection:
    def address(at: int, port: int) -> str:
        if family == socket.AF_INET:
            return f"{socket.inet_ntoa(message[at : at + 4])}:{port}"
        host = socket.inet_ntop(family, message[at : at + 16])
        return f"{host[7:]}:{port}" if host.startswith("::ffff:") else f"[{host}]:{port}"

    local_port, peer_port = struct.unpack_from("!HH", message, 4)
    sent = received = 0
    attributes = message[72:]
    while attributes:
        size, kind = struct.unpack_from("HH", attributes)
        if kind == _TCP_INFO and size >= 140:
            sent, received = struct.unpack_from("QQ", attributes, 124)
        attributes = attributes[(size + 3) & ~3 :]
    return Connection(address(8, local_port), address(24, peer_port) if peer_port else "", sent, received)


def connections() -> dict[str, Connection]:
    """Return sockets by their name in /proc. Only the kernel's diagnostics give their bytes and far ends."""
    found = {}
    with contextlib.suppress(OSError):
        for message in _messages(struct.pack("B3xIII8x", socket.AF_UNIX, 0xFFFFFFFF, 0, _SHOW_UNIX_PEER)):
            own, attribute, peer = struct.unpack_from("4xI10xHI", message.ljust(24, b"\0"))
            if attribute == _UNIX_PEER and peer:
                found[f"socket:[{own}]"] = Connection("", "", 0, 0, f"socket:[{peer}]")
    for family in (socket.AF_INET, socket.AF_INET6):
        request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), 0xFFFFFFFF)
        try:
            for message in _messages(request):
                found[f"socket:[{struct.unpack_from('I', message, 68)[0]}]"] = _connection(family, message)
        except OSError:
            continue
    return found


def _kind(target: str) -> str:
    if target.startswith(("pipe:", "socket:")):
        return target.partition(":")[0]
    if re.match(r"/dev/(pts/|tty|console)", target):
        return "terminal"
    return "file" if target.startswith("/") and not target.startswith(("/dev/", "/memfd:")) else "other"


def open_files(pid: int) -> dict[int, str]:
    try:
        fds = sorted(map(int, os.listdir(f"/proc/{pid}/fd")))
    except OSError:
        return {}
    return {fd: link(f"/proc/{pid}/fd/{fd}") for fd in fds}


def describe(pid: int, sockets: dict[str, Connection]) -> tuple[Descriptor, ...]:
    described = []
    for fd, target in open_files(pid).items():
        info = re.match(r"pos:\s*(\d+)\s+flags:\s*(\d+)", read(f"/proc/{pid}/fdinfo/{fd}"))
        if info and (_kind(target) != "other" or fd == 0):
            mode, tcp = (
                int(info[2], 8) & os.O_ACCMODE,
                sockets.get(target, Connection("", "", 0, int(info[1]))),
            )
            reads, writes = mode != os.O_WRONLY, mode != os.O_RDONLY
            moved, ends = (tcp.received_bytes, tcp.sent_bytes), (tcp.local, tcp.peer, tcp.other_end)
            described.append(Descriptor(fd, _kind(target), target, reads, writes, *moved, *ends))
    return tuple(described[:MAX_DESCRIPTORS])
