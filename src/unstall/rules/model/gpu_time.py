"""Works out how much of the time that the host spends in a stack leaves its GPU idle.

Kernels run after the calls that queue them. So time on the host costs nothing while the GPU has work, whether
the host is computing or only waiting for that work to end.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from ...evidence.base import Stack
from ...evidence.gpu import ContextMade, CudaStarted, GpuBusy, GpuLooks, GpuOperations, GpusFound, GpuTenants
from ...evidence.run import Evidence

FEWEST_LOOKS = 20  # Fewer cannot tell a busy GPU from one that is idle for a fifth of the time.
FEWEST_READINGS = 3  # Each of the driver's covers only a moment.
# A stack with few looks borrows from the stacks that are like it, as if they had given it this many more.
BORROWED_LOOKS = 0.5
DRIVERS_ERROR = 0.25  # The mean of a few of its readings can be out by this share of the time.
LONGEST_LAUNCH_S = (
    0.0005  # Queueing a kernel takes tens of microseconds, so a slower line does something else.
)

HostTime = tuple[
    Stack, str, str, float
]  # a stack, its phase, the probe's clock that ran in it, and its seconds
Place = tuple[str, int]


def place(stack: Stack) -> Place | None:
    return next(((frame.file, frame.line) for frame in stack if frame.user), None)


def _waits_unseen(stack: Stack) -> bool:
    """The copy in `torch.save` keeps the GIL while it waits for the GPU, so a look comes only at its end."""
    return bool(stack) and stack[0].is_in("torch/storage.py", "cpu")


def _likenesses(stack: Stack, phase: str) -> list[Hashable]:
    """Return ever narrower groups that a stack is in: those of its phase, its user's line, and itself."""
    return [phase, (phase, place(stack)), stack] if stack else [phase]


@dataclass
class GpuTime:
    """What the probe and the driver saw of one process's GPUs in a stretch of time."""

    windows: list[GpuLooks]  # empty where the probe had too few looks to judge by
    busy_share_by_driver: float | None
    operations: dict[Place, int] | None  # how many tensors each of the user's lines makes there in a step
    phase_of: Callable[[Stack], str]

    def __post_init__(self) -> None:
        self._idle, self._all = Counter[Hashable](), Counter[Hashable]()
        for window in self.windows:
            for hit, is_idle in [
                *((hit, True) for hit in window.idle),
                *((hit, False) for hit in window.busy),
            ]:
                for likeness in [
                    None,
                    *(_likenesses(hit.stack, self.phase_of(hit.stack)) if hit.stack else ()),
                ]:
                    self._all[likeness] += hit.count
                    self._idle[likeness] += hit.count if is_idle and not _waits_unseen(hit.stack) else 0
        self.looks = self._all[None]
        self.sees_every_line = bool(self.looks)  # until the driver is found to see work that the probe missed

    def _idle_share(self, stack: Stack, phase: str) -> float:
        if _waits_unseen(stack):
            return 0
        share = self._idle[None] / self.looks
        for likeness in _likenesses(stack, phase):
            share = (self._idle[likeness] + BORROWED_LOOKS * share) / (self._all[likeness] + BORROWED_LOOKS)
        return share

    def _by_looks(self, times: Sequence[HostTime]) -> list[float]:
        """The probe's clocks have moved the waits for data that kernels hid from `data` to `backward`."""
        by_clock: defaultdict[str, float] = defaultdict(float)
        for _, _, clock, seconds in times:
            by_clock[clock] += seconds
        backward_s = sum(window.backward_s for window in self.windows)
        hidden = (
            min(1, sum(window.hidden_wait_s for window in self.windows) / backward_s) if backward_s else 0
        )
        whole_wait = 1 + hidden * by_clock["backward"] / by_clock["data"] if by_clock["data"] else 1
        factors = {"data": whole_wait, "backward": 1 - hidden}
        return [
            seconds * min(1, factors.get(clock, 1) * self._idle_share(stack, phase))
            for stack, phase, clock, seconds in times
        ]

    def idle_seconds(self, times: Sequence[HostTime]) -> list[float]:
        """Return how long the GPU was idle in each of the times that a loop is made of."""
        idle = self._by_looks(times) if self.looks else [seconds for *_, seconds in times]
        if self.busy_share_by_driver is None:
            return idle
        whole_s = sum(seconds for *_, seconds in times)
        most_s = (1 - self.busy_share_by_driver) * whole_s
        if sum(idle) <= most_s + DRIVERS_ERROR * whole_s:
            return idle
        # Kernels ran on other streams. The wait for data, which was timed, is the last to be doubted.
        self.sees_every_line = False
        is_data = [clock == "data" for _, _, clock, _ in times]
        data_s = sum(compress(idle, is_data))
        of_data = min(1, most_s / data_s) if data_s else 1
        of_rest = max(0, most_s - data_s) / (sum(idle) - data_s) if sum(idle) > data_s else 0
        return [seconds * (of_data if data else of_rest) for seconds, data in zip(idle, is_data, strict=True)]

    def lines_of_small_kernels(self, costs: Iterable[tuple[Stack, float]], steps: int) -> set[Place]:
        """Return the user's lines whose cost is no more than it takes to queue their kernels."""
        by_line: defaultdict[Place | None, float] = defaultdict(float)
        for stack, cost_s in costs:
            by_line[place(stack)] += cost_s
        counts = self.operations or {}
        return {line for line, count in counts.items() if by_line[line] <= steps * count * LONGEST_LAUNCH_S}


