"""A read-only list that worker processes read without copying it."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, SupportsIndex, TypeVar, overload

from .packed import preview, refuse_writes
from .packed.store import Store, load, pack

T = TypeVar("T")


# Not a subclass of list: C code would read that as empty.
class SharedList(Sequence[T]):
    """A read-only list of picklable items, packed into memory that all workers share.

    Every read builds a new object with the original type and value, so changing an item that
    was read does not change the list. A slice is a `SharedList` in the same memory.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._attach(items._store if type(items) is SharedList else pack(items))

    def _attach(self, store: Store) -> None:
        self._store: Store = store
        self._read = store.read
        self._direct_rows = len(store) if store.is_whole else 0

    @classmethod
    def _over(cls, store: Store) -> SharedList[Any]:
        shared = cls.__new__(cls)
        shared._attach(store)
        return shared

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> SharedList[Any]:
        """Map a file that `save` wrote, or raise `SharedFileError`.

        A file with pickled items is refused unless `allow_pickle` is set: reading them can run any code.
        """
        return cls._over(load(path, allow_pickle=allow_pickle))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the list to `path`, which is replaced in one step or not at all."""
        self._store.save(path)

    @property
    def nbytes(self) -> int:
        """The size of the packed data. A slice keeps all of its parent's."""
        return len(self._store.segment.data)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> SharedList[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if type(index) is int and 0 <= index < self._direct_rows:
            return self._read(index)
        rows = self._store.rows
        if isinstance(index, slice):
            return SharedList._over(self._store.view(rows[index]))
        try:
            row = rows[index]
        except IndexError:
            raise IndexError(f"SharedList index {index} is out of range for {len(rows):,} items") from None
        except TypeError as error:
            kind = type(index).__name__
            raise TypeError(f"SharedList indices must be integers or slices, not {kind}") from error
        return self._read(row)

    def __len__(self) -> int:
        return len(self._store.rows)

    def __iter__(self) -> Iterator[T]:
        return iter(self._store)

    def __reversed__(self) -> Iterator[T]:
        return iter(self[::-1])

    def index(self, value: Any, start: SupportsIndex = 0, stop: SupportsIndex = sys.maxsize) -> int:
        for position in range(len(self))[start:stop]:
            item = self[position]
            if item is value or item == value:
                return position
        raise ValueError(f"{value!r} is not in the SharedList")

    def copy(self) -> list[T]:
        """An ordinary list of the items, which can be changed."""
        return list(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, SharedList)):
            return NotImplemented
        if isinstance(other, SharedList) and other._store is self._store:
            return True
        return len(self) == len(other) and all(map(operator.eq, self, other))

    # No __radd__: `plain += shared` would call it and rebind `plain`, leaving its aliases unchanged.
    def __add__(self, other: list[T] | SharedList[T]) -> SharedList[T]:
        return SharedList(chain(self, other)) if isinstance(other, (list, SharedList)) else NotImplemented

    def __mul__(self, times: SupportsIndex) -> SharedList[T]:
        return SharedList(chain.from_iterable(repeat(self, operator.index(times))))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{type(self).__name__}([{preview(map(repr, self), len(self))}])"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_read", "_direct_rows")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(self._store)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse_writes("list")
    append = extend = insert = pop = remove = clear = sort = reverse = refuse_writes("list")
