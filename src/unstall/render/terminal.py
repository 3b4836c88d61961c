"""The report for a person at a terminal, in 80 columns."""

from __future__ import annotations

import contextlib
import sys
import textwrap
from collections.abc import Iterable
from typing import TextIO

from ..findings import Finding, Job, Remedy, Report
from ..units import duration, plural, size

WIDTH = 80
Page = list[list[tuple[str, str]]]  # lines, each of pieces of text with their style


def inert(text: str) -> str:
    """Text from the job must not move the cursor or set colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.expandtabs(4))


def wrapped(entry: str, first: str, rest: str) -> list[str]:
    """The first line of an entry is prose. The others are code, which must stay whole to be pasted."""
    prose, *code = map(inert, entry.split("\n"))
    lines = textwrap.wrap(
        prose,
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines + [f"{rest}  {line}" for line in code]


def plain(lines: Iterable[str], style: str = "") -> Page:
    return [[(line, style)] for line in lines]


def paragraph(entry: str, style: str = "") -> Page:
    return plain(wrapped(entry, "", ""), style)


def remark(message: str) -> Page:
    return plain([f"unstall: {inert(message)}"])


def on_fresh_line(page: Page) -> Page:
    """The cursor may be at the end of a progress bar."""
    return [[], *page]


def finding(found: Finding) -> Page:
    label, colour = ("PROBLEM", "bold red") if found.severity == "problem" else ("NOTE", "bold yellow")
    *heading, last = wrapped(found.summary, f"{label}  ", " " * (len(label) + 2))
    tag = f"{found.kind}, {found.certainty}"
    fits = len(last) + len(tag) + 2 <= WIDTH
    page = plain([*heading, last], "bold")
    page[0] = [(label, colour), (page[0][0][0][len(label) :], "bold")]
    page += [] if fits else [[]]
    page[-1].append((tag.rjust(WIDTH - fits * len(last)), "dim"))
    places = [inert(f"{at.file}:{at.line}") for at in found.locations[:3]]
    for place, at in zip(places, found.locations, strict=False):
        head = f"  {place.ljust(min(30, max(map(len, places))))}   "
        text, room = inert(at.text), WIDTH - len(head)
        if room < 30:
            page.append([(f"  {place}", "cyan")])
            head, room = "      ", WIDTH - 6
        page.append([(head, "cyan"), (text if len(text) <= room else text[: room - 3] + "...", "")])
    for entry in found.evidence:
        page += plain(wrapped(entry, "  ", "  "))
    for number, entry in enumerate(found.fixes):
        first, *rest = wrapped(entry, "  Or    " if number else "  Fix   ", " " * 8)
        page += [[(first[:8], "bold green"), (first[8:], "")], *plain(rest)]
    return page


def _remedy(remedy: Remedy) -> Page:
    label, colour = ("FIXED", "bold green") if remedy.applied else ("NOT FIXED", "bold yellow")
    page = [
        [(label, colour), (f"  {inert(remedy.name)}", "bold")],
        *plain(wrapped(remedy.effect, "  ", "  ")),
    ]
    return page + (plain(wrapped(remedy.permanent, "  Keep  ", " " * 8)) if remedy.permanent else [])


def _summary(job: Job, verdict: str) -> list[str]:
    steps = f"{plural(job.steps, 'step')} in " if job.seconds else "no training loop seen in "
    ending = f", exit status {job.exit_code}" if job.exit_code else ""
    memory = f", peak memory {size(job.peak_memory_bytes)}" if job.peak_memory_bytes else ""
    lines = wrapped(f"{verdict}{steps}{duration(job.wall_seconds)}{memory}{ending}", "unstall: ", "  ")
    if split := job.seconds:
        parts = (
            f"start-up {duration(split.startup)}, waiting for data {duration(split.waiting_for_data)},"
            f" computing {duration(split.computing)}, other {duration(split.other)}"
        )
        lines += wrapped(parts, "  ", "  ")
    return lines


def report(whole: Report) -> Page:
    page: Page = []
    for found in whole.findings:
        page += [*finding(found), []]
    for remedy in whole.remedies:
        page += [*_remedy(remedy), []]
    if whole.job is not None:
        is_well = not whole.has_problem and whole.job.exit_code == 0
        page += plain(_summary(whole.job, "no problem found; " if is_well else ""))
    for message in whole.remarks:
        page += plain(wrapped(message, "  " if whole.job else "", "  " if whole.job else ""), "dim")
    return page


def as_text(page: Page) -> str:
    return "".join("".join(text for text, _ in line).rstrip() + "\n" for line in page)


def show(page: Page, stream: TextIO) -> None:
    if stream.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(file=stream, soft_wrap=True).print(Text("\n").join(Text.assemble(*line) for line in page))
    else:
        stream.write(
            as_text(page).encode(stream.encoding or "utf-8", "replace").decode(stream.encoding or "utf-8")
        )
    stream.flush()


def to_stderr(page: Page) -> None:
    with contextlib.suppress(OSError, ValueError):  # A closed stderr is no reason to fail the job.
        if sys.stderr is not None:
            show(page, sys.stderr)
