"""Times the loading of each batch, in a worker or in the loop's own process, and notes the sample at hand."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from time import monotonic_ns, thread_time_ns
from typing import Any

from .. import channel
from ..channel import (
    BEATS,
    BEGAN,
    FETCH,
    FETCH_OFF_CORE,
    FETCHES,
    FETCHING_SINCE,
    FIRST_FETCH,
    SAMPLE,
    SAMPLE_IS_EXACT,
)
from ..patching import around, safely
from . import exceptions, fatal_signals, shared_offsets, steps

# In the loop's own process, a batch after a quick one is not timed on the CPU's clock, and one after a batch
# of quick samples is not followed sample by sample. Either would cost a noticeable part of it.
QUICK_NS, QUICK_SAMPLE_NS = 1_000_000, 100_000
Fetch = tuple[int, int, Any, Any]  # when it began on each clock, the fetcher, and the indices to pass on

before_sample: list[Callable[[int], None]] = []  # each is told the sample's place in its batch
_last_ns = sys.maxsize
_map_fetcher: Any = None


class _Indices(list[Any]):
    """A batch's indices, which note each one as the fetcher reaches it."""

    def __iter__(self) -> Iterator[Any]:
        slot = channel.slot
        for place, index in enumerate(super().__iter__()):
            for hook in before_sample:
                hook(place)
            if type(index) is int and 0 <= index < 1 << 62:
                slot[SAMPLE] = index + 1
            slot[BEATS] += 1
            yield index


def _reads_one_by_one(dataset: Any) -> bool:
    """Whether only torch's own code will see the list of indices."""
    batched = getattr(type(dataset), "__getitems__", None)
    if batched is None:
        return "__getitems__" not in getattr(dataset, "__dict__", ())
    return batched.__qualname__ == "Subset.__getitems__" and _reads_one_by_one(dataset.dataset)


def _before(args: tuple[Any, ...], _kwargs: Any) -> Fetch | None:
    slot, (fetcher, index) = channel.slot, args
    if slot[FETCHING_SINCE]:
        return None
    if not slot[FETCHES] and sys.modules["torch.utils.data"].get_worker_info() is not None:
        safely(fatal_signals.trace, True)
        safely(shared_offsets.note_inherited)
    is_quick, is_list = _last_ns < QUICK_NS and slot[BEGAN], type(index) is list
    first = index[0] if is_list and index else index
    if (
        is_list
        and not is_quick
        and (_last_ns > QUICK_SAMPLE_NS * len(index) or not slot[BEGAN])
        and isinstance(fetcher, _map_fetcher)
        and fetcher.auto_collation
        and _reads_one_by_one(fetcher.dataset)
    ):
        index = _Indices(index)
    slot[SAMPLE] = first + 1 if type(first) is int and 0 <= first < 1 << 62 else 0
    slot[SAMPLE_IS_EXACT] = type(index) in (int, _Indices)
    slot[FETCHING_SINCE] = now = monotonic_ns()
    return now, 0 if is_quick else thread_time_ns(), fetcher, index


def _after(fetch: Fetch | None, _batch: object) -> None:
    global _last_ns
    if fetch is None:
        return
    slot, now = channel.slot, monotonic_ns()
    slot[FETCHING_SINCE] = slot[SAMPLE] = 0
    _last_ns = took = now - fetch[0]
    slot[FETCH] += took
    if fetch[1] or took >= QUICK_NS:
        slot[FETCH_OFF_CORE] += took - max(
            0, min(took, thread_time_ns() - (fetch[1] or steps.state.cpu_mark))
        )
    slot[FETCHES] = count = slot[FETCHES] + 1
    if count <= 16:
        slot[FIRST_FETCH] = slot[FIRST_FETCH] or took
        if count in (1, 2, 4, 16):
            shared_offsets.report_moved(fetch[2].dataset)
    if not slot[BEGAN]:
        steps.beat(now)


def _failed(fetch: Fetch | None, error: BaseException) -> None:
    if fetch and isinstance(error, Exception) and not isinstance(error, StopIteration):
        shared_offsets.report_moved(fetch[2].dataset)
        exceptions.report(error, "fetch")
    _after(fetch, None)


def watch(module: Any) -> None:
    global _map_fetcher
    _map_fetcher = module._MapDatasetFetcher
    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        around(fetcher, "fetch", _before, _after, _failed, sets_last_argument=True)
