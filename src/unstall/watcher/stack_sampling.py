"""Samples stacks in bursts: of start-up, of the loop, and of the processes that the loop waits for."""

from __future__ import annotations

import contextlib
import math
from itertools import takewhile

from ..evidence.base import user_frames
from ..evidence.data_flow import DataFlow
from ..evidence.events import Attached, ChildStarted, ScriptEnded, TorchLoaded
from ..evidence.ranks import Rank
from ..evidence.run import Evidence
from ..evidence.samples import EXACT_SAMPLES, Profile, Progress, Sample
from ..probe import channel
from ..sources import py_spy
from ..sources.code.data_flow import FileFlow
from ..sources.code.syntax import SourceFile
from ..sources.py_spy import Burst, StacksUnavailable
from .observer import Observer

FIRST_AT_S = 1
# A sample costs over half a millisecond, and starting the reader as much as 35 of them.
PER_SECOND = {"start-up": 15, "loop": 6, "workers": 15, "children": 15}
# A short loop needs more, for an error of a few points. Each pair is an age, and the rate until then.
YOUNG_LOOP_PER_SECOND = ((4, 40), (14, 20))
# py-spy reads every frame of every thread, idle ones too, so a sample can cost a thousand times as much.
# Past these shares of a core the rate is lowered, and then the bursts are cut short and spaced out.
BRIEF_SHARE, LASTING_SHARE = 0.06, 0.006  # the second for a loop that is no longer young
STARTING_S, SLACK_S = 0.03, 0.1  # of a reader's CPU time: for starting it, and beyond its share
FEWEST_PER_SECOND = 6  # py-spy would be slow to notice that it should stop.
COSTLIEST_SAMPLE_S = 0.04  # Beyond this the probe takes the samples, and only of the thread that trains.
SHORTEST_S, LONGEST_S, WORKERS_S = 5, 60, 2
LENGTH, SPACING = 2, 1 / 25  # of the phase's age: bursts grow longer, and at last apart
ENOUGH = 60  # samples, to name the lines that cost most
CHANGE_S = 0.1  # Subjects that take turns must not have a reader started at every tick.
WAITING_SHARE = 0.1
WAITED_S = 0.3  # for data, before the workers are worth a look
FAILURES_IN_A_ROW = 4
MOST_SCOPES = 400  # functions whose data flow is recorded


def _laggard(evidence: Evidence, live: dict[int, Progress]) -> int:
    """The rank that waits much less for the others than they do for it, if there is one."""
    loops = {
        rank.pid: live[rank.pid]
        for rank in evidence.of(Rank)
        if rank.pid in live and live[rank.pid].iterations
    }
    if len(loops) < 2:
        return 0
    pid = min(loops, key=lambda each: loops[each].peer_wait_s)
    lead_s = max(loop.peer_wait_s for loop in loops.values()) - loops[pid].peer_wait_s
    return pid if lead_s > WAITING_SHARE * (loops[pid].last_t - loops[pid].began_t) else 0


class _Series:
    def __init__(self, t: float) -> None:
        self.began_t = self.due_t = t
        self.burst: Burst | None = None
        self.burst_t = 0.0
        self.subject: object = None
        self.samples = 0
        self.share = BRIEF_SHARE  # of a core, for the present burst
        self.sample_s = 0.0  # of CPU time, in the last burst that was long enough to tell
        self.rested_t = t  # when the last burst will have been paid for

    def is_overspent(self, burst: Burst, t: float) -> bool:
        return burst.cpu_s() > STARTING_S + SLACK_S + self.share * (t - self.burst_t)

    def pay_for(self, burst: Burst, samples: int, t: float) -> None:
        """A reader that failed gives no samples, though it will have taken some."""
        if (spent_s := burst.cpu_s() - STARTING_S) > SLACK_S:
            self.sample_s = spent_s / max(1, samples, (t - self.burst_t) * FEWEST_PER_SECOND / 2)
        self.rested_t = self.burst_t + (spent_s - SLACK_S / 2) / self.share
        if self.is_overspent(burst, t):
            self.due_t = t

    def affordable(self, per_second: int) -> int:
        return max(FEWEST_PER_SECOND, round(min(per_second, self.share / max(self.sample_s, 1e-9))))


