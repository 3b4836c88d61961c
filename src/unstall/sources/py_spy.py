"""Python stacks read from outside by py-spy, always without pausing the job."""

from __future__ import annotations

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from functools import cache
from weakref import WeakSet

import msgspec

from ..evidence.base import Frame, Stack, passes_through
from ..evidence.samples import Hit, Profile
from ..evidence.snapshots import Thread
from ..probe.introspect.frames import is_user_file
from ..probe.remedies.packed.segment import open_anonymous_file
from . import processes
from .syscalls import Inspector

DUMP_LIMIT_S = 2
STOP_LIMIT_S = 1  # py-spy notices that it should stop only as it takes a sample, and those come at random
MOST_STACKS_OF_THREADS = 24
_bursts: WeakSet[Burst] = WeakSet()
_PROBE = "/unstall/probe/"
_SHARE_DATA = f"{_PROBE}remedies/share_data/"


class StacksUnavailable(Exception):
    """The message says why, in words for the user."""


class Local(msgspec.Struct):
    name: str
    addr: int
    repr: str | None = None


class _Frame(msgspec.Struct):
    name: str
    filename: str = ""
    file: str = ""
    line: int | None = 0
    locals: list[Local] | None = None


class _Trace(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None


class _Samples(msgspec.Struct):
    name: str
    samples: list[tuple[int, ...]]


class _Speedscope(msgspec.Struct):
    profiles: list[_Samples]
    shared: dict[str, list[_Frame]]


@cache
def program() -> str | None:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.argv[0]), os.environ.get("PATH", "")]
    return shutil.which(os.environ.get("UNSTALL_PY_SPY", "py-spy"), path=os.pathsep.join(folders))


def _start(*arguments: object, keep_fds: tuple[int, ...] = ()) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [program() or "", *map(str, arguments), "--nonblocking", "--full-filenames"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=keep_fds,
            start_new_session=True,
        )
    except OSError as error:
        raise StacksUnavailable("py-spy is not installed (pip install py-spy)") from error


def _finish(reader: subprocess.Popen[bytes], limit_s: float) -> bytes:
    try:
        output, errors = reader.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired:
        reader.kill()
        reader.communicate()
        raise StacksUnavailable("py-spy did not answer") from None
    if reader.returncode:
        message = errors.decode(errors="replace").strip().partition("\n")[0]
        refused = re.search("permission|not permitted", message, re.IGNORECASE)
        raise StacksUnavailable(REFUSED if refused else f"py-spy failed: {message}")
    return output


REFUSED = "this system does not allow reading another process"


def cpu_spent_s() -> float:
    """Return the readers' CPU time. While the job runs, they are nearly all that this process collects."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime + sum(burst.cpu_s() for burst in _bursts if not burst.is_collected)


def _own(frames: list[_Frame]) -> list[_Frame]:
    return [
        frame
        for frame in frames
        if (frame.filename or frame.file) and _PROBE not in frame.filename + frame.file
    ]


def _is_torn(frame: _Frame) -> bool:
    """The job runs on while it is read, so a frame that has just ended may give any string as its file."""
    return bool(frame.file) and not frame.line and is_user_file(frame.file)


def _stack(frames: list[_Frame]) -> Stack:
    return tuple(Frame(f.filename or f.file, f.line or 0, f.name.rpartition(".")[2]) for f in _own(frames))


def _is_main(pid: int, tid: int | None, stack: Stack) -> bool:
    return tid == pid or (bool(stack) and not passes_through(stack, "/threading.py", "_bootstrap"))


def _tid_of(pid: int, ident: int) -> int:
    """Python 3.10 does not keep it. A thread's ident is the address of libc's record of it, which does."""
    tids = set(processes.thread_ids(pid))
    words = memoryview(Inspector(pid).memory(ident, 1024).ljust(1024, b"\0")).cast("i")
    return next((word for word in words if word in tids), 0)


def dump(pid: int, with_locals: bool = False) -> list[tuple[Thread, list[list[Local]]]]:
    """Each Python thread, with each of its frames' local variables."""
    output = _finish(_start("dump", "--json", "--pid", pid, *["--locals"] * with_locals), DUMP_LIMIT_S)
    try:
        traces = msgspec.json.decode(output, type=list[_Trace])
    except ValueError as error:
        raise StacksUnavailable(f"py-spy's answer could not be read: {error}") from error
    threads = []
    for trace in traces:
        if stack := _stack(trace.frames):
            tid = trace.os_thread_id or _tid_of(pid, trace.thread_id)
            if not os.path.exists(f"/proc/{pid}/task/{tid}"):  # Some Pythons keep the parent's after a fork.
                tid = pid if trace.os_thread_id or _is_main(pid, None, stack) else 0
            thread = Thread(tid, trace.thread_id, trace.thread_name or "", stack=stack)
            threads.append((thread, [frame.locals or [] for frame in _own(trace.frames)]))
    return threads


