"""Looks at a loader's first few batches: for padding, and for workers that deliver the same ones.

Only plain tensors on the CPU, arrays and built-in values are read, so none of the job's code runs. They are
only sliced and listed: computing on them could start a thread pool that a later fork would trip over.
"""

from __future__ import annotations

import dis
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from .. import channel, wire
from ..introspect.frames import Line, is_a, is_user_file, unobserved
from ..patching import around

PADDING_BATCHES, PADDING_ROWS = 6, 32
SHORTEST_SEQUENCE, LONGEST_SEQUENCE = 16, 1 << 15
MOST_GAPS = 0.2  # Where more of the rest of a row has the padding's value, the row is sparse and not padded.
ROUNDS, MOST_WORKERS = 3, 32  # In a round each worker delivers one batch.
MOST_LEAVES, MOST_VALUES = 256, 4096  # that are read of a batch, and of each tensor or array in it


def _leaves(batch: Any, key: object = None, depth: int = 0) -> Iterator[tuple[object, Any]]:
    """Yield the values in a batch, each with its key if it is in a dict."""
    kind = type(batch)
    if depth < 4 and is_a(batch, "collections", "UserDict"):
        yield from _leaves(vars(batch).get("data"), key, depth + 1)
    elif depth < 4 and issubclass(kind, dict):
        for name, value in dict.items(batch):
            yield from _leaves(value, name if type(name) is str else None, depth + 1)
    elif depth < 4 and issubclass(kind, (list, tuple)):
        for value in (list if issubclass(kind, list) else tuple).__iter__(batch):
            yield from _leaves(value, key, depth + 1)
    else:
        yield key, batch


def _is_readable(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return bool(is_dense and value.is_cpu and not value.is_quantized)


def _thinned(tensor: Any) -> Any:
    """Return a view of values from all over a tensor."""
    while tensor.numel() > MOST_VALUES:
        widest = tensor.shape.index(max(tensor.shape))
        tensor = tensor[(*[slice(None)] * widest, slice(None, None, 2))]
    return tensor


def _some_values(value: Any) -> object:
    """Return values from all over a tensor or an array, a built-in value itself, and None for all else."""
    if _is_readable(value):
        return tuple(value.shape), _thinned(value.detach()).tolist()
    if type(value).__name__ == "ndarray" and is_a(value, "numpy", "ndarray") and not value.dtype.hasobject:
        return value.shape, value.flat[:: 1 + value.size // MOST_VALUES].tobytes()
    return value if type(value) in (str, bytes, int, float, bool) else None


def checksum(batch: Any) -> int:
    """Return 0 for a batch with a part that cannot be read, since that part may be all that differs."""
    total = 1
    for _, value in islice(_leaves(batch), MOST_LEAVES):
        values = _some_values(value)
        if values is None and value is not None:
            return 0
        total = zlib.crc32(ascii(values).encode(), total)
    return total


def sequence_lengths(batch: Any) -> tuple[int, list[int]] | None:
    """Return the length that a batch is padded to and those of its sequences, if it is one of sequences."""
    tensors = [(key, value) for key, value in islice(_leaves(batch), MOST_LEAVES) if _is_readable(value)]
    masks = [value for key, value in tensors if key == "attention_mask" and value.dim() == 2]
    first = next((value for value in (*masks, *(value for _, value in tensors)) if value.dim() > 1), None)
    if first is None or not len(first) or not SHORTEST_SEQUENCE <= first.shape[1] <= LONGEST_SEQUENCE:
        return None
    length = first.shape[1]
    rows = first.detach()[: max(2, min(PADDING_ROWS, 2 * MOST_VALUES // length))]
    if masks:
        return length, [length - row.count(0) for row in rows.tolist()]
    if rows.dim() == 2 and not rows.is_floating_point():
        values = rows.tolist()
        ends = Counter(value for row in values for value in (*row[-2:], *row[:2]))  # Either may be padded.
        padding = ends.most_common(1)[0][0]
        are_real = [[value != padding for value in row] for row in values]
    elif rows.dim() == 3:
        are_real = [list(map(any, row)) for row in rows[:, :, :2].tolist()]
    else:
        return None
    if not all(map(any, are_real)):
        return None
    lengths = [length - row[::-1].index(True) - row.index(True) for row in are_real]
    return (length, lengths) if sum(map(sum, are_real)) >= (1 - MOST_GAPS) * sum(lengths) else None


def _own_method(dataset: Any, name: str) -> list[CodeType]:
    methods = (vars(kind).get(name) for kind in type(dataset).__mro__)
    codes = [method.__code__ for method in methods if type(method) is FunctionType][:1]
    return [code for code in codes if is_user_file(code.co_filename)]


def _ignores_index(code: CodeType) -> bool:
    """Such a dataset draws from some state of its own, and so is a stream in all but name."""
    if code.co_argcount < 2 or (index := code.co_varnames[1]) in code.co_cellvars:
        return False
    loaded = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return not any(index in (names if type(names) is tuple else (names,)) for names in loaded)


class Look:
    """What has been seen of one loader's first epoch."""

    def __init__(self, loader: int, dataset: Any, workers: int) -> None:
        self._loader, self._checksums = loader, list[int]()
        is_iterable = is_a(dataset, "torch.utils.data.dataset", "IterableDataset")
        drawing = [code for code in _own_method(dataset, "__getitem__") if _ignores_index(code)]
        self._stream: list[Line] = [
            {"file": code.co_filename, "line": code.co_firstlineno, "function": code.co_name}
            for code in (_own_method(dataset, "__iter__") if is_iterable else drawing)
        ]
        is_stream = is_iterable or drawing
        self._wanted = (ROUNDS * workers if 1 < workers <= MOST_WORKERS else 1) if is_stream else 0
        self._lengths: list[tuple[int, list[int]]] | None = []
        self._is_packed = False
        self._stop_listening: Callable[[], None] | None = None

    def _packed(self, _args: object, _result: object) -> None:
        self._is_packed = True

    def _note_padding(self, seen: list[tuple[int, list[int]]], batch: Any, is_last: bool) -> None:
        found = None if is_last else sequence_lengths(batch)
        if found:
            seen.append(found)
            if len(seen) == 1 and 2 * sum(found[1]) < found[0] * len(found[1]):
                rnn = sys.modules["torch"].nn.utils.rnn  # A model that packs its input skips the padding.
                self._stop_listening = around(rnn, "_packed_sequence_init", after=self._packed)
            if len(seen) < PADDING_BATCHES:
                return
        self._lengths = None
        if self._stop_listening:
            self._stop_listening()
        if len(seen) > 1 and (found or is_last) and not self._is_packed:
            channel.emit(
                wire.PaddingSeen,
                loader=self._loader,
                batches=len(seen),
                length=sum(length for length, _ in seen) // len(seen),
                longest=sum(max(lengths) for _, lengths in seen) / len(seen),
                mean=sum(sum(lengths) / len(lengths) for _, lengths in seen) / len(seen),
            )

    def see(self, batch: Any, is_last: bool = False) -> bool:
        """Take the next batch, or the news that there is none, and return whether more are wanted."""
        with unobserved():
            if self._lengths is not None:
                self._note_padding(self._lengths, batch, is_last)
            if self._wanted > 1 and not is_last:
                self._checksums.append(checksum(batch))
        if self._wanted and (is_last or self._wanted in (1, len(self._checksums))):
            self._wanted = 0
            channel.emit(
                wire.StreamSeen,
                loader=self._loader,
                checksums=tuple(self._checksums),
                site=wire.nested(self._stream),
            )
        return bool(self._wanted) or self._lengths is not None
