"""The report for a person at a terminal, in 80 columns."""

from __future__ import annotations

import contextlib
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TextIO

from ..findings import CostlyLine, Finding, Job, Remedy, Report
from ..units import duration, plural, size

WIDTH = 80
MOST_OF_A_PATH, LEAST_OF_A_LINE = 30, 16  # columns, in a row of the summary
SHORTEST_S = 0.001  # Less may be nothing that was measured, and is left out.
Page = list[list[tuple[str, str]]]  # lines, each of pieces of text with their style


def inert(text: str) -> str:
    """Spell out control characters, as text from the job must not move the cursor or set colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.expandtabs(4))


def wrapped(entry: str, first: str, rest: str) -> list[str]:
    """Wrap an entry's first line, which is prose. The others are code, and stay whole to be pasted."""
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
    """Begin with a line break, as the cursor may be at the end of a progress bar."""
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


def rate(per_second: float, noun: str) -> str:
    if per_second < 1:
        return f"{duration(1 / per_second)} a {noun}"
    return f"{per_second:,.{0 if per_second >= 10 else 1}f} {noun}s/s"


def _costly_lines(lines: Sequence[CostlyLine]) -> list[str]:
    places = [inert(f"{line.file}:{line.line}")[-MOST_OF_A_PATH:] for line in lines]
    rows = []
    for line, place in zip(lines, places, strict=True):
        error = f"+-{max(1, round(100 * line.error))}"
        head = f"  {line.share:4.0%} {error:<4} {place.ljust(max(map(len, places)))}  "
        inside = f"  ({inert(line.inside)})" if line.inside.rpartition(".")[2] not in line.text else ""
        needed = LEAST_OF_A_LINE if places.count(place) > 1 else len(line.text)  # Only `inside` then differs.
        if len(head) + needed + len(inside) > WIDTH:
            inside = f"  ({line.phase})" if places.count(place) > 1 else ""
        text, room = inert(line.text), WIDTH - len(head) - len(inside)
        rows.append(head + (text if len(text) <= room else f"{text[: room - 3]}...") + inside)
    return rows


def _summary(job: Job, verdict: str, cell: str) -> list[str]:
    steps = f"{plural(job.steps, 'step')} in " if job.seconds else "no training loop seen in "
    ending = f", exit status {job.exit_code}" if job.exit_code else ""
    memory = f", peak memory {size(job.peak_memory_bytes)}" if job.peak_memory_bytes else ""
    lines = wrapped(f"{verdict}{steps}{duration(job.wall_seconds)}{memory}{ending}", "unstall: ", "  ")
    if job.seconds is None:
        return lines
    pace = [f"start-up {duration(job.seconds.startup)}"] if job.seconds.startup >= SHORTEST_S else []
    if job.seconds.no_progress:
        pace.append(f"no progress {duration(job.seconds.no_progress)}")
    if job.steps_per_second:
        pace.append(rate(job.steps_per_second, "step"))
    if job.samples_per_second:
        pace.append(rate(job.samples_per_second, "sample"))
    if job.gpu_busy_share is not None:
        pace.append(f"GPU busy {job.gpu_busy_share:.0%}")
    phases = [f"{name} {duration(seconds)}" for name, seconds in job.phases.items() if seconds >= SHORTEST_S]
    if phases and job.rank is not None:
        phases[0] = f"rank {job.rank}: {phases[0]}"
    for parts in (pace, phases):
        joined = ", ".join(part.replace(" ", "\0") for part in parts)  # A figure stays with its name.
        lines += [f"  {line}".replace("\0", " ") for line in textwrap.wrap(joined, WIDTH - 2)]
    costly = _costly_lines([line for line in job.lines[:3] if line.share > line.error])
    return lines + ([f"  The loop of {inert(cell)}:"] if cell and costly else []) + costly


def report(whole: Report) -> Page:
    page: Page = []
    is_of_cells = len({part.cell for part in whole.parts}) > 1
    for found in whole.findings:
        seen = plain([f"  Seen while {inert(found.cell)} ran."], "dim") if found.cell and is_of_cells else []
        page += [*finding(found), *seen, []]
    for remedy in whole.remedies:
        page += [*_remedy(remedy), []]
    for past in whole.past_findings:  # One that was cured is told of by its remedy.
        if past.status == "gone":
            page += [*paragraph(f"Gone on a rerun of {past.cell}: {past.summary}.", "dim"), []]
    if whole.job is not None:
        cell = whole.parts[whole.job.part].cell if is_of_cells else ""
        is_well = not whole.has_problem and whole.job.exit_code == 0
        page += plain(_summary(whole.job, "no problem found; " if is_well else "", cell))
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
