"""Each of a loader's workers fills a cache of its own with the same samples."""

from __future__ import annotations

from collections.abc import Iterator

from ...evidence.run import Evidence
from ...evidence.training import StreamSeen
from ...findings import Finding
from ...units import size
from ..model import timeline
from ..model.memory_holders import account, looks_at_ram
from ..model.memory_series import rising_floor, series_of
from ..model.what_failed import loader_of_worker
from ..phrases import locations
from ..registry import on_cost
from ..severity import severity_of_memory
from . import holder_words

_FILL_FIRST = (
    "Fill one array with all the samples before the workers start, and they will share it. If that is too"
    " large, map it from a file, or drop the cache."
)


@on_cost
def worker_caches(evidence: Evidence) -> Iterator[Finding]:
    """This growth ends once every worker has seen every sample. Until then it is told as any other leak."""
    streams = {(seen.pid, seen.loader) for seen in evidence.of(StreamSeen)}
    for pid, points in series_of(evidence).items():
        loader = loader_of_worker(evidence, pid)
        if not (loader and points) or (loader.pid, loader.loader) in streams or rising_floor(points):
            continue
        holders = account(looks_at_ram(evidence, pid, points), points[-1].held - points[0].held).holders
        totals = [used for seen, used in timeline.loaders_of(evidence, loader.pid) if seen == loader]
        if not (holders and totals and (inside := holders[0].variable.contents)):
            continue
        held, samples = holders[0].variable, loader.batch_size * totals[0].batches / max(1, totals[0].epochs)
        spare_share = 1 - samples / max(1, loader.workers * min(inside.count, samples))
        spare = loader.workers * held.size_bytes * spare_share
        if not held.capacity and (severity := severity_of_memory(spare, timeline.peak_bytes(evidence))):
            yield Finding(
                "memory-leak",
                severity,
                "likely",
                "Each loader worker fills a cache of its own",
                locations(held.sites, loader.site),
                variables=(held.name,),
                evidence=(
                    f"In one of the {loader.workers} workers, {holder_words.story(holders[0])} Workers share"
                    f" nothing that they add, so about {size(spare)} is in second copies.",
                ),
                fixes=(_FILL_FIRST,),
                cost_bytes=round(spare),
            )
            return
