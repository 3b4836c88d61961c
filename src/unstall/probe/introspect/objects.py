"""Finds the collections that the job's objects lead to, and sizes them from a sample of their items."""

from __future__ import annotations

import dis
import gc
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from time import monotonic
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .frames import attributes, is_a, is_user_file, local_variables

FEW = 32  # a container with no more items than this is looked into, item by item
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ATOMS = (str, bytes, int, float, bool, type(None))
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, CodeType, FrameType)
# A count and not a time, which a busy machine or one garbage collection would use up.
MOST_NEARBY = 5000


class Found(NamedTuple):
    name: str
    value: Any
    owner: str = ""  # the class that has it as an attribute
    files: tuple[str, ...] = ()
    copies: float = 1  # how many like it this one stands for


def base_of(value: Any) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(value), base)), None)


def is_array(value: Any) -> bool:
    return is_a(value, "numpy", "ndarray")


def is_tensor(value: Any) -> bool:
    kind = type(value)
    return (kind.__module__, kind.__name__) in (("torch", "Tensor"), ("torch.nn.parameter", "Parameter"))


def _object_array(value: Any) -> Any:
    if is_array(value):
        plain = sys.modules["numpy"].asarray(value)
        return plain if plain.dtype.hasobject else None
    return None


def length(value: Any) -> int:
    """How many Python objects a collection holds; 0 for anything else."""
    if (base := base_of(value)) is not None:
        return int(base.__len__(value))
    array = _object_array(value)
    return 0 if array is None else int(array.size)


