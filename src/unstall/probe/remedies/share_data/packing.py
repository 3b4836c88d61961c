"""Decides which of a dataset's containers are worth packing and safe to pack, and packs them."""

from __future__ import annotations

from time import monotonic
from typing import Any, NamedTuple

from ... import channel, wire
from ...introspect.objects import Found, as_variable, pick
from .. import names, worker_hooks
from ..packed.key_index import index_distinct_keys
from ..packed.store import pack
from ..scope import stand_down
from . import cost, proxies, reachability
from .change_check import Survey, kept_rows, rows_of
from .copyable_types import ATOMS, PATHS
from .reachability import Group, Reach
from .view import Packed

WORTH_BYTES = 64 << 20  # in all the workers together
SMALLEST_BYTES = 2 << 20  # of one variable
GRACE_S, SHARE_OF_TIME = 5, 1 / 5  # for looking again, each time that workers start
REMEMBERED = 16
LARGEST_PACKED_SHARE = 0.6  # of what the workers would copy


class Share(NamedTuple):
    container: Any
    packed: Packed
    start: int
    name: str
    is_new: bool  # It has been packed for this start of workers, and was not before.
    column: tuple[Any, Any] | None


class _Refused(Exception):
    """Why a variable stays as it is."""


_packed: dict[tuple[int, int], tuple[bytes, Packed]] = {}
_began_t, _spent_s = monotonic(), 0.0


def _pack(members: list[Any], survey: Survey, kept: bytes) -> Packed:
    rows, originals = rows_of(members), list(survey.originals.values())
    if kept:
        rows = (None if is_kept else row for row, is_kept in zip(rows, kept, strict=True))
    try:
        store = pack(rows, originals)
    except TypeError as error:
        raise _Refused(f"unstall {error}") from None
    first = members[0]
    keys = index_distinct_keys(pack(first, originals), first) if isinstance(first, dict) else None
    return Packed(store, survey.is_mutable, kept, keys)


