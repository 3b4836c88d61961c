"""Finds the random generators that a dataset can reach, each by a path that is the same in every worker."""

from __future__ import annotations

import gc
import random
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ...introspect.frames import attributes, is_user_file, names_in

# A count and not a time, so that a successor on a busy machine finds the same ones.
MOST_OBJECTS = 20_000
# The code of a large library leads to all the rest of it, so it is searched last, and only this far.
MOST_IN_LIBRARIES = 1000
# Reading a record makes a forked worker copy it. So only the first few items of a long container are
# searched, and the rest if those lead to a generator.
LONG, FIRST_FEW = 256, 8

_ATOMS = frozenset({str, bytes, int, float, bool, type(None), CodeType, FrameType})
# Their code draws from the global generators, or from one that it is given.
_CLOSED_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "numpy", __name__.partition(".")[0]})

Links = Iterable[tuple[object, Any]]  # each object that another leads to, with a label


def generator_types() -> tuple[type, ...]:
    kinds = [random.Random, sys.modules["torch"].Generator]
    if numpy := sys.modules.get("numpy.random"):
        kinds += [numpy.RandomState, numpy.BitGenerator]  # A `Generator` leads to its `BitGenerator`.
    return tuple(kinds)


def _is_open(module: object) -> bool:
    return type(module) is not str or module.partition(".")[0] not in _CLOSED_PACKAGES


def _of_function(function: FunctionType) -> Links:
    yield from enumerate((function.__closure__, function.__defaults__, function.__kwdefaults__))
    yield from vars(function).items()
    if _is_open(function.__globals__.get("__name__")):
        names = dict.fromkeys(names_in(function.__code__))
        for name in names:
            value = function.__globals__.get(name, sys.modules.get(name))  # It may import the module itself.
            yield name, value
            if type(value) is ModuleType and _is_open(vars(value).get("__name__")):
                yield from (((name, member), vars(value).get(member)) for member in names)


def _links(value: Any) -> Links:
    """Yield all that an object leads to but a container's items, without running any code of the job's."""
    kind = type(value)
    if kind is FunctionType:
        yield from _of_function(value)
    elif issubclass(kind, ModuleType):
        members = attributes(value)
        if is_user_file(members.get("__file__") or "<>") and _is_open(members.get("__name__")):
            yield from ((name, item) for name, item in members.items() if not name.startswith("__"))
    elif issubclass(kind, type):
        if _is_open(value.__module__):
            yield from (*vars(value).items(), ("bases", value.__bases__))
    elif issubclass(kind, weakref.ref):
        yield "target", weakref.ref.__call__(value)
    elif kind not in (list, tuple, dict):
        named = attributes(value)
        yield from (*named.items(), ("type", kind))
        if not issubclass(kind, (list, tuple, dict, set, frozenset, deque)):
            known = {id(kind), *map(id, named.values())}
            yield from enumerate(item for item in gc.get_referents(value)[:LONG] if id(item) not in known)


def _items(value: Any) -> tuple[int, Links]:
    if issubclass(type(value), dict):
        pairs = enumerate(dict.items(value))
        return dict.__len__(value), ((k if type(k) in (str, int) else n, item) for n, (k, item) in pairs)
    for base in (list, tuple, set, frozenset, deque):
        if issubclass(type(value), base):
            return base.__len__(value), enumerate(base.__iter__(value))
    return 0, ()


def _is_library_code(value: Any) -> bool:
    if type(value) is FunctionType:
        return not is_user_file(value.__code__.co_filename)
    if issubclass(type(value), type):
        file = attributes(sys.modules.get(value.__module__)).get("__file__")
        return file is not None and not is_user_file(file)
    return False


def find_generators(roots: dict[str, Any]) -> dict[str, Any]:
    kinds, found = generator_types(), {}
    seen: dict[int, Any] = {}  # It holds each object, so that a temporary's address is not used again.
    unread: dict[str, Links] = {}  # the rest of each long container
    pending, most = deque(roots.items()), MOST_OBJECTS
    libraries: list[tuple[str, Any]] | None = []  # None once their turn has come

    def follow(path: str, links: Links) -> None:
        for label, item in list(islice(links, MOST_OBJECTS)):
            if type(item) not in _ATOMS and id(item) not in seen and len(seen) < most:
                seen[id(item)] = item
                pending.append((f"{path}/{label}", item))

    seen.update((id(root), root) for root in roots.values())
    while pending or libraries:
        if not pending and libraries:
            pending, libraries, most = deque(libraries), None, len(seen) + MOST_IN_LIBRARIES
        path, value = pending.popleft()
        if issubclass(type(value), kinds):
            found[f"{path} {type(value).__name__}"] = value
            for container in [each for each in unread if path.startswith(f"{each}/")]:
                follow(container, unread.pop(container))
            continue
        if libraries is not None and _is_library_code(value):
            libraries.append((path, value))
            continue
        if len(seen) >= most:
            continue
        count, items = _items(value)
        if count > LONG:
            unread[path], items = items, islice(items, FIRST_FEW)
        follow(path, items)
        follow(path, _links(value))
    return found