def pick(value: Any, count: int) -> list[Any]:
    """Items spread evenly over a collection. A dict gives its values, and then their keys."""
    total, base = length(value), base_of(value)
    count = min(count, total)
    places = [(2 * k + 1) * total // (2 * count) for k in range(count)]
    if base is None:
        flat = _object_array(value).flat
        return [flat[place] for place in places]
    if base in (list, tuple, deque):
        return [base.__getitem__(value, place) for place in places]
    reach = min(total, 10_000)  # These can only be walked, and walking writes to every item passed.
    step = max(1, reach // max(count, 1))
    if base is not dict:
        return list(islice(base.__iter__(value), 0, reach, step))[:count]
    ends = [iter(dict.items(value)), reversed(dict.items(value))][: 1 + (total > reach)]
    pairs = [pair for end in ends for pair in islice(end, 0, reach, step * len(ends))][:count]
    return [item for _, item in pairs] + [key for key, _ in pairs]


def parts(value: Any, count: int) -> Iterator[tuple[Any, float]]:
    """A sample of the objects that make up a collection, each with how many it stands for."""
    seen = {id(value)}
    weight = length(value) / max(1, min(count, length(value)))
    pending = [(item, weight, 0) for item in pick(value, count)]
    budget = 6000
    repeated: set[int] = set()
    found: list[tuple[Any, float]] = []
    while pending and (budget := budget - 1):
        item, weight, depth = pending.pop()
        if id(item) in seen:
            repeated.add(id(item))
            continue
        if issubclass(type(item), _CODE):
            continue
        seen.add(id(item))
        found.append((item, weight))
        if depth < 5 and type(item) not in _ATOMS and not is_tensor(item):
            if size := length(item):
                taken = size if size <= 12 else 4
                pending += [(inner, weight * size / taken, depth + 1) for inner in pick(item, taken)]
            elif not is_array(item):
                pending += [(inner, weight, depth + 1) for inner in gc.get_referents(item)[:FEW]]
    for item, weight in found:
        # An object with this many references is shared by many items, as a label or a key is.
        if id(item) not in repeated and sys.getrefcount(item) < 20:
            yield item, weight


def own_size(value: Any) -> int:
    """sys.getsizeof, but never through a __sizeof__ of the job's."""
    base = base_of(value) or next((atom for atom in _ATOMS if issubclass(type(value), atom)), object)
    return int(base.__sizeof__(value)) + (32 if base is object else 16 if gc.is_tracked(value) else 0)


def user_functions(kind: type) -> list[FunctionType]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return [m for m in members if type(m) is FunctionType and is_user_file(m.__code__.co_filename)]


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """Not co_names, which would take `self.records` for a use of a global called `records`."""
    inner = (_global_names(constant) for constant in code.co_consts if type(constant) is CodeType)
    own = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return tuple(dict.fromkeys(chain(own, *inner)))


def _used_by(function: FunctionType) -> Iterator[Found]:
    code = function.__code__
    for name in _global_names(code):
        if name in function.__globals__:
            yield Found(name, function.__globals__[name], files=(code.co_filename,))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        for value in gc.get_referents(cell):
            yield Found(name, value, files=(code.co_filename,))
    names = code.co_varnames[: code.co_argcount]
    for name, value in zip(reversed(names), reversed(function.__defaults__ or ()), strict=False):
        yield Found(name, value, files=(code.co_filename,))


def _columns(found: Found) -> Iterator[Found]:
    pandas, table = sys.modules["pandas"], found.value
    if type(vars(type(table)).get("_mgr")) is property:
        return  # share-data stands in for this table, and looking inside would unpack it.
    if isinstance(table, pandas.DataFrame):
        named = [(f"[{label!r}]", column) for label, column in islice(pandas.DataFrame.items(table), 200)]
    else:
        named = [("", table)]
    if not isinstance(table.index, (pandas.RangeIndex, pandas.MultiIndex)):
        named.append((".index", table.index))
    for suffix, column in named:
        yield found._replace(name=found.name + suffix, value=getattr(column.array, "_ndarray", None))


def inside(found: Found) -> Iterator[Found]:
    name, value, _, files, copies = found
    kind, size = type(value), length(value)
    if kind is FunctionType:
        if is_user_file(value.__code__.co_filename):
            yield from _used_by(value)
    elif kind is MethodType:
        yield found._replace(value=value.__self__)
    elif kind is ModuleType:
        if is_user_file(file := vars(value).get("__file__") or ""):
            public = [(key, item) for key, item in list(vars(value).items()) if not key.startswith("__")]
            yield from (Found(f"{name}.{key}", item, files=(file,)) for key, item in public)
    elif any(base.__module__.startswith("pandas") and base.__name__ == "NDFrame" for base in kind.__mro__):
        yield from _columns(found)
    elif base_of(value) is dict and size <= FEW:
        for key, item in list(dict.items(value)):
            label = repr(key) if type(key) in (str, int) and len(repr(key)) < 30 else "..."
            yield found._replace(name=f"{name}[{label}]", value=item)
    elif base_of(value) in (list, tuple) and (size <= FEW or is_dataset(pick(value, 1)[0])):
        items = pick(value, FEW)
        for item in items:
            yield found._replace(name=f"{name}[...]", value=item, copies=copies * size / len(items))
    elif not issubclass(kind, _CODE) and not is_tensor(value) and not is_array(value):
        functions = user_functions(kind)
        files = tuple(dict.fromkeys([*(f.__code__.co_filename for f in functions), *files]))
        shared = {k: v for k, v in vars(kind).items() if functions and not k.startswith("__")}
        for key, item in {**shared, **attributes(value)}.items():
            path = name if key == "_modules" else f"{name}.{key}"
            yield Found(path, item, kind.__name__, files, copies)
        yield from (Found(name, function) for function in functions)


def is_dataset(value: Any) -> bool:
    return is_a(value, "torch.utils.data.dataset", "Dataset")


def explore(roots: Iterable[Found], seconds: float) -> Iterator[Found]:
    """Everything within reach of the roots, nearest first, each object once and by its shortest name."""
    deadline = monotonic() + seconds
    pending = deque((root, 0) for root in roots)
    seen: dict[int, Any] = {}  # Holds each object, so that a temporary's id is not used again.
    while pending and monotonic() < deadline:
        found, depth = pending.popleft()
        if type(found.value) in _ATOMS or id(found.value) in seen:
            continue
        seen[id(found.value)] = found.value
        yield found
        if depth < 12:
            pending.extend((inner, depth + 1) for inner in inside(found))


def as_variable(found: Found, **facts: Any) -> dict[str, Any]:
    """In the shape of `evidence.events.Variable`."""
    items = pick(found.value, 1) if length(found.value) else []
    return {
        "name": found.name,
        "owner": found.owner,
        "files": found.files,
        "container": type(found.value).__name__,
        "items": round(length(found.value) * found.copies),
        "item_type": type(items[0]).__name__ if items else "",
        **facts,
    }


def nearby(roots: list[Found]) -> list[Found]:
    """Return the objects that the roots lead to, the same ones each time."""
    return list(islice(explore(roots, math.inf), MOST_NEARBY))


def users_variables(frames: Iterable[FrameType]) -> Iterator[Found]:
    for frame in frames:
        if is_user_file(path := frame.f_code.co_filename):
            for name, value in {**frame.f_globals, **local_variables(frame)}.items():
                if not name.startswith("__"):
                    yield Found(name, value, files=(path,))
