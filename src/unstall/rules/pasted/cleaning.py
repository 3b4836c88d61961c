"""Undoes what notebooks, terminals, launchers, loggers and forums do to a job's output."""

from __future__ import annotations

import contextlib
import csv
import html
import io
import json
import re
from bisect import bisect
from collections import Counter
from itertools import accumulate, takewhile
from typing import Any

from ...probe.signatures import CLUES

_COLOUR = re.compile(
    r"(?:\x1b|\^\[|␛|\ufffd|\\x1b|\\u001b|\\033|#033)\[[\d;?]{0,30}[A-Za-z]|\[\d{1,3}(?:;\d{1,3}){0,9}m"
)
_NO_CHARACTER = re.compile(r"&#(?=[0-9]{12})")  # html.unescape raises on a long enough number.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\ufeff]")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u00a0\u202f\t\u2502", "''\"\"   |")
LONGEST_PREFIX = 300
MOST_PREFIXES = 8
FEWEST_OPENINGS = 4  # With fewer different words after it, a common start may be part of one message.
_FRAME = re.compile(r'File "[^"]+", line \d')
_TIME = re.compile(r"\d+(?:[-:./,]\d+)+|\d{5,}")
# These are known on sight, as they must be in a post that mixes them with prose.
_PREFIX = re.compile(
    r"""\ *(?:
        >(?!>>\ )                                           # quoted
        | (?P<source>
            \[(?:rank\ ?|default)?\d+(?:,\d+)?\](?:<std\w+>)?:  # torchrun, mpirun
            | \[rank\ ?\d+\] | \d{1,4}:(?=\ |$)             # srun
            | \(\w[\w .]{0,40}\ pid=\d+[^)]{0,40}\)         # Ray, vLLM
            | [\w.-]{1,40}[-_]\d+\ +\|                      # docker compose
            | (?:[a-z][a-z-]{1,20}\d[\w-]{0,20}|\d+\.\d+\.\d+\.\d+):(?=\ )  # a host, from pdsh
          )
        | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?
        | (?:-\ [\w.]{1,40}\ )?(?:-\ |\|\ )?\[?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\]?(?:\ +[-|]|:)?(?=\ |$)
          (?:\ \d\d-\d\d\ [\d:]{8})?(?:\ \[[\w./]+:\d+\])?  # a logger's level
        | E(?=\ {3})                                        # pytest
    )""",
    re.VERBOSE,
)
_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_LINE = re.compile(r'[\s\[,]*(?:\{\s*)?"[^"]{1,60}"\s*:')
_JSON_FIELD = re.compile(rf'"([^"\\]{{1,60}})"\s*:\s*({_STRING})')
_JSON_ITEM = re.compile(rf"\s*({_STRING}),?\s*")
TABLE_SHARE = 0.8  # This many rows of a table have one width. The rest are titles, or were cut off.


def _joined(text: Any, between: str = "") -> str:
    return between.join(map(str, text)) if isinstance(text, list) else str(text)


