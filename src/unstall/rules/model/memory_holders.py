"""Works out which variables account for a rise in memory, by comparing the probe's looks at them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ...evidence.events import Keepers, Variable
from ...evidence.run import Evidence
from .memory_series import Point

# Sizes are estimated from samples, and malloc's free space grows along with what is kept. So holders are
# named once they come to this share of the growth that is in use, and to this share of all growth.
ENOUGH_OF_USED, ENOUGH_OF_ALL = 0.45, 0.2
MINOR = 0.15  # of the largest holder's growth. A holder that grew less is not worth the reader's time.
INNER = 0.7  # If its parts account for this much of a variable's growth, they are named and it is not.
SAME_COUNT = 0.05  # Sampling moves the estimate of a count by about this much.
SMALL_OBJECT_BYTES = 64  # the usual size of one in Python's own allocator


class Look(NamedTuple):
    level: float  # the process's memory at the time
    found: Keepers


class Split(NamedTuple):
    """What some growth in RAM consists of, each as a share of it."""

    free: float = 0  # gaps in malloc's heap
    native: float = 0  # from malloc, which tensors and arrays use too
    python: float = 0  # small objects
    reserved: float = 0  # first writes to memory that was allocated earlier


class Holder(NamedTuple):
    variable: Variable
    share: float  # of the process's growth, over the looks that saw it
    look: Keepers  # the last of those

    @property
    def is_graph(self) -> bool:
        """Old versions of torch and of unstall did not weigh graphs."""
        held = self.variable
        return held.has_graph and not 0 < held.graph_bytes < held.size_bytes / 2

    @property
    def is_unweighed(self) -> bool:
        return self.variable.has_graph and not self.variable.graph_bytes


class Account(NamedTuple):
    holders: list[Holder]  # the largest first. Empty unless together they account for the growth.
    leads: list[Holder]  # These gained items meanwhile, but were not shown to account for it.
    split: Split | None


def names_of(holders: Sequence[Holder | None]) -> tuple[str, ...]:
    """What only cycles or compiled code keep has no name."""
    return tuple(each.variable.name for each in holders if each and not each.variable.kept_by)


def looks_at_ram(evidence: Evidence, pid: int, points: list[Point]) -> list[Look]:
    def level(found: Keepers) -> float:
        if found.heap:
            return found.heap.anon_bytes + found.heap.shared_bytes
        near = points[min(len(points) - 1, bisect_left([point.t for point in points], found.t))]
        return near.held + near.shared

    return [
        Look(level(each), each) for each in evidence.of(Keepers) if each.pid == pid and (each.heap or points)
    ]


def looks_at_gpu(evidence: Evidence, pid: int, points: list[Point]) -> list[Look]:
    looks = [
        Look(each.gpu_bytes, each) for each in evidence.of(Keepers) if each.pid == pid and each.gpu_bytes
    ]
    return looks or [look for look in looks_at_ram(evidence, pid, points) if not look.found.heap]


def bytes_of(variable: Variable, on_gpu: bool) -> int:
    if not variable.chain:  # Old recordings do not say where it was.
        return variable.size_bytes
    return variable.gpu_bytes if on_gpu else variable.size_bytes - variable.gpu_bytes


def _second_half(levels: Sequence[float]) -> int:
    """Return where the second half of the growth began. What filled early and then stopped is left out."""
    middle = (min(levels) + levels[-1]) / 2
    return max((n for n, level in enumerate(levels[:-1]) if level <= middle), default=0)


def _seen_in(look: Look, variable: Variable) -> Variable | None:
    """Its shortest name depends on which functions are running, so its address is tried too."""
    alike = [each for each in look.found.variables if each.container == variable.container]
    named = (each for each in alike if each.name == variable.name)
    moved = (each for each in alike if each.addresses and each.addresses == variable.addresses)
    # A link that led on to only one other was left out, and that one stands for it.
    inner = (
        each for each in look.found.variables if each.name == variable.name and is_inside(each, variable)
    )
    return next(chain(named, moved, inner), None)


def _growth_by_items(seen: list[tuple[Look, Variable]], on_gpu: bool) -> Holder | None:
    """A search that ran out of time has counted a variable's items, and gives the least that each takes."""
    if len(seen) < 2 or seen[-1][1].items <= seen[0][1].items or seen[-1][0].level <= seen[0][0].level:
        return None
    look, best = max(seen, key=lambda pair: bytes_of(pair[1], on_gpu))
    grown = bytes_of(best, on_gpu) / best.items * (seen[-1][1].items - seen[0][1].items)
    return Holder(best, grown / (seen[-1][0].level - seen[0][0].level), look.found)


