"""What a dataset holds that would behave differently in other workers than the job asked for."""

from __future__ import annotations

import io
import math
import sys
import zlib
from itertools import islice
from typing import Any

from ..introspect.frames import attributes, is_a
from ..introspect.objects import FEW, Found, explore, inside, is_array, is_tensor, length, nearby, pick
from .heal_workers.generator_search import find_generators

# This runs before every epoch, so anything larger is judged by an even sample.
MOST_ITEMS, MOST_NUMBERS = 10_000, 1_000_000
# A glance is taken whenever workers start under plain `--fix`, so it must cost far less than starting them.
GLANCE_OBJECTS, GLANCE_ITEMS, GLANCE_NUMBERS = 50, 16, 1000
_PLAIN = (int, float, bool, str, bytes, type(None))


def _roots(loader: Any) -> list[Found]:
    return [Found("dataset", loader.dataset), Found("collate_fn", loader.collate_fn)]


def _reached(loader: Any) -> list[Found]:
    return nearby(_roots(loader))


def _has_a_position(value: Any) -> bool:
    kind = type(value)
    if kind in (io.BufferedReader, io.BufferedRandom, io.TextIOWrapper, io.FileIO):
        return not value.closed and value.readable()
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def open_reader(loader: Any) -> str:
    """Return the name of an open file or an iterator that the dataset holds, or ""."""
    return next((found.name for found in _reached(loader) if _has_a_position(found.value)), "")


def has_own_generator(loader: Any) -> bool:
    """Whether it holds a random generator other than the global ones, which torch seeds in each worker."""
    seeded = [vars(sys.modules["random"])["_inst"], sys.modules["torch"].default_generator]
    if numpy := sys.modules.get("numpy.random"):
        seeded.append(numpy.mtrand._rand)
    found = find_generators({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
    return bool(set(map(id, found.values())) - set(map(id, seeded)))


def _numbers(value: Any, most: int = MOST_NUMBERS) -> object:
    if is_tensor(value):
        return id(value), 0 if value.is_inference() else value._version
    if is_a(value, "numpy", "memmap"):  # Workers see its changes, and reading it would go to the disk.
        return id(value)
    array = sys.modules["numpy"].asarray(value)
    return array.shape, zlib.crc32(array.flat[:: 1 + array.size // most].tobytes())


def _summary(value: Any, depth: int) -> object:
    if type(value) in _PLAIN:
        return repr(value) if type(value) in (int, float) else value  # -1 hashes as -2, and NaN by address.
    if is_tensor(value) or (is_array(value) and not length(value)):
        return _numbers(value) if is_tensor(value) else id(value)
    if not depth:
        return id(value)
    items = pick(value, FEW) if length(value) else attributes(value).values()
    return length(value), tuple(_summary(item, depth - 1) for item in items)


def fingerprint(loader: Any, *, is_glance: bool = False) -> int:
    """Return a number that changes when the job changes its dataset's settings, records or arrays."""
    parts: list[object] = [loader.num_workers]
    most_items, most_numbers = (GLANCE_ITEMS, GLANCE_NUMBERS) if is_glance else (MOST_ITEMS, MOST_NUMBERS)
    reached = islice(explore(_roots(loader), math.inf), GLANCE_OBJECTS) if is_glance else _reached(loader)
    for found in reached:
        value = found.value
        if is_tensor(value) or (is_array(value) and not length(value)):
            parts.append(_numbers(value, most_numbers))
        elif length(value):
            parts += [length(value), *(_summary(item, 1) for item in pick(value, most_items))]
        else:
            parts += [_summary(each.value, 0) for each in inside(found) if type(each.value) in _PLAIN]
    return hash(tuple(parts))
