"""Watches a job that `unstall run` has launched, until it ends or is ended, and reports on it."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..evidence.events import Attached
from ..evidence.run import End, Evidence, Start
from ..evidence.samples import Traffic
from ..findings import Finding, Report
from ..launch import Job, skips_probe
from ..recording.writing import Recorder
from ..render import output_file, terminal
from ..rules import attempts
from ..rules.model import out_of_sight
from ..rules.model.stall import Stall
from ..sources import machine, sandbox
from ..sources.probes import Probes
from ..sources.processes import GRACE_S, Tree
from ..units import size
from .live_messages import Voice
from .loop import Judge, Lookout
from .messenger import Messenger
from .observer import NO_PROBE, UNPROBED, Observer
from .other_nodes import Peers
from .publisher import Publisher

NEARLY_FULL = 0.15  # of the limit is left. A job that fills it in a minute then has ten seconds.
ELSEWHERE = "the job's real work"


@dataclass(frozen=True)
class Options:
    json: Path | None = None
    out: Path | None = None
    stall_after_s: float = 60
    end_on_hang: bool = False
    fixes: tuple[str, ...] = ()
    max_restarts: int | None = None  # None unless a hung job is to be started again


def _say(message: str) -> None:
    terminal.to_stderr(terminal.remark(message))


class Session:
    def __init__(self, job: Job, options: Options, messenger: Messenger | None = None) -> None:
        self._job, self._options, self._messenger = job, options, messenger
        self._recorder = recorder = Recorder(options.out, _say)
        self._publisher = Publisher(recorder.path and recorder.path.parent, messenger)
        self._earlier: list[Report] = []  # of the attempts that hung
        if messenger:
            messenger.begin(_say)
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        job, options, recorder = self._job, self._options, self._recorder
        host, (job_id, node) = os.uname().nodename, machine.scheduled_as()
        peers = Peers(options.out, f"{host}-{os.getpid()}-{time.time_ns()}", job_id)
        probes = Probes(job.origin_ns, job.probe_files) if job.probe_files else None
        self._tree = Tree(job.pid, adopter=os.getpid(), outsiders=job.strangers)
        described = machine.describe(machine.cgroups())
        start = Start(
            0,
            job.command,
            os.readlink("/proc/self/cwd"),
            job.unix_time,
            job.pid,
            described,
            options.stall_after_s,
            host=host,
            job=job_id,
            node=node,
            attempt=job.attempt,
        )
        recorder.save(start)
        self.evidence = Evidence(start)
        self._observer = observer = Observer(self.evidence, self._tree, probes, job.origin_ns, recorder.save)
        self._judge = Judge(self.evidence, peers)
        self._lookout = Lookout(
            observer,
            Voice(terminal.to_stderr),
            job.wait,
            options.fixes,
            self._on_stall,
            self._judge,
            lambda: job.stop_requests,
            self._publisher.on_warnings,
        )
        self._publisher.begin_attempt(observer, self._earlier, self._report_so_far)
        if probes is None:
            _say(f"the job is watched from outside only, because {job.why_unprobed}.")
            observer.missing(UNPROBED, job.why_unprobed)
        elif skips_probe(job.command):
            observer.missing(UNPROBED, NO_PROBE)
        self._must_end = False
        self._hang: Finding | None = None
        self._causes_told: set[str] = set()

    def _report_so_far(self) -> Report:
        return attempts.merged([*self._earlier, self._judge.report()])

    def _write_json(self, report: Report) -> None:
        if self._options.json is not None:
            try:
                output_file.save_json(report, self._options.json)
            except UserError as error:
                if self.evidence.end is not None:
                    _say(str(error))

    def _say_once(self, cause: str, message: str) -> None:
        if cause not in self._causes_told:
            self._causes_told.add(cause)
            terminal.to_stderr(terminal.on_fresh_line(terminal.remark(message)))

    def _notice_work_elsewhere(self) -> None:
        stall = Stall.of(self.evidence)
        if stall and out_of_sight.is_all_elsewhere(stall) and stall.is_long(stall.latest.t):
            wait = out_of_sight.client(stall) or stall.chain[0]
            why = out_of_sight.explanation(wait.process.name)
            self._observer.missing(ELSEWHERE, why)
            self._say_once("out-of-sight", f"a hang can be neither seen nor ended, because {why}.")

    def _warn_of_group_kill(self) -> None:
        limits, tick = self.evidence.start.machine, self._observer.tick
        is_close = tick.samples and tick.available_bytes < NEARLY_FULL * limits.memory_bytes
        if limits.kills_whole_group and is_close and "group-kill" not in self._causes_told:
            news = (
                f"Memory is nearly full. {size(max(0, tick.available_bytes))} of {size(limits.memory_bytes)}"
                " is left. If it runs out, the kernel kills the job and unstall at once, with no message."
            )
            where = f" {self._options.out}" if self._options.out else ""
            self._say_once("group-kill", f"m{news[1:]} Afterwards, run: unstall report{where}")
            self._publisher.on_news(news)

    def _may_end(self, hang: Finding | None) -> bool:
        if not self._options.end_on_hang or hang is None or hang.severity != "problem":
            return False
        if objection := self._judge.objection_to_ending(hang):
            self._say_once(objection.cause, f"the job is left running for now, because {objection.reason}.")
        return objection is None

    def _on_stall(self, hang: Finding | None) -> bool:
        self._notice_work_elsewhere()
        if self.evidence.stall and sandbox.lacks("syscall"):
            self._observer.add(Traffic(self.evidence.stall[-1].t, sandbox.traffic_bytes(self._tree.members)))
        self._hang, self._must_end = hang, self._may_end(hang)
        if (path := self._options.json) and not path.is_symlink() and (path.is_file() or not path.exists()):
            self._write_json(self._report_so_far())
        if not self._must_end:
            self._lookout.safely(lambda: self._publisher.on_stall(hang))
        return not self._must_end

    def _watch(self) -> None:
        while not self._must_end and not self._job.wait(self._lookout.pause_s):
            if not self._job.is_suspended:
                self._lookout.look()
            self._lookout.safely(self._publisher.on_round)
            self._lookout.safely(self._warn_of_group_kill)
        self._lookout.finish()
        program = os.path.basename(self._job.command[0])
        if program in out_of_sight.RUN_ELSEWHERE and not self.evidence.of(Attached):
            self._observer.missing(ELSEWHERE, out_of_sight.explanation(program))

    def _end_attempt(self) -> tuple[End, list[int]]:
        """End the job if it has hung. Returns its end, and the processes that could not be ended."""
        ending = self._must_end and self._job.status is None
        if ending:
            self._judge.announce_end()
        survivors = self._tree.end() if ending else []
        end = End(self._observer.now(), attempts.HANG_STATUS if ending else self._job.status or 0, ending)
        self._observer.add(end)
        return end, survivors

    def _reason_not_to_restart(self, own: Report, survivors: list[int], most: int) -> str:
        if survivors or not self._job.wait(GRACE_S):
            return "part of it is still there"
        if self._job.was_told_to_stop:
            return "a signal has asked it to stop"
        return attempts.reason_not_to_restart([*self._earlier, own], self._hang, most)

    def _restart(self, own: Report) -> str:
        """Start the next attempt, or else return why that failed."""
        news = f"The job has hung, and is started again (attempt {self._job.attempt + 1})."
        whole = attempts.merged([*self._earlier, own])
        self._write_json(whole)
        page = [line for finding in own.findings[:1] for line in terminal.finding(finding)]
        terminal.to_stderr(terminal.on_fresh_line([*page, [], *terminal.remark(f"t{news[1:]}")]))
        self._lookout.safely(lambda: self._publisher.end_attempt(whole, news, is_last=False))
        try:
            self._job.restart()
        except OSError as error:
            return f"{self._job.command[0]} cannot be run ({error.strerror})"
        self._earlier.append(own)
        return ""

    def _close(self, own: Report, end: End, why_not_restarted: str) -> Report:
        report = attempts.merged([*self._earlier, own])
        self._write_json(report)
        terminal.to_stderr(terminal.on_fresh_line(terminal.report(report)))
        news = attempts.bad_news(end)
        if why_not_restarted:
            _say(f"the job is not started again, because {why_not_restarted}.")
            news += f" It is not started again, because {why_not_restarted}."
        self._lookout.safely(lambda: self._publisher.end_attempt(report, news, is_last=True))
        return report

    def _restart_or_close(self, end: End, survivors: list[int]) -> Report | None:
        """Return the closing report, or None if the job has been started again."""
        own, why_not = self._judge.report(), ""
        if end.ended_by_unstall and (most := self._options.max_restarts) is not None:
            why_not = self._reason_not_to_restart(own, survivors, most) or self._restart(own)
            if not why_not:
                return None
        return self._close(own, end, why_not)

    def run(self) -> tuple[int, Report | None]:
        """Watch until the last attempt ends. Returns its status, negative for a signal, and the report."""
        report = None
        while True:
            self._watch()
            end, survivors = self._end_attempt()
            try:
                if report := self._restart_or_close(end, survivors):
                    break
            except Exception as error:
                _say(f"no report could be made: {error!r}")
                break
            self._begin_attempt()
        if survivors:
            _say(
                f"the kernel would not end process {', '.join(map(str, survivors))}: it is stuck on a"
                " disk or device."
            )
        if self._messenger:
            self._messenger.finish()
        return end.exit_code, report
