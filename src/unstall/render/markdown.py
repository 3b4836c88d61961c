"""The report as Markdown, for an issue or a forum post."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator

from ..findings import Finding, Report
from ..units import duration
from . import overview
from .terminal import inert

# Escapes do not stop a site from making links of @name, #12 and addresses. A code span does.
_PLAIN = re.compile(r"""[("]?([^\W\d_]+([-'][^\W\d_]+)*'?|[+-]?\d+([.,]\d+)*(%|[a-z]*))["),.:;]{0,3}""")
_STARTS_A_LIST = re.compile(r"\d+[.)]")


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def block(lines: Iterable[str], language: str = "text") -> str:
    text = "\n".join(map(inert, lines))
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _code(word: str) -> str:
    body = word.rstrip(",.:;") or word
    ticks, padding = _ticks(body, 1), " " * ("`" in body)
    return f"{ticks}{padding}{body}{padding}{ticks}{word[len(body) :]}"


def _prose(text: str) -> str:
    return " ".join(
        word if _PLAIN.fullmatch(word) and (number or not _STARTS_A_LIST.match(word)) else _code(word)
        for number, word in enumerate(inert(text).split())
    )


def _entry(entry: str, label: str = "") -> Iterator[str]:
    prose, *code = entry.split("\n")
    yield f"**{label}:** " * bool(label) + _prose(prose)
    if code:
        yield block(code)


def _finding(found: Finding) -> Iterator[str]:
    yield f"### {found.severity.title()}: {_prose(found.summary)}"
    yield f"`{found.kind}`, {found.certainty}"
    if found.locations:
        yield block(f"{at.file}:{at.line}   {at.text}".rstrip() for at in found.locations)
    for entry in found.evidence:
        yield from _entry(entry)
    for number, entry in enumerate(found.fixes):
        yield from _entry(entry, "Or" if number else "Fix")


def _blocks(report: Report, setup: overview.Rows) -> Iterator[str]:
    yield f"## unstall: {overview.verdict(report)}"
    if job := report.job:
        yield block([shlex.join(job.command)])
        cells = overview.figures(job) + [
            (name.capitalize(), duration(s)) for name, s in overview.time_split(job)
        ]
        rows = [name for name, _ in cells], ["---"] * len(cells), [value for _, value in cells]
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    for found in report.findings:
        yield from _finding(found)
    for remedy in report.remedies:
        yield f"### {'Fixed' if remedy.applied else 'Not fixed'}: {_prose(remedy.name)}"
        yield from _entry(remedy.effect)
        yield from _entry(remedy.permanent, "Keep") if remedy.permanent else ()
    yield "### Setup"
    width = max(len(name) for name, _ in setup)
    yield block(f"{name:<{width}}  {value}" for name, value in setup)
    for remark in report.remarks:
        yield from _entry(remark)


def render(report: Report, setup: overview.Rows) -> str:
    return "\n\n".join(_blocks(report, setup)) + "\n"
