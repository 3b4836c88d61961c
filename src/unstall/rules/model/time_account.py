"""The account of a loop's time: every second is put down to a stack, and so to a phase and a line.

`of_run` gives the account of the steady loop, and `all_to_judge` also gives one for each training and each
other process that trains. The probe's clocks give the waits for loaders and the backward passes exactly.
Stack samples share out each of those, and all the rest. What each entry costs is decided in `_priced` alone.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ...evidence.base import Frame, Stack, passes_through, user_frames
from ...evidence.data_flow import DataFlow
from ...evidence.events import LoaderSeen
from ...evidence.run import Evidence
from ...evidence.samples import Profile
from ..phrases import blame, library_part
from . import gpu_time, stack_samples, steady_loop, timeline
from .known_frames import marks_of
from .phases import COMPREHENSIONS, PHASES, Detail, Phase, Phases, Purpose
from .steady_loop import Reading, Stretch

Key = TypeVar("Key", bound=Hashable)
SIGMAS = 2  # An error is two standard errors, so the truth lies within it 19 times in 20.
MOST = 0.8  # of some time, so that a few stray samples do not count as occasions of their own
MOST_PROCESSES, MOST_TRAININGS = 8, 16  # to judge apart, so that a large sweep is reported as quickly


def line_of(stack: Stack) -> Frame | None:
    """Return the user's innermost line. A comprehension is part of the function that it stands in."""
    lines = blame(stack)
    named = next((frame for frame in lines if frame.function not in COMPREHENSIONS), None)
    return replace(lines[0], function=(named or lines[0]).function) if lines else None


class Spent(NamedTuple):
    """Time in one stack. The stack is empty where the probe timed a phase in which no sample fell."""

    stack: Stack  # innermost first; a wait has the frames of the producer that it waits for inside its own
    phase: Phase
    seconds: float
    variance: float = 0  # the sum of the squares of its samples' seconds
    detail: Detail = ""
    site: Frame | None = None  # the user's call at which this work leaves the rest of the loop
    waiting: Stack = ()  # the loop's own part of `stack`, if the work is another thread's or process's
    cost_s: float = 0  # what the loop would gain without it

    @property
    def line(self) -> Frame | None:
        return line_of(self.stack)

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.waiting)

    def scaled(self, factor: float) -> Spent:
        return self._replace(
            seconds=self.seconds * factor, cost_s=self.cost_s * factor, variance=self.variance * factor**2
        )


class Estimate(NamedTuple):
    seconds: float
    error_s: float = 0


def sampling_error_s(seconds: float, whole_s: float, samples: int) -> float:
    """Return the error of some seconds that were estimated from even samples of a longer time."""
    share, samples = min(1, seconds / max(whole_s, 1e-9)), max(1, samples)
    return SIGMAS * whole_s * math.sqrt(share * (1 - share) / samples + 1 / samples**2)


def grouped(entries: Iterable[Spent], key: Callable[[Spent], Key]) -> list[tuple[Key, list[Spent]]]:
    """Group entries, with the costliest group first and the costliest entry first in each."""
    groups: defaultdict[Key, list[Spent]] = defaultdict(list)
    for entry in sorted(entries, key=lambda each: -each.cost_s):
        groups[key(entry)].append(entry)
    return sorted(groups.items(), key=lambda group: -sum(entry.cost_s for entry in group[1]))


