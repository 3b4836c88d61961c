"""unstall report"""

from __future__ import annotations

import os
import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from .. import merge_recordings, recording
from ..errors import UserError
from ..evidence.ranks import Launcher, Rank
from ..evidence.run import Evidence, Start
from ..findings import Report
from ..render import markdown, output_file, overview, speedscope, stack_profiles, terminal, trace
from ..render.redaction import Redactor
from ..sources.installation import private_names
from ..units import size

LONG_READING_BYTES = 50e6  # This much takes a few seconds.
HIDDEN = "secrets or names were taken out; --no-redact keeps them."


class Format(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"
    trace = "trace"
    speedscope = "speedscope"


def _redactor(evidence: Evidence, starts: list[Start]) -> Redactor:
    redactor = Redactor(private_names(), starts)
    meetings: list[Rank | Launcher] = [*evidence.of(Rank), *evidence.of(Launcher)]
    for address in {each.address for each in meetings}:
        redactor.know_host(address.rpartition(":")[0] or address)
    return redactor


def _rendered(format: Format, found: Report, evidence: Evidence, redactor: Redactor | None) -> str:
    if format is Format.text:
        return terminal.as_text(terminal.report(found))
    if format is Format.json:
        return output_file.as_json(found)
    hide = redactor.code if redactor else None
    if format is Format.speedscope:
        title = shlex.join(found.job.command) if found.job else ""
        return speedscope.render(stack_profiles.of_every_loop(found, evidence, hide or str), title)
    setup = [(name, redactor.line(value) if redactor else value) for name, value in overview.setup(evidence)]
    if format is Format.markdown:
        return markdown.render(found, setup)
    if format is Format.trace:
        return trace.render(found, evidence, setup)
    from ..render import html  # Its libraries are slow to import.

    return html.render(found, evidence, setup, hide)


def _spare_recordings(output: Path, folders: list[Path]) -> None:
    target = Path(os.path.realpath(output))
    is_given = os.path.isfile(target) and str(target) in map(os.path.realpath, folders)
    if is_given or target.match("recording*.jsonl"):
        raise UserError(f"{output} is a recording's name. Write the report to another file")


def _announce_long_reading(folders: list[Path]) -> None:
    files = (folder / recording.FILE_NAME if os.path.isdir(folder) else folder for folder in folders)
    total_bytes = sum(os.path.getsize(file) for file in files if os.path.isfile(file))
    if total_bytes > LONG_READING_BYTES:
        terminal.to_stderr(terminal.remark(f"reading {size(total_bytes)} of recordings..."))


def report(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[DIR]...",
            help="A recording, or one for each node of a job. The default is the last run.",
        ),
    ] = None,
    format: Annotated[
        Format, typer.Option(help="markdown is for an issue, trace for Perfetto, speedscope for that viewer.")
    ] = Format.text,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file.")] = None,
    redact: Annotated[
        bool,
        typer.Option(help="Take out secrets and the names of users and hosts, so that it can be shared."),
    ] = True,
) -> None:
    """Show what a recorded run found, or write it up to share."""
    folders = folders or [run for run in recording.recent_runs() if run.exists()][:1]
    if not folders:
        raise UserError("nothing has been recorded yet. Try: unstall run train.py")
    if output is not None:
        _spare_recordings(output, folders)
    _announce_long_reading(folders)
    with recording.distrusted(*folders):
        found, evidence, starts = merge_recordings.report(folders)
        redactor = _redactor(evidence, starts) if redact else None
        found = redactor.report(found) if redactor else found
        rendered = _rendered(format, found, evidence, redactor)
    if output is not None and str(output) != "-":
        output_file.save(rendered, output)
    elif format is Format.text:
        output_file.print_page(terminal.report(found))
    else:
        output_file.print_document(rendered)
    if redactor and redactor.has_hidden:
        terminal.to_stderr(terminal.remark(HIDDEN))