def _packed_for(address: int, members: list[Any], survey: Survey, reach: Reach) -> tuple[Packed, bool]:
    """The packed copy, and whether it is the first of these containers."""
    if survey.is_mutable and not reach.is_complete:
        raise _Refused("the dataset has too many objects to check that nothing else refers to its records")
    if not reach.read_directly.isdisjoint(map(id, members)):
        raise _Refused("the dataset keeps an iterator, view or bound method of it, which would miss a copy")
    if not survey.has_plain_keys or (survey.is_mutable and type(members[0]) is tuple):
        raise _Refused("it has keys or items that a copy could not stand in for")
    rows = sum(map(len, members))
    kept = kept_rows(members, survey, reach.marks, most=rows // 2)
    if kept is None:
        raise _Refused("its records share parts or hold NaNs, and copies of those would not act the same")
    key, digest = (address, len(members)), survey.digest + kept
    known = _packed.pop(key, None)
    _packed[key] = known if known and known[0] == digest else (digest, _pack(members, survey, bytes(kept)))
    for old in list(_packed)[: -max(REMEMBERED, 2 * len(reach.groups))]:
        del _packed[old]
    return _packed[key][1], known is None


def _sizes(group: Group) -> tuple[float, float]:
    sample = pick(group.members, 8)
    scale = group.rows / sum(map(len, sample))
    return scale * sum(map(reachability.copied_bytes, sample)), scale * sum(
        map(reachability.packed_bytes, sample)
    )


def _batches(group: Group) -> list[list[Any]]:
    return [[each] for each in group.members] if isinstance(group.members[0], dict) else [group.members]


def _address(group: Group, member: Any) -> int:
    """Return what a container is known by from one start to the next. A column is a new view each time."""
    return int(member.ctypes.data) if group.column else id(member)


def _is_flat(group: Group) -> bool:
    return (ATOMS | PATHS).issuperset(map(type, rows_of(group.members)))


def _objection(group: Group, reach: Reach, workers: int, budget: cost.Budget) -> str:
    """Return why a group is not to be packed, as far as that can be told without reading all of it."""
    first, (copied, packed_bytes) = group.members[0], _sizes(group)
    kind = type(group.column[0] if group.column else first)
    if place := reach.uses.type_test(kind, is_an_item=group.found.name.endswith("]")):
        return f"the code at {place} may insist on an exact {kind.__name__}, which a stand-in is not"
    if packed_bytes > LARGEST_PACKED_SHARE * copied * workers:
        return "its items are large, so a packed copy would take as much as the workers copy"
    if any(address == _address(group, first) for address, _ in _packed):
        return ""
    return budget.objection(group, copied * workers)


def _share_group(
    group: Group, surveys: list[Survey], survey_s: float, reach: Reach, workers: int
) -> tuple[list[Share], bool]:
    """Also returns whether it was packed for the first time."""
    copied, _ = _sizes(group)
    began, is_first, size, shares = monotonic(), False, 0, []
    for members, survey in zip(_batches(group), surveys, strict=True):
        packed, is_first = _packed_for(_address(group, members[0]), members, survey, reach)
        packed = packed._replace(name=group.found.name)
        stores = [packed.rows, *([packed.keys.keys, packed.keys._shared] if packed.keys else [])]
        size, start = size + sum(len(store.segment.data) for store in stores if store), 0
        for member in members:
            shares.append(Share(member, packed, start, group.found.name, is_first, group.column))
            start += len(member)
    if is_first:
        variable = as_variable(group.found, items=group.rows, size_bytes=round(copied))
        seconds = survey_s + monotonic() - began
        channel.emit(
            wire.DataShared,
            variable=wire.nested(variable),
            packed_bytes=size,
            workers=workers,
            seconds=seconds,
        )
    return shares, is_first


def _leave(found: Found, why: str, advice: str = "") -> None:
    copied = f" ({reachability.copied_bytes(found.value) * found.copies / 1e6:,.0f} MB)"
    kind = "SharedDict" if isinstance(found.value, dict) else "SharedList"
    advice = advice or f"If nothing changes it or its items, pack it by hand with unstall.{kind}."
    stand_down(names.SHARE_DATA, f"Each worker still copies {found.name}{copied}: {why}.", advice)


def _obstacle(method: str) -> str:
    if python := proxies.untested_python():
        return f"share-data has not been tested on {python}"
    if not worker_hooks.will_have_probe(method):
        return "unstall's files have been removed, so the workers run without it"
    if _spent_s > GRACE_S + SHARE_OF_TIME * (monotonic() - _began_t):
        return "workers start so often that checking it for changes each time costs too much"
    return ""


def roots_of(arguments: worker_hooks.Arguments) -> list[Found]:
    return [Found(name, arguments[name]) for name in ("dataset", "collate_fn", "init_fn")]


def worth_a_look(arguments: worker_hooks.Arguments) -> dict[str, tuple[Found, float]]:
    """Return the large collections by name, if the workers would copy enough of them to matter."""
    large = reachability.large_collections(roots_of(arguments))
    copied = sum(size for _, size in large.values()) * arguments["num_workers"]
    return large if copied >= WORTH_BYTES else {}


def _surveyed(group: Group, reach: Reach) -> tuple[Group, list[Survey], float]:
    began = monotonic()
    return group, [Survey(members, reach.marks) for members in _batches(group)], monotonic() - began


def shares_for(
    arguments: worker_hooks.Arguments, method: str, large: dict[str, tuple[Found, float]]
) -> list[Share]:
    global _spent_s
    count, began = arguments["num_workers"], monotonic()
    roots = roots_of(arguments)
    largest, _ = max(large.values(), key=lambda pair: pair[1])
    if obstacle := _obstacle(method):
        _leave(largest, obstacle)
        return []
    reach, is_first = Reach(roots, method == "fork"), False
    if reach.uses_heapq:
        _leave(largest, "the dataset uses heapq, which changes a list in a way that cannot be followed")
        return []
    if reach.identity_test:
        why = f"its code {reach.identity_test}, and a packed item is a new object at each read"
        _leave(
            largest, why, "Compare items with == and tell them apart by their index, and it can be packed."
        )
        return []
    budget, refusals, wanted = cost.Budget(monotonic() - _began_t), {}, set()
    for group in sorted(reach.groups, key=lambda each: -_sizes(each)[0]):
        if _sizes(group)[0] >= SMALLEST_BYTES:
            if objection := _objection(group, reach, count, budget):
                refusals[group.found.name] = objection
            else:
                wanted.add(id(group))
    # All are surveyed before any is packed: a record in one may turn up again in another.
    surveyed = [
        _surveyed(group, reach)
        for group in reach.groups
        if id(group) in wanted or (wanted and not _is_flat(group))
    ]
    shares, shared = [], []
    for group, surveys, survey_s in surveyed:
        try:
            if id(group) in wanted:
                more, is_new = _share_group(group, surveys, survey_s, reach, count)
                shares += more
                is_first |= is_new
                shared.append(group.found.name)
        except _Refused as refusal:
            refusals[group.found.name] = str(refusal)
    for name, (found, size) in large.items():
        if size * count >= WORTH_BYTES and not any(each.startswith(name) for each in shared):
            holding = f"{type(found.value).__name__} of {type(pick(found.value, 1)[0]).__name__} objects"
            _leave(found, refusals.get(name, f"nothing could stand in exactly for this {holding}"))
    _spent_s += 0 if is_first else monotonic() - began
    return shares


def forget() -> None:
    _packed.clear()
