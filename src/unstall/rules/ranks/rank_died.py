"""The rank that failed first, among all those that failed because of it."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from msgspec.structs import replace

from ...evidence.events import Error
from ...findings import Certainty, Finding, Severity
from ...probe import signatures
from ...units import plural
from ..certainty import proven_if_excluded
from ..crashes.worker_died import FOR_SIGNAL, RUN_IT
from ..model import collectives
from ..pasted import tracebacks
from ..pasted.cleaning import Text
from ..phrases import ending, error_line, locations, sentence
from ..registry import on_unexplained_text, problem
from .node_summary import Standing
from .world import World, named, numbered

GRACE_S = 8  # for a launcher to end the job, or start it again, by itself
_START_AGAIN = (
    "If the job resumes from a checkpoint, have the ranks started again:\ntorchrun --max-restarts 3 ..."
)
_FROM_OUTSIDE: dict[int | None, str] = {
    -signal.SIGKILL: "Something outside the rank killed it, often for using too much memory. Check the memory"
    " limit, the scheduler's log and the kernel's on its machine:\njournalctl -k | grep -i 'killed process'",
    -signal.SIGTERM: "Something outside the job ended it. Check the scheduler's log for its machine.",
}
_ONE_RANK = "Every rank failed alike, so one may be enough to try it:\ntorchrun --nproc-per-node 1 ..."


def _first(ranks: Sequence[Standing]) -> list[Standing]:
    """With any that failed alike. Between nodes, the earlier is the one that had got less far."""
    failed = [rank for rank in ranks if rank.state == "failed"]
    # Launchers kill what is left, so a kill counts only where nothing came before it.
    failed.sort(key=lambda r: (r.status == -signal.SIGKILL and not r.is_first, not r.is_first, r.steps))
    return [rank for rank in failed if (rank.doing, rank.site) == (failed[0].doing, failed[0].site)]


def _fixes(first: list[Standing]) -> tuple[str, ...]:
    rank = first[0]
    if rank.cause != "error":  # A launcher also signals a rank that is already ending with its own error.
        if rank.status in _FROM_OUTSIDE:
            return _FROM_OUTSIDE[rank.status], _START_AGAIN
        if rank.status == -signal.SIGABRT:
            return (FOR_SIGNAL[rank.status],)
    is_alike = len(first) >= rank.world
    cause = "Fix that." if is_alike else "Fix that. The other ranks' errors only follow from it."
    cause = FOR_SIGNAL.get(rank.status, cause)
    if is_alike:
        return (f"{cause} {_ONE_RANK}",)
    # It may have failed after its step's backward pass, and so in a step that was counted.
    where, skip = ("at the top of the loop", rank.steps - 1) if rank.steps else ("where every rank passes", 0)
    return (
        f"{cause} To have that rank in pdb shortly before, put this {where}:\n"
        f"torch.distributed.breakpoint(rank={rank.rank}{f', skip={skip}' * bool(skip)})",
    )


def _died(
    world: World, first: list[Standing], severity: Severity, certainty: Certainty, outcome: Sequence[str]
) -> Finding:
    rank = first[0]
    where = world.where(rank) if len(first) == 1 else ""
    how = rank.doing if rank.state == "failed" else ending(rank.status or 0)
    story = f"after {plural(rank.steps, 'step')}, " * bool(rank.steps) + f"{named(first)}{where} {how}"
    return Finding(
        "rank-died",
        severity,
        certainty,
        sentence(f"{named(first)} failed{' first' * (len(first) < rank.world)}"),
        locations(rank.site or next((each.site for each in world.in_state("stranded", "waiting")), ())),
        evidence=(
            sentence(story) + "." * (rank.cause != "error"),
            *outcome,
        ),
        fixes=_fixes(first),
        ranks=tuple(each.rank for each in first),
    )


def _certainty(first: list[Standing]) -> Certainty:
    """A rank that ends with no error and no status may have been ended like the others."""
    return proven_if_excluded(stopped_by_launcher=all(rank.cause or rank.status for rank in first))


def rank_died(world: World) -> Finding | None:
    first = _first(world.ranks)
    certainty = _certainty(first)
    if not first and not world.in_state("gave-up", "finished"):
        witnesses = [rank for rank in world.ranks if not world.home(rank).was_interrupted]
        ended = [r for r in world.ranks if r.is_first and r.status and r.state != "stranded"]
        first = ended[:1] if any(world.home(rank).exit_code not in (0, 124) for rank in witnesses) else []
        certainty = "likely"
    if first and not world.is_over and all(rank.seconds < GRACE_S for rank in world.in_state("waiting")):
        return None
    if first:
        culprits = {rank.rank for rank in first}
        others = [
            rank
            for rank in world.ranks
            if rank.rank not in culprits and rank.state not in ("working", "finished")
        ]
        if not others and all(node.is_over and not node.exit_code for node in world.nodes):
            return _died(world, first, "note", certainty, ["The job went on without it."])
        return _died(world, first, "problem", certainty, world.story(others))
    return None


def rank_out_of_sight(world: World) -> Finding | None:
    """A machine that goes down takes its watcher with it, so its ranks are last heard of at work."""
    stranded = [rank for rank in world.in_state("stranded") if not world.home(rank).was_interrupted]
    silent = [rank for rank in world.in_state("working") if not world.home(rank).is_over]
    suspects = sorted([*world.unseen, *(rank.rank for rank in silent)])
    if not (world.is_over and stranded and suspects):
        return None
    return Finding(
        "rank-died",
        "problem",
        "likely",
        "A rank on another machine has gone",
        locations(stranded[0].site),
        evidence=(
            *world.story(stranded),
            f"None of those failed by itself, and nothing is known of how {numbered(suspects)} ended.",
        ),
        fixes=(
            "See whether that machine went down or was taken away. If it has a recording, merge that in:\n"
            "unstall report node0 node1",
        ),
        ranks=tuple(suspects),
    )


def restarted(world: World) -> Finding | None:
    earlier = [rank for node in world.nodes for rank in node.restarted_after]
    first = _first([*earlier, *(rank for node in world.replaced for rank in node.ranks)])
    return (
        _died(world, first, "note", _certainty(first), ["The ranks were then started again."])
        if first
        else None
    )


@on_unexplained_text
def _in_text(text: Text) -> Finding | None:
    """torchrun names the rank that it saw end first, which may only have lost its connection to another."""
    printed = [
        each
        for each in tracebacks.all_errors(text)
        if not collectives.launcher_phase(each.error.stack) and each.error.type != "ChildFailedError"
    ]
    stranded = [
        each
        for each in printed
        if signatures.FROM_TRANSPORT.search(each.error.printed)
        and signatures.PEER_GONE.search(each.error.message)
    ]
    first, own = tracebacks.root_cause(text), [each for each in printed if each not in stranded]
    if not (first or stranded or (own and tracebacks.timeouts(text))):
        return None
    if own:
        error, rank = next((each for each in own if first and each.rank == first[0]), own[0])
        story, fix = (
            f"It raised {error_line(error)}",
            "Fix that. The other ranks' errors only follow from it.",
        )
    elif first and first[0] not in {each.rank for each in stranded} and first[1] != 1:
        error, rank = Error("", ""), first[0]
        story, fix = f"It {ending(first[1])}.", RUN_IT
    else:
        error, rank = (
            stranded[0].error if stranded else Error("", ""),
            first[0] if first and not stranded else None,
        )
        told = (
            "The errors here only say that a rank has gone: it failed, or finished before the others."
            if stranded
            else "It exited with status 1, as Python does after an exception."
        )
        story = f"{told} Its own error is not in this text."
        fix = "Look for the earliest traceback in the whole log, and in those of the other machines."
    summary = "A rank failed" if rank is None else f"Rank {rank} failed first"
    return replace(
        problem("rank-died", "likely", summary, error, story, fix), ranks=() if rank is None else (rank,)
    )
