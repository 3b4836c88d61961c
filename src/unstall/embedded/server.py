"""The watcher's process: sleeps between spans, and ends when its program does."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from .. import rules
from ..evidence.base import Record
from ..evidence.run import End, Evidence, Start
from ..findings import Finding, Kind, Report
from ..kinds import KINDS
from ..probe import channel
from ..recording.writing import Recorder
from ..render import terminal
from ..rules.cure_from_a_cell import with_cure
from ..sources import machine, processes
from ..sources.code import Code
from ..sources.code.syntax import Cells
from ..sources.processes import Tree
from ..watcher.live_messages import Voice
from ..watcher.loop import Lookout
from . import killed_kernel
from .connection import FIRST_LOOK_S, Answer, Ask, Awaiting, Begin, Finish, Line, Ready, Request, Source
from .hide_kernel import Guest
from .span_events import Feed

Show = Callable[[terminal.Page, dict[str, Any]], None]
IDLE_CHECK_S = 2  # The line stays open after the program's death if a child has a copy of it.
SEND_LIMIT_S = 5
DYING_S = 1
FEWEST_STEPS = 5  # Fewer are a look at a batch or a try of the model, whose speed is nobody's concern.


class _Reticent(Voice):
    """This voice speaks only of problems, and remembers when it told of each."""

    def __init__(self, evidence: Evidence, show: Callable[[terminal.Page], None]) -> None:
        super().__init__(show)
        self._evidence = evidence
        self.hangs: set[Kind] = set()  # that have been told and not taken back
        self.told_ns: dict[Kind, int] = {}

    def _on_silence(self, evidence: Evidence, is_explained: bool) -> None:
        """A cell shows that it is running, and need not be training."""

    def on_stall(self, evidence: Evidence, hang: Finding | None) -> None:
        if hang is not None and hang.severity == "problem":
            self.hangs.add(hang.kind)
            self.told_ns.setdefault(hang.kind, time.monotonic_ns())
            super().on_stall(evidence, with_cure(evidence, hang))
        elif not evidence.stall:
            while self.hangs:
                self.told_ns.pop(self.hangs.pop(), None)
            super().on_stall(evidence, hang)

    def warn(self, findings: list[Finding]) -> None:
        findings = [finding for finding in findings if KINDS[finding.kind].is_shown_unasked]
        for finding in findings:
            self.told_ns.setdefault(finding.kind, time.monotonic_ns())
        super().warn([with_cure(self._evidence, finding) for finding in findings])


class Span:
    def __init__(
        self,
        pid: int,
        begun: Begin,
        feed: Feed,
        cells: Cells,
        save: Callable[[Record], None],
        show: Callable[[terminal.Page], None],
        wait_for_end: Callable[[float], bool],
    ) -> None:
        began = time.time() - (time.monotonic_ns() - begun.origin_ns) / 1e9
        described = machine.describe(machine.cgroups())
        start = Start(
            0, begun.command, begun.cwd, began, pid, described, begun.stall_after_s, host=os.uname().nodename
        )
        start = replace(
            start,
            is_cell=begun.surroundings is not None,
            cell=begun.cell,
            rerun_of=begun.rerun_of,
            fixes=begun.fixes,
        )
        save(start)
        tree = Tree(pid, outsiders=[os.getpid()])
        tree.refresh()
        for member in tree.alive:  # Or the first tick would take all their past work for its own.
            member.measure(None)
        feed.recall()
        self.observer = observer = Guest(Evidence(start), tree, feed, begun.origin_ns, save)
        observer.surroundings, observer.code = begun.surroundings, Code(begun.cwd, cells)
        self._voice = _Reticent(observer.evidence, show)
        self.lookout = Lookout(observer, self._voice, wait_for_end, begun.fixes)

    def so_far(self) -> Report:
        self.observer.observe(last=True)
        return rules.report(self.observer.evidence)

    def _is_news(self, finding: Finding, report: Report, cleared_ns: int) -> bool:
        """A loop that redraws its plot wipes out whatever was told while it ran."""
        has_trained = report.job is not None and report.job.steps >= FEWEST_STEPS
        return (
            finding.severity == "problem"
            and self._voice.told_ns.get(finding.kind, 0) <= cleared_ns
            and KINDS[finding.kind].is_shown_unasked
            and (finding.cost_seconds is None or has_trained)
        )

    def finish(self, number: int, exit_code: int | None, cleared_ns: int) -> Answer:
        self.lookout.finish()
        if exit_code is not None:
            self.observer.add(End(self.observer.now(), exit_code))
        report = rules.report(self.observer.evidence)
        untold = tuple(finding for finding in report.findings if self._is_news(finding, report, cleared_ns))
        was_no_hang = self._voice.hangs and exit_code == 0 and not self.observer.evidence.hang_was_interrupted
        return Answer(
            number,
            report,
            untold,
            ("the job went on. Unless you interrupted it, it had not hung.",) if was_no_hang else (),
        )


def _to_stderr(page: terminal.Page, _reply_to: dict[str, Any]) -> None:
    terminal.to_stderr(page)


class _Server:
    def __init__(self, line: Line[Request], pid: int, out: Path | None, show: Show) -> None:
        self._line, self._pid, self._out, self._show_at = line, pid, out, show
        self._first = processes.stat(pid)
        self._feed, self._cells = Feed(time.monotonic_ns(), pid), Cells()
        self._recorder: Recorder | None = None
        self._begun: Begin | None = None
        self._span: Span | None = None
        self._finish: Finish | None = None

    def _show(self, page: terminal.Page) -> None:
        host = self._begun and self._begun.surroundings
        self._show_at(page, host.reply_to if host else {})

    def _save(self, record: Record) -> None:
        if self._recorder is None:
            self._recorder = Recorder(self._out, lambda message: self._show(terminal.remark(message)))
        self._recorder.save(record)

    def _opened(self, begun: Begin) -> Span:
        """Most cells are over before there is anything to look at, and are not even recorded."""
        if self._span is None:
            self._span = Span(
                self._pid, begun, self._feed, self._cells, self._save, self._show, self._wait_for_end
            )
            self._mark(begun, is_running=True)
        return self._span

    def _mark(self, begun: Begin, is_running: bool) -> None:
        if begun.surroundings and self._recorder and self._recorder.path:
            killed_kernel.mark(self._recorder.path.parent, begun.surroundings.notebook, is_running)

    def _answer(self, number: int, make: Callable[[], Answer]) -> None:
        try:
            answer = make()
        except Exception as error:
            answer = Answer(number, None, remarks=(f"no report could be made: {error!r}",))
        if number:
            path = self._recorder and self._recorder.path
            self._line.send(msgspec.structs.replace(answer, recording=str(path or "")), SEND_LIMIT_S)

    def _handle(self, request: Request) -> None:
        if isinstance(request, Begin):
            self._begun = request
            self._feed.begin(request.origin_ns)
        elif isinstance(request, Source):
            self._cells.add(request.path, request.name, request.text, request.skipped, request.as_typed)
        elif isinstance(request, Awaiting) and (begun := self._begun):
            self._opened(begun).observer.note_await(request.stack)
        elif isinstance(request, Finish):
            self._finish = request
        elif isinstance(request, Ask) and (begun := self._begun):
            self._answer(request.number, lambda: Answer(request.number, self._opened(begun).so_far()))

    def _wait_for_end(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        try:
            while not self._finish and (request := self._line.receive(deadline - time.monotonic())):
                self._handle(request)
        except OSError:
            return True
        return self._finish is not None or not self._is_alive()

    def _is_alive(self) -> bool:
        return self._first is not None and processes.is_alive(self._pid, self._first.started)

    def _last_status(self) -> int | None:
        """A process closes its files a moment before it has a status, and has none once it is collected."""
        deadline = time.monotonic() + DYING_S
        while (now := processes.stat(self._pid)) and now.status is None and time.monotonic() < deadline:
            time.sleep(0.001)
        return now.status if now else None

    def _closed(self, begun: Begin, finish: Finish) -> Answer:
        span = self._opened(begun)
        self._mark(begun, is_running=False)
        return span.finish(finish.number, finish.exit_code, finish.cleared_ns)

    def _watch(self, begun: Begin) -> bool:
        """Watch one span to its end, and return whether the program is still there."""
        pause_s = FIRST_LOOK_S
        while not self._wait_for_end(pause_s):
            lookout = self._opened(begun).lookout
            lookout.look()
            pause_s = lookout.pause_s
        finish = self._finish
        if finish is None:
            status = self._last_status()
            for finding in self._opened(begun).finish(0, status, cleared_ns=0).untold:
                terminal.to_stderr(terminal.on_fresh_line(terminal.finding(finding)))
        elif finish.number or self._span:
            self._answer(finish.number, lambda: self._closed(begun, finish))
        self._begun = self._span = self._finish = None
        return finish is not None

    def run(self) -> None:
        self._line.send(Ready(self._feed.environment()[channel.VARIABLE]), SEND_LIMIT_S)
        while True:
            if request := self._line.receive(IDLE_CHECK_S):
                self._handle(request)
            elif not self._is_alive():
                return
            if self._begun and not self._watch(self._begun):
                return


def main(show: Show = _to_stderr) -> None:
    fd, pid, out = sys.argv[1:4]
    line = Line[Request](socket.socket(fileno=int(fd)), msgspec.json.Decoder(Request))
    with contextlib.suppress(ConnectionError):
        _Server(line, int(pid), Path(out) if out else None, show).run()
