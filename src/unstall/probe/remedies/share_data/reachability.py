"""Finds the containers that are worth packing, and notes all else that a worker's code can reach.

`objects.inside` follows the ways that have a name to show. A record that is changed in the packed copy and
read by any other way would give stale data, so here a way too many is better than one too few.
"""

from __future__ import annotations

import dis
import gc
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodWrapperType, ModuleType
from typing import Any

from ...introspect import objects
from ...introspect.frames import attributes, is_user_file, names_in
from ...introspect.objects import FEW, Found, base_of, is_array, is_tensor, length, nearby, own_size, pick
from . import code_check, job_code, proxies, tables
from .change_check import Marks
from .copyable_types import ATOMS, PATHS, build_of, flatten, is_copied_unseen

PAGE_BYTES = 4096
# Each dict needs an index of its own.
FEWEST_ROWS: dict[type, int] = {list: 64, tuple: 64, dict: 1000, defaultdict: 1000}
MOST_PARTS = 300  # in a row. Beyond this, reading one costs too much; a number counts as a tenth.
MOST_SIZED = 256  # collections, nearest first
SEARCH_S = 5
MOST_NAMED = 5000  # objects, nearest first. Beyond these lie the items of collections, which have no names.
_COMPUTED_LOOKUPS = frozenset({"globals", "eval", "exec", "modules", "import_module"})
_PLAIN = (list, tuple, dict, set, frozenset)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def reads_directly(value: Any) -> bool:
    """Whether it reads a container's own items, whatever type that container is given later."""
    kind = type(value)
    is_iterator = kind.__module__ == "builtins" and kind.__name__.endswith("iterator")
    return is_iterator or kind in (BuiltinFunctionType, MethodWrapperType, *_VIEWS)


def _is_users(module: Any) -> bool:
    if type(module) is not ModuleType:
        return False
    file = vars(module).get("__file__")
    return is_user_file(file) if file else module is sys.modules["__main__"]


def _of_class(kind: type) -> Iterator[Any]:
    yield from kind.__mro__[1:]
    is_dataset = any(base.__name__ == "Dataset" for base in kind.__mro__)
    has_code = is_dataset or _is_users(sys.modules.get(kind.__module__))
    for name, member in list(vars(kind).items()):
        if has_code or (length(member) and not name.startswith("__")):
            yield member


