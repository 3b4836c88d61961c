"""Lists the collections of Python objects that a loader's workers, or other forked children, will inherit."""

from __future__ import annotations

import sys
from bisect import bisect
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from .. import channel, wire
from .frames import walk
from .objects import (
    FEW,
    Found,
    as_variable,
    explore,
    is_dataset,
    is_tensor,
    length,
    own_size,
    parts,
    pick,
    users_variables,
)

PAGE_BYTES = 4096
TENSOR_BYTES = 400  # torch's own counted objects behind each tensor
SMALLEST_BYTES = 4 << 20
ADDRESSES = 96
MORE_OBJECTS = 1.05  # A job that forks again and again is looked at anew only when it has this many more.
_objects_at_fork = 50_000  # Python starts with about this many.


def report(number: int, dataset: Any, collate_fn: Any) -> None:
    _report(number, [Found("dataset", dataset), Found("collate_fn", collate_fn)], seconds=0.25)


def report_at_fork() -> None:
    """Afterwards it would be too late: looking at an object would copy the very page that is watched."""
    global _objects_at_fork
    objects = sys.getallocatedblocks()
    if objects > MORE_OBJECTS * _objects_at_fork:
        _objects_at_fork = objects
        _report(0, users_variables(reversed(walk(sys._getframe()))), seconds=0.1)


def _report(number: int, roots: Iterable[Found], seconds: float) -> None:
    variables: dict[str, dict[str, Any]] = {}
    weighed: dict[str, list[tuple[int, float]]] = {}
    for found in explore(roots, seconds):
        size = length(found.value)
        if size <= FEW or is_dataset(pick(found.value, 1)[0]):
            continue
        # Reading an object writes to its header, so of a large one only a page is copied.
        sizes = [
            (
                id(part),
                found.copies * weight * min(own_size(part) + TENSOR_BYTES * is_tensor(part), PAGE_BYTES),
            )
            for part, weight in parts(found.value, 64 if size * found.copies > 2000 else 16)
        ]
        known = {address for address, _ in weighed.get(found.name, ())}
        if sizes and known.issuperset(address for address, _ in sizes):
            continue  # Another list of the same objects, as fastai keeps for inputs and for labels.
        variable = as_variable(found)
        if found.name in variables:  # The same attribute of another dataset in a list of them.
            variable["items"] += variables[found.name]["items"]
        variables[found.name] = variable
        weighed.setdefault(found.name, []).extend(sizes)
    large = []
    for name, sizes in weighed.items():
        running = list(accumulate(size for _, size in sizes))
        if running and running[-1] >= SMALLEST_BYTES:
            places = (bisect(running, (k + 0.5) * running[-1] / ADDRESSES) for k in range(ADDRESSES))
            addresses = [sizes[place][0] for place in places]
            large.append({**variables[name], "size_bytes": round(running[-1]), "addresses": addresses})
    if large:
        large.sort(key=lambda variable: -variable["size_bytes"])
        channel.emit(wire.Holdings, loader=number, variables=wire.nested(large[:8]))
