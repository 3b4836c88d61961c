"""Measures the job at every tick, and turns what the probes say into evidence."""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec.structs import replace

from ..evidence.base import Record
from ..evidence.events import Attached, Missing, TorchCompiled, TorchCompiling
from ..evidence.run import Evidence, Exited
from ..evidence.samples import HeldForMemory, Progress, Sample, Tick
from ..evidence.snapshots import Threads
from ..probe import linux
from ..sources import machine, processes, py_spy, sandbox
from ..sources.code import Code
from ..sources.probes import Probes, Slot
from ..sources.processes import Member, Tree
from ..sources.pss import Scale
from .retention import Archive

MANY_PROCESSES = 12  # Reading more than these at every tick would take a noticeable share of a core.
UNPROBED = "steps and data loading times"
NO_PROBE = (
    "a Python process ran without the probe: it was started with -I, -E or -S or a new PYTHONPATH,"
    " or is older than 3.10. It was watched from outside"
)


class Observer:
    def __init__(
        self,
        evidence: Evidence,
        tree: Tree,
        probes: Probes | None,
        origin_ns: int,
        save: Callable[[Record], None],
    ) -> None:
        self.evidence, self.tree, self.code = evidence, tree, Code(evidence.start.cwd)
        self.slots: dict[int, Slot] = {}
        self.answers: dict[int, Threads] = {}
        self.tick = Tick(0)
        self.archive = Archive(evidence, save)
        self._probes, self._origin_ns = probes, origin_ns
        self._cgroups, self._scale = machine.cgroups(), Scale()
        self._missing: set[str] = set()
        self._unprobed: dict[int, int] = {}
        self._held_before_s, self._held_s = self._cgroups.held_for_memory_s(), 0.0

    def now(self) -> float:
        return round((time.monotonic_ns() - self._origin_ns) / 1e9, 3)

    def add(self, record: Record) -> None:
        self.archive.add(record)

    def missing(self, what: str, why: str) -> None:
        if what not in self._missing:
            self._missing.add(what)
            self.add(Missing(self.now(), 0, what, why))

    def progress(self, pid: int) -> Progress | None:
        return self.slots[pid].progress() if pid in self.slots else None

    def read_events(self) -> None:
        for event in self._probes.events() if self._probes else ():
            if isinstance(event, Threads):
                self.answers[event.pid] = event
                continue
            if isinstance(event, Attached) and self._probes:
                if event.pid in self.slots:  # It has called exec.
                    self.slots[event.pid].release()
                self.slots[event.pid] = self._probes.slot(event.slot)
                self.code.file(event.script)
                self.tree.follow(event.pid)
            self.add(self.code.annotate(event))

    def _exited(self, last: Sample, status: int | None) -> None:
        slot = self.slots.pop(last.pid, None)
        self._unprobed.pop(last.pid, None)
        if slot is not None:
            crash = self.code.annotate(slot.crash())
            self.add(Exited(self.now(), replace(last, progress=slot.progress()), status, crash))
            slot.release()

    def _notice_unprobed(self, member: Member) -> None:
        """The probe attaches early, but on a crowded machine even that can take a while."""
        looks = self._unprobed[member.pid] = self._unprobed.get(member.pid, 0) + 1
        is_due = looks == 20 or (looks < 20 and member.last.cpu_s > 0.5)
        lacks_it = is_due and self._probes and not member.stat.forked and processes.is_python(member.pid)
        if lacks_it and not self._helps_to_compile(member.pid):
            self.missing(UNPROBED, NO_PROBE)

    def _helps_to_compile(self, pid: int) -> bool:
        """torch.compile gives its own Pythons a new PYTHONPATH, and they have no loop to measure."""
        is_compiling = len(self.evidence.of(TorchCompiling)) > len(self.evidence.of(TorchCompiled))
        return is_compiling or "/torch/_inductor/" in linux.read(f"/proc/{pid}/cmdline")

    def _measure(self) -> Tick:
        t, alive = self.now(), self.tree.alive
        measure = Member.measure_unless_asleep if len(alive) > MANY_PROCESSES else Member.measure
        samples = tuple(measure(member, self.progress(member.pid)) for member in alive)
        rooms = [member.headroom_bytes for member in alive if member.headroom_bytes is not None]
        cores = self.evidence.start.machine.cores
        job_cpu_s = round(sum(member.stat.cpu_s for member in self.tree.members.values()), 2)
        return Tick(
            t,
            samples,
            pss_bytes=self._scale.total_bytes(t, samples),
            available_bytes=min([machine.available_bytes(self._cgroups), *rooms]),
            job_cpu_s=job_cpu_s,
            idle_core_s=machine.idle_s(cores) or round(len(cores) * t - job_cpu_s, 2),  # gVisor counts none.
            own_cpu_s=round(time.process_time() + py_spy.cpu_spent_s(), 2),
            throttled_s=self._cgroups.throttled_s(),
            oom_kills=self._cgroups.oom_kills(),
        )

    def _note_limits(self) -> None:
        if unmeasured := sandbox.unmeasured():
            self.missing(unmeasured, sandbox.WHY)
        held_s = round(self._cgroups.held_for_memory_s() - self._held_before_s, 2)
        if held_s - self._held_s > max(1, held_s / 100):  # The records thin out as they add up.
            self._held_s = held_s
            self.add(HeldForMemory(self.now(), held_s))

    def observe(self, last: bool = False) -> None:
        self.read_events()
        attached = set(self.slots)
        gone = self.tree.refresh()
        self.read_events()  # A process that is gone has said all that it will.
        for member in [*gone, *(m for m in self.tree.members.values() if m.stat.status is not None)]:
            self._exited(member.last, member.stat.status)
        for pid in attached - self.tree.members.keys():  # It lived and died between two ticks.
            self._exited(Sample(pid), None)
        self.tree.collect_orphans()
        for member in self.tree.alive:
            if member.pid not in self.slots:
                self._notice_unprobed(member)
        self.tick = self._measure()
        self.archive.tick(self.tick, last)
        self._note_limits()
