"""Finds the lines of the job's source that create and fill a variable."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...evidence.events import Variable

_FILLS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait"}
_FILLS |= {"submit", "apply_async"}
_EMPTIES = {"pop", "popleft", "popitem", "clear", "remove"}
_REPEATED = (ast.For, ast.While, ast.FunctionDef, ast.AsyncFunctionDef)
_STOPS_COLLECTOR = ("gc.disable(", "gc.set_threshold(0")
_MAKES_AN_ARRAY = re.compile(r"(np|numpy|torch|pa)\.(?!load)\w+|(unstall\.)?Shared(List|Dict)")
_PYTHON_CONTAINERS = ("list", "tuple", "dict", "set")


class _Write(NamedTuple):
    only_creates: bool
    line: int


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        key = node.slice
        return (
            key.value
            if isinstance(key, ast.Constant) and isinstance(key.value, str)
            else _last_name(node.value)
        )
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _seems_unrelated(value: ast.expr | None, variable: Variable) -> bool:
    """Of two branches that assign it, the one that did not run often shows by the type that it makes."""
    if value is None or (isinstance(value, ast.Constant) and value.value is None):
        return True
    makes_array = isinstance(value, ast.Call) and _MAKES_AN_ARRAY.fullmatch(ast.unparse(value.func))
    return variable.container in _PYTHON_CONTAINERS and bool(makes_array)


def _writes(scope: ast.AST, name: str, variable: Variable, forms: tuple[type, ...]) -> Iterator[_Write]:
    def is_it(node: ast.AST) -> bool:
        while isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
            node = node.value
        return isinstance(node, forms) and _last_name(node) == name

    for node in ast.walk(scope):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in _FILLS and is_it(node.func.value):
                yield _Write(False, node.lineno)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            wholes = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in filter(
                is_it, (part for whole in wholes for part in getattr(whole, "elts", [whole]))
            ):
                reused = node.value is not None and any(map(is_it, ast.walk(node.value)))
                reused = reused and not _seems_unrelated(node.value, variable)
                if reused or isinstance(node, ast.AugAssign):
                    yield _Write(False, node.lineno)
                elif isinstance(target, ast.Subscript):  # It may only create one of the inner collections.
                    yield _Write(variable.name.endswith("[...]"), node.lineno)
                elif not _seems_unrelated(node.value, variable):
                    yield _Write(True, node.lineno)
        elif isinstance(node, ast.FunctionDef) and node.name == name and node.decorator_list:
            yield _Write(False, node.decorator_list[0].lineno)


def _lines_that_pass(name: str, tree: ast.AST) -> list[int]:
    """Return the lines that hand a function or method of this name to another."""
    calls = (node for node in ast.walk(tree) if name and isinstance(node, ast.Call))
    return [
        call.lineno
        for call in calls
        if name in map(_last_name, [*call.args, *(keyword.value for keyword in call.keywords)])
    ]


def lines_of(variable: Variable, tree: ast.AST) -> list[int]:
    """The lines that add to it, then those that create it, then those that built what it was given."""
    if variable.kept_by == "compiled code":
        return _lines_that_pass(variable.callback, tree) or _stores_on_ctx(variable, tree)
    if variable.kept_by:
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        stops = [call.lineno for call in calls if ast.unparse(call).startswith(_STOPS_COLLECTOR)]
        return [*_stores_on_ctx(variable, tree), *stops]
    path = re.sub(r"\[(\.\.\.|\d+)\]", "", variable.name)
    path = re.sub(r"\._buffers\['(\w+)'\]", r".\1", path)  # A module's buffer is written as its attribute.
    path = re.sub(
        r"\['[^']*'\](?=.*\.\w+(\['[^']*'\])*$)", "", path
    )  # Keys on the way to the last attribute.
    if variable.keeper:  # The user's lines fill a library's object, and not its private parts.
        path = re.sub(r"(\._\w+)+$", "", path)
    dotted, _, key = path.removesuffix("']").partition("['")
    holder, key = dotted.rpartition(".")[2], key.rpartition("['")[2]
    lines = [write.line for write in sorted(_writes(tree, key, variable, (ast.Subscript,)))] if key else []
    if "." not in dotted:
        return lines + [write.line for write in sorted(_writes(tree, holder, variable, (ast.Name,)))]
    classes = [
        node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == variable.owner
    ]
    own = {write for scope in classes for write in _writes(scope, holder, variable, (ast.Attribute,))}
    anywhere = set(_writes(tree, holder, variable, (ast.Attribute,)))
    writes = (
        own
        if any(not write.only_creates for write in own)
        else own | {w for w in anywhere if not (own and w.only_creates)}
    )
    plain = _writes(tree, holder, variable, (ast.Name,))
    return lines + [write.line for write in (*sorted(writes), *sorted(plain))]


def _imported_from(tree: ast.AST, package: str) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            if (getattr(node, "module", None) or alias.name).partition(".")[0] == package:
                names.add(alias.asname or alias.name.partition(".")[0])
    return names


def _stores_on_ctx(variable: Variable, tree: ast.AST) -> list[int]:
    """Return the lines at which an autograd.Function stores its result on a ctx that the variable holds."""
    classes = (
        n for n in ast.walk(tree) if isinstance(n, ast.ClassDef) and f"{n.name}Backward" in variable.calls
    )
    nodes = [node for each in classes for node in ast.walk(each)]
    results = {ast.unparse(n.value) for n in nodes if isinstance(n, ast.Return) and n.value}
    stores = [n for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]).startswith("ctx.")]
    return [n.lineno for n in stores if ast.unparse(n.value) in results] or [n.lineno for n in stores]


def lines_that_call(variable: Variable, tree: ast.AST) -> list[int]:
    """Return the repeated lines that make what a variable holds, and then those that call its keeper."""
    if not variable.chain:
        return []
    made = {name.lower() for name in variable.calls}
    root = variable.chain[0].partition(".")[0]
    keepers = _imported_from(tree, root) - {"torch"} or {root} - {"torch", "self"}
    repeated = (node for node in ast.walk(tree) if isinstance(node, _REPEATED))
    calls = {node for scope in repeated for node in ast.walk(scope) if isinstance(node, ast.Call)}
    making = {call.lineno for call in calls if _last_name(call.func).lower() in made}
    keeping = {call.lineno for call in calls if ast.unparse(call.func).partition(".")[0] in keepers}
    return [
        *_lines_that_pass(variable.callback, tree),
        *_stores_on_ctx(variable, tree),
        *sorted(making),
        *sorted(keeping),
    ]


def _number(node: ast.expr | None, tree: ast.AST) -> int:
    """Return the value of a literal, or of a name that is only ever given one. Otherwise return 0."""
    if isinstance(node, (ast.Name, ast.Attribute)):
        assignments = (each for each in ast.walk(tree) if isinstance(each, ast.Assign))
        values = [each.value for each in assignments if _last_name(node) in map(_last_name, each.targets)]
        node = values[0] if len(values) == 1 else None
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else 0


def bound_of(variable: Variable, tree: ast.AST) -> int:
    """Return the length at which the source stops a collection growing, or 0 if it shows none."""
    name, limits = variable.name.rpartition(".")[2], [0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and _last_name(node.value) == name:  # As in `x = x[-100:]`.
            ends = (getattr(node.slice, "lower", None), getattr(node.slice, "upper", None))
            if isinstance(node.ctx, ast.Del) or node in _reassigned(tree, name):
                limits += [_number(end.operand, tree) for end in ends if isinstance(end, ast.UnaryOp)]
        elif isinstance(node, (ast.If, ast.While)) and isinstance(test := node.test, ast.Compare):
            sides = [test.left, *test.comparators]
            is_length = (isinstance(s, ast.Call) and _last_name(s.func) == "len" and s.args for s in sides)
            if any(args and _last_name(args[0]) == name for args in is_length) and _changes(node, name):
                limits += [_number(side, tree) for side in sides]
    return max(limits) if max(limits) >= variable.items else 0


def _reassigned(tree: ast.AST, name: str) -> list[ast.expr]:
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign))
    return [node.value for node in assignments if name in map(_last_name, node.targets)]


def _changes(branch: ast.AST, name: str) -> bool:
    """A test of a collection's length bounds it only if the collection is changed under that test."""
    for node in ast.walk(branch):
        if (
            isinstance(node, ast.Attribute)
            and node.attr in _FILLS | _EMPTIES
            and _last_name(node.value) == name
        ):
            return True
        if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)) and _last_name(node) == name:
            return True
    return False
