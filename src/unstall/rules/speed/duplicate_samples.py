"""Several workers of a stream deliver the same batches, or some of them deliver none."""

from __future__ import annotations

from collections.abc import Iterator

from ...evidence.events import LoaderSeen
from ...evidence.run import Evidence
from ...evidence.training import StreamSeen
from ...findings import Finding
from ...units import plural
from .. import advice
from ..certainty import proven_if_excluded
from ..model import timeline
from ..phrases import locations
from ..registry import on_cost

BUSY_FETCHES = 4  # A worker with this many has a shard. One without any makes a single, empty fetch.
_SPLIT = (
    "Give each worker its own part of the stream, best by files or else by rows:\n"
    "info = torch.utils.data.get_worker_info()\n"
    "if info:\n"
    "    rows = itertools.islice(rows, info.id, None, info.num_workers)"
)
_OWN_SEED = (
    "Use the index to choose the sample. Or give each worker its own random numbers, in a worker_init_fn:\n"
    "info = torch.utils.data.get_worker_info()\n"
    "info.dataset.rng = np.random.default_rng(info.seed)"
)


def _duplicates(loader: LoaderSeen, stream: StreamSeen) -> Finding | None:
    """In a round each worker delivers one batch. A stream of one constant batch is left alone."""
    checksums, workers = stream.checksums, loader.workers
    rounds = [frozenset(checksums[n : n + workers]) for n in range(0, len(checksums) - workers + 1, workers)]
    if 0 in checksums or len(set(rounds)) < 2 or any(len(each) == workers for each in rounds):
        return None
    distinct = max(map(len, rounds))
    everyone = "Both workers" if workers == 2 else f"All {workers} workers"
    who = everyone if distinct == 1 else f"{workers - distinct + 1} of {workers} workers"
    times = "twice" if workers == 2 * distinct else "several times"
    fixes: tuple[str, ...]
    if stream.ignores_index:
        fault, fixes = "a dataset that ignores its index", (_OWN_SEED,)
    else:
        fault = "an iterable dataset that does not split its samples between them"
        fixes = (_SPLIT, f"Use one worker:\n{advice.loader_call(loader, num_workers=1)}")
    return Finding(
        "duplicate-samples",
        "problem",
        proven_if_excluded(repeating_data=len(set(rounds)) == len(rounds)),
        "The loader's workers deliver the same samples",
        locations(stream.site, loader.site, loader.loop),
        evidence=(
            f"{who} delivered the same first {len(rounds)} batches. Each has its own copy of"
            f" {loader.dataset}, {fault}, so the model is given the same sample {times} in a row.",
        ),
        fixes=fixes,
    )


def _idle_workers(evidence: Evidence, loader: LoaderSeen, stream: StreamSeen) -> Finding | None:
    first = timeline.workers_of(evidence, loader.pid, loader.loader)[: loader.workers]
    workers = [evidence.progress(pid) for pid in first]
    busy = sum(worker.fetches >= BUSY_FETCHES * len(workers) for worker in workers)
    idle = sum(worker.fetches == 1 and not worker.fetching_since_t for worker in workers)
    if not (busy and idle):
        return None
    return Finding(
        "duplicate-samples",
        "note",
        "likely",
        f"{idle} of the loader's {loader.workers} workers had nothing to read",
        locations(loader.site, stream.site),
        evidence=(
            f"Their streams ended at once, while {plural(len(workers) - idle, 'other')} delivered every"
            f" batch. {loader.dataset} has fewer shards than the loader has workers.",
        ),
        fixes=(
            f"Split the data into at least {loader.workers} shards.",
            f"Use only as many workers:\n{advice.loader_call(loader, num_workers=len(workers) - idle)}",
        ),
    )


@on_cost
def duplicate_samples(evidence: Evidence) -> Iterator[Finding]:
    """Ranks build their loaders at the same lines, which are told once."""
    found: dict[object, Finding | None] = {}
    for stream in evidence.of(StreamSeen):
        loader = evidence.loader(stream.pid, stream.loader)
        if loader and loader.workers > 1 and loader.site not in found:
            found[loader.site] = _duplicates(loader, stream) or _idle_workers(evidence, loader, stream)
    return filter(None, found.values())
