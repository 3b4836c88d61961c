"""unstall why"""

from __future__ import annotations

import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from .. import rules
from ..errors import UserError
from ..evidence.run import Evidence
from ..findings import Report
from ..render import output_file, terminal
from ..rules.model import activity
from ..sources import machine, py_spy, unprobed_process
from ..units import duration
from ..watcher.running_process import visit

NO_PTRACE = (
    " Here even root may not. A container needs the SYS_PTRACE capability (docker run --cap-add SYS_PTRACE),"
    " and `unstall run` needs none."
)
ONLY_RUN = (
    "From outside, unstall cannot count steps, see errors in threads and workers, or tell whether a loop's"
    " globals advance. Start the job with `unstall run` for those."
)


def _choices() -> tuple[str, ...]:
    found = unprobed_process.training_processes(time.time())
    if not found:
        return ("You have no Python process with torch loaded, and no notebook kernel.",)
    rows = [
        f"{each.pid:>7}  {duration(each.age_s):>8} "
        f" {'notebook kernel' if each.is_kernel else each.command[:58]}"
        for each in found
    ]
    return (
        "\n".join(["Choose a process, and run: unstall why PID", f"{'PID':>7}  {'age':>8}  command", *rows]),
    )


def _remarks(evidence: Evidence, report: Report) -> tuple[str, ...]:
    remarks = [] if report.findings else [activity.at_a_glance(evidence)]
    unread = dict.fromkeys(process.no_stacks for process in evidence.stall[-1].processes if process.no_stacks)
    for why in unread:
        remarks.append(f"This is from /proc alone, with no Python lines, because {why}.")
        if why == py_spy.REFUSED and not machine.could_get_ptrace():
            remarks[-1] += NO_PTRACE
        elif why == py_spy.REFUSED:
            remarks[-1] += (
                " This would show them:\n"
                f"sudo {shlex.quote(sys.executable)} -m unstall why {evidence.start.pid}"
            )
    is_certain = any(finding.certainty == "proven" for finding in report.findings)
    return (*remarks, *(() if is_certain else (ONLY_RUN,)))


def why(
    pid: Annotated[
        int | None, typer.Argument(min=1, help="Leave it out to list your training processes.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Also write the report to this file, as JSON.")] = None,
    fail_on_problem: Annotated[
        bool,
        typer.Option("--fail-on-problem", help="Exit with 1 if a problem is found, and 2 if it cannot look."),
    ] = False,
) -> None:
    """Say why a process that is already running is stuck, and leave it running."""
    if pid is None and fail_on_problem:
        raise UserError("--fail-on-problem needs a process. To list yours, run: unstall why")
    if pid is None:
        report = Report(job=None, findings=(), remarks=_choices())
    else:
        try:
            evidence = visit(pid)
        except UserError as error:  # A script must be able to tell a hang from a process that is not there.
            raise UserError(str(error)) if fail_on_problem else error from None
        report = rules.report(evidence)
        report = replace(report, remarks=_remarks(evidence, report))
    output_file.print_page(terminal.report(report))
    if json is not None:
        output_file.save_json(report, json)
    if fail_on_problem and report.has_problem:
        raise typer.Exit(1)