class Burst:
    """Some seconds of samples, taken while the watcher goes on with its work."""

    def __init__(self, pid: int, seconds: int, per_second: int) -> None:
        self.target, self.seconds = pid, seconds
        self._output = os.fdopen(open_anonymous_file(), "rb")
        fd = self._output.fileno()
        options = (
            "--duration",
            seconds,
            "--rate",
            per_second,
            "--idle",
            "--threads",
            "--format",
            "speedscope",
        )
        self._reader = _start(
            "record", "--pid", pid, "--output", f"/proc/self/fd/{fd}", *options, keep_fds=(fd,)
        )
        self.pid, self._cpu_s = self._reader.pid, 0.0
        _bursts.add(self)

    @property
    def is_collected(self) -> bool:
        return self._reader.returncode is not None or processes.stat(self.pid) is None

    def cpu_s(self) -> float:
        """Return the reader's CPU time when it was last seen."""
        if self._reader.returncode is None and (stat := processes.stat(self.pid)):
            self._cpu_s = stat.cpu_s
        return self._cpu_s

    @property
    def done(self) -> bool:
        self.cpu_s()
        return self._reader.poll() is not None

    def cut_short(self) -> None:
        self._reader.send_signal(signal.SIGINT)

    def profile(self, t: float, seconds: float) -> Profile:
        """Return the stacks of the thread that trains, and the others'. A burst that goes on is cut short.

        Samples of share-data at work get an empty stack: their time passed, but no line is to blame for it.
        """
        with self._output:
            self.cut_short()
            until = time.monotonic() + STOP_LIMIT_S
            while not self.done and time.monotonic() < until:  # Once it is collected, its CPU time is gone.
                time.sleep(0.002)
            _finish(self._reader, STOP_LIMIT_S / 10)
            try:
                result = msgspec.json.decode(self._output.read(), type=_Speedscope)
            except ValueError:
                return Profile(t, self.target, seconds)
        frames = [_stack([frame]) for frame in result.shared["frames"]]
        ours = {n for n, frame in enumerate(result.shared["frames"]) if _SHARE_DATA in frame.file}
        torn = {n for n, frame in enumerate(result.shared["frames"]) if _is_torn(frame)}

        @cache
        def stack_of(sample: tuple[int, ...]) -> Stack:
            whole = tuple(frame for index in reversed(sample) for frame in frames[index])
            return whole if ours.isdisjoint(sample) and torn.isdisjoint(sample) else ()

        def claim_to_be_the_loop(thread: _Samples) -> tuple[bool, bool, bool]:
            stacks = set(map(stack_of, thread.samples))
            return (
                any(passes_through(stack, "/torch/autograd/__init__.py") for stack in stacks),
                thread.name.startswith(f"Thread {self.target} "),
                any(_is_main(self.target, None, stack) for stack in stacks),
            )

        threads = sorted(result.profiles, key=claim_to_be_the_loop, reverse=True)
        if not threads or not any(claim_to_be_the_loop(threads[0])):
            return Profile(t, self.target, seconds)
        stacks = [
            stack_of(each) for each in threads[0].samples if stack_of(each) or not ours.isdisjoint(each)
        ]
        counts = Counter(stacks)
        places = {stack: place for place, stack in enumerate(counts)}
        others = Counter(stack_of(sample) for thread in threads[1:] for sample in thread.samples)
        working = [
            Hit(*entry) for entry in others.most_common() if any(is_user_file(f.file) for f in entry[0])
        ]
        hits = tuple(Hit(*entry) for entry in counts.items())
        order = tuple(places[stack] for stack in stacks)
        return Profile(t, self.target, seconds, hits, order, tuple(working[:MOST_STACKS_OF_THREADS]))
