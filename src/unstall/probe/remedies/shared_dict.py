"""A read-only dict that worker processes read without copying it."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import chain
from typing import Any, TypeVar

from .packed import preview, refuse_writes
from .packed.key_index import KeyIndex, index_keys
from .packed.store import Packer, Store, pack

K = TypeVar("K")
V = TypeVar("V")


class SharedDict(Mapping[K, V]):
    """A read-only dict of picklable keys and values, packed into memory that all workers share.

    It takes what `dict` takes and keeps the same order. Every read builds a new object with the
    original type and value, so changing a value that was read does not change the dict.
    """

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = (), /, **named: V) -> None:
        key_packer, value_packer = Packer(), Packer()
        for key, value in chain(_pairs(items), named.items()):
            key_packer.add(key)
            value_packer.add(value)
        keys, values = key_packer.finish(), value_packer.finish()
        index, last_rows = index_keys(keys)
        if last_rows is not None:
            # As in dict, a repeated key keeps its first place and type, and its last value.
            index, _ = index_keys(pack(keys.read(row) for row in keys.rows if last_rows[row] >= 0))
            values = pack(values.read(row) for row in last_rows if row >= 0)
        self._index: KeyIndex = index
        self._values: Store = values

    def __getitem__(self, key: K) -> V:
        row = self._index.find(key)
        if row is None:
            raise KeyError(key)
        value: V = self._values.read(row)
        return value

    def __contains__(self, key: object) -> bool:
        return self._index.find(key) is not None

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[K]:
        return iter(self._index.keys)

    def __reversed__(self) -> Iterator[K]:
        return _backwards(self._index.keys)

    def keys(self) -> KeysView[K]:
        return _Keys(self)

    def values(self) -> ValuesView[V]:
        return _Values(self)

    def items(self) -> ItemsView[K, V]:
        return _Items(self)

    def copy(self) -> dict[K, V]:
        """An ordinary dict of the items, which can be changed."""
        return dict(self.items())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        if isinstance(other, SharedDict) and other._values is self._values:
            return True
        # `in` comes first, since a defaultdict would grow.
        return len(self) == len(other) and all(k in other and v == other[k] for k, v in self.items())

    def __or__(self, other: Mapping[K, V]) -> SharedDict[K, V]:
        if not isinstance(other, Mapping):
            return NotImplemented
        return SharedDict(chain(self.items(), other.items()))

    def __ror__(self, other: dict[K, V]) -> dict[K, V]:
        return other | self.copy() if isinstance(other, dict) else NotImplemented

    def __repr__(self) -> str:
        entries = (f"{key!r}: {value!r}" for key, value in self.items())
        return f"{type(self).__name__}({{{preview(entries, len(self))}}})"

    __setitem__ = __delitem__ = __ior__ = refuse_writes("dict")
    update = setdefault = pop = popitem = clear = refuse_writes("dict")


def _pairs(items: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(items, Mapping):
        return items.items()
    if hasattr(items, "keys"):
        return ((key, items[key]) for key in items.keys())  # noqa: SIM118 - a Series iterates over values
    pairs: Iterable[tuple[Any, Any]] = items
    return pairs


def _backwards(store: Store) -> Iterator[Any]:
    return map(store.read, reversed(store.rows))


# The stock views look every key up again, which is slow, and fails for a NaN.
class _Keys(KeysView[K]):
    _mapping: SharedDict[K, Any]

    def __reversed__(self) -> Iterator[K]:
        return reversed(self._mapping)


class _Values(ValuesView[V]):
    _mapping: SharedDict[Any, V]

    def __iter__(self) -> Iterator[V]:
        return iter(self._mapping._values)

    def __reversed__(self) -> Iterator[V]:
        return _backwards(self._mapping._values)

    def __contains__(self, value: object) -> bool:
        return any(held is value or held == value for held in self)


class _Items(ItemsView[K, V]):
    _mapping: SharedDict[K, V]

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return zip(self._mapping, self._mapping._values, strict=True)

    def __reversed__(self) -> Iterator[tuple[K, V]]:
        return zip(reversed(self._mapping), _backwards(self._mapping._values), strict=True)