def uses_gpu(evidence: Evidence, pid: int) -> bool:
    return evidence.last(ContextMade, pid) is not None


def _busy_share_by_driver(evidence: Evidence, pid: int, from_t: float, to_t: float) -> float | None:
    """Return how busy the driver says that a process's GPUs were, if no other process had them.

    The driver sees every stream, and the probe only the default one. But it cannot say whose kernels ran.
    """
    started, found = evidence.last(CudaStarted, pid), next(iter(evidence.of(GpusFound)), None)
    if started is None or found is None:
        return None
    used = {made.device for made in evidence.of(ContextMade) if made.pid == pid}
    uuids = {gpu.uuid for gpu in started.gpus if gpu.index in used}
    seen = [look for look in evidence.of(GpuTenants) if look.t <= to_t]
    current = [look for look in seen if look.t <= from_t][-1:] + [look for look in seen if look.t > from_t]
    if any(len({each.pid for each in look.tenants if each.uuid in uuids}) > 1 for look in current):
        return None
    numbers = {gpu.index for gpu in found.gpus if gpu.uuid in uuids}
    percents = [
        max(percent for number, percent in reading.percent.items() if number in numbers)
        for reading in evidence.of(GpuBusy)
        if from_t < reading.t <= to_t and numbers & reading.percent.keys()
    ]
    return min(1, fmean(percents) / 100) if len(percents) >= FEWEST_READINGS else None


def between(
    evidence: Evidence, pid: int, from_t: float, to_t: float, phase_of: Callable[[Stack], str]
) -> GpuTime | None:
    """Return what is known of a process's GPUs between two times, or None if nothing is."""
    windows = [w for w in evidence.of(GpuLooks) if w.pid == pid and from_t < w.t and w.t - w.seconds < to_t]
    if sum(hit.count for window in windows for hit in (*window.idle, *window.busy)) < FEWEST_LOOKS:
        windows = []
    by_driver, counted = _busy_share_by_driver(evidence, pid, from_t, to_t), evidence.last(GpuOperations, pid)
    lines = {(f.file, f.line): hit.count for hit in counted.lines for f in hit.stack[:1]} if counted else {}
    return GpuTime(windows, by_driver, lines or None, phase_of) if windows or by_driver is not None else None
