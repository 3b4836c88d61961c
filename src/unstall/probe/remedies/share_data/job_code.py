"""Chooses the functions that a worker may run, of all those that its dataset leads to."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ...introspect.frames import PROBE_FOLDER, is_user_file, names_in

# These compare and remember items only while they hold them, which a packed item allows.
_KNOWN_PACKAGES = sys.stdlib_module_names | {"torch", "torchvision", "numpy", "pandas", "PIL", "unstall"}
_ENTRIES = ("__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__next__")
MOST_INSTALLED_FUNCTIONS = 300  # Each takes about a millisecond to read.


def _is_installed(function: FunctionType) -> bool:
    file, package = function.__code__.co_filename, str(function.__globals__.get("__name__")).partition(".")[0]
    return not (is_user_file(file) or file.startswith((PROBE_FOLDER, "<")) or package in _KNOWN_PACKAGES)


def _members(owner: Any, names: Iterable[str]) -> Iterator[FunctionType]:
    spaces = [vars(owner)] if type(owner) is ModuleType else [vars(base) for base in owner.__mro__]
    for name in names:
        for member in (space[name] for space in spaces if name in space):
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(function) is FunctionType:
                yield function


def _installed(reached: list[Any], names: set[str]) -> list[FunctionType]:
    """Follow the code of other packages by name, from what the user's code calls and a loader would."""
    pending: list[tuple[FunctionType, Any]] = [(each, None) for each in reached if type(each) is FunctionType]
    for owner in reached:
        if type(owner) is ModuleType or issubclass(type(owner), type):
            pending += [(function, owner) for function in _members(owner, [*_ENTRIES, *sorted(names)])]
    chosen: dict[FunctionType, None] = {}
    for function, owner in pending:
        if function not in chosen and _is_installed(function) and len(chosen) < MOST_INSTALLED_FUNCTIONS:
            chosen[function] = None
            called = list(names_in(function.__code__))
            pending += [(each, owner) for each in _members(owner, called)] if owner else []
            pending += [(f, None) for f in map(function.__globals__.get, called) if type(f) is FunctionType]
    return list(chosen)


def run_by_loading(functions: list[FunctionType], hooks: list[Any]) -> list[FunctionType]:
    """Return those that loading a batch seems to call, going by their names."""
    waiting: defaultdict[str, list[FunctionType]] = defaultdict(list)
    for function in functions:
        waiting[function.__code__.co_name].append(function)
    names = [*_ENTRIES, "<lambda>", *(hook.__code__.co_name for hook in hooks if type(hook) is FunctionType)]
    chosen: list[FunctionType] = []
    while names:
        for function in waiting.pop(names.pop(), ()):
            chosen.append(function)
            names += names_in(function.__code__)
    return chosen


def constructors(reached: list[Any], dataset_type: type) -> set[FunctionType]:
    """Return the constructors of datasets. They have run already, so what they do no longer matters."""
    kinds = (each for each in reached if issubclass(type(each), type))
    datasets = (kind for kind in kinds if any(base.__name__ == "Dataset" for base in kind.__mro__))
    return {function for kind in (dataset_type, *datasets) for function in _members(kind, ["__init__"])}


def functions_among(reached: list[Any], dataset_type: type) -> list[FunctionType]:
    finished = constructors(reached, dataset_type)
    functions = (each for each in reached if type(each) is FunctionType and each not in finished)
    own = [function for function in functions if is_user_file(function.__code__.co_filename)]
    names = {name for function in own for name in names_in(function.__code__)} - {"__init__"}
    is_method = {id(f) for kind in reached if issubclass(type(kind), type) for f in vars(kind).values()}
    return own + _installed([each for each in reached if id(each) not in is_method], names)