class _Loop:
    """One process's loop, with what is needed to account for any part of it."""

    def __init__(self, evidence: Evidence, pid: int) -> None:
        self.evidence, self.pid, self.progress = evidence, pid, evidence.progress(pid)
        own = sorted((burst for burst in evidence.of(Profile) if burst.pid == pid), key=lambda burst: burst.t)
        self.bursts = [burst for burst in own if burst.t >= self.progress.began_t]
        stacks: Counter[Stack] = Counter()
        for hit in (hit for burst in self.bursts for hit in burst.hits):
            stacks[hit.stack] += hit.count
        # A stack that was read while it changed may lack its outer frames, and with them the user's.
        self.stacks = ({stack for stack in stacks if user_frames(stack)} or set(stacks)) | {()}
        trains = bool(self.progress.steps or self.progress.backward_s)
        self._phases = Phases(evidence.of(DataFlow), {s: stacks[s] for s in self.stacks}, trains)
        self._purposes: dict[Stack, Purpose] = {}
        self.trainings = steady_loop.trainings(evidence, pid)

    def last_ended_t(self, t: float) -> float:
        """Return the end of the latest training that ended before `t`."""
        return max((each[-1].last.t for each in self.trainings if each[-1].last.t < t), default=0)

    def purpose(self, stack: Stack) -> Purpose:
        if stack not in self._purposes:
            self._purposes[stack] = self._phases.of(stack)
        return self._purposes[stack]

    def sampled(self, spans: Iterable[tuple[float, float]]) -> list[Spent]:
        sums: defaultdict[Stack, list[float]] = defaultdict(lambda: [0, 0])
        for from_t, to_t in spans:
            for each in stack_samples.between(self.bursts, from_t, to_t):
                if each.stack in self.stacks:
                    sums[each.stack][0] += each.seconds
                    sums[each.stack][1] += each.seconds * each.count_s
        entries = []
        for stack, (seconds, variance) in sums.items():
            phase, detail, site = self.purpose(stack)
            entries.append(Spent(stack, phase, seconds, variance, detail, site))
        return entries


def _clock_of(entry: Spent) -> Phase:
    """Return the phase whose clock in the probe ran during a sample, or `other`."""
    if entry.phase == "data" and any(
        passes_through(entry.stack, file) for file in ("/utils/data/dataloader.py", "/fastai/data/load.py")
    ):
        return "data"
    return "backward" if entry.phase == "backward" else "other"


