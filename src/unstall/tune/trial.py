"""Runs one trial apart from the terminal, ends it with no chance to save, and says how it went."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Literal, TypeVar

import msgspec

from ..errors import UserError
from ..evidence.events import Attached, Event, Raised
from ..evidence.trials import CardUse, OptimizerBuilt, TrialDone, TrialStep
from ..launch import callers_environment
from ..probe import linux
from ..probe.signatures import is_about_memory
from ..probe.trial import VARIABLE
from ..sources import machine, processes
from ..sources.nvml import free_gpu_bytes
from ..sources.probes import Probes, Slot
from ..sources.pss import Footprint
from .budget import Budget
from .search import Reading

POLL_S = 0.01
# A loop with no backward pass may be a first pass over the data, so training is given time to begin.
NO_BACKWARD_S = 20
OUTPUT_KEPT_BYTES = 16384

Ending = Literal["ran", "over", "failed", "silent", "interrupted"]
E = TypeVar("E", bound=Event)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# These remove the job's files from /dev/shm once it has died, and then leave by themselves.
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker")
_libc = ctypes.CDLL(None)


def _be_expendable() -> None:
    """Die with the tuner, and be the kernel's first choice if memory runs out after all."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


class TrialProcess:
    """Unlike `launch.Job`, it gets none of our signals: many jobs answer Ctrl-C by writing a checkpoint."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], output: IO[bytes]) -> None:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            self._process = subprocess.Popen(
                command,
                env={**callers_environment(), **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=_be_expendable,
            )
        except OSError as error:
            raise UserError(f"cannot run {command[0]}: {error.strerror}", 126) from None
        self._tree = processes.Tree(self._process.pid, os.getpid())
        self._listed = 0.0
        self.largest_rss_bytes = 0  # known once it has ended by itself

    def status(self) -> int | None:
        """None while it runs; negative for a signal."""
        if self._process.returncode is None:
            pid, status, usage = os.wait4(self._process.pid, os.WNOHANG)
            if pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                # The count starts from the size of the process that forked it.
                if usage.ru_maxrss * 1024 > linux.fields("/proc/self/status").get("VmHWM", 0):
                    self.largest_rss_bytes = usage.ru_maxrss * 1024
        return self._process.returncode

    def pids(self) -> list[int]:
        if time.monotonic() - self._listed > 0.05:
            self._tree.refresh()
            self._listed = time.monotonic()
        return [member.pid for member in self._tree.alive]

    def kill(self) -> None:
        deadline = time.monotonic() + processes.GRACE_S
        self._tree.refresh()
        while self._tree.alive and time.monotonic() < deadline:
            for member in self._tree.alive:
                words = linux.read(f"/proc/{member.pid}/cmdline")
                if not any(name in words for name in _CLEANERS):
                    with contextlib.suppress(OSError):
                        os.kill(member.pid, signal.SIGKILL)
            time.sleep(0.01)
            self._tree.refresh()
        self._tree.end()
        self._process.poll()


class Plan(msgspec.Struct, frozen=True):
    """What the probe is told. A trial lasts for `steps` and for `seconds`."""

    steps: int
    seconds: float = 0
    weigh: bool = True
    loader_site: str = ""
    loader: dict[str, int | bool | None] = {}
    threads: int = 0
    remedies: tuple[str, ...] = ()
    gpu_cap_bytes: int = 0
    gpu_free: dict[str, int] = {}
    scratch: str = ""


@dataclass
class Run:
    """Everything that one trial showed."""

    ending: Ending = "ran"
    status: int | None = None  # None if we ended it
    seconds: float = 0
    ram_bytes: int = 0
    ram_ran_out: bool = False
    output: str = ""
    events: list[Event] = field(default_factory=list)
    steps: list[TrialStep] = field(default_factory=list)  # of the first process to take one
    card: CardUse | None = None  # the highest peak of any process
    done: TrialDone | None = None
    beats: list[tuple[float, int]] = field(default_factory=list)  # time and count, with no backward pass

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def peak_bytes(self) -> int:
        return self.card.peak_bytes if self.card else self.ram_bytes

    @property
    def iterations(self) -> int:
        return len(self.steps) or (self.beats[-1][1] if self.beats else 0)

    def reading(self) -> Reading | None:
        if self.ending != "ran":
            return None
        if not self.steps:
            return Reading(self.peak_bytes)
        first, step = self.steps[0], self._settled_steps()[0]
        steady = step.peak_bytes
        if first.peak_bytes:  # What has come to be held since, such as an optimizer's state, lies under it.
            counted = first.peak_bytes + max(0, step.held_bytes - first.held_bytes)
            # Only glibc's allocator is counted. What another holds shows as resident.
            resident = step.peak_bytes - step.below_peak_bytes + first.below_peak_bytes
            steady = min(steady, max(counted, resident))
        covered = max(0, step.earlier_peak_bytes - steady)
        drift = self.steps[-1].peak_bytes - steady - covered
        below_peak = step.below_peak_bytes - (step.peak_bytes - steady)
        return Reading(self.peak_bytes, step.held_bytes, step.freed_bytes, below_peak, drift, covered)

    def _settled_steps(self) -> list[TrialStep]:
        """Those that come after the first update, and so hold all that a step needs."""
        return [step for step in self.steps if step.updates] or self.steps[1:] or self.steps

    @property
    def late_drift_bytes(self) -> int:
        """How much the peak still rose in the second half."""
        steps = self._settled_steps()
        return steps[-1].peak_bytes - steps[len(steps) // 2].peak_bytes if steps else 0

    def errors(self) -> list[str]:
        """Earliest first: under a launcher, the last error only says that a rank has failed."""
        raised = [event for event in self.all(Raised) if event.where in ("main", "process")]
        errors = [f"{error.type}: {error.message}" for event in raised for error in reversed(event.errors)]
        return errors or ["\n".join(self.output.strip().splitlines()[-8:])]

    def error_line(self) -> str:
        return self.errors()[0].strip().rpartition("\n")[2][:400]


def _tail(output: IO[bytes]) -> str:
    size = os.fstat(output.fileno()).st_size
    data = os.pread(output.fileno(), OUTPUT_KEPT_BYTES, max(0, size - OUTPUT_KEPT_BYTES))
    text = re.sub(r"\x1b\[[0-9;]*m", "", data.decode(errors="replace"))
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


class Runner:
    """`on_tick` is told how the trial stands, and returns whether to go on."""

    def __init__(self, patience_s: float, on_tick: Callable[[Run], bool]) -> None:
        self.patience_s, self._on_tick = patience_s, on_tick
        self._cgroups = machine.Cgroups()
        self._probes = Probes(time.monotonic_ns())

    def run(self, command: Sequence[str], plan: Plan, budget: Budget, past_budget: bool = False) -> Run:
        gpu_free, kills = free_gpu_bytes(), self._cgroups.oom_kills()
        cap = 0 if past_budget else budget.asked_bytes or 0
        # Until a trial shows where the job trains, a budget meant for its GPU must not limit its RAM.
        undecided = past_budget and bool(gpu_free)
        ram_stop = budget.safe_ram_bytes if undecided else budget.ram_stop_bytes(past_budget)
        with tempfile.TemporaryDirectory(prefix="unstall-") as scratch, tempfile.TemporaryFile() as output:
            plan = msgspec.structs.replace(plan, gpu_free=gpu_free, gpu_cap_bytes=cap, scratch=scratch)
            environment = {**self._probes.environment(), VARIABLE: msgspec.json.encode(plan).decode()}
            if plan.remedies:
                environment["UNSTALL_FIX"] = ",".join(plan.remedies)
            process = TrialProcess(command, environment, output)
            try:
                run = self._follow(process, plan, ram_stop, budget.available_ram_bytes // 25)
            finally:
                process.kill()
            list(self._probes.events())  # What it said after its verdict is not the next trial's.
            run.output = _tail(output)
        was_killed = run.status in (-signal.SIGKILL, 137) or re.search("Killed|SIGKILL", run.output)
        if run.ending == "failed" and (
            any(map(is_about_memory, run.errors())) or (was_killed and self._cgroups.oom_kills() > kills)
        ):
            run.ending = "over"
        return run

    def _follow(self, process: TrialProcess, plan: Plan, ram_stop: int, reserve: int) -> Run:
        run, footprint, slots = Run(), Footprint(), list[Slot]()
        began = moved = time.monotonic()
        looked, pulse = 0.0, 0
        while True:
            run.status = process.status()
            _take_events(run, self._probes, slots)
            footprint.measure(process.pids())
            now = time.monotonic()
            run.ram_bytes, run.seconds = max(footprint.peak_bytes, process.largest_rss_bytes), now - began
            run.ram_ran_out = run.ram_bytes > ram_stop
            if now - looked > 0.05 or run.status is not None:
                looked = now
                run.ram_ran_out |= machine.available_bytes(self._cgroups) < reserve
                if not run.steps and (count := _note_beats(run, slots)) != pulse:
                    moved, pulse = now, count
                elif run.steps and len(run.steps) != pulse:
                    moved, pulse = now, len(run.steps)
            if not self._on_tick(run):
                run.ending = "interrupted"
            elif run.ram_ran_out or (run.card and 0 < plan.gpu_cap_bytes < run.card.peak_bytes):
                run.ending = "over"
            elif run.status and not run.done:
                run.ending = "failed"
            elif now - moved > self.patience_s:
                run.ending = "silent"
            elif not (run.done or run.status == 0 or _only_infers(run, plan)):
                time.sleep(POLL_S)
                continue
            return run


def _take_events(run: Run, probes: Probes, slots: list[Slot]) -> None:
    for event in probes.events():
        if isinstance(event, TrialStep):
            if not run.steps or run.steps[0].pid == event.pid:
                run.steps.append(event)
            if event.card and event.card.peak_bytes > (run.card.peak_bytes if run.card else 0):
                run.card = event.card
        elif isinstance(event, TrialDone):
            run.done = event
        elif isinstance(event, Event):
            run.events.append(event)
            if isinstance(event, Attached):
                slots.append(probes.slot(event.slot))


def _note_beats(run: Run, slots: list[Slot]) -> int:
    seen = [(p.batches or p.passes, p.last_t) for p in (slot.progress() for slot in slots[:64]) if p.last_t]
    count, t = max(seen, default=(0, 0))
    if count > run.iterations:
        run.beats.append((t, count))
    return count


def _only_infers(run: Run, plan: Plan) -> bool:
    means_to_train = bool(run.steps) or bool(run.all(OptimizerBuilt))
    if means_to_train or run.iterations < plan.steps:
        return False
    return run.beats[-1][0] - run.beats[0][0] > NO_BACKWARD_S
