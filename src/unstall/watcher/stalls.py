"""Notices that the job has stopped getting on, and takes snapshots for as long as that lasts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ..evidence.remedies import RescueAsked, WorkersReplaced
from ..evidence.snapshots import Device, Process, Resumed, Snapshot
from ..findings import Finding
from ..probe import channel
from ..probe.channel import ASK_RESTART
from ..probe.remedies import names
from ..rules import remedy_report
from ..rules.model.stall import BLIND_PATIENCE
from ..sources import processes, py_spy, snapshots
from .interrupts import Interrupts
from .observer import Observer

FIRST_LOOK_S = 2.5  # Shorter pauses are common in healthy jobs, and a look wakes every process.
SLOW_STEP_GRACE, MOST_GRACE_S = 1.5, 3  # A job with slow steps gets this many more, up to a limit.
BUSY_START_S = 6.5  # A job that is busy starting is left in peace for this long.
STARTING_CORES = 0.5  # A main thread that wants this much of a core is busy starting.
SECOND_LOOK_S = 1.5  # Between closer looks, a thread that ticks once a second could seem still.
GAP_SHARE = 0.2  # of a stall's age, so that a long one costs ever fewer looks
LOOKS_IN_PATIENCE = 10  # Near --stall-after the looks stay this close, so that the verdict comes on time.
LATE_VERDICT_S = 10  # They stay so until this long after twice that time, which a silent GPU is given.
FREE_RESTARTS, RESTART_EVERY_S = 20, 300  # A job that keeps going quiet is looked at closely only so often.
ANSWER_LIMIT_S, ANSWER_EACH_S = 1, 0.02  # An agent polls four times a second, and agents share the cores.
ANSWER_POLL_S = 0.03  # A job that ends during a look is noticed within this long.
SUSPENDED_S = 8  # No tick is this late unless the watcher was stopped, and the job with it.
IDLE_CORES = 0.15  # Hung ranks that poll their sockets stay below this.
ANSWER_S = 6  # After this, the loader is taken to be one that cannot be healed.


class Stalls:
    def __init__(
        self,
        observer: Observer,
        wait_for_end: Callable[[float], bool],
        devices: Callable[[int, Sequence[Device]], tuple[Device, ...]],
        interrupts: Interrupts,
    ) -> None:
        self._interrupts = interrupts
        self._observer, self._wait_for_end, self._devices = observer, wait_for_end, devices
        self._beats: dict[int, int] = {}
        self._cpu: dict[int, float] = {}
        self._tick_t = self._since_t = self._paced_from_t = self._last_t = 0.0
        self._busy_t = self._main_busy_t = self._main_cpu_s = 0.0
        self._looks = self._restarts = 0
        self._step_s = 0.0

    def _usual_step_s(self) -> float:
        evidence = self._observer.evidence
        loops = [evidence.progress(pid) for pid in evidence.trainers[:1]]
        return next((round((p.last_t - p.began_t) / p.iterations, 3) for p in loops if p.iterations), 0)

    def _python(self, process: Process) -> Process:
        observer, pid = self._observer, process.pid
        answer = observer.answers.get(pid)
        threads, why = answer.threads if answer else None, ""
        if threads is None and process.status is None and processes.is_python(pid):
            try:  # No agent answered: native code holds the GIL, or the probe is not there.
                threads = tuple(thread for thread, _ in py_spy.dump(pid))
            except py_spy.StacksUnavailable as error:
                why = str(error)
        progress = observer.progress(pid)
        process = replace(
            process,
            sample=progress.sample if progress else -1,
            no_stacks=why,
            followed=pid in observer.tree.followed,
            groups=observer.code.annotate(answer.groups) if answer else (),
            devices=self._devices(pid, answer.devices if answer else ()),
        )
        return snapshots.with_python(process, threads or (), observer.code)

    def _snapshot(self) -> Snapshot | None:
        observer, t = self._observer, self._observer.now()
        agents = {pid: tid for pid, slot in observer.slots.items() if (tid := slot.agent_tid)}
        # The kernel's view first: waking an agent makes the job's threads wait for the GIL.
        found = snapshots.from_kernel(observer.tree.members.values(), set(agents.values()))
        observer.answers.clear()
        for pid in agents:
            if self._looks:
                observer.slots[pid].ask(channel.ASK_TRENDS)
            observer.slots[pid].ask(channel.ASK_THREADS)
        limit_s = ANSWER_LIMIT_S + ANSWER_EACH_S * len(agents)
        while agents.keys() - observer.answers.keys() and observer.now() - t < limit_s:
            if self._wait_for_end(ANSWER_POLL_S):
                return None
            observer.read_events()
        return Snapshot(
            t,
            self._since_t,
            self._step_s,
            tuple(map(self._python, found)),
            0 if self._since_t else self._main_busy_t,
        )

    def _has_progressed(self) -> bool:
        counts = {pid: slot.beats for pid, slot in self._observer.slots.items()}
        before, self._beats = self._beats, counts
        return any(beats != before.get(pid, 0) for pid, beats in counts.items())

    def _follow_cpu(self, t: float) -> None:
        """A job that computed for minutes and has now gone quiet gets close attention again."""
        main_cpu_s = sum(s.main_cpu_s + s.main_queued_s for s in self._observer.tick.samples)
        is_main_busy = main_cpu_s - self._main_cpu_s > STARTING_CORES * (t - self._tick_t)
        if is_main_busy and not self._looks and not self._since_t:
            self._main_busy_t = t
        self._main_cpu_s = main_cpu_s
        before, self._cpu = self._cpu, {s.pid: s.cpu_s + s.queued_s for s in self._observer.tick.samples}
        if sum(cpu - before.get(pid, 0) for pid, cpu in self._cpu.items()) > IDLE_CORES * (t - self._tick_t):
            self._busy_t = t
        elif (
            self._paced_from_t < self._busy_t < t - FIRST_LOOK_S
            and self._restarts < FREE_RESTARTS + t / RESTART_EVERY_S
        ):
            self._paced_from_t = self._busy_t
            self._restarts += 1

    def _is_due(self, t: float) -> bool:
        if not self._looks:
            is_starting = not self._since_t and t < BUSY_START_S and t - self._main_busy_t < FIRST_LOOK_S
            grace_s = min(MOST_GRACE_S, SLOW_STEP_GRACE * self._step_s)
            return not is_starting and t - self._since_t >= FIRST_LOOK_S + grace_s
        age, patience = t - self._paced_from_t, self._observer.evidence.start.stall_after_s
        gap = GAP_SHARE * age
        if age <= BLIND_PATIENCE * patience + LATE_VERDICT_S:
            gap = min(gap, patience / LOOKS_IN_PATIENCE)
        return t - self._last_t >= max(SECOND_LOOK_S, gap)

    def look(self) -> bool:
        """Return whether the picture of the stall has changed."""
        observer, t = self._observer, self._observer.tick.t
        suspended = t - self._tick_t > SUSPENDED_S
        self._follow_cpu(t)
        self._tick_t = t
        if self._interrupts.is_winding_down():
            return False
        if not (self._has_progressed() or suspended):
            if not self._is_due(t):
                return False
            snapshot = self._snapshot()
            self._tick_t = observer.now()
            if snapshot is None or self._interrupts.is_winding_down():
                return False
            if not self._has_progressed():
                observer.add(snapshot)
                self._looks, self._last_t = self._looks + 1, t
                return True
        if not (suspended or self._interrupts.is_progress()):
            return False
        was_stalled, self._looks = self._looks > 0, 0
        self._since_t = self._paced_from_t = observer.now()
        self._step_s = self._usual_step_s()
        if was_stalled:
            observer.add(Resumed(self._since_t))
        return was_stalled


class Cures:
    """The watcher's part in --fix: only it can tell a stuck worker from a slow one."""

    def __init__(self, observer: Observer, fixes: tuple[str, ...]) -> None:
        self._observer, self._may_heal = observer, names.HEAL_WORKERS in fixes
        self._asked: dict[tuple[int, int], float] = {}

    def rescue(self, hang: Finding) -> bool:
        """Has the job replace a worker that is stuck for good. Returns whether that is under way."""
        observer, t = self._observer, self._observer.now()
        stuck = remedy_report.stuck_worker(observer.evidence, hang) if self._may_heal else None
        if stuck is None or stuck[0] not in observer.slots:
            return False
        parent, _ = stuck
        if stuck not in self._asked:
            self._asked[stuck] = t
            place = next((f"{at.file}:{at.line}" for at in hang.locations), "")
            observer.add(RescueAsked(t, parent, hang.kind, hang.summary, place, *hang.fixes[:1]))
            observer.slots[parent].ask(ASK_RESTART)
        answers = observer.evidence.of(WorkersReplaced)
        was_answered = any(each.pid == parent and each.t > self._asked[stuck] for each in answers)
        return was_answered or t - self._asked[stuck] < ANSWER_S
