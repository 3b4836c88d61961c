"""Ranks that waited for each other, as far as a log shows it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from ...evidence.events import Error
from ...findings import Finding
from ...probe import signatures
from ..certainty import proven_if_excluded
from ..pasted import tracebacks
from ..pasted.cleaning import Text
from ..phrases import sentence
from ..registry import on_message, on_text, problem, proven_if_raised
from .rank_desync import EVERY_RANK, PAD, UNEVEN, WAIT_LONGER
from .world import numbered

# These are named as NCCL's watchdog names them.
_SAME_SIZE = ("allreduce", "broadcast", "reduce", "allgather", "allgather_base")
_BETWEEN_TWO = ("send", "recv", "coalesced")


@on_text
def _watchdog_in_text(text: Text) -> Finding | None:
    """A rank whose watchdog says nothing never made the call, and is the one that the others waited for."""
    calls, by_call = tracebacks.timeouts(text), defaultdict[tracebacks.TimedOut, list[int]](list)
    for rank, call in calls.items():
        by_call[call].append(rank)
    if not calls or any(
        not signatures.FROM_TRANSPORT.search(e.printed)
        for e, r in tracebacks.all_errors(text)
        if r is not None
    ):
        return None  # The others waited for a rank that had failed.
    folds = sorted(by_call.items(), key=lambda fold: len(fold[1]))
    story = [sentence(f"{numbered(ranks)} timed out in {call}.") for call, ranks in folds[:4]]
    kinds = {call if call.op in _SAME_SIZE else call._replace(elements=0) for call in by_call}
    at_once = Counter(call.number for call in kinds if call.op not in _BETWEEN_TWO)
    differ = any(number and count > 1 for number, count in at_once.items())
    silent = [rank for rank in range(min(max(calls), 1 << 16)) if rank not in calls]
    summary, fixes = "The ranks are waiting for each other in different collectives", [EVERY_RANK]
    is_paired = {call.op for call in kinds} == {"send", "recv"} and len({c.number for c in kinds}) == 1
    is_one_call = len(kinds) == 1 or is_paired
    if is_one_call:
        summary = (
            "Ranks waited in a collective that another never entered"
            if silent
            else "Ranks timed out in calls that match each other"
        )
        absent = (
            f"Nothing is shown of {numbered(silent)}, so look there."
            if silent
            else "Look at any rank that is not named here."
        )
        story.append(f"{absent} If every rank is named, the network or a GPU is at fault.")
        fixes.append("To see where each rank stood, run the job under `unstall run`.")
    # Older releases do not name the group. A rank that is alone in its call cannot be a group by itself.
    groups = set(re.findall(r"PG (?:ID )?(\d+)", text.flat))
    is_one_group = len(groups) == 1 or (not groups and len(folds[0][1]) == 1)
    certainty = proven_if_excluded(
        stuck_network=differ, several_groups=is_one_group and not silent and len(calls) > 2
    )
    blamed = silent if is_one_call else folds[0][1]
    return Finding(
        "rank-desync",
        "problem",
        certainty,
        summary,
        evidence=tuple(story),
        fixes=tuple(fixes),
        ranks=tuple(sorted(blamed)),
    )


@on_message(signatures.COLLECTIVES_DIFFER)
def _mismatch_in_text(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    story = f"The ranks made different calls, or passed tensors of different sizes: {error.message[:200]}"
    summary = "The ranks disagree about a collective"
    return problem("rank-desync", proven_if_raised(error), summary, error, story, EVERY_RANK, PAD)


@on_message(signatures.COLLECTIVE_TIMED_OUT)
def _timeout_in_text(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    story = (
        "This rank gave up waiting. The cause is on the rank that did not: it skipped the call, or was slow."
    )
    summary = "Ranks waited in a collective that another never entered"
    return problem("rank-desync", "likely", summary, error, story, EVERY_RANK, WAIT_LONGER)


@on_text
def _peer_finished_in_text(text: Text) -> Finding | None:
    """The peer was on the same machine, and the launcher saw no rank fail before the one that lost it."""
    first, printed = tracebacks.root_cause(text), tracebacks.all_errors(text)
    of_ranks = [each for each in printed if each.rank is not None]
    is_local = [re.search(r"closed by peer \[(127\.[\d.]+|::1)\]", each.error.message) for each in of_ranks]
    if not (first and of_ranks and all(is_local)) or first not in {(each.rank, 1) for each in of_ranks}:
        return None
    story = f"Rank {first[0]} lost its connection and was the first to fail, so its peer had ended normally."
    summary = "A rank finished without entering a collective that others wait in"
    return problem("rank-desync", "likely", summary, of_ranks[0].error, story, EVERY_RANK, *UNEVEN[:1])
