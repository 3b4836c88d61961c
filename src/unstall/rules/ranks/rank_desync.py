"""Ranks that wait for each other in different places."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from msgspec.structs import replace

from ...evidence.snapshots import Collective, Decision, Group
from ...findings import Certainty, Finding
from ...units import duration
from .. import advice
from ..certainty import proven_if_excluded
from ..model import collectives
from ..phrases import at, locations, sentence
from .node_summary import Standing
from .world import World, call_of, folded, named, numbered, stuck_in, verb

SETTLED_S = 8  # for waits that the flight recorder says nothing of
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_base")
_POINT_TO_POINT = ("send", "recv", "send_object_list", "recv_object_list")
UNEVEN = (
    "Give every rank the same number of batches, as a DistributedSampler does.",
    "Let ranks that run out go on answering the others:\nwith model.join():  # around the loop of each epoch",
)
EVERY_RANK = (
    "Every rank must make the same collective calls, in the same order. Move the call out of any branch that"
    " only some ranks take, such as `if rank == 0:`, or a `continue` that depends on the data."
)
PAD = "Pad the tensors to one shape on every rank, or use all_gather_object()."
WAIT_LONGER = (
    "If that rank was only slow, give the others longer to wait:\n"
    "dist.init_process_group(..., timeout=datetime.timedelta(hours=1))"
)
_CHECK_CALLS = "To have torch compare the ranks' calls before each:\nexport TORCH_DISTRIBUTED_DEBUG=DETAIL"
_UNWRAPPED = (
    "DDP broadcasts buffers in a forward pass. To evaluate on one rank, call the model inside it:\n"
    "model.module(batch)"
)


def _signature(call: Collective) -> Hashable:
    return (call.op, call.elements, call.dtype) if call.op in _SAME_SIZE else call.op


def _has_known_members(group: Group) -> bool:
    """The default group is every rank."""
    return group.name == "0" or bool(group.members)


class _Ledger:
    """How many ranks have made each call."""

    def __init__(self, world: World) -> None:
        self._size = world.size
        self._made = Counter[Hashable]()
        self._oldest: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._verdicts: dict[Hashable, bool] = {}
        for rank in world.ranks:
            for group in rank.groups:
                calls = [call for call in group.collectives if not call.is_p2p]
                self._made.update({(self._key(group), call.seq, _signature(call)) for call in calls})
                self._oldest[self._key(group)] += [call.seq for call in calls[:1]]

    def _key(self, group: Group) -> Hashable:
        return group.name, group.members or ((0, self._size - 1),)

    def is_matched(self, group: Group, call: Collective) -> bool:
        """Whether every member has made this call, or is so far past it that it must have."""
        key = (self._key(group), call.seq, _signature(call))
        if key not in self._verdicts:
            past = sum(seq > call.seq for seq in self._oldest[self._key(group)])
            self._verdicts[key] = self._made[key] + past >= (len(group.ranks) or self._size)
        return self._verdicts[key]


def _sizes(held: list[Standing]) -> list[str]:
    calls = {(entry[1].op, entry[1].seq) for rank in held if (entry := stuck_in(rank))}
    folds = folded(held, lambda rank: (entry := stuck_in(rank)) and _signature(entry[1]))
    entries = [(fold, entry[1]) for fold in folds[:3] if (entry := stuck_in(fold[0]))]
    if len(calls) != 1 or len(entries) < 2:
        return []
    passed = (f"{named(fold)} passed {call.elements:,} of {call.dtype}" for fold, call in entries)
    return [f"The tensors differ: {', and '.join(passed)}."]


def _sends_buffers(rank: Standing) -> bool:
    """Whether it waits in a broadcast that its own line does not make."""
    entry = stuck_in(rank)
    return bool(entry and entry[1].op == "broadcast" and rank.site and "broadcast" not in rank.site[0].text)


def _is_ahead_on_gpu(world: World) -> bool:
    """With the flight recorder off, a rank that DDP holds up is seen only at a later line."""
    furthest = max(world.ranks, key=lambda rank: rank.steps)
    return _may_wait_for_kernel(furthest)


def _may_wait_for_kernel(rank: Standing) -> bool:
    return rank.uses_nccl and rank.doing == collectives.UNNAMED


def _lone_decision(world: World) -> tuple[Decision, list[Standing]] | None:
    """Return a trainer's decision to stop that only some ranks have come to, and those ranks."""
    made = {each.flag: each for rank in world.ranks for each in rank.decisions if "stop" in each.flag}
    for flag, decision in made.items():
        ranks = [rank for rank in world.ranks if any(each.flag == flag for each in rank.decisions)]
        if len(ranks) < len(world.in_state("waiting", "idle", "working")):
            return decision, ranks
    return None


