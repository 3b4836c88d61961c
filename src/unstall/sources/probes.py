"""The watcher's end of the probe channel: reads events and counters, and asks questions."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

import msgspec

from .. import recording
from ..evidence.base import Frame, Record, Stack
from ..evidence.events import Missing
from ..evidence.samples import Progress
from ..evidence.snapshots import Threads
from ..probe import channel as layout
from .probe_files import ProbeFiles

_CRASH_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


_EVENT: Any = recording.decoder.type | Threads
_decoder: msgspec.json.Decoder[Record | Threads] = msgspec.json.Decoder(_EVENT)


def _truths_as_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {name: _truths_as_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_truths_as_numbers(item) for item in value]
    return int(value) if isinstance(value, bool) else value


def _decode(line: bytes) -> Record | Threads:
    """A job may give True for a count, or 1 for a switch. msgspec's lax mode converts all but the first."""
    try:
        return _decoder.decode(line)
    except msgspec.ValidationError:
        event: Record | Threads = msgspec.convert(
            _truths_as_numbers(msgspec.json.decode(line)), _EVENT, strict=False
        )
        return event


def _release(fd: int, offset: int, size: int) -> None:
    with contextlib.suppress(OSError, ValueError), mmap.mmap(fd, size, offset=offset) as pages:
        pages.madvise(mmap.MADV_REMOVE)


class Slot:
    """One process's counters. They stay readable after it has died."""

    def __init__(self, fd: int, offset: int, origin_ns: int) -> None:
        self._fd, self._offset, self._origin_ns = fd, offset, origin_ns

    def _counters(self) -> memoryview:
        # The kernel does not promise to copy a counter in one piece, so read until two reads agree.
        data = b""
        for _ in range(5):
            before, data = data, os.pread(self._fd, layout.COUNTER_BYTES, self._offset)
            if data == before:
                break
        return memoryview(data.ljust(layout.COUNTER_BYTES, b"\0")).cast("q")

    @property
    def agent_tid(self) -> int:
        return self._counters()[layout.AGENT_TID]

    @property
    def beats(self) -> int:
        return self._counters()[layout.BEATS]

    def ask(self, question: int) -> None:
        count = self._counters()[question] % 200 + 1  # One byte, so that it cannot be read half-written.
        os.pwrite(self._fd, bytes([count]), self._offset + 8 * question)

    def progress(self) -> Progress:
        counters = self._counters()

        def seconds(field: int) -> float:
            return round(counters[field] / 1e9, 4)

        def on_core(total: int, off_core: int) -> float:
            return round(max(0, counters[total] - counters[off_core]) / 1e9, 4)

        def moment(field: int) -> float:
            return round((counters[field] - self._origin_ns) / 1e9, 4) if counters[field] else 0

        return Progress(
            beats=counters[layout.BEATS],
            steps=counters[layout.STEPS],
            batches=counters[layout.BATCHES],
            passes=counters[layout.PASSES],
            began_t=moment(layout.BEGAN),
            first_step_t=moment(layout.FIRST_STEP),
            last_t=moment(layout.LAST),
            loop_cpu_s=seconds(layout.LOOP_CPU),
            wait_s=seconds(layout.WAIT),
            wait_cpu_s=on_core(layout.WAIT, layout.WAIT_OFF_CORE),
            wait_before_step_s=seconds(layout.WAIT_BEFORE_STEP),
            waiting_since_t=moment(layout.WAITING_SINCE),
            backward_s=seconds(layout.BACKWARD),
            backward_cpu_s=on_core(layout.BACKWARD, layout.BACKWARD_OFF_CORE),
            gc_s=seconds(layout.GC),
            fetches=counters[layout.FETCHES],
            fetch_s=seconds(layout.FETCH),
            fetch_cpu_s=on_core(layout.FETCH, layout.FETCH_OFF_CORE),
            first_fetch_s=seconds(layout.FIRST_FETCH),
            fetching_since_t=moment(layout.FETCHING_SINCE),
            sample=counters[layout.SAMPLE] - 1,
            sample_is_exact=bool(counters[layout.SAMPLE_IS_EXACT]),
            loader=counters[layout.LOADER],
            peer_wait_s=seconds(layout.PEER_WAIT),
        )

    def crash(self) -> Stack:
        text = os.pread(
            self._fd, layout.SLOT_BYTES - layout.COUNTER_BYTES, self._offset + layout.COUNTER_BYTES
        )
        lines = _CRASH_LINE.findall(text.rstrip(b"\0").decode("unicode_escape", errors="replace"))
        return tuple(Frame(file, int(line), function) for file, line, function in lines)

    def release(self) -> None:
        _release(self._fd, self._offset, layout.SLOT_BYTES)


class Probes:
    def __init__(self, origin_ns: int, files: ProbeFiles | None = None) -> None:
        self._origin_ns, self._files = origin_ns, files or ProbeFiles(origin_ns)
        self._slots_fd, self._log_fd = self._files.slots_fd, self._files.log_fd
        self._header = memoryview(mmap.mmap(self._slots_fd, layout.COUNTER_BYTES)).cast("q")
        self._read = self._released = 0
        self._told_of_loss = False

    def environment(self) -> dict[str, str]:
        return self._files.environment()

    def slot(self, offset: int) -> Slot:
        return Slot(self._slots_fd, offset, self._origin_ns)

    def events(self) -> Iterator[Record | Threads]:
        self._header[layout.SLOTS_READ] = os.fstat(self._slots_fd).st_size
        unread = os.fstat(self._log_fd).st_size - self._read
        lines, newline, _ = os.pread(self._log_fd, unread, self._read).rpartition(b"\n")
        self._read = self._header[layout.EVENTS_READ] = self._read + len(lines) + len(newline)
        if (done := (self._read - self._released) // layout.SLOT_BYTES * layout.SLOT_BYTES) > 0:
            _release(self._log_fd, self._released, done)
            self._released += done
        now = round((monotonic_ns() - self._origin_ns) / 1e9, 4)
        for line in lines.splitlines():
            try:
                yield _decode(line)
            except ValueError as error:
                yield Missing(now, 0, "one of the probe's events", f"it cannot be read ({error})")
        if self._header[layout.EVENTS_LOST] and not self._told_of_loss:
            self._told_of_loss = True
            yield Missing(
                now, 0, "some of the probe's events", "the job closed their file, or too many were unread"
            )
