"""The `unstall status` command."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import asdict, replace

from .. import recording
from ..errors import UserError
from ..findings import Job
from ..recording.status_file import Status
from ..render import output_file, terminal
from ..render import status as pages
from ..rules.model import time_summary
from ..sources import watched_jobs

REFRESH_S = 1
SHARE_OF_TIME = 0.02  # for reading the recording again, as the job may want the core


class _JobSoFar(msgspec.Struct, frozen=True):
    exit_code: int | None
    steps: int


class _Document(Status, frozen=True, kw_only=True):
    """The first job's fields stand at the top, so that a script that expects one job can read them there."""

    schema: int = 1
    job: _JobSoFar
    jobs: list[Status]


class _Accounts:
    """Works out a job's phases and lines from its recording."""

    def __init__(self) -> None:
        self._job: Job | None = None
        self._subject: object = None
        self._due = 0.0

    def _read(self, status: Status) -> Job | None:
        for path in sorted(Path(status.folder).glob("recording*.jsonl"), reverse=True):
            with contextlib.suppress(UserError), recording.distrusted(path):
                if recording.read(path, most_records=0)[0].start.unix_time == status.began_unix_time:
                    evidence, _ = recording.read(path)
                    return time_summary.job_of((evidence.spans or [evidence])[-1])
        return None

    def added_to(self, status: Status) -> Status:
        began, subject = time.monotonic(), (status.watcher, status.state)
        if began >= self._due or subject != self._subject:
            self._job, self._subject = self._read(status), subject
            self._due = began + (time.monotonic() - began) / SHARE_OF_TIME
        if (job := self._job) is None:
            return status
        samples = None
        if job.samples_per_second and job.steps_per_second:
            samples = float(f"{status.steps_per_second * job.samples_per_second / job.steps_per_second:.4g}")
        return replace(status, phases=job.phases, lines=job.lines, samples_per_second=samples)


def _jobs(folder: Path | None) -> tuple[list[Status], list[str]]:
    if folder is not None and not os.path.isdir(folder):
        raise UserError(f"{folder} is not a folder. Give the one that `unstall run --out` was given")
    jobs, faults = watched_jobs.in_folders([folder] if folder else recording.recent_runs())
    if jobs:
        return watched_jobs.current(jobs), faults
    if faults:
        raise UserError(faults[0])
    if folder is None:
        raise UserError("no job has been watched yet. Try: unstall run train.py")
    raise UserError(f"no job has left its status in {folder}. For an older recording, use unstall report")


def _write_json(jobs: list[Status], path: Path) -> None:
    first = jobs[0]
    output_file.save_json(
        _Document(**asdict(first), job=_JobSoFar(first.exit_code, first.steps), jobs=jobs), path
    )


@contextlib.contextmanager
def _screen(is_live: bool) -> Iterator[Callable[[terminal.Page], None]]:
    """Yield a function that shows a page: over the last one on a terminal, and otherwise below it."""
    if not (is_live and sys.stdout is not None and sys.stdout.isatty()):
        yield lambda page: output_file.print_page([*page, []] if is_live else page)
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        yield lambda page: live.update(Text("\n").join(Text.assemble(*line) for line in page), refresh=True)


def status(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A job's --out folder. The default is all your running jobs."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it on screen until the jobs end.")] = False,
    json: Annotated[Path | None, typer.Option(help="Also write it to this file, as JSON.")] = None,
) -> None:
    """Say what a watched job is doing now."""
    accounts = _Accounts()
    with _screen(watch) as show, contextlib.suppress(KeyboardInterrupt):
        while True:
            jobs, faults = _jobs(folder)
            with recording.distrusted(Path(jobs[0].folder)):
                if len(jobs) == 1:
                    jobs = [accounts.added_to(jobs[0])]
                page = pages.one_job(jobs[0], time.time()) if len(jobs) == 1 else pages.several_jobs(jobs)
            if json is not None:
                _write_json(jobs, json)
            show(page + [line for fault in faults for line in terminal.remark(fault)])
            if not watch or all(job.state in ("finished", "lost") for job in jobs):
                return
            time.sleep(REFRESH_S)