def _with_decision(found: Finding, decision: Decision, ranks: list[Standing]) -> Finding:
    story = f"The trainer's {decision.flag} is set only on {named(ranks)}."
    if decision.callbacks:
        story += f" Of your callbacks, {' or '.join(decision.callbacks)}{at(decision.sites)} can set it."
    fix = (
        "Every rank must decide to stop from the same number. Gather or average the metric over all ranks"
        " before it is used."
    )
    places = (*found.locations[:1], *locations(decision.sites), *found.locations[1:])
    return replace(found, locations=places, evidence=(*found.evidence, story), fixes=(fix,))


def _with_skipped_batch(found: Finding, world: World) -> Finding:
    most = max(rank.steps for rank in world.ranks)
    rank = next((rank for rank in world.ranks if rank.refused_at and rank.steps < most), None)
    if rank is None:
        return found
    story = f"{named([rank])} ran out of GPU memory{at(rank.refused_at)}, went on, and has taken fewer steps."
    fix = (
        "A batch that one rank skips must be skipped by all. Make the largest batches fit, or agree on it"
        " before backward():\ndist.all_reduce(has_failed, dist.ReduceOp.MAX)"
    )
    places = (*locations(rank.refused_at), *found.locations)
    return replace(found, locations=places, evidence=(*found.evidence, sentence(story)), fixes=(fix,))


def _finding(world: World, held: list[Standing], certainty: Certainty, summary: str) -> Finding:
    folds = folded([r for r in world.ranks if r.site], lambda rank: (rank.state, call_of(rank))) or [held]
    sites = [
        entry[1].site if (entry := stuck_in(fold[0])) and entry[1].site else fold[0].site for fold in folds
    ]
    sizes, seconds = _sizes(held), min(rank.seconds for rank in held)
    absent = world.in_state("idle", "finished")
    in_backward = any("backward(" in frame.text for site in sites for frame in site[:1])
    fixes: tuple[str, ...] = (EVERY_RANK,)
    if sizes:
        fixes = (PAD,)
    elif (in_backward or _is_ahead_on_gpu(world)) and len({rank.steps for rank in world.ranks}) > 1:
        fixes = (*UNEVEN, EVERY_RANK)
    elif stopped := [rank for rank in absent if rank.cause == "suspended"]:
        fixes = (f"Let the stopped rank go on:\nkill -CONT {stopped[0].pid}",)
    elif all(rank.doing in _POINT_TO_POINT for rank in held) and not absent:
        fixes = ("Have one side send while the other receives, or use batch_isend_irecv().",)
    elif any(rank.state == "idle" for rank in absent):
        fixes = (EVERY_RANK, advice.wait_longer(world.nodes[0].in_notebook))
    elif _sends_buffers(folds[0][0]):
        fixes = (EVERY_RANK, _UNWRAPPED)
    found = Finding(
        "rank-desync",
        "problem",
        certainty,
        summary,
        locations(*sites),
        evidence=(
            *world.story(world.ranks),
            *sizes,
            *[f"Nothing has moved for {duration(seconds)}."] * bool(seconds),
        ),
        fixes=fixes,
        ranks=tuple(rank.rank for rank in absent or folds[0]),
    )
    decided = _lone_decision(world)
    return _with_decision(found, *decided) if decided else _with_skipped_batch(found, world)


def _never_arrived(
    world: World, held: list[Standing], absent: list[Standing], certainty: Certainty
) -> Finding:
    what = "finished without entering" if absent[0].state == "finished" else "never arrived at"
    return _finding(
        world, held, certainty, sentence(f"{named(absent)} {what} a collective that others wait in")
    )


def _all_waiting(world: World, held: list[Standing], ledger: _Ledger) -> Finding | None:
    entries = [stuck_in(rank) for rank in held]
    recorded = [entry for entry in entries if entry and not entry[1].is_p2p]
    if any(ledger.is_matched(*entry) for entry in recorded):
        return None  # That one can end, and then others may.
    names = {
        rank.doing for rank, entry in zip(held, entries, strict=True) if entry is None or entry[1].is_p2p
    }
    is_settled = all(
        rank.is_overdue
        or rank.state != "waiting"
        or (rank.seconds >= SETTLED_S and not _may_wait_for_kernel(rank))
        for rank in held
    )
    places = {call_of(rank) for rank in held}
    summary = "The ranks are waiting for each other in different collectives"
    if world.unseen:
        # Ranks that are not seen may yet release these, unless two of them disagree about one call.
        calls = {(group.name, group.members, call.seq, _signature(call)) for group, call in recorded}
        if len({call[:3] for call in calls}) == len(calls):
            return None
        are_known = all(_has_known_members(group) for group, _ in recorded)
        return _finding(world, held, proven_if_excluded(another_group_of_that_name=are_known), summary)
    certainty = proven_if_excluded(
        same_call_unrecorded=all(rank.groups or rank.doing in _POINT_TO_POINT for rank in held)
    )
    if recorded and collectives.UNNAMED not in names and not {"send", "recv"} <= names:
        return _finding(
            world, held, certainty, summary if len(places) > 1 else "The ranks disagree about a collective"
        )
    if names in ({"recv"}, {"send"}):
        return _finding(world, held, certainty, f"Every rank waits in {held[0].doing}(), and none can answer")
    return _finding(world, held, "likely", summary) if is_settled and len(places) > 1 else None


