"""A loop goes round and round with nothing advancing."""

from __future__ import annotations

import re

from ...evidence.events import Attached
from ...findings import Finding
from ...units import duration
from ..model import thread_progress, timeline
from ..model.stall import Stall
from ..phrases import blame, locations, sentence, who
from ..registry import on_unexplained_hang

_MOST_NAMED = 3  # Further variables that cycle are mostly worked out from the first.
_MATCHES = re.compile(r"\.(search|(full)?match|findall|finditer|subn?)\(")
_UNAMBIGUOUS = (
    "A repeat inside a repeat, such as (.+?x)+, takes exponential time on a text that nearly matches. Let the"
    " inner one match in one way only, as [^x]+ does, or split the text without a pattern."
)
_EMPTY = (
    "Check that the dataset has found its files. With drop_last=True, each rank also needs a whole batch of"
    " {size}:\nprint(len(loader.dataset), len(loader))"
)
_USED_UP = "If a position or an iterator in it is used up after one pass, set it back for each new one."


@on_unexplained_hang
def empty_loader(stall: Stall) -> Finding | None:
    """A loader is begun again and again, and never gives a batch."""
    wait, latest = stall.first, stall.latest
    for loader, used in timeline.loaders_of(stall.evidence, wait.process.pid):
        is_here = {(f.file, f.function) for f in loader.loop[:1]} & {(f.file, f.function) for f in wait.stack}
        seconds = latest.t - max(latest.since_t, loader.t)
        if used.is_empty and used.t > latest.since_t and is_here and stall.is_long(seconds):
            return Finding(
                "busy-loop",
                "problem",
                "likely",  # The loop may be waiting for data to arrive.
                "A loader that gives no batches is started again and again",
                locations(loader.site[:1], loader.loop),
                evidence=(
                    f"For {duration(seconds)} each pass over the {loader.dataset} has ended with no batch.",
                ),
                fixes=(_USED_UP if used.batches else _EMPTY.format(size=loader.batch_size),),
            )
    return None


@on_unexplained_hang
def busy_loop(stall: Stall) -> Finding | None:
    for wait in stall.of_kind("looping", "sleep") if stall.is_overdue else ():
        if (
            wait.loop is None
            or wait.polls
            or (wait.kind == "sleep" and not thread_progress.is_loading(wait.thread))
        ):
            continue
        cycling = [
            name for trend in wait.thread.trends if trend.depth == wait.loop.depth for name in trend.cycling
        ]
        sample = f", loading sample {wait.process.sample}" if wait.process.sample >= 0 else ""
        change = (
            f"the same values of {', '.join(cycling[:_MOST_NAMED])} come round again"
            if cycling
            else "nothing in it advances"
        )
        story = (
            f"{sentence(who(wait.process, wait.thread))} keeps going round this loop{sample}, and {change}."
        )
        return Finding(
            "busy-loop",
            "problem",
            "likely",
            "A loop goes round and round without getting anywhere",
            locations(wait.loop.loop if wait.loop.loop[0].user else (), blame(wait.stack)),
            variables=tuple(cycling[:_MOST_NAMED]),
            evidence=(story, stall.story(wait)),
            fixes=(
                "Limit the attempts, and raise an error that names the input when they run out:\n"
                "for attempt in range(100):",
                *([] if cycling else [_USED_UP]),
            ),
        )
    return None


@on_unexplained_hang
def backtracking(stall: Stall) -> Finding | None:
    """Other single calls may rightly compute for minutes. A regular expression that does will not end."""
    for wait in stall.of_kind("working") if stall.is_long(stall.seconds) else ():
        # Only the probe's answer says what is a daemon, and it cannot answer while one call keeps the GIL.
        keeps_gil = wait.thread.daemon is None and stall.evidence.last(Attached, wait.process.pid)
        if keeps_gil and wait.is_busy and wait.stack and _MATCHES.search(wait.stack[0].text):
            name = sentence(who(wait.process, wait.thread))
            return Finding(
                "busy-loop",
                "problem",
                "likely",
                "A regular expression is trying countless ways to match one text",
                locations(blame(wait.stack)),
                evidence=(f"{name} has been in this one call for {duration(stall.seconds)}, computing.",),
                fixes=(_UNAMBIGUOUS,),
            )
    return None
