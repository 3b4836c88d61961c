"""Where the time of loading batches goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

from ...evidence.base import Frame, Stack, own_frames, passes_through, user_frames
from ...evidence.events import LoaderSeen, LoaderUsed
from ...evidence.run import Evidence
from ..phrases import package
from . import timeline


def _loading_part(stack: Stack) -> Stack:
    """The frames inside the loader: the dataset, its transforms, the sampler and the collate function."""
    ends = ("_utils/fetch.py", "data/sampler.py")
    depth = next((depth for depth, frame in enumerate(stack) if frame.file.endswith(ends)), None)
    if depth is None and passes_through(
        own_frames(stack), "data/dataloader.py"
    ):  # A sampler of the user's own.
        return user_frames(takewhile(lambda frame: not frame.is_in("data/dataloader.py"), own_frames(stack)))
    if depth is None:  # fastai transforms whole batches after torch's iterator has handed them over.
        places = enumerate(own_frames(stack))
        depth = next((d for d, frame in places if frame.is_in("/fastai/data/load.py", "__iter__")), None)
    return () if depth is None else stack[: depth + 1]


def shares_of_loading(samples: Iterable[tuple[Stack, float]]) -> list[tuple[float, Stack]]:
    """Return each line's share of the loading time, with its commonest stack, the largest first."""
    stacks: defaultdict[Frame, defaultdict[Stack, float]] = defaultdict(lambda: defaultdict(float))
    for stack, seconds in samples:
        if inside := _loading_part(stack):
            stacks[(user_frames(inside) or inside)[0]][inside] += seconds
    total = sum(sum(each.values()) for each in stacks.values())
    shares = [
        (sum(each.values()) / total, max(each, key=each.__getitem__)) for each in stacks.values() if total
    ]
    return sorted(shares, key=lambda entry: -entry[0])


def loading_lines(evidence: Evidence, pids: set[int]) -> list[tuple[float, Stack]]:
    return shares_of_loading(timeline.profiled(evidence, pids, 0, evidence.now))


def loading_place(stack: Stack) -> str:
    depth = next((depth for depth, frame in enumerate(stack) if frame.user), None)
    if depth is None:
        return f"{package(stack[0])}'s {stack[0].function}()"
    inner = f", inside {package(stack[depth - 1])}" if depth else ""
    function = "" if stack[depth].function.startswith("<") else f"{stack[depth].function}() at "
    return f"{function}{stack[depth].place}{inner}"


def restart_s(evidence: Evidence, loader: LoaderSeen, used: LoaderUsed) -> float:
    """What starting and warming workers cost, beyond the time that their first batches would take anyway."""
    workers = [evidence.progress(pid) for pid in timeline.workers_of(evidence, loader.pid, loader.loader)]
    later_s = sum(worker.fetch_s - worker.first_fetch_s for worker in workers)
    later = sum(max(0, worker.fetches - 1) for worker in workers)
    usual_s = later_s / later if later else max((w.first_fetch_s for w in workers), default=0)
    return max(0, used.warming_s - used.epochs * usual_s)
