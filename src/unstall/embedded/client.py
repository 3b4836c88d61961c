"""The program's side: one watcher and one probe, shared by every watch that is open in the process."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING

from .. import probe as package
from ..errors import UserError
from ..findings import Report
from ..render import terminal
from .connection import FIRST_LOOK_S, Answer, Ask, Begin, Finish, Link, Request, Surroundings

STALL_AFTER_S = 60
# Workers that are not forked load it under this name, and must be able to unpickle what it sends them.
_PROBE = "_unstall_probe"

if TYPE_CHECKING:
    from ..probe import channel as channel
    from ..probe import late_attach
else:
    if _PROBE not in sys.modules:
        sys.modules[_PROBE] = module_from_spec(ModuleSpec(_PROBE, None, is_package=True))
        sys.modules[_PROBE].__path__ = list(package.__path__)
    channel, late_attach = (import_module(f"{_PROBE}.{name}") for name in ("channel", "late_attach"))


@dataclass(eq=False)
class Interest:
    """What one watch asks for, and what it has been given."""

    stall_after_s: float | None = None
    fixes: tuple[str, ...] = ()
    shows_all: bool = False  # It prints the whole report itself.
    reports: list[Report] = field(default_factory=list)  # of its finished spans
    recording: Path | None = None


def _exit_code(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else int(error is not None)


class Host:
    """What runs the watched code: here a plain program. A notebook's kernel does more."""

    watcher_module = f"{__package__}.server"
    is_script = True
    cleared_ns = 0  # when it last wiped what had been shown

    @property
    def command(self) -> tuple[str, ...]:
        return tuple(sys.orig_argv)

    def is_busy(self) -> bool:
        """Tell whether the user's code is running."""
        return True

    def surroundings(self) -> Surroundings | None:
        return None

    def running_cell(self) -> tuple[str, tuple[str, ...]]:
        """Return the name of the cell that is running, and those of the reported cells that it runs again."""
        return "", ()

    def note(self, report: Report) -> None:
        """Take note of the report on the span that has just ended."""

    def enter(self, attachment: Attachment) -> None:
        """Begin to follow the code, now that the watcher is there."""

    def leave(self) -> None:
        """Undo `enter`."""

    def show(self, page: terminal.Page) -> None:
        terminal.to_stderr(page)


class Attachment:
    def __init__(self, host: Host, out: Path | None) -> None:
        self.host, self.pid = host, os.getpid()
        link = Link(host.watcher_module, out)
        self._link: Link | None = link
        self._interests: list[Interest] = []
        self._lock = threading.RLock()
        self._began_ns = 0  # of the span under way
        self._told_error = 0
        self._is_rerun = False  # However short it is, such a span decides whether a finding still stands.
        try:
            host.enter(self)
            late_attach.arrive(link.channel, host.is_script)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise UserError(f"unstall cannot attach to this process: {error!r}") from error
            raise
        atexit.register(self._at_exit)  # After the probe's own hook, so that it runs first.

    @property
    def is_open(self) -> bool:
        """It is never open in a forked child, since the watcher is the parent's."""
        return self._link is not None and self.pid == os.getpid()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError:
                self.close()
                self.host.show(terminal.remark("the watcher has died or frozen, so nothing is watched now."))

    def send(self, request: Request) -> None:
        if self.is_open and self._link:
            with self._talking():
                self._link.send(request)

    def begin(self) -> None:
        if not self.is_open or self._began_ns:
            return
        fixes = tuple(dict.fromkeys(name for each in self._interests for name in each.fixes))
        patience = next(filter(None, (each.stall_after_s for each in self._interests[::-1])), STALL_AFTER_S)
        cwd, surroundings = os.readlink("/proc/self/cwd"), self.host.surroundings()
        cell, rerun_of = self.host.running_cell()
        self._began_ns, self._is_rerun = time.monotonic_ns(), bool(rerun_of)
        late_attach.begin_span(fixes)
        self.send(
            Begin(self._began_ns, self.host.command, cwd, patience, fixes, surroundings, cell, rerun_of)
        )

    def _take(self, answer: Answer) -> None:
        for interest in self._interests:
            interest.reports += filter(None, [answer.report])
            interest.recording = Path(answer.recording).parent if answer.recording else None
        if answer.report:
            self.host.note(answer.report)
        pages = [terminal.remark(remark) for remark in answer.remarks]
        if not any(interest.shows_all for interest in self._interests):
            pages += map(terminal.finding, answer.untold)
            if answer.report and answer.report.remedies:
                pages.append(terminal.report(Report(job=None, findings=(), remedies=answer.report.remedies)))
        for page in pages:
            self.host.show(terminal.on_fresh_line(page))

    def _is_awaited(self) -> bool:
        """Each watch gets at least one report, and with it a recording."""
        return self._is_rerun or not all(interest.reports for interest in self._interests)

    def end(self, error: BaseException | None = None, is_wanted: bool = False) -> None:
        if not (self.is_open and self._link and self._began_ns):
            return
        seconds, self._began_ns = (time.monotonic_ns() - self._began_ns) / 1e9, 0
        # An exception that has left a `with` block goes on to end the cell or the script.
        late_attach.end_span(None if id(error) == self._told_error else error)
        self._told_error = id(error)
        finish = partial(Finish, exit_code=_exit_code(error), cleared_ns=self.host.cleared_ns)
        with self._talking():
            if (
                is_wanted
                or error
                or late_attach.has_worked()
                or seconds > FIRST_LOOK_S / 2
                or self._is_awaited()
            ):
                self._take(self._link.ask(finish))
            else:
                self._link.send(finish(0))

    def so_far(self, interest: Interest) -> list[Report]:
        if self.is_open and self._link and self._began_ns and interest in self._interests:
            with self._talking():
                return [*interest.reports, *filter(None, [self._link.ask(Ask).report])]
        return interest.reports

    def join(self, interest: Interest) -> None:
        self.end()
        self._interests.append(interest)
        if self.host.is_busy():
            self.begin()

    def part(self, interest: Interest, error: BaseException | None) -> None:
        if not self.is_open or interest not in self._interests:
            return
        try:
            self.end(error, is_wanted=True)
        finally:
            self._interests.remove(interest)
            if not self._interests:
                self.close()
            elif self.host.is_busy():
                self.begin()

    def _at_exit(self) -> None:
        self.end(getattr(sys, "last_value", None) if self.host.is_script else None, is_wanted=True)
        self.close()

    def close(self) -> None:
        if self.is_open and (link := self._link):
            self._link = None
            atexit.unregister(self._at_exit)
            late_attach.depart()
            link.dismiss()
            self.host.leave()

    def disown(self) -> None:
        """Close a forked child's copy of the line, which would hide the parent's death from the watcher."""
        if self._link:
            self._link.drop()