def mismatch(world: World) -> Finding | None:
    """gloo does not wait for ever when it is sent more than it expects: it raises, or aborts the process."""
    failed = world.in_state("failed")
    is_told = [rank.cause == "mismatch" for rank in failed]
    is_abort = [
        rank.cause == "native-abort" and "gloo" in rank.backend and not rank.uses_nccl for rank in failed
    ]
    if not failed or not all(map(max, is_told, is_abort)):
        return None
    held, rank = world.in_state("stranded", "waiting"), failed[is_told.index(True) if any(is_told) else 0]
    story = sentence(f"{named([rank])} {rank.doing}")
    if not any(is_told):
        story += (
            " from a thread that runs no Python. gloo does that when the ranks pass tensors of different"
            " sizes to one collective, and prints `op.preamble.length <= op.nbytes` first. If the log has"
            " other last words, they give the cause."
        )
    return Finding(
        "rank-desync",
        "problem",
        proven_if_excluded(abort_by_other_library=any(is_told)),
        "The ranks disagree about a collective",
        locations(*(each.site for each in [*[rank] * any(is_told), *held[:2], rank])),
        evidence=(story, *world.story(held)),
        fixes=(PAD, EVERY_RANK, *[_CHECK_CALLS] * (not any(is_told))),
        ranks=tuple(each.rank for each in failed),
    )


def rank_desync(world: World) -> Finding | None:
    held = world.in_state("waiting", "stranded", "gave-up")
    if not held or any(rank.is_sending for rank in held if rank.state == "waiting"):
        return None
    if world.in_state("failed") or not (world.is_over or world.in_state("waiting")):
        return None
    ledger, finished = _Ledger(world), world.in_state("finished")
    unmatched = [r for r in held if not ((entry := stuck_in(r)) and ledger.is_matched(*entry))]
    for group in {entry[0] if (entry := stuck_in(rank)) else None for rank in unmatched[:8]}:
        # A rank that has finished may have made the call before it did, so look for that to fail or last.
        gone = [rank for rank in finished if group is None or not group.members or rank.rank in group.ranks]
        has_lasted = any(rank.state != "waiting" or rank.seconds >= SETTLED_S for rank in unmatched)
        if gone and has_lasted:
            is_member = world.size == 2 or (group is not None and _has_known_members(group))
            return _never_arrived(world, held, gone, proven_if_excluded(call_of_another_group=is_member))
    gave_up = world.in_state("gave-up")
    if absent := world.in_state("idle", "working", "stopped"):
        is_still = not world.in_state("working", "stopped") and all(rank.is_overdue for rank in absent)
        if gave_up and not is_still:
            return _too_slow(world, gave_up, absent)
        return _never_arrived(world, held, absent, "likely") if is_still or gave_up else None
    return _all_waiting(world, held, ledger)


def _too_slow(world: World, gave_up: list[Standing], absent: list[Standing]) -> Finding:
    late = [rank for rank in absent if rank.state != "stopped"] or absent
    found = _never_arrived(world, gave_up, late, "likely")
    return replace(found, fixes=(WAIT_LONGER, EVERY_RANK), ranks=tuple(rank.rank for rank in late))


def waiting_in_vain(world: World) -> Finding | None:
    """Every rank in sight waits, and nothing shows what for."""
    held = world.in_state("waiting", "gave-up")
    is_overdue = all(rank.is_overdue or rank.state == "gave-up" for rank in (*held, *world.in_state("idle")))
    if not held or world.in_state("working") or not is_overdue:
        return None
    if any(rank.is_sending for rank in held):
        return None
    if world.unseen:
        summary = "The ranks here wait for ranks on other machines"
        cause = sentence(
            f"{numbered(world.unseen)} {verb(world.unseen, 'is', 'are')} out of sight, and may be stuck,"
            " gone or only busy."
        )
        fix = (
            "Give every node's `unstall run` the same --out, on a shared folder. Or copy their"
            " folders together"
            " afterwards:\nunstall report node0 node1"
        )
    else:
        summary = "Every rank is in the same collective, and it does not end"
        cause = "No data is moving between them."
        fix = (
            "Check that all ranks pass the same arguments, such as src, and that the network"
            " between them is up."
        )
    return Finding(
        "unknown-stall",
        "note" if world.nodes[0].is_glimpse else "problem",
        "likely",
        summary,
        locations(*(fold[0].site for fold in folded(held, call_of))),
        evidence=(*world.story(world.ranks), cause),
        fixes=(fix, advice.wait_longer(world.nodes[0].in_notebook)),
        ranks=tuple(world.unseen),
    )