def _notebook_outputs(raw: str) -> str | None:
    """The cells' source is left out, since code that handles an error quotes its message."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        outputs = [output for cell in json.loads(raw)["cells"] for output in cell.get("outputs", ())]
        return "\n".join(
            _joined(output.get("text") or output.get("data", {}).get("text/plain", ""))
            or _joined(output.get("traceback", ""), "\n")
            for output in outputs
        )
    return None


def _decoded(string: str) -> str:
    try:
        return str(json.loads(string, strict=False))
    except ValueError:
        return string


def _out_of_json(raw: str) -> str:
    """The message is the field with the most words. This goes by lines, so the JSON may be cut off."""
    lines = raw.split("\n")
    fields = {n: _JSON_FIELD.findall(line) for n, line in enumerate(lines) if _JSON_LINE.match(line)}
    if not fields:
        return raw
    words = Counter[str]()
    for name, string in (field for found in fields.values() for field in found):
        words[name] += string.count(" ")
    message = max(words, key=words.__getitem__, default="")
    for n, line in enumerate(lines):
        if n in fields:
            lines[n] = "\n".join(_decoded(s) for name, s in fields[n] if name == message or "\\n" in s)
        elif item := _JSON_ITEM.fullmatch(line):
            lines[n] = _decoded(item[1])
        elif not line.strip("[]{}, \r\t"):
            lines[n] = ""
    return "\n".join(lines)


def _out_of_table(raw: str, delimiter: str) -> str | None:
    """The message is the column with the most words. Log viewers may export the newest row first."""
    raw = raw.removeprefix(f"sep={delimiter}")  # Excel reads this line, and some exports write it.
    try:
        rows = [row for row in csv.reader(io.StringIO(raw, newline=""), delimiter=delimiter) if any(row)]
    except csv.Error:
        return None
    width, count = max(Counter(map(len, rows)).items(), key=lambda item: item[1], default=(0, 0))
    if width < 2 or count < max(2, TABLE_SHARE * len(rows)):
        return None
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    message = max(columns, key=lambda column: sum(cell.count(" ") for cell in column))
    if all(re.match(r"\d{3}\b", cell) for cell in message):
        return None  # The logging module writes a comma before the milliseconds.
    labels = (column[1:] for column in columns if column is not message)
    times = next(
        (column for column in labels if all(re.match(r"\d[\d:/. TZ+-]{7}", c) for c in column)), None
    )
    if times is None and not all(re.fullmatch(r"[@\w. -]{0,40}", column[0]) for column in columns):
        return None  # With neither times nor headings, these are lines that happen to have as many commas.
    is_newest_first = times is not None and times[0] > times[-1]
    return "\n".join(reversed(message) if is_newest_first else message)


def unwrapped(raw: str) -> str:
    if (outputs := _notebook_outputs(raw)) is not None:
        return outputs
    is_json = _JSON_LINE.match(raw)
    tables = (_out_of_table(raw, delimiter) for delimiter in ",;\t" if not is_json)
    return _out_of_json(next(filter(None, tables), raw))


def _shape(text: str) -> str:
    """Return a pattern for the same text with other numbers and other padding."""
    pieces = re.findall(r"\d+|\s+|[^\d\s]+", text.strip())
    return "".join(r"\d+" if p.isdecimal() else r"\s*" if p.isspace() else re.escape(p) for p in pieces)


def _common_start(lines: list[str]) -> str:
    words = [line[:LONGEST_PREFIX].split() for line in lines]
    shapes = ([re.sub(r"\d+", "0", word) for word in line] for line in words)
    columns = zip(*shapes, strict=False)
    count = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
    openings = {re.sub(r"\d+", "0", word) for line in words for word in line[count : count + 1]}
    return " ".join(words[0][:count]) if len(openings) >= FEWEST_OPENINGS else ""


def _shared_prefix(lines: list[str]) -> re.Pattern[str] | None:
    """Whatever all lines begin with is a prefix, and so is whatever stands before a traceback's frames."""
    found = [line[: at.start()] for line in lines if (at := _FRAME.search(line, 0, 2 * LONGEST_PREFIX))]
    shapes = Counter(
        _shape(prefix)
        for prefix in found or [_common_start(lines)]
        if any(map(str.isalnum, prefix)) and not any(clue in prefix for clue in ("Traceback", *CLUES))
    )
    longest_first = sorted(dict(shapes.most_common(MOST_PREFIXES)), key=len, reverse=True)
    return re.compile(rf"\s*(?:{'|'.join(longest_first)})") if shapes else None


def without_prefixes(lines: list[str]) -> list[tuple[str, str]]:
    """Return each line's source, such as a rank or a host, and its own text."""
    shared, parts = _shared_prefix([line for line in lines if line.strip()]), []
    for line in lines:
        found = shared and shared.match(line)
        source, at = (_TIME.sub("", "".join(found[0].split())), found.end()) if found else ("", 0)
        while found := _PREFIX.match(line, at):
            source, at = source + (found["source"] or ""), found.end()
        parts.append((source, " ".join(line[at:].split())))
    return parts


class Text:
    """Clean lines, and the same joined by spaces, in which a message that was wrapped is whole again."""

    def __init__(self, raw: str) -> None:
        unescaped = html.unescape(_NO_CHARACTER.sub("", unwrapped(raw)))
        plain = _CONTROL.sub("", _COLOUR.sub("", unescaped)).translate(_TYPOGRAPHY)
        # A traceback that was printed as a string's repr.
        plain = re.sub(
            r'(?m)^.*\\n +File \\?".*$', lambda m: m[0].replace("\\n", "\n").replace('\\"', '"'), plain
        )
        sources: dict[str, list[str]] = {}
        for source, line in without_prefixes(plain.splitlines()):
            if line and not re.fullmatch(r"(```|~~~)\w*", line):
                sources.setdefault(source, []).append(line.strip("`"))
        self.lines = [line for lines in sources.values() for line in lines]  # Ranks write over each other.
        self.sources = [source for source, lines in sources.items() for _ in lines]
        self._ends = list(accumulate(len(line) + 1 for line in self.lines))
        self.flat = " ".join(self.lines)

    def line_at(self, position: int) -> int:
        return bisect(self._ends, position)
