"""Finds the failures in a text: tracebacks of Python, IPython and rich, and those that ranks report."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...evidence.base import Frame, Stack
from ...evidence.events import Error
from ...probe import signatures
from ...probe.introspect.frames import is_user_file
from ...probe.signatures import Signature
from .cleaning import Text

MOST_TRACEBACKS = 200  # at each end of a text
MOST_LINES = 600
LONGEST_FRAME = 40  # lines of source that IPython shows for one frame
MESSAGE_CHARS, MESSAGE_LINES = 1500, 4
_HEADERS = [
    re.compile(pattern)
    for pattern in (
        r'File "(?P<file>[^"]+)", line (?P<line>\d{1,9})(?:, in (?P<function>\S+))?',
        r"^(?P<file>Cell In ?\[[\d ]*\]), line (?P<line>\d{1,9})(?:, in (?P<function>[\w.<>]+))?",
        r"^(?P<file>Input In \[\d*\]), in (?P<function>[\w.<>]+)",
        r"^(?:File |\| )(?P<file>\S[^|]*?\.pyx?|<[^>]+>):(?P<line>\d{1,9})(?:,? in (?P<function>[\w.<>]+)|$)",
        r"^(?P<file><ipython-input-[^>]+>|\S+\.pyx?) in (?P<function>[\w.<>]+)",
    )
]
_ARROW = re.compile(r"(?:-*> ?|\| ❱ )?(\d{1,9}) (?:\| )*(.*?)(?: \|)?$")
_START = re.compile(r"Traceback \(most recent call last\)")
_PASSED_ON = re.compile(r": Caught \w+ in (?:DataLoader worker|replica|pin memory)")
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception|Interrupt)(?::|$)")
_ENDS_TRACEBACK = re.compile(rf"{_EXCEPTION.pattern}|(?:\w+\.)+[A-Z]\w+(?::|$)")  # such as queue.Empty
_NEXT_MESSAGE = re.compile(r" (?:Traceback \(most|During handling|The above exception|\w+Error: )")


def _header(line: str) -> re.Match[str] | None:
    return next(filter(None, (header.search(line[:600]) for header in _HEADERS)), None)


def _frame(header: re.Match[str], body: list[str]) -> Frame:
    parts = header.groupdict()
    file, number, source = parts["file"].replace("\\", "/"), int(parts.get("line") or 0), ""
    if header.re is _HEADERS[0]:
        source = body[0] if body else ""
    else:
        marked = (line for line in body if line.startswith(("-", "| ❱", f"{number} ")))
        if arrow := next(filter(None, map(_ARROW.match, marked)), None):
            number, source = int(arrow[1]), arrow[2]
    is_user = is_user_file(file) and not re.search(r"^[A-Z]:.*/[Ll]ib/", file)
    return Frame(file, number, parts["function"] or "", source[:200], is_user)


def stack_before(text: Text, end: int) -> Stack:
    frames: list[Frame] = []
    body: list[str] = []
    for line in reversed(text.lines[max(0, end - MOST_LINES) : end]):
        if header := _header(line):
            frames.append(_frame(header, body))
            body = []
        elif line.startswith("Original Traceback") or _PASSED_ON.search(line):
            body = []  # The frames above are those of the loop that the worker served.
        elif _START.search(line) or _EXCEPTION.match(line) or len(body) > LONGEST_FRAME or line == "...":
            break
        else:
            body.insert(0, line)
    return tuple(frames)


def _is_source_code(line: str, message: str) -> bool:
    """Programs quote these messages, to catch or to raise them."""
    is_quoted = re.search(rf"""["']{re.escape(message[:12])}""", line)
    return bool(
        is_quoted and re.search(r"^(\d+ )?(if|elif|raise|assert|return) | in (str\(|e\b|\w+\.args)", line)
    )


def errors(text: Text, signature: Signature) -> Iterator[tuple[Error, re.Match[str]]]:
    """The last few places where a message appears, the last first: a job may have survived the others."""
    for found in reversed(deque(re.finditer(signature.pattern, text.flat), maxlen=20)):
        number = text.line_at(found.start())
        if not _is_source_code(text.lines[number], found[0]):
            rest = _NEXT_MESSAGE.split(text.flat[found.end() : found.end() + MESSAGE_CHARS], maxsplit=1)[0]
            above = range(number, max(-1, number - MESSAGE_LINES), -1)
            first = next((n for n in above if _EXCEPTION.search(text.lines[n][:200])), number)
            if any(map(_header, text.lines[first:number])):
                first = number  # That exception ended an earlier traceback.
            kind = re.search(r"(\w+): $", text.flat[max(0, found.start() - 80) : found.start()])
            yield (
                Error(
                    kind[1] if kind else "",
                    found[0] + rest,
                    stack_before(text, first),
                ),
                found,
            )


class Printed(NamedTuple):
    error: Error
    rank: int | None


@lru_cache(maxsize=1)  # Several rules ask about one text, and a damaged one is slow to parse.
def all_errors(text: Text) -> tuple[Printed, ...]:
    """Return every exception that ends a traceback, in order, with the rank that printed it."""
    ends = [number for number, line in enumerate(text.lines) if _ENDS_TRACEBACK.match(line)]
    found = []
    for number in sorted({*ends[:MOST_TRACEBACKS], *ends[-MOST_TRACEBACKS:]}):
        if stack := stack_before(text, number):
            kind, _, message = text.lines[number][:MESSAGE_CHARS].partition(":")
            rank = re.search(r"(?:rank ?|default|^\[|^(?=\d+:))(\d{1,7})", text.sources[number])
            error = Error(kind.rpartition(".")[2], message.strip(), stack)
            found.append(Printed(error, int(rank[1]) if rank else None))
    return tuple(found)


class TimedOut(NamedTuple):
    number: int  # of the collective
    op: str
    elements: int

    def __str__(self) -> str:
        call = f"{self.op} #{self.number}" if self.number else self.op
        return f"{call}, of {self.elements:,} elements" if self.elements > 1 else call


def timeouts(text: Text) -> dict[int, TimedOut]:
    """Return the earliest collective that each rank's watchdog gave up on."""
    found: dict[int, TimedOut] = {}
    for line in re.finditer(signatures.WATCHDOG_TIMEOUT.pattern, text.flat):
        rank, call = (
            int(line["rank"]),
            TimedOut(int(line["number"] or 0), line["op"].strip("_").lower(), int(line["elements"] or 0)),
        )
        found[rank] = min(call, found.get(rank, call))
    return found


def root_cause(text: Text) -> tuple[int, int] | None:
    """Return the rank and the exit status that torchrun gives as the first failure."""
    told = re.finditer(signatures.ROOT_CAUSE.pattern, text.flat)
    found = max(told, key=lambda each: bool(each["rank"]), default=None)  # The summary has the global rank.
    return (int(found["rank"] or found["local"]), int(found["status"] or found["code"])) if found else None
