"""Decides whether `--on-hang exit` may end a job.

A wrong report costs a moment and is taken back, but a job that was ended is lost. So a finding is not enough:
nothing that belongs to the job may have computed, read or started, and no part of it may be out of sight.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..evidence.events import Raised
from ..evidence.ranks import JOINED, Launcher
from ..evidence.run import Evidence
from ..evidence.samples import Traffic
from ..findings import Finding
from .model import activity, out_of_sight, work
from .model.stall import Stall
from .model.what_failed import MOST_FAILED_STARTS
from .ranks.node_summary import Node
from .ranks.world import World, numbered, verb

_LOOPBACK = re.compile(r"(\w+://)?(localhost|127(\.\d+){3}|\[?::1\]?)(:\d+)?")


class Objection(NamedTuple):
    cause: Literal["no-hang", "at-work", "out-of-sight"]
    reason: str  # It follows "because".


def _traffic(evidence: Evidence, hang: Finding) -> Objection | None:
    """In a sandbox, a slow download shows only in the totals."""
    since_t = work.look_before(evidence, evidence.start.stall_after_s).t
    totals = [each for each in evidence.of(Traffic) if each.t >= since_t]
    if hang.certainty == "proven" or not totals:
        return None
    moved_bytes, seconds = totals[-1].total_bytes - totals[0].total_bytes, totals[-1].t - totals[0].t
    is_moving = moved_bytes > work.DATA_BYTES_PER_S * seconds
    return Objection("at-work", "it is reading or receiving data") if is_moving else None


def _local_work(evidence: Evidence, hang: Finding) -> Objection | None:
    is_proven = hang.certainty == "proven"
    seconds = 0 if is_proven else evidence.start.stall_after_s
    waits = work.threads_at_work(evidence, seconds)
    failures = [raised for raised in evidence.of(Raised) if raised.t > evidence.stall[-1].since_t]
    if is_proven and len(failures) > MOST_FAILED_STARTS:
        before = {process.pid for process in evidence.stall[0].processes}
        replacements = [process for process in evidence.stall[-1].processes if process.pid not in before]
        pool = {pid for process in replacements for pid in (process.pid, process.parent)}
        waits = [wait for wait in waits if wait.process.pid not in pool]
    elif work.brief_processes_work(evidence, seconds):
        return Objection("at-work", "it keeps starting processes that compute")
    if not waits:
        return None
    process = waits[0].process
    return Objection("at-work", f"its process {process.pid} ({process.name}) is {activity.doing(waits[0])}")


def _work_on_other_nodes(nodes: Sequence[Node]) -> Objection | None:
    for node in nodes[1:]:
        if not node.is_over and (node.is_working or any(rank.state == "working" for rank in node.ranks)):
            return Objection("at-work", f"its part on {node.host or 'another node'} is still working")
    return None


def _reaches_other_machines(evidence: Evidence, address: str) -> bool:
    if address.startswith("file:"):  # Under a scheduler, the file is likely to be on a shared disk.
        return bool(evidence.start.job)
    return bool(address) and not _LOOPBACK.fullmatch(address)


def _unseen_ranks(evidence: Evidence, nodes: Sequence[Node]) -> Objection | None:
    """A rank that has joined exists. One that has not may be starting, unless it could only start here."""
    world, advice = World(nodes), "Watch every node, with one --out folder for all"
    meetings = [node.meeting for node in world.nodes if node.meeting]
    addresses = [rank.address for rank in world.ranks] + [meeting.address for meeting in meetings]
    is_standalone = any(launcher.nodes == 1 for launcher in evidence.of(Launcher))
    spans_machines = not is_standalone and any(_reaches_other_machines(evidence, a) for a in addresses)
    if world.unseen and (spans_machines or any(rank.stage >= JOINED for rank in world.ranks)):
        missing = f"{numbered(world.unseen)} {verb(world.unseen, 'is', 'are')}"
        return Objection("out-of-sight", f"{missing} out of sight, and may be working. {advice}")
    if spans_machines and any(meeting.nodes > len(world.nodes) for meeting in meetings):
        return Objection("out-of-sight", f"another node is out of sight, and may be starting. {advice}")
    return None


def _unseen_server(stall: Stall, hang: Finding) -> Objection | None:
    if hang.certainty == "proven" or (wait := out_of_sight.client(stall)) is None:
        return None
    return Objection("out-of-sight", out_of_sight.explanation(wait.process.name))


def _counting_poll(stall: Stall) -> Objection | None:
    """A helper may be stuck for good while the loop that polls it is counting towards giving up on it."""
    if any(wait.polls and wait.node[0] == wait.node[1] for wait in stall.of_kind("working")):
        return Objection("at-work", "it counts while it polls, and may give up and go on by itself")
    return None


def objection(evidence: Evidence, hang: Finding | None, nodes: Sequence[Node] = ()) -> Objection | None:
    """Return why the job must not be ended now, or None if it may be.

    `nodes` are the digests of a distributed job's machines, that of the `evidence` first.
    """
    stall = Stall.of(evidence)
    if stall is None or hang is None or hang.severity != "problem":
        return Objection("no-hang", "it is not known to have hung")
    return (
        _unseen_server(stall, hang)
        or (_unseen_ranks(evidence, nodes) if nodes else None)
        or _local_work(evidence, hang)
        or _traffic(evidence, hang)
        or _counting_poll(stall)
        or _work_on_other_nodes(nodes)
    )