@dataclass(frozen=True)
class Account:
    """Where some stretches of one process's loop went."""

    loop: _Loop
    stretches: Sequence[Stretch]
    name: str = ""  # such as "training 2 of 3", unless it is of the whole loop

    @property
    def evidence(self) -> Evidence:
        return self.loop.evidence

    @property
    def pid(self) -> int:
        return self.loop.pid

    @property
    def from_t(self) -> float:
        return self.stretches[0].first.t

    @property
    def to_t(self) -> float:
        return self.stretches[-1].last.t

    def change(self, counter: Callable[[Reading], float]) -> float:
        return max(0, sum(counter(each.last) - counter(each.first) for each in self.stretches))

    @cached_property
    def seconds(self) -> float:
        return self.change(lambda reading: reading.t)

    @cached_property
    def steps(self) -> int:
        return round(self.change(lambda reading: reading.steps))

    @property
    def training_loader(self) -> LoaderSeen | None:
        """The loader that gave most batches, of those that were begun by this account's end."""
        pairs = [pair for pair in timeline.loaders_of(self.evidence, self.pid) if pair[0].t < self.to_t]
        own = [
            pair for pair in pairs if self.name and pair[0].t > self.loop.last_ended_t(self.from_t)
        ] or pairs
        return max(own, key=lambda pair: (not pair[0].evaluates, pair[1].batches))[0] if own else None

    @cached_property
    def _own_entries(self) -> list[Spent]:
        spans = [(each.first.t, each.last.t) for each in steady_loop.joined(list(self.stretches))]
        groups = dict(grouped(self.loop.sampled(spans), _clock_of))
        waited_s = min(self.seconds, self.change(lambda reading: reading.wait_s))
        backward_s = min(self.seconds - waited_s, self.change(lambda reading: reading.backward_s))
        clocks: dict[Phase, float] = {"data": waited_s, "backward": backward_s}
        for phase in clocks:
            if not clocks[phase]:  # The probe did not see this loader or backward pass, so the samples count.
                groups.setdefault("other", []).extend(groups.pop(phase, ()))
        clocks["other"] = self.seconds - waited_s - backward_s
        entries = []
        for phase, seconds in clocks.items():
            sampled_s = sum(entry.seconds for entry in groups.get(phase, ()))
            if seconds > 0 and sampled_s:
                entries += [entry.scaled(seconds / sampled_s) for entry in groups[phase]]
            elif seconds > 0:
                entries.append(Spent((), phase, seconds, detail="loader" if phase == "data" else ""))
        return self._priced(entries)

    def _priced(self, entries: Sequence[Spent]) -> list[Spent]:
        """Give each of the loop's own entries its cost. A loop with no device to wait for loses all of it."""
        if self.gpu is None:
            return [entry._replace(cost_s=entry.seconds) for entry in entries]
        costs = self.gpu.idle_seconds([(e.stack, e.phase, _clock_of(e), e.seconds) for e in entries])
        priced = [entry._replace(cost_s=cost_s) for entry, cost_s in zip(entries, costs, strict=True)]
        queueing = self.gpu.lines_of_small_kernels([(e.stack, e.cost_s) for e in priced], self.steps)
        return [
            e._replace(detail="kernels") if e.detail == "aside" and gpu_time.place(e.stack) in queueing else e
            for e in priced
        ]

    @cached_property
    def gpu(self) -> gpu_time.GpuTime | None:
        """What is known of when the loop's GPUs had work, if anything is."""
        return gpu_time.between(
            self.evidence, self.pid, self.from_t, self.to_t, lambda stack: self.loop.purpose(stack).phase
        )

    @property
    def gpu_busy_share(self) -> float | None:
        if self.gpu is None or not self.gpu.looks:
            return self.gpu.busy_share_by_driver if self.gpu else None
        return max(0, 1 - sum(entry.cost_s for entry in self.entries) / self.seconds)

    @property
    def tells_waits_from_work(self) -> bool:
        """On a GPU that was not looked at, a line may only be waiting for the kernels that others queued."""
        return not gpu_time.uses_gpu(self.evidence, self.pid) or bool(self.gpu and self.gpu.sees_every_line)

    @cached_property
    def entries(self) -> list[Spent]:
        """All of the time, the costliest first. A wait for data goes to the lines that make that data."""

        def wait_of(entry: Spent) -> tuple[Detail, Stack] | None:
            is_wait = entry.phase == "data" and "queue" in marks_of(library_part(entry.stack))
            return (entry.detail, user_frames(entry.stack)) if is_wait else None

        entries = []
        for wait, group in grouped(self._own_entries, wait_of):
            work = wait and stack_samples.work_of(
                self.evidence, self.pid, self.from_t, self.to_t, wait[0] == "loader"
            )
            if not work:
                entries += group
                continue
            whole = group[0].scaled(sum(entry.seconds for entry in group) / group[0].seconds)
            cost_s, variance = sum(each.cost_s for each in group), sum(each.variance for each in group)
            entries += [
                whole._replace(
                    stack=stack + whole.stack,
                    seconds=whole.seconds * share,
                    cost_s=cost_s * share,
                    variance=variance * share,
                    waiting=whole.stack,
                )
                for stack, share in work.items()
            ]
        return sorted(entries, key=lambda entry: -entry.cost_s)

    @property
    def is_sampled(self) -> bool:
        return any(entry.stack for entry in self.entries)

    @cached_property
    def _by_clock(self) -> dict[Phase, tuple[float, float]]:
        groups = grouped(self.entries, _clock_of)
        return {clock: (sum(e.seconds for e in own), sum(e.variance for e in own)) for clock, own in groups}

    def cost(self, entries: Iterable[Spent]) -> Estimate:
        """Return what some entries cost together. All that one clock timed is known without error."""
        cost_s = variance = 0.0
        for clock, own in grouped(entries, _clock_of):
            all_s, all_variance = self._by_clock[clock]
            own_s, own_cost_s = sum(e.seconds for e in own), sum(e.cost_s for e in own)
            share, inside = own_s / all_s, sum(e.variance for e in own)
            of_seconds = (1 - share) ** 2 * inside + share**2 * max(0, all_variance - inside)
            if clock == "other" or not math.isclose(share, 1):  # A few samples that agree prove little.
                of_seconds += (all_variance / all_s) ** 2
            idle = min(1, own_cost_s / own_s) if own_s else 1
            variance += idle**2 * of_seconds
            if self.gpu and self.gpu.looks:
                variance += idle * (1 - idle) * own_s * self.seconds / self.gpu.looks
            cost_s += own_cost_s
        return Estimate(cost_s, SIGMAS * math.sqrt(variance))

    def cost_of_time(self, seconds: float, within: Sequence[Spent] = ()) -> float:
        """Return the cost of time that a clock measured, somewhere within some entries or the whole loop."""
        entries = within or self.entries
        all_s = sum(entry.seconds for entry in entries)
        return min(seconds, all_s) * sum(entry.cost_s for entry in entries) / all_s if all_s else 0

    def phase_seconds(self) -> dict[Phase, float]:
        """Return the seconds in each phase. Without samples, only those that the probe times are known."""
        seconds = dict.fromkeys(PHASES if self.is_sampled else (), 0.0)
        for entry in self.entries:
            seconds[entry.phase] = seconds.get(entry.phase, 0) + entry.seconds
        return seconds

    def occasions(self, entries: Sequence[Spent], share: float = MOST) -> int:
        """Return the fewest separate times that hold a share of some entries, with steps between them."""
        stacks = {entry.waiting or entry.stack for entry in entries}
        is_timed = all(entry.detail == "loader" for entry in entries) and self.change(
            lambda each: each.wait_s
        )
        seconds, since = [], self.stretches[0].first
        for stretch in self.stretches:
            if stretch.last.steps > stretch.first.steps:
                sampled = stack_samples.between(self.loop.bursts, since.t, stretch.last.t)
                if is_timed:
                    seconds.append(stretch.last.wait_s - since.wait_s)
                else:
                    seconds.append(sum(each.seconds for each in sampled if each.stack in stacks))
                since = stretch.last
        covered = list(accumulate(sorted(seconds, reverse=True)))
        return 1 + bisect_left(covered, share * covered[-1]) if covered else 1

    def part(self, from_share: float, to_share: float) -> Account | None:
        """Return the account of a part of this one, as 0 to 0.25 is of the first quarter of its time."""
        kept, passed_s = [], 0.0
        for stretch in self.stretches:
            if from_share <= (passed_s + stretch.seconds / 2) / self.seconds < to_share:
                kept.append(stretch)
            passed_s += stretch.seconds
        return Account(self.loop, kept, self.name) if kept else None