class _Flows:
    """Records the data flow of each of the user's functions in which a loop was sampled."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._files: dict[SourceFile, FileFlow] = {}
        self._asked: set[tuple[str, int]] = set()
        self._last: Profile | None = None

    def record(self) -> None:
        observer, evidence = self._observer, self._observer.evidence
        fresh = list(takewhile(lambda burst: burst is not self._last, reversed(evidence.of(Profile))))
        self._last = fresh[0] if fresh else self._last
        stacks = (hit.stack for burst in fresh if evidence.progress(burst.pid).began_t for hit in burst.hits)
        for path, line in sorted(
            {(f.file, f.line) for stack in stacks for f in user_frames(stack)} - self._asked
        ):
            if (path, line) in self._asked or len(evidence.of(DataFlow)) >= MOST_SCOPES:
                continue
            file = observer.code.file(path)
            with contextlib.suppress(RecursionError):  # Its lines are then judged by their stacks alone.
                if file not in self._files:
                    self._files[file] = FileFlow(file.tree)
                statements = self._files[file].scope_at(line)
                lines = {(path, n) for each in statements for n in range(each.line, each.end + 1)}
                if lines - self._asked:
                    observer.add(DataFlow(observer.now(), path, statements))
                self._asked |= lines
            self._asked.add((path, line))


class Profiler:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._series: dict[str, _Series] = {}
        self._from_inside, self._failures = False, 0
        self._before = (0.0, 0.0)
        self._flows = _Flows(observer)
        self._first_seen: dict[int, tuple[float, Sample]] = {}

    def _collect(self, series: _Series) -> None:
        observer, burst, series.burst = self._observer, series.burst, None
        if burst is None:
            return
        t, samples = observer.now(), 0
        try:
            seconds = round(min(burst.seconds, t - series.burst_t), 3)
            if (profile := burst.profile(series.burst_t, seconds)).hits:
                self._failures, samples = 0, len(profile.order)
                series.samples += samples
                observer.add(observer.code.annotate(profile))
        except StacksUnavailable as error:
            # It also fails on a process that is just then starting or ending.
            self._failures += burst.target in observer.slots
            if (
                str(error) == py_spy.REFUSED and burst.target in observer.slots
            ) or self._failures >= FAILURES_IN_A_ROW:
                self._give_up(error)
        series.pay_for(burst, samples, t)
        is_costly = burst.cpu_s() > 2 * SLACK_S  # Less may only be a slow start.
        if is_costly and series.sample_s > COSTLIEST_SAMPLE_S and not self._from_inside:
            self._give_up("reading the stacks of all its threads would slow the job")

    def _give_up(self, error: StacksUnavailable | str) -> None:
        self._from_inside = True
        self._observer.missing(EXACT_SAMPLES, f"{error}. Rougher ones were taken from inside the job")

    def _sample(self, phase: str, pid: int, subject: object = None) -> None:
        """A burst is cut short when its `subject` changes, so that it is of one thing."""
        t = self._observer.now()
        series = self._series.setdefault(phase, _Series(t))
        if subject != series.subject and t - series.burst_t > CHANGE_S + (t - series.began_t) / 50:
            series.due_t = t
            self._collect(series)
        if series.burst is not None or t < series.due_t or (t < series.rested_t and not self._from_inside):
            return
        age = t - series.began_t
        seconds = round(max(SHORTEST_S, min(LONGEST_S, LENGTH * age)))
        young = [rate for until_s, rate in YOUNG_LOOP_PER_SECOND if phase == "loop" and age < until_s]
        if young:
            seconds = min(seconds, max(SHORTEST_S, math.ceil(YOUNG_LOOP_PER_SECOND[-1][0] - age)))
        period_s = max(seconds, SPACING * age)
        if (
            phase in ("workers", "children") or self._from_inside
        ):  # Each sees little: a worker may end with its epoch.
            seconds, period_s = (
                WORKERS_S,
                1 + (age / 4 if series.samples < ENOUGH else min(age, 60 + age / 10)),
            )
        series.due_t, series.burst_t, series.subject = t + period_s, t, subject
        series.share = LASTING_SHARE if phase == "loop" and not young else BRIEF_SHARE
        try:
            if not self._from_inside:
                series.burst = Burst(pid, seconds, series.affordable([*young, PER_SECOND[phase]][0]))
                self._observer.tree.leave_out(series.burst.pid)
                return
        except StacksUnavailable as error:
            self._give_up(error)
        self._observer.slots[pid].ask(channel.ASK_PROFILE)

    def _waits_for_data(self, progress: Progress, t: float) -> bool:
        waited = progress.wait_s + (t - progress.waiting_since_t if progress.waiting_since_t else 0)
        (t_before, waited_before), self._before = self._before, (t, waited)
        is_lasting = waited > WAITED_S and waited > WAITING_SHARE / 2 * min(t - progress.began_t, LONGEST_S)
        return is_lasting and waited - waited_before > WAITING_SHARE * (t - t_before)

    def _awaited_child(self, trainer: int, live: dict[int, Progress]) -> int | None:
        """Return a child, such as an environment, of a loop that rests for more than its loaders."""
        observer, now = self._observer, self._observer.evidence.latest[trainer]
        first_t, first = self._first_seen.setdefault(trainer, (observer.tick.t, now))
        seconds = observer.tick.t - first_t
        ready_s = now.main_cpu_s + now.main_queued_s - first.main_cpu_s - first.main_queued_s
        if seconds - ready_s - live[trainer].wait_s < max(WAITED_S, WAITING_SHARE * seconds):
            return None
        started = (e for e in observer.evidence.of(ChildStarted)[-256:] if e.pid == trainer and not e.loader)
        children = [e.child for e in started if e.child in live and not live[e.child].steps]
        return max(children, key=lambda pid: observer.evidence.latest[pid].cpu_s, default=None)

    def look(self) -> None:
        observer = self._observer
        for series in self._series.values():
            if series.burst and (
                series.burst.done
                or series.is_overspent(series.burst, observer.now())
                or observer.now() - series.burst_t > series.burst.seconds + py_spy.DUMP_LIMIT_S
            ):
                self._collect(series)
        self._flows.record()
        t = observer.tick.t
        live = {s.pid: s.progress for s in observer.tick.samples if s.progress and s.pid in observer.slots}
        trainers = [pid for pid in observer.evidence.trainers if pid in live]
        ended = {event.pid for event in observer.evidence.of(ScriptEnded)}
        live = {pid: loop for pid, loop in live.items() if pid not in ended}
        trainer = next((pid for pid in trainers if pid in live), None)
        if trainers and trainer is None:  # The report then need not wait for the reader.
            self.finish()
            return
        if trainer is None:
            events = [*reversed(observer.evidence.of(TorchLoaded)), *observer.evidence.of(Attached)[:8]]
            if t > FIRST_AT_S and (starting := next((e.pid for e in events if e.pid in live), None)):
                self._sample("start-up", starting, starting)
            return
        if "start-up" in self._series:
            self._collect(self._series["start-up"])
        trainer = _laggard(observer.evidence, live) or trainer
        # What comes after the last step, such as a final save, must not be spread over the loop.
        self._sample(
            "loop", trainer, (trainer, bool(live[trainer].first_step_t), bool(observer.evidence.stall))
        )
        loading = [pid for pid, p in live.items() if (p.fetches or p.fetching_since_t) and not p.began_t]
        loading = [pid for pid in loading if observer.tree.members[pid].stat.parent == trainer] or loading
        if self._waits_for_data(live[trainer], t) and loading:
            self._sample(
                "workers", max(loading, key=lambda pid: (bool(live[pid].fetching_since_t), live[pid].last_t))
            )

        if child := self._awaited_child(trainer, live):
            self._sample("children", child)

    def catch_up(self) -> None:
        """Take in the samples of bursts that still go on, so that a fault that has just begun is in them."""
        for series in self._series.values():
            if series.burst:
                series.due_t = 0
        self.finish()

    def finish(self) -> None:
        for burst in (series.burst for series in self._series.values() if series.burst):
            burst.cut_short()
        for series in self._series.values():
            self._collect(series)
        self._flows.record()
