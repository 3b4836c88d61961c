"""What a program and its watcher say to each other, and the line that carries it."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from .. import recording
from ..errors import UserError
from ..evidence.base import Stack
from ..findings import Finding, Report

START_LIMIT_S = 60
ANSWER_LIMIT_S = 15
LEAVE_LIMIT_S = 3
# The fork makes it an orphan: a child would keep the program's os.wait() waiting, or be collected by it.
_LAUNCH = (
    "import os, sys; os.fork() and os._exit(0); os.chdir('/'); sys.path[:] = sys.argv[5:];"
    " import importlib; importlib.import_module(sys.argv[4]).main()  # unstall's watcher"
)
T = TypeVar("T")


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Surroundings(msgspec.Struct, frozen=True):
    """What the program's host, such as a Jupyter kernel, has running in the same process."""

    threads: tuple[int, ...]
    thread_names: tuple[str, ...]  # IPython starts one of its threads anew around each fork.
    ports: tuple[int, ...]
    reply_to: dict[str, Any]  # where the host shows what the watcher says
    notebook: str  # It stays the same when the kernel is restarted.


class Begin(Message, frozen=True):
    origin_ns: int
    command: tuple[str, ...]
    cwd: str
    stall_after_s: float
    fixes: tuple[str, ...]
    surroundings: Surroundings | None
    cell: str
    rerun_of: tuple[str, ...]


class Source(Message, frozen=True):
    """Python calls this code `path`. It starts after `skipped` lines of the cell `name`."""

    path: str
    name: str
    text: str
    skipped: int
    as_typed: str  # the whole cell


class Awaiting(Message, frozen=True):
    """The cell has come to an `await`, or to the same one again. These are the user's frames."""

    stack: Stack


class Ask(Message, frozen=True):
    """The program asks for the report so far."""

    number: int


class Finish(Message, frozen=True):
    """A span too short to have been looked at has no `number`, and gets no answer."""

    number: int
    exit_code: int
    cleared_ns: int  # when the host last wiped what had been shown


class Ready(Message, frozen=True):
    channel: str


class Answer(Message, frozen=True):
    number: int
    report: Report | None
    untold: tuple[Finding, ...] = ()  # the problems worth showing unasked, and not yet shown
    remarks: tuple[str, ...] = ()
    recording: str = ""


Request = Begin | Source | Awaiting | Ask | Finish
Reply = Ready | Answer
FIRST_LOOK_S = 0.2


class Line(Generic[T]):
    """One end of the connection. `send` and `receive` raise OSError once the other end has gone."""

    def __init__(self, end: socket.socket, decoder: msgspec.json.Decoder[T]) -> None:
        self._end, self._decoder, self._unread = end, decoder, bytearray()

    def send(self, message: Message, limit_s: float) -> None:
        self._end.settimeout(limit_s)
        self._end.sendall(recording.to_json(message) + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, limit_s: float) -> T | None:
        deadline = time.monotonic() + limit_s
        while b"\n" not in self._unread:
            self._end.settimeout(max(1e-6, deadline - time.monotonic()))
            try:
                data = self._end.recv(1 << 16)
            except TimeoutError:
                return None
            if not data:
                raise ConnectionResetError
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return self._decoder.decode(line)

    def hang_up(self) -> None:
        """Tell the other end, even if a child still has a copy of this one."""
        self._end.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._end.close()


def _module_path() -> list[str]:
    """Return the program's path with its own folders last, so that its random.py cannot hide Python's."""
    own = {os.path.realpath(os.curdir), os.path.realpath(os.path.dirname(sys.argv[0] if sys.argv else ""))}
    folders = [os.path.realpath(folder) for folder in sys.path if isinstance(folder, str)]
    return sorted(folders, key=own.__contains__)


class Link:
    """Starts the watcher. `send` and `ask` raise OSError if it has died or does not answer in time."""

    def __init__(self, module: str, out: Path | None) -> None:
        ours, theirs = socket.socketpair()
        self._line = Line[Reply](ours, msgspec.json.Decoder(Reply))
        self._numbers = itertools.count(1)
        arguments = [theirs.fileno(), os.getpid(), out.resolve() if out else "", module, *_module_path()]
        try:
            with theirs:
                subprocess.run(
                    [sys.executable, "-c", _LAUNCH, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # An interrupt goes to the program's whole process group.
                    check=False,
                )
            ready = self._line.receive(START_LIMIT_S)
            if not isinstance(ready, Ready):
                raise TimeoutError(f"it did not answer in {START_LIMIT_S} s")
        except BaseException as error:
            ours.close()
            if isinstance(error, OSError):
                raise UserError(
                    f"unstall's watcher did not start: {str(error) or 'it ended at once'}"
                ) from error
            raise
        self.channel = ready.channel

    def send(self, request: Request) -> None:
        self._line.send(request, ANSWER_LIMIT_S)

    def ask(self, question: Callable[[int], Request]) -> Answer:
        """Questions are numbered, as the wait for an earlier one may have been interrupted."""
        number, deadline = next(self._numbers), time.monotonic() + ANSWER_LIMIT_S
        self.send(question(number))
        while reply := self._line.receive(deadline - time.monotonic()):
            if isinstance(reply, Answer) and reply.number == number:
                return reply
        raise TimeoutError

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self._line.hang_up()
            while self._line.receive(LEAVE_LIMIT_S):
                pass
        self.drop()

    def drop(self) -> None:
        self._line.close()
