"""Undoes what terminals, launchers and forums do to text."""

from __future__ import annotations

import html
import re
from bisect import bisect
from itertools import accumulate

_COLOUR = re.compile(
    r"(?:\x1b|\^\[|␛|\ufffd|\\x1b|\\u001b|\\033|#033)\[[\d;?]{0,30}[A-Za-z]|\[\d{1,3}(?:;\d{1,3}){0,9}m"
)
_NO_CHARACTER = re.compile(r"&#(?=[0-9]{12})")  # html.unescape raises on a long enough number.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\ufeff]")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u00a0\u202f\t\u2502", "''\"\"   |")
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


def _unprefixed(line: str) -> tuple[str, str]:
    source, at = "", 0
    while found := _PREFIX.match(line, at):
        source, at = source + (found["source"] or ""), found.end()
    return source, " ".join(line[at:].split())


class Text:
    """Clean lines, and the same joined by spaces, in which a message that was wrapped is whole again."""

    def __init__(self, raw: str) -> None:
        unescaped = html.unescape(_NO_CHARACTER.sub("", raw))
        plain = _CONTROL.sub("", _COLOUR.sub("", unescaped)).translate(_TYPOGRAPHY)
        # A log that was stored as a JSON string, or a notebook's own file.
        plain = re.sub(
            r'(?m)^.*\\n +File \\?".*$', lambda m: m[0].replace("\\n", "\n").replace('\\"', '"'), plain
        )
        sources: dict[str, list[str]] = {}
        for whole in plain.splitlines():
            source, line = _unprefixed(whole)
            if line and not re.fullmatch(r"(```|~~~)\w*", line):
                sources.setdefault(source, []).append(line.strip("`"))
        self.lines = [line for lines in sources.values() for line in lines]  # Ranks write over each other.
        self._ends = list(accumulate(len(line) + 1 for line in self.lines))
        self.flat = " ".join(self.lines)

    def line_at(self, position: int) -> int:
        return bisect(self._ends, position)