def _accounts(evidence: Evidence) -> list[Account]:
    """The first is of the loop that was sampled longest, which among ranks is the one that holds them up."""
    sampled_s: defaultdict[int, float] = defaultdict(float)
    for burst in evidence.of(Profile):
        sampled_s[burst.pid] += burst.seconds
    pids = sorted(evidence.trainers, key=lambda pid: (-sampled_s[pid], -evidence.progress(pid).wait_s))
    accounts = []
    for pid in pids[:MOST_PROCESSES]:
        loop = _Loop(evidence, pid)
        if loop.trainings:
            accounts.append(Account(loop, [each for training in loop.trainings for each in training]))
        if len(loop.trainings) > 1:
            count = len(loop.trainings)
            apart = [Account(loop, t, f"training {n} of {count}") for n, t in enumerate(loop.trainings, 1)]
            accounts += sorted(apart, key=lambda account: -account.seconds)[:MOST_TRAININGS]
    return accounts


def together(trainings: Sequence[Account]) -> Account:
    """Return one account of some of a process's trainings."""
    if len(trainings) == 1:
        return trainings[0]
    stretches = sorted(stretch for training in trainings for stretch in training.stretches)
    loop = trainings[0].loop
    return Account(loop, stretches, f"{len(trainings)} of the {len(loop.trainings)} trainings")


def all_to_judge(evidence: Evidence) -> list[Account]:
    """Return the account of each process's steady loop, followed by those of its trainings, if several."""
    return evidence.remembered(_accounts)


def of_run(evidence: Evidence) -> Account | None:
    """Return the account of the run's steady loop, if it took more than one step."""
    return next(iter(all_to_judge(evidence)), None)


def of_whole_loop(evidence: Evidence) -> Account | None:
    """Return the account from the loop's first beat to its last, with its first step and any hang."""
    steady = of_run(evidence)
    if steady is None and not evidence.trainers:
        return None
    loop = steady.loop if steady else _Loop(evidence, evidence.trainers[0])
    every = steady_loop.readings(evidence, loop.pid)
    return Account(loop, [Stretch(every[0], every[-1])]) if len(every) > 1 else None
