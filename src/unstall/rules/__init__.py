"""Pure functions from evidence to findings. They touch no clock, file or process.

`nodes` are the digests of a distributed job's machines, that of the `evidence` first. Without them the job is
taken to have this one machine.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from ..evidence.events import Missing
from ..evidence.run import Evidence
from ..findings import Finding, Report
from ..kinds import KINDS
from . import attempts, job_figures, ranks, remedy_report, spans, time_spans
from .conclusion import conclude
from .cure_from_a_cell import with_cure
from .memory import copy_on_write, memory_leak
from .model import activity, frozen_time, out_of_sight, timeline
from .model.stall import Stall
from .ranks import summarise_node
from .ranks.node_summary import Node
from .registry import on_cost, on_failure, on_hang, on_unexplained_hang
from .remedy_report import cured_hangs

SETTLED_S = 30  # costs measured over a shorter loop than this wait for the closing report


def _local_hang(evidence: Evidence) -> Finding | None:
    stall = Stall.of(evidence)
    if stall is None or stall.was_outlived:
        return None
    found = next(chain(on_hang.findings(stall), on_unexplained_hang.findings(stall)), None)
    return None if found and found.certainty != "proven" and out_of_sight.is_all_elsewhere(stall) else found


def _failure(evidence: Evidence) -> Finding | None:
    has_ended_itself = evidence.end is not None and not evidence.end.ended_by_unstall
    return next(on_failure.findings(evidence), None) if has_ended_itself else None


def _local_stopper(evidence: Evidence) -> Finding | None:
    failure = _failure(evidence)
    if failure is not None and failure.severity == "problem":
        return failure
    return _local_hang(evidence) or failure


def costs(evidence: Evidence) -> list[Finding]:
    """What slows one machine's part of the job, or fills its memory."""
    return list(on_cost.findings(evidence))


def digest(evidence: Evidence, found: Sequence[Finding] | None) -> Node:
    """One machine's part of a distributed job, with the costs `found` in it, if any were sought."""
    return summarise_node.node(evidence, _local_stopper(evidence), found)


def hang(evidence: Evidence, nodes: Sequence[Node] = ()) -> Finding | None:
    """Why the job is stuck now, if it is."""
    if not ranks.is_distributed(evidence):
        return _local_hang(evidence)
    return ranks.stopper(nodes or [digest(evidence, None)]) if len(evidence.stall) > 1 else None


def _interrupted_hang(evidence: Evidence, nodes: Sequence[Node]) -> Finding | None:
    """Return the hang that a signal broke into. What died or failed after that is only its effect."""
    if not evidence.stall or not (evidence.hang_was_interrupted or evidence.was_asked_to_stop):
        return None
    return _hang_at_last_look(evidence, nodes)


def _hang_at_last_look(evidence: Evidence, nodes: Sequence[Node]) -> Finding | None:
    before = evidence.until(evidence.stall[-1].t)
    found = hang(before, [digest(before, None), *nodes[1:]] if nodes else ())
    return found if found and found.severity == "problem" else None


def doing(evidence: Evidence) -> activity.Activity | None:
    """What a job that is quiet, but not known to have hung, is doing."""
    found = activity.describe(evidence)
    if (
        found
        and ranks.is_distributed(evidence)
        and (story := ranks.whereabouts(summarise_node.node(evidence, None, None)))
    ):
        return found._replace(sentence=f"{found.lead}. {story}")
    return found


def _nodes(evidence: Evidence, given: Sequence[Node]) -> Sequence[Node]:
    return given or ([digest(evidence, costs(evidence))] if ranks.is_distributed(evidence) else [])


def diagnose(evidence: Evidence, nodes: Sequence[Node] = ()) -> list[Finding]:
    """Return the causes of all that is wrong with a run, most important first."""
    nodes = _nodes(evidence, nodes)
    stopper = _interrupted_hang(evidence, nodes) or (
        ranks.stopper(nodes) if nodes else _local_stopper(evidence)
    )
    return [
        time_spans.dated(evidence, each, _when_it_stopped(evidence, nodes, each) if each is stopper else None)
        for each in conclude(ranks.costs(nodes) if nodes else costs(evidence), stopper, evidence)
    ]


def _when_it_stopped(evidence: Evidence, nodes: Sequence[Node], stopper: Finding) -> frozen_time.Times:
    failure = _failure(evidence) if _has_hung(evidence, nodes) or stopper.severity == "note" else stopper
    has_failed = not evidence.stall or (failure is not None and failure.kind == stopper.kind)
    return time_spans.of_failure(evidence) if has_failed else frozen_time.last_stall(evidence)


def _has_hung(evidence: Evidence, nodes: Sequence[Node]) -> bool:
    """Tell whether the job's last stall is a hang, and not just a quiet time before a crash."""
    if not frozen_time.is_stalled(evidence):
        return False
    if evidence.end is None:
        return (found := hang(evidence, nodes)) is not None and found.severity == "problem"
    if evidence.end.ended_by_unstall or _interrupted_hang(evidence, nodes):
        return True
    return bool(evidence.failed and hang(evidence, nodes) and _hang_at_last_look(evidence, nodes))


def early_costs(evidence: Evidence) -> list[Finding] | None:
    """The costs so far, once the loop has run for long enough to tell."""
    loop = timeline.loop_of(evidence)
    return costs(evidence) if loop is not None and loop.last_t - loop.began_t > SETTLED_S else None


def early_warnings(
    evidence: Evidence, found: list[Finding] | None, nodes: Sequence[Node] = ()
) -> list[Finding]:
    """The problems that are worth interrupting a running job's output for, given its `early_costs`."""
    if found is None:
        found = [*memory_leak.urgent_leaks(evidence), *copy_on_write.without_a_loop(evidence)]
    elif ranks.is_distributed(evidence):
        found = ranks.costs(nodes or [digest(evidence, found)])
    return [
        f for f in conclude(found, run=evidence) if f.severity == "problem" and KINDS[f.kind].is_said_early
    ]


def report(evidence: Evidence, remarks: tuple[str, ...] = (), nodes: Sequence[Node] = ()) -> Report:
    if evidence.spans:
        merged = attempts.merged if evidence.spans[-1].start.attempt > 1 else spans.merged
        return merged([_report(span, remarks, ()) for span in evidence.spans])
    return _report(evidence, remarks, nodes)


def _report(evidence: Evidence, remarks: tuple[str, ...], nodes: Sequence[Node]) -> Report:
    unseen = dict.fromkeys(f"Not measured: {gap.what}, because {gap.why}." for gap in evidence.of(Missing))
    if nodes := _nodes(evidence, nodes):
        remarks = (*ranks.remarks(nodes), *remarks)
    start = evidence.start
    job = None if start.attached_late else job_figures.job_of(evidence, nodes, _has_hung(evidence, nodes))
    findings, account = (
        tuple(with_cure(evidence, each) for each in diagnose(evidence, nodes)),
        remedy_report.account(evidence),
    )
    if evidence.was_asked_to_stop and not _interrupted_hang(evidence, nodes) and (quiet := doing(evidence)):
        remarks = (*remarks, f"Just before it was stopped: {quiet.sentence}")
    return Report(
        job=job,
        findings=findings,
        remedies=account,
        remarks=(*unseen, *remarks),
        past_findings=cured_hangs(evidence),
        parts=(spans.part_of(job, start.cell, start.rerun_of),) if start.cell else (),
    )
