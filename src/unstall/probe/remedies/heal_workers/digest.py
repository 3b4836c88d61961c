"""A checksum of a batch, by which one that is made again is compared with the one first delivered."""

from __future__ import annotations

import pickle
import sys
import zlib
from types import BuiltinFunctionType, FunctionType
from typing import Any

from ...introspect.frames import is_user_file, unobserved

# A view, as from `expand`, is read by copying it, which must not cost more memory than this or its storage.
MOST_EXPANDED_BYTES = 64 << 20
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")


def _pickling_runs_job_code(kind: type) -> bool:
    """Such code may count or draw random numbers, so one more pickling would change the job's data."""
    listing = ("items",) if issubclass(kind, dict) else ("__iter__",) if issubclass(kind, list) else ()
    methods = (vars(base).get(name) for base in kind.__mro__ for name in (*_PICKLING, *listing))
    return any(type(each) is FunctionType and is_user_file(each.__code__.co_filename) for each in methods)


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if type(data) is pickle.PickleBuffer else data, self.value)


class _ByValue(pickle.Pickler):
    def __init__(self, checksum: _Checksum) -> None:
        super().__init__(checksum, protocol=5)
        self.fast = (
            True  # Equal strings and lists then count as the same, whether or not they are one object.
        )
        self._harmless: set[type] = set()
        self._met: dict[int, tuple[int, Any]] = {}

    def _once(self, value: Any) -> Any:
        """An object that was met before stands for itself by a number, since it may be part of a cycle."""
        if id(value) in self._met and not issubclass(type(value), (type, FunctionType, BuiltinFunctionType)):
            return int, (self._met[id(value)][0],)
        self._met.setdefault(id(value), (len(self._met), value))
        return NotImplemented

    def reducer_override(self, value: Any) -> Any:
        """torch's own pickle of a tensor holds its address, and all the storage of which it is a view."""
        torch = sys.modules["torch"]
        if not issubclass(type(value), torch.Tensor):
            if type(value) not in self._harmless and _pickling_runs_job_code(type(value)):
                raise ValueError("this object cannot be read without running the job's code")
            self._harmless.add(type(value))
            return self._once(value)
        most_bytes = max(MOST_EXPANDED_BYTES, value.untyped_storage().nbytes())
        if value.is_quantized or value.numel() * value.element_size() > most_bytes:
            raise ValueError("this tensor's values cannot be read as they are")
        flat = value.detach().as_subclass(torch.Tensor).reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        return tuple, ((str(value.dtype), *value.shape, zlib.crc32(flat.view(torch.uint8).numpy())),)


def digest(batch: Any) -> int | None:
    """Return None for an error, and for a batch that cannot be read, such as one on a GPU."""
    if type(batch) is sys.modules["torch"]._utils.ExceptionWrapper:
        return None
    checksum = _Checksum()
    try:
        with unobserved():
            _ByValue(checksum).dump(batch)
    except Exception:
        return None
    return checksum.value