def _of_function(function: FunctionType) -> Iterator[Any]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
    code = function.__code__
    if is_user_file(code.co_filename):
        imports = (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
        yield from map(sys.modules.get, imports)
        if not _COMPUTED_LOOKUPS.isdisjoint(names_in(code)):
            yield from (function.__globals__, sys.modules["__main__"])
    else:
        yield from filter(length, map(function.__globals__.get, code.co_names))


def leads_to(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, (ModuleType, CodeType, FrameType)) or is_array(value):
        return
    if issubclass(kind, type):
        yield from _of_class(value)
    elif kind is FunctionType:
        yield from _of_function(value)
    elif issubclass(kind, weakref.ref):
        yield weakref.ref.__call__(value)
    elif base_of(value) or is_tensor(value):
        yield from (kind, *attributes(value).values())
    else:
        yield from gc.get_referents(value)


@dataclass
class Group:
    """Containers of one type under one name, such as the same attribute of many datasets."""

    found: Found
    members: list[Any] = field(default_factory=list)
    column: tuple[Any, Any] | None = None  # The table and label, if the one member is a table's column.

    @property
    def rows(self) -> int:
        return sum(map(len, self.members))


def copied_bytes(container: Any) -> float:
    """What a worker comes to copy by reading it all. Of a large object that is only the first page."""
    return sum(weight * min(own_size(part), PAGE_BYTES) for part, weight in objects.parts(container, 32))


def packed_bytes(container: Any) -> float:
    rows = pick(container, 32)
    flat = (part for row in rows for part in flatten(row, 20 * MOST_PARTS)[0])
    size = sum(len(p) if type(p) in (str, bytes) else p.nbytes if is_array(p) else 4 for p in flat)
    return size * length(container) / min(32, length(container))


def large_collections(roots: list[Found]) -> dict[str, tuple[Found, float]]:
    """A quick look, by name, from a sample of each."""
    large: dict[str, tuple[Found, float]] = {}
    collections = [found for found in nearby(roots) if length(found.value) > FEW]
    for found in collections[:MOST_SIZED]:
        if not objects.is_dataset(pick(found.value, 1)[0]):
            _, size = large.get(found.name, (found, 0))
            large[found.name] = found, size + found.copies * copied_bytes(found.value)
    return large


def _is_light(row: Any) -> bool:
    flat, _ = flatten(row, 20 * MOST_PARTS)
    is_plain = all(part is ... or build_of(type(part)) for part in flat)
    return is_plain and sum(0.1 if type(part) in (int, float) else 1 for part in flat) <= MOST_PARTS


def _suits(value: Any) -> bool:
    return length(value) >= FEWEST_ROWS.get(type(value), sys.maxsize) and _has_light_rows(value)


def _columns(found: Found) -> tuple[list[Group], list[Found]]:
    """Return a table's columns that suit packing, and those of its parts that do not."""
    table, groups = found.value, []
    rest = [found._replace(value=part) for part in (table.index, table.columns, table.attrs)]
    for label, cells in tables.object_columns(table).items():
        column = found._replace(name=f"{found.name}[{label!r}]", value=cells)
        if len(cells) >= FEWEST_ROWS[dict] and cells.flags.writeable and _has_light_rows(cells):
            groups.append(Group(column, [cells], (table, label)))
        else:
            rest += _items(column)
    return groups, rest


def _has_light_rows(value: Any) -> bool:
    rows = pick(value, 16)
    return sum(map(_is_light, rows)) > 0.75 * len(rows)


def _writes_unseen(value: Any) -> bool:
    """heapq rearranges a list from C, without a word to the list."""
    is_function = type(value) is BuiltinFunctionType
    return value.__module__ == "_heapq" if is_function else value is sys.modules.get("heapq")


def _contents(found: Found) -> list[Found]:
    value = found.value
    if view := proxies.view_of_hollow(value):
        return [found._replace(value=record) for record in view.in_use().values()]
    if is_array(value) and not length(value):
        return [found._replace(value=value.base)]
    inside = [*objects.inside(found), *(found._replace(value=each) for each in leads_to(value))]
    return inside + _items(found) if length(value) else inside


def _items(found: Found) -> list[Found]:
    value, base = found.value, objects.base_of(found.value)
    items = pick(value, length(value)) if base is None else [*base.__iter__(value)]
    items += dict.values(value) if base is dict else ()
    rest = (item for item in items if type(item) not in ATOMS and type(item) not in PATHS)
    return [found._replace(name=f"{found.name}[...]", value=i) for i in rest if not is_tensor(i)]


def _new_types(found: Found, known: set[type]) -> list[Found]:
    """Return the classes of a collection's records, whose methods a worker may run, and note them."""
    new = {type(part) for row in pick(found.value, 16) for part in flatten(row, MOST_PARTS)[0]} - known
    known |= new
    return [found._replace(value=kind) for kind in new]


def _numpy_nan() -> list[float]:
    return [sys.modules["numpy"].nan] if "numpy" in sys.modules else []


class Reach:
    """All that a worker can come at, starting from its dataset, which is the first of the roots."""

    def __init__(self, roots: list[Found], is_forked: bool) -> None:
        self.marks = Marks()
        self.is_complete, self.uses_heapq = True, False
        self.read_directly: set[int] = set()  # addresses
        groups: dict[tuple[str, object], Group] = {}
        self._seen: dict[int, Any] = {}  # Holds each, so that a temporary's address is not used again.
        attributes: set[str] = set()
        record_types: set[type] = set()
        level, deadline = roots, monotonic() + SEARCH_S
        while level and self.is_complete:
            pending, level = level, []
            for found in pending:
                value = found.value
                if found.owner:
                    attributes.add(found.name.rpartition(".")[2])
                if type(value) in ATOMS:
                    self._name(value)
                if type(value) in ATOMS or id(value) in self._seen:
                    continue
                self._seen[id(value)] = value
                self.uses_heapq |= _writes_unseen(value)
                if reads_directly(value):
                    self.read_directly.update(map(id, gc.get_referents(value)))
                if _suits(value):
                    groups.setdefault((found.name, type(value)), Group(found)).members.append(value)
                    level += _new_types(found, record_types)
                elif is_forked and tables.is_table(value):
                    columns, rest = _columns(found)
                    groups.update(((each.found.name, id(value)), each) for each in columns)
                    level += rest + [
                        kind for each in columns for kind in _new_types(each.found, record_types)
                    ]
                else:
                    level += _contents(found)
                if monotonic() > deadline:
                    self.is_complete = False
                    break
        reached = list(self._seen.values())
        self.marks.add_new(reached)
        self.groups = list(groups.values())
        self.uses = code_check.Uses()
        for function in job_code.functions_among(reached, type(roots[0].value)):
            self.uses.read(function)
        for value in (*reached[:MOST_NAMED], *self.uses.compared_objects(), math.nan, *_numpy_nan()):
            self._name(value)
        methods = (each for kind in record_types for base in kind.__mro__ for each in vars(base).values())
        record_code = {each.__code__ for each in methods if type(each) is FunctionType}
        self.identity_test = self.uses.identity_test(attributes, record_code)
        if any(map(code_check.tells_identity, reached)):
            self.identity_test = self.identity_test or "holds id() or operator.is_ as a function"

    def _name(self, value: Any) -> None:
        """Note an immutable object, so that rows which hold it go on holding that very one."""
        if is_copied_unseen(value):
            self.marks.named[id(value)] = value
