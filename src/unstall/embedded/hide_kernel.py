"""Observes code that shares its process with a host, such as a Jupyter kernel, and leaves the host out.

The host's threads and sockets are always awake, which would make every hang look like work.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..evidence.base import Record, Stack, passes_through, user_frames
from ..evidence.events import Forked
from ..evidence.snapshots import Call, Descriptor, Process, Resumed, Snapshot, Thread
from ..watcher.observer import NO_PROBE, Observer
from .connection import Surroundings

_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py")
_LATE_OR_NO_PROBE = (
    "a Python process ran without the probe: it was started before unstall was, or with -I, -E or -S"
)


class Guest(Observer):
    surroundings: Surroundings | None = None
    _awaiting: Thread | None = None  # the cell's frames, as if they were a thread's
    _has_woken = False  # from an `await`, since the last snapshot

    def note_await(self, stack: Stack) -> None:
        self._has_woken = self._awaiting is not None
        self._awaiting = self.code.annotate(Thread(stack=stack))

    def _real_wait(self, main: Thread, descriptors: tuple[Descriptor, ...]) -> Thread:
        """IPython polls a terminal during a `!command`, and its own event loop during an `await`."""
        if passes_through(main.stack, "IPython/utils/_process_posix.py", "system"):
            return replace(main, call=Call("child"))
        if user_frames(main.stack) or main.call is None or main.call.kind != "poll":
            return main
        fds = tuple(each.fd for each in descriptors if each.peer and each.fd in main.call.fds)
        # A cell whose awaits keep ending is judged as a loop that sleeps.
        call = Call("sleep") if self._has_woken else replace(main.call, fds=fds)
        cell, self._has_woken = self._awaiting or Thread(), False
        stack = cell.stack or main.stack[:1]
        return replace(main, stack=stack, call=call, handles=(), contexts=cell.contexts, trends=())

    def _own(self, threads: tuple[Thread, ...], host: Surroundings) -> tuple[Thread, ...]:
        return tuple(
            t
            for t in threads
            if user_frames(t.stack) or not (t.tid in host.threads or t.name in host.thread_names)
        )

    def _without_host(self, process: Process, host: Surroundings) -> Process:
        ports = tuple(f":{port}" for port in host.ports)
        descriptors = tuple(each for each in process.descriptors if not each.local.endswith(ports))
        threads = tuple(
            self._real_wait(thread, descriptors) if thread.tid == self.evidence.start.pid else thread
            for thread in self._own(process.threads, host)
        )
        return replace(process, threads=threads, descriptors=descriptors)

    def _is_paused(self, snapshot: Snapshot) -> bool:
        """Tell whether a debugger has paused the code, or a Ctrl-Z, which does not reach this watcher."""
        mains = [t for p in snapshot.processes for t in p.threads if t.tid == self.evidence.start.pid]
        is_debugged = any(frame.file.endswith(_DEBUGGERS) for main in mains for frame in main.stack)
        is_stopped = any(main.call and main.call.kind == "stopped" for main in mains)
        return is_stopped or (is_debugged and self.surroundings is not None)

    def add(self, record: Record) -> None:
        host = self.surroundings
        if isinstance(record, Snapshot) and self._is_paused(record):
            record = Resumed(record.t)
        elif host and isinstance(record, Snapshot):
            record = replace(record, processes=tuple(self._without_host(p, host) for p in record.processes))
        elif host and isinstance(record, Forked) and record.parent == self.evidence.start.pid:
            count = max(1, record.thread_count - len(host.threads))
            record = replace(record, others=self._own(record.others, host), thread_count=count)
        super().add(record)

    def missing(self, what: str, why: str) -> None:
        super().missing(what, _LATE_OR_NO_PROBE if why == NO_PROBE else why)
