"""Source files and notebook cells, and what they say around a line: its locks, and what ends its loop."""

from __future__ import annotations

import ast
import os
import tokenize
import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import zip_longest

from ...evidence.base import Stack

MAX_FILE_BYTES = 2 << 20
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NAMELESS: dict[type, str] = {
    ast.Lambda: "<lambda>",
    ast.ListComp: "<listcomp>",
    ast.DictComp: "<dictcomp>",
    ast.SetComp: "<setcomp>",
    ast.GeneratorExp: "<genexpr>",
}
TIMED = "<timed exec>"  # IPython's path for the code of a %%time cell


def read_lines(path: str) -> list[str]:
    try:
        if os.path.isfile(path) and os.path.getsize(path) < MAX_FILE_BYTES:
            with tokenize.open(path) as file:
                return file.readlines()
    except (OSError, SyntaxError, UnicodeError):
        pass
    return []


class SourceFile:
    def __init__(self, lines: list[str], shown: list[str] | None = None) -> None:
        self._code, self.lines = lines, shown or lines

    @cached_property
    def tree(self) -> ast.AST:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse("".join(self._code))
        except (SyntaxError, ValueError, RecursionError):  # The job's Python may be newer than ours.
            return ast.parse("")

    def around(self, line: int) -> list[ast.AST]:
        """The statements that enclose a line, outermost first, back to the function that it is in."""
        path = [self.tree]
        while inner := [node for node in ast.iter_child_nodes(path[-1]) if _spans(node, line)]:
            path.append(inner[-1])
        starts = [n for n, node in enumerate(path) if isinstance(node, _FUNCTIONS)]
        return path[starts[-1] if starts else 0 :]

    def defines(self, function: str, line: int) -> bool:
        """Return whether the line is in a function of that name, or in a lambda or a comprehension."""
        return any(
            node.lineno <= line <= (node.end_lineno or 0)
            and getattr(node, "name", _NAMELESS.get(type(node))) == function
            for node in ast.walk(self.tree)
            if isinstance(node, (ast.stmt, ast.expr))
        )

    def calls_of(self, name: str) -> list[int]:
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return [call.lineno for call in calls if ast.unparse(call.func).rpartition(".")[2] == name]

    def paddings(self) -> list[int]:
        """Return the lines that ask a tokenizer for a set length, or else those that call `pad`."""
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]
        asked = [word.lineno for call in calls for word in call.keywords if _sets_a_length(word, call)]
        return asked or self.calls_of("pad")


def _sets_a_length(word: ast.keyword, call: ast.Call) -> bool:
    if word.arg != "padding":
        return word.arg == "pad_to_max_length"
    if isinstance(word.value, ast.Constant):
        return word.value.value == "max_length"
    return any(other.arg in ("max_length", "truncation") for other in call.keywords)


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, (ast.stmt, ast.ExceptHandler)) and node.lineno <= line <= (node.end_lineno or 0)


def _within(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node
            yield from _within(node)


def _locks_of(statement: ast.AST) -> list[str]:
    items = statement.items if isinstance(statement, ast.With) else []
    return [ast.unparse(i.context_expr) for i in items if not isinstance(i.context_expr, ast.Call)]


def locks_at(path: list[ast.AST], line: int) -> tuple[list[str], list[str]]:
    """The locks that a line acquires, and those that it runs under."""
    wants: list[str] = []
    holds: list[str] = []
    for node in path:
        if isinstance(node, ast.With):
            (wants if line == node.lineno or line < node.body[0].lineno else holds).extend(_locks_of(node))
    for node in _within(path[0]):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.lineno <= line:
            name = ast.unparse(node.func.value)
            if node.func.attr in ("acquire", "__enter__"):
                (wants if node.lineno == line else holds).append(name)
            elif node.func.attr == "release" and name in holds:
                holds.remove(name)
    return wants, holds


def _is_sleep(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "sleep"


def exit_tests(loop: ast.While | ast.For) -> tuple[str, ...]:
    """Return the names that decide whether a loop ends, or whether it sleeps and asks again."""
    tests = [loop.test] if isinstance(loop, ast.While) else []
    for node in _within(loop):
        if isinstance(node, ast.If) and any(
            isinstance(n, (ast.Break, ast.Return, ast.Raise)) or _is_sleep(n) for n in _within(node)
        ):
            tests.append(node.test)
    names = (node for test in tests for node in ast.walk(test) if isinstance(node, (ast.Name, ast.Attribute)))
    return tuple(dict.fromkeys(map(ast.unparse, names)))


class Cells:
    """A notebook's cells. Python knows each by a path that is no file, and its user by a name."""

    def __init__(self) -> None:
        self.files: dict[str, SourceFile] = {}  # by name, numbered as in the editor
        self._places: dict[str, tuple[str, int]] = {}
        self._timed: list[tuple[str, int]] = []

    def add(self, path: str, name: str, text: str, skipped: int, as_typed: str) -> None:
        """`text` is Python, into which IPython has turned each magic and `!command`."""
        lines = ["\n"] * skipped + text.splitlines(keepends=True)
        pairs = zip_longest(lines, as_typed.splitlines(), fillvalue="")
        shown = [line if line.strip() and "get_ipython()." not in line else typed for line, typed in pairs]
        self.files[name] = SourceFile(lines, shown)
        self._places[path] = name, skipped
        if path == TIMED:
            self._timed.append((name, skipped))

    def skipped(self, name: str) -> int:
        """Return how many of a cell's first lines Python does not count."""
        return next((skipped for cell, skipped in self._places.values() if cell == name), 0)

    def place(self, path: str, line: int = 0, function: str = "") -> tuple[str, int]:
        path = TIMED if path.startswith("<timed e") else path
        name, skipped = self._places.get(path, (path, 0))
        if path == TIMED and function.isidentifier():  # Every %%time cell has this path.
            defining = (
                (each, before)
                for each, before in reversed(self._timed)
                if getattr(self.files[each].around(line + before)[0], "name", "") == function
            )
            name, skipped = next(defining, (path, 0))
        return name, line + skipped


def within_cell(stack: Stack) -> Stack:
    """Beyond a cell's own frame lies IPython, with loops and locks that are no part of the job."""
    ends = (n for n, frame in enumerate(stack) if n and frame.is_in("/interactiveshell.py", "run_code"))
    return stack[: next(ends, len(stack))]
