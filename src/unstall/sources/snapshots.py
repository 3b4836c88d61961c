"""Puts the kernel's and Python's views of every thread together into one picture of the job."""

from __future__ import annotations

import ast
import re
import signal
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from ..evidence.snapshots import TRANSPORT_THREADS, Process, Thread
from ..probe import linux
from . import descriptors, lockfiles, processes, sandbox
from .code import Code
from .processes import Member
from .syscalls import Inspector

# A loop that waits for a file to appear, and one that waits for it to go or tries to be the one to make it.
_AWAITS_ARRIVAL = re.compile(r"while not .*(exists|is_?file|is_?dir|listdir|glob)\(")
_CONTENDS = re.compile(r"while .*(exists|is_?file|is_?dir)\(|O_EXCL|FileExistsError|EEXIST|'x[bt]?'")

# Programs catch these for their own ends, and not to stop or to report a crash.
_MAY_WAKE = (signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)


def _kernel_thread(inspector: Inspector, tid: int) -> Thread:
    cpu, queued = processes.thread_times(inspector.pid, tid)
    moved = linux.fields(f"/proc/{inspector.pid}/task/{tid}/io")  # gVisor's has "char" for "rchar".
    moved_bytes = moved.get("rchar", moved.get("char", 0)) + moved.get("wchar", 0)
    name = linux.read(f"/proc/{inspector.pid}/task/{tid}/comm").strip()
    return Thread(
        tid,
        name=name * name.startswith(TRANSPORT_THREADS),
        call=inspector.call(tid),
        cpu_s=round(cpu, 6),
        queued_s=round(queued, 3),
        moved_bytes=moved_bytes,
    )


def from_kernel(members: Iterable[Member], hidden_tids: set[int]) -> list[Process]:
    sockets, found = descriptors.connections(), []
    for member in members:
        pid, stat, inspector = member.pid, member.stat, Inspector(member.pid)
        tids = [tid for tid in processes.thread_ids(pid) if tid not in hidden_tids]
        threads = tuple(_kernel_thread(inspector, tid) for tid in tids)
        opened = descriptors.describe(pid, sockets)
        found.append(Process(pid, stat.parent, stat.name, threads, opened, stat.forked, stat.status))
    return found


def _with_lock_file(process: Process, thread: Thread, code: Code) -> Thread:
    call, lock = thread.call, None
    if call is not None and call.kind == "flock":
        paths = [d.target for d in process.descriptors if d.fd in call.fds]
        lock = lockfiles.describe(paths[0], process.pid) if paths else None
    elif call is not None and call.kind == "sleep":
        loops = [context.loop[0] for context in thread.contexts if context.loop and context.depth < 2]
        source = ast.unparse(code.file(loops[0].file).around(loops[0].line)[-1]) if loops else ""
        if source and not _AWAITS_ARRIVAL.match(source):
            lock = lockfiles.among(thread.paths, process.pid, by_name_only=not _CONTENDS.search(source))
    return replace(thread, lock_file=lock, paths=())


def _with_signals(process: Process, thread: Thread) -> Thread:
    """With no probe to read the handlers, any that is installed may end a wait."""
    if thread.tid != process.pid or thread.woken_by is not None:
        return thread
    caught = re.search(r"SigCgt:\s*(\w+)", linux.read(f"/proc/{process.pid}/status"))
    mask = int(caught[1], 16) if caught else 0
    return replace(thread, woken_by=tuple(int(number) for number in _MAY_WAKE if mask >> (number - 1) & 1))


def with_python(process: Process, python: Sequence[Thread], code: Code) -> Process:
    """Add what Python knows of each thread to what the kernel does."""
    known: Mapping[int, Thread] = {thread.tid: thread for thread in python}
    merged = [
        replace(known[t.tid], call=t.call, cpu_s=t.cpu_s, queued_s=t.queued_s, moved_bytes=t.moved_bytes)
        if t.tid in known
        else t
        for t in process.threads
    ]
    seen = {thread.tid for thread in process.threads}
    merged += [thread for thread in python if thread.tid not in seen]  # These have started since.
    annotated = (code.annotate(_with_signals(process, thread)) for thread in merged)
    called = map(sandbox.with_call_from_its_line, annotated)
    return replace(process, threads=tuple(_with_lock_file(process, thread, code) for thread in called))
