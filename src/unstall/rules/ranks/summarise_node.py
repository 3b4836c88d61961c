"""Sums one node's evidence up."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ...evidence.base import Stack, passes_through, user_frames
from ...evidence.events import BatchSeen, Raised
from ...evidence.gpu import GpuRefused
from ...evidence.ranks import GpuWaited, Launcher, Rank
from ...evidence.run import Evidence
from ...findings import Finding
from .. import advice
from ..model import activity, collectives, frozen_time, rank_roster, thread_progress, timeline, work
from ..model.loading import loading_lines
from ..model.memory_series import hottest_line
from ..model.stall import Stall
from ..model.wait_graph import node_of
from ..phrases import blame, error_line, inside
from .node_summary import Meeting, Node, Pace, Standing
from .rank_exits import Ending, Endings, is_timeout, was_interrupted

SENDING_BYTES = 20_000  # between two looks; less is keep-alives
SHORTEST_TIMEOUT_S = 5  # A rank that aborts after a shorter wait has not timed out.
_BY_NCCLS_WATCHDOG = (-signal.SIGABRT, -signal.SIGSEGV)  # It aborts, and can crash in tearing down.
LOOKS_AT_AN_ABORT = 3  # The last may find a rank already dying, with no stack and no answer from its probe.
SEALED_S = 8  # for a rank in which no thread is left to wake another
CLEAN_UP_S = 0.5  # a kill that comes later than this after another rank's failure is the launcher's
FEWEST_STEPS = 4  # Fewer are mostly warm-up, and give no pace.
TIMED_WINDOWS = 8  # The latest are kept, so that a node's digest stays small.


def _own_lines(evidence: Evidence, pid: int) -> tuple[Stack, ...]:
    """Backward comes last: it is slow because the forward pass before it is."""
    loop, seconds = evidence.progress(pid), defaultdict[tuple[bool, Stack], float](float)
    for stack, each in timeline.profiled(evidence, {pid}, loop.began_t, loop.last_t):
        if user_frames(stack) and not collectives.called(stack):
            seconds[passes_through(stack, "torch/autograd/__init__.py"), user_frames(stack)] += each
    large = [
        key
        for key in sorted(seconds, key=lambda key: -seconds[key])[:3]
        if seconds[key] > sum(seconds.values()) / 10
    ]
    return tuple(stack for _, stack in sorted(large, key=lambda key: key[0]))


def _pace(evidence: Evidence, pid: int) -> Pace | None:
    loop = evidence.progress(pid)
    if loop.iterations < FEWEST_STEPS:
        return None
    steps, sample = loop.iterations, evidence.latest[pid]
    loader = next((loader for loader, _ in timeline.loaders_of(evidence, pid)), None)
    shapes = [
        seen.shape
        for seen in evidence.of(BatchSeen)
        if loader and (seen.pid, seen.loader) == (pid, loader.loader)
    ]
    loading = loading_lines(evidence, set(timeline.workers_of(evidence, pid)) or {pid})
    windows = [window for window in evidence.of(GpuWaited) if window.pid == pid][-TIMED_WINDOWS:]
    return Pace(
        gpu_waits={step: s for w in windows for step, s in enumerate(w.seconds, w.first_step) if s},
        step_s=(loop.last_t - loop.began_t) / steps,
        peer_wait_s=loop.peer_wait_s / steps,
        data_wait_s=(loop.wait_s - loop.wait_before_step_s) / steps,
        cpu_s=loop.loop_cpu_s / steps,
        queued_s=loop.loop_cpu_s / steps * sample.main_queued_s / max(sample.main_cpu_s, 1e-9),
        wall_s=evidence.now,
        shape=shapes[0] if shapes else (),
        loader=loader.site if loader else (),
        lines=_own_lines(evidence, pid),
        loading=tuple(user_frames(stack) for _, stack in loading[:2]),
        more_workers=advice.loader_call(loader, num_workers=max(2, 2 * loader.workers)) if loader else "",
    )


def _is_sending(stall: Stall, pid: int) -> bool:
    graph = stall.graph
    (earlier, _), (process, _) = graph.before[pid, pid], graph.threads[pid, pid]
    was = {(d.fd, d.target): d for d in earlier.descriptors}
    moved = sum(
        thread_progress.bytes_beyond_heartbeats(was.get((d.fd, d.target)), d, graph.seconds)
        for d in process.descriptors
        if d.peer
    )
    pairs = ((graph.before.get(node_of(process, t)), t) for t in process.threads if "gloo" in t.name)
    return moved > SENDING_BYTES or any(
        old and thread_progress.is_busy(old[1], new, graph.seconds) for old, new in pairs
    )


def _in_stall(stall: Stall, standing: Standing) -> Standing:
    wait = stall.wait((standing.pid, standing.pid))
    seconds = stall.seconds_in(wait) if wait.kind == "collective" else stall.seconds
    standing = replace(
        standing,
        site=blame(wait.stack),
        inside=inside(wait.stack),
        decisions=wait.thread.decisions,
        groups=wait.process.groups,
        seconds=seconds,
        is_overdue=stall.is_long(seconds) and wait.kind != "device",  # `gpu-stuck` says when that is overdue.
        uses_nccl=collectives.uses_nccl(wait.process),
        gpu_faults=tuple(fault for device in wait.process.devices for fault in device.faults),
    )
    if wait.kind == "collective" and not seconds:
        return replace(standing, doing="exchanging data with other ranks")
    if wait.kind == "collective":
        return replace(
            standing, state="waiting", doing=wait.name, is_sending=_is_sending(stall, standing.pid)
        )
    worker = stall.worker_for(wait)
    if seconds >= SEALED_S and stall.no_thread_can_wake(wait.process):
        standing = replace(standing, is_overdue=True)
    if wait.kind == "stopped":
        standing = replace(standing, cause="suspended")
    return replace(standing, state="working" if worker else "idle", doing=activity.doing(worker or wait))


def _has_waited(standing: Standing) -> bool:
    return standing.state == "waiting" and standing.seconds > SHORTEST_TIMEOUT_S


def _ended(standing: Standing, ending: Ending, first_t: float) -> Standing:
    """`standing` is how it stood when it was last looked at."""
    is_first = ending.t <= first_t
    has_waited = _has_waited(standing)
    if has_waited and standing.uses_nccl and ending.status in _BY_NCCLS_WATCHDOG:
        return replace(standing, state="gave-up", status=ending.status, is_first=is_first)
    was_ended = has_waited and ending.status == -signal.SIGABRT
    was_ended |= ending.status == -signal.SIGKILL and ending.t > first_t + CLEAN_UP_S
    if standing.seconds and (
        was_ended
        or ending.state == "stopped"
        or (ending.state == "stranded" and standing.state == "waiting" and standing.is_overdue)
    ):
        return replace(standing, status=ending.status, is_first=is_first)
    return replace(
        standing,
        state="stopped" if was_ended else ending.state,
        doing=ending.doing,
        cause=ending.cause,
        site=ending.site,
        inside=standing.inside if standing.site[:1] == ending.site[:1] else "",
        groups=ending.groups,
        status=ending.status,
        is_first=is_first,
    )


def _as_last_seen(stall: Stall, pid: int, most_looks: int | None = None) -> Stall | None:
    """Return the stall as it stood when a process was last seen alive in it, twice in a row."""
    looks = stall.evidence.stall[:most_looks]
    is_alive = [
        any(p.pid == pid and p.status is None and p.threads for p in look.processes) for look in looks
    ]
    for count in range(len(looks), 1, -1):
        if is_alive[count - 1] and is_alive[count - 2]:
            seen = stall if count == len(looks) else Stall(stall.evidence, looks[:count])
            return seen if (pid, pid) in seen.graph.threads and (pid, pid) in seen.graph.before else None
    return None


def _before_abort(stall: Stall, standing: Standing) -> Standing | None:
    """Return how a rank stood in its wait for NCCL, if it was in one at any of the last few looks."""
    looks = stall.evidence.stall
    for count in range(len(looks), max(1, len(looks) - LOOKS_AT_AN_ABORT), -1):
        if seen := _as_last_seen(Stall(stall.evidence, looks[:count]), standing.pid, count):
            stood = _in_stall(seen, standing)
            if stood.uses_nccl and _has_waited(stood):
                return stood
    return None


def _standings(evidence: Evidence, ranks: Sequence[Rank], stall: Stall | None) -> tuple[Standing, ...]:
    endings = Endings(evidence)
    ended = {rank.pid: ending for rank in ranks if (ending := endings.of(rank.pid))}
    first_t = min((ending.t for ending in ended.values() if ending.state != "finished"), default=0)
    found = []
    for rank in ranks:
        steps = evidence.progress(rank.pid).iterations
        standing = Standing(
            rank.rank, rank.world, rank.pid, "working", rank.stage, rank.address, rank.backend, steps
        )
        was_aborted = rank.pid in ended and ended[rank.pid].status in _BY_NCCLS_WATCHDOG
        if stall and was_aborted and (waiting := _before_abort(stall, standing)):
            standing = waiting
        elif stall and (seen := _as_last_seen(stall, rank.pid)):
            in_stall = _in_stall(seen, standing)
            standing = in_stall if seen is stall or in_stall.uses_nccl else standing
        standing = _ended(standing, ended[rank.pid], first_t) if rank.pid in ended else standing
        if standing.state == "failed" and not standing.site:  # A kill leaves no line, so its loop stands in.
            loader = evidence.loader(rank.pid, evidence.progress(rank.pid).loader)
            standing = replace(standing, site=loader.loop if loader else hottest_line(evidence, rank.pid))
        refused = evidence.last(GpuRefused, rank.pid)
        found.append(replace(standing, refused_at=blame(refused.site)[:1] if refused else ()))
    return tuple(found)


def _meeting(evidence: Evidence, stall: Stall | None) -> Meeting | None:
    launcher = next(reversed(evidence.of(Launcher)), None)
    if launcher is None:
        return None
    meeting = Meeting(launcher.nodes, launcher.address)
    for raised in evidence.of(Raised):
        error = raised.errors[0]
        if collectives.launcher_phase(error.stack) == "meeting" and is_timeout(error):
            return replace(meeting, seconds=raised.t - launcher.t, gave_up=error_line(error))
    if stall is not None and stall.of_kind("meeting"):
        return replace(meeting, seconds=stall.seconds, is_overdue=stall.is_long(stall.seconds))
    return None


def _with_times(evidence: Evidence, standing: Standing) -> Standing:
    pid = standing.pid
    if not evidence.progress(pid).began_t:
        return standing
    split, split_if_hung = (
        frozen_time.time_split(evidence, pid, frozen_time.stretches(evidence, has_hung))
        for has_hung in (False, True)
    )
    return replace(
        standing,
        pace=_pace(evidence, pid),
        split=split,
        split_if_hung=split_if_hung if evidence.stall else None,
    )


def node(evidence: Evidence, stopper: Finding | None, costs: Sequence[Finding] | None) -> Node:
    """Without `costs`, the ranks' pace is left out too: a hang needs neither, and they take time."""
    attempts, end, start = rank_roster.attempts(evidence), evidence.end, evidence.start
    ranks = sorted(attempts[-1], key=lambda rank: rank.rank) if attempts else []
    stall = None if end is not None and not end.exit_code else Stall.of(evidence)
    standings = _standings(evidence, ranks, stall)
    numbers = [start.node, *(r.node for r in ranks[:1]), *(e.node for e in evidence.of(Launcher)[-1:])]
    at_work = {w.process.pid for w in work.threads_at_work(evidence, start.stall_after_s)} if stall else set()
    return Node(
        host=start.host,
        number=next((number for number in numbers if number >= 0), -1),
        job=start.job,
        attempt=max((rank.attempt for rank in ranks), default=0),
        is_over=end is not None,
        exit_code=end.exit_code if end else 0,
        in_notebook=start.in_notebook,
        is_glimpse=start.attached_late,
        was_interrupted=was_interrupted(evidence),
        ranks=standings if costs is None else tuple(_with_times(evidence, s) for s in standings),
        restarted_after=_standings(evidence, attempts[-2], None) if len(attempts) > 1 else (),
        meeting=_meeting(evidence, stall),
        stopper=stopper,
        costs=tuple(costs or ()),
        is_working=bool(at_work),
        may_be_starting=bool(at_work - {rank.pid for rank in ranks}),
    )