def _growth_of(variable: Variable, looks: list[Look], on_gpu: bool, may_be_new: bool) -> Holder | None:
    seen = [(look, _seen_in(look, variable)) for look in looks]
    if may_be_new:
        empty = Variable(variable.name, copies=variable.copies)
        seen = [(look, then or empty) for look, then in seen]
    history = [(look, then) for look, then in seen if then and not then.is_partial]
    counted = [(look, then) for look, then in seen if then and then.items]
    if variable.is_partial and (holder := _growth_by_items(counted, on_gpu)):
        return holder
    if len(history) < 2:
        return None
    (first, before), (last, after) = history[_second_half([look.level for look, _ in history])], history[-1]
    grown, in_all = bytes_of(after, on_gpu) - bytes_of(before, on_gpu), last.level - first.level
    is_one_of_many = after.copies > (1 + SAME_COUNT) * before.copies  # Then what holds them is the holder.
    if is_one_of_many or in_all <= 0 or (grown <= 0 and after.items <= before.items):
        return None
    return Holder(variable if variable.is_partial else after, max(0, grown / in_all), last.found)


def is_inside(inner: Variable, outer: Variable) -> bool:
    return len(inner.chain) > len(outer.chain) > 0 and inner.chain[: len(outer.chain)] == outer.chain


def _outermost(holders: list[Holder]) -> list[Holder]:
    return [each for each in holders if not any(is_inside(each.variable, o.variable) for o in holders)]


def _most_exact(holders: list[Holder]) -> list[Holder]:
    def inner_share(outer: Holder) -> float:
        inner = [each for each in holders if is_inside(each.variable, outer.variable)]
        return sum(each.share for each in _outermost(inner))

    exact = _outermost([each for each in holders if inner_share(each) <= INNER * each.share])
    return sorted(exact, key=lambda each: -each.share)


def _split(looks: list[Look]) -> Split | None:
    first, last = looks[_second_half([look.level for look in looks])], looks[-1]
    before, after, grown = first.found.heap, last.found.heap, last.level - first.level
    if not before or not after or grown <= 0:
        return None

    def share(name: str, each: int = 1) -> float:
        return float(min(1, max(0, (getattr(after, name) - getattr(before, name)) * each / grown)))

    native, python = share("malloc_used_bytes"), share("python_objects", SMALL_OBJECT_BYTES)
    free = min(share("malloc_free_bytes"), max(0, 1 - native - python))
    return Split(
        free, native, python, max(0, 1 - max(share("mapped_bytes"), native + python) - share("shared_bytes"))
    )


def account(looks: list[Look], grown: float, on_gpu: bool = False, may_be_new: bool = False) -> Account:
    """Explain a rise of `grown` bytes that lasted until the last of these looks."""
    if len(looks) < 2:
        return Account([], [], None)
    split = None if on_gpu else _split(looks)
    needed = max(ENOUGH_OF_ALL, ENOUGH_OF_USED * (1 - split.free if split else 1))
    found = (_growth_of(each, looks, on_gpu, may_be_new) for each in looks[-1].found.variables)
    growing = _most_exact(list(filter(None, found)))
    named = [each for each in growing if not each.variable.kept_by]
    # What a sample of a variable passed over also seems to have no owner, so these come last.
    ownerless = sorted(
        (each for each in growing if each.variable.kept_by), key=lambda e: e.variable.kept_by != "cycles"
    )
    for candidates in (named, *([each] for each in ownerless)):
        major = [each for each in candidates if each.share >= MINOR * candidates[0].share]
        is_large = sum(bytes_of(each.variable, on_gpu) for each in major) >= ENOUGH_OF_ALL * grown
        if sum(each.share for each in major) >= needed and (is_large or major[0].variable.is_partial):
            return Account(major, [], split)
    unweighed = [each for each in named if each.is_unweighed]
    unweighed.sort(key=lambda each: (not each.variable.sites, -each.variable.items))
    return Account(unweighed[:1], named, split)


def still_to_fill(holder: Holder, on_gpu: bool) -> float | None:
    """Return how much more a bounded buffer or cache will take, or None if it has no bound."""
    held = holder.variable
    if not held.capacity:
        return None
    return bytes_of(held, on_gpu) * max(0, held.capacity / max(1, held.items) - 1)
