"""Shortens the stacks of a profile to what an account of time needs, so that recordings stay small."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ...evidence.base import Frame, Stack
from ...evidence.gpu import GpuLooks
from ...evidence.samples import Hit, Profile

# In these the first function that is entered says enough. A framework's later ones tell its steps apart.
_LOW_LEVEL = re.compile(
    r"/torch/|/python\d[\d.t]*/(?!site-packages|dist-packages|multiprocessing/process)|^<"
)


def folded(stack: Stack) -> Stack:
    """Keep the user's frames, and between them each library's first. Of an import keep only its start."""
    library = next((depth for depth, frame in enumerate(stack) if frame.user), len(stack))
    imports = [depth for depth in range(library) if stack[depth].is_in("importlib._bootstrap>")]
    kept: dict[tuple[object, ...], Frame] = {}
    caller, is_in_model = None, False
    for frame in reversed(stack[max(imports, default=0) :]):
        if frame.user:
            caller, is_in_model = frame, False
            kept.setdefault((frame,), frame)
        else:
            is_in_model |= frame.is_in("/torch/nn/modules/module.py")
            function = "" if is_in_model or _LOW_LEVEL.search(frame.file) else frame.function
            kept.setdefault((caller, frame.file, function), Frame(frame.file, 0, frame.function))
    return tuple(reversed(kept.values()))


def _merged(hits: Iterable[Hit], stacks: Iterable[Stack]) -> tuple[Hit, ...]:
    counts: Counter[Stack] = Counter()
    for hit, stack in zip(hits, stacks, strict=True):
        counts[stack] += hit.count
    return tuple(Hit(*entry) for entry in counts.most_common())


def condensed_looks(looks: GpuLooks, annotate: Callable[[Stack], Stack]) -> GpuLooks:
    """Shorten these stacks just as a profile's are, so that the two can be matched."""
    idle, busy = (
        _merged(hits, (folded(annotate(hit.stack)) for hit in hits)) for hits in (looks.idle, looks.busy)
    )
    return replace(looks, idle=idle, busy=busy)


def condensed(profile: Profile, annotate: Callable[[Stack], Stack]) -> Profile:
    stacks = [folded(annotate(hit.stack)) for hit in profile.hits]
    hits = _merged(profile.hits, stacks)
    places = {hit.stack: place for place, hit in enumerate(hits)}
    moved = [places[stack] for stack in stacks]
    return replace(
        profile,
        hits=hits,
        order=tuple(moved[place] for place in profile.order),
        threads=_merged(profile.threads, (folded(annotate(hit.stack)) for hit in profile.threads)),
    )
