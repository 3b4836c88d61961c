"""The figures of a report: how the job ended, whose time is shown, and which of that time was frozen."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ..evidence.ranks import Rank
from ..evidence.run import Evidence
from ..findings import Job, RankTime
from .model import collectives, frozen_time, time_account, time_summary, timeline, what_failed
from .model.frozen_time import Times
from .model.time_account import Account
from .phrases import error_line
from .ranks.node_summary import Node

MOST_FROZEN_SHARE = 0.1  # Beyond this, the lines' shares would be those of the hang and not of the loop.


def _error(evidence: Evidence) -> str:
    """Return the first exception. Other ranks fail because of it, and a launcher only passes it on."""
    if not evidence.failed or evidence.was_asked_to_stop or (evidence.end and evidence.end.ended_by_unstall):
        return ""
    failures = [
        raised
        for raised, _ in what_failed.fatal(evidence)
        if not collectives.launcher_phase(raised.errors[0].stack)
    ]
    workers = {pid for each in failures for pid in timeline.workers_of(evidence, each.pid)}
    first = min((each for each in failures if each.pid not in workers), key=lambda each: each.t, default=None)
    return error_line(first.errors[0]) if first else ""


def _phases(evidence: Evidence, job: Job, whole: Account, frozen: Sequence[Times]) -> dict[str, float]:
    """Return the phases without the frozen time, which their clocks ran through."""
    phases = dict(job.phases)
    for times in frozen:
        first = "data" if frozen_time.was_waiting_for_data(evidence, whole.pid, times) else ""
        left_s = frozen_time.seconds_within([times], whole.from_t, whole.to_t)
        for name in sorted(phases, key=lambda name: (name != first, -phases[name])):
            taken_s = min(left_s, phases[name])
            phases[name], left_s = round(phases[name] - taken_s, 3), left_s - taken_s
    return phases


def _is_mostly_moving(account: Account, frozen: Sequence[Times]) -> bool:
    frozen_s = sum(frozen_time.seconds_within(frozen, s.first.t, s.last.t) for s in account.stretches)
    return frozen_s <= MOST_FROZEN_SHARE * account.seconds


def _rank_times(nodes: Sequence[Node], has_hung: bool) -> tuple[RankTime, ...]:
    """A rank may have run on several nodes in turn, and then the first node is the one that counts."""
    ranks = [rank for node in reversed(nodes) for rank in node.ranks]
    splits = {rank.rank: (has_hung and rank.split_if_hung) or rank.split for rank in ranks}
    return tuple(RankTime(rank, split) for rank in sorted(splits) if (split := splits[rank]))


def job_of(evidence: Evidence, nodes: Sequence[Node], has_hung: bool) -> Job:
    frozen = frozen_time.stretches(evidence, has_hung)
    hangs = tuple((round(from_t, 3), round(to_t, 3)) for from_t, to_t in frozen)
    job = replace(time_summary.job_of(evidence), error=_error(evidence), hangs=hangs)
    if not evidence.trainers:
        return job
    whole = time_account.of_whole_loop(evidence)
    pid = whole.pid if whole else evidence.trainers[0]
    if whole is not None:
        job = replace(job, phases=_phases(evidence, job, whole, frozen))
    if (shown := time_summary.account_of_lines(evidence)) and not _is_mostly_moving(shown, frozen):
        job = replace(job, lines=())
    claim = evidence.last(Rank, pid)
    if claim is None or claim.world < 2:
        return replace(job, seconds=frozen_time.time_split(evidence, evidence.trainers[0], frozen))
    return replace(
        job,
        seconds=frozen_time.time_split(evidence, pid, frozen),
        rank=claim.rank,
        ranks=_rank_times(nodes, has_hung),
    )
