"""Samples the GPUs, reads the job's CUDA libraries, and looks for the compiler when the job stalls."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ..evidence.base import Record, Stack
from ..evidence.events import Missing
from ..evidence.gpu import Compiling, CudaStarted, GpuBusy, GpuTenants, LibrariesLoaded, LibraryRead
from ..evidence.snapshots import Device, Snapshot
from ..probe.linux import loaded_libraries
from ..rules.gpu.cuda_jit import cuda_jit
from ..sources.nvml import GpuState, NoDriver, Nvml, cached_since, devices_of, has_compiler
from .live_messages import Voice
from .observer import Observer
from .retention import TICKS_PER_DOUBLING

SAMPLE_EVERY_S, SAMPLE_AT_LEAST_EVERY_S = 1, 30
STALE_S = 5  # The driver may stop answering, and what it last said must not stand for now.
BUSY_CORES = 0.5


def _main_thread(snapshot: Snapshot, pid: int) -> tuple[Stack, float]:
    """Its stack, and the core-seconds that the whole process has wanted: backward compiles in another."""
    threads = [thread for process in snapshot.processes if process.pid == pid for thread in process.threads]
    stack = next((thread.stack for thread in threads if thread.tid == pid), ())
    return stack, sum(thread.cpu_s + thread.queued_s for thread in threads)


class GpuWatch:
    def __init__(self, observer: Observer, voice: Voice) -> None:
        self._observer, self._voice = observer, voice
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampled: deque[Record] = deque()
        self._read: set[str] = set()
        self._states: tuple[float, list[GpuState]] = (0, [])
        self._judged_t, self._is_over = 0.0, False

    def _sample(self) -> None:
        try:
            nvml, tenants, due_t = Nvml(), None, 0.0
            self._sampled.append(found := nvml.found())
            while found.gpus and not self._is_over:
                before, tenants = tenants, nvml.tenants()
                if tenants != before:
                    self._sampled.append(GpuTenants(0, tenants))
                if (now := self._observer.now()) >= due_t and (percent := nvml.busy_percent()):
                    self._sampled.append(GpuBusy(0, percent))
                    due_t = now + now / TICKS_PER_DOUBLING
                self._follow_stalls(nvml, min(SAMPLE_AT_LEAST_EVERY_S, SAMPLE_EVERY_S + now / 50))
        except Exception as error:
            if not isinstance(error, NoDriver) or error.is_installed:
                self._sampled.append(Missing(0, 0, "the GPUs", str(error)))

    def _follow_stalls(self, nvml: Nvml, seconds: float) -> None:
        for _ in range(round(seconds / SAMPLE_EVERY_S)):
            time.sleep(SAMPLE_EVERY_S)
            if self._observer.evidence.stall:
                self._states = (self._observer.now(), nvml.states())

    def devices(self, pid: int, told: Sequence[Device]) -> tuple[Device, ...]:
        """Return the GPUs of a stalled process, given what its probe has told of them."""
        (t, states), started = self._states, self._observer.evidence.last(CudaStarted, pid) if told else None
        uuids = {gpu.index: gpu.uuid for gpu in started.gpus} if started else {}
        return devices_of(pid, states if self._observer.now() - t < STALE_S else (), told, uuids)

    def _collect(self) -> None:
        while self._sampled:
            self._observer.add(replace(self._sampled.popleft(), t=self._observer.now()))

    def _read_libraries(self, paths: Iterable[str]) -> None:
        from ..sources.installation import fatbins  # Most runs never need the ELF reader.

        for path in sorted(set(paths) - self._read):
            self._read.add(path)
            if library := fatbins.read(path):
                self._observer.add(LibraryRead(self._observer.now(), library))

    def _look_for_compiler(self, earlier: Snapshot, later: Snapshot) -> None:
        evidence, seconds = self._observer.evidence, round(later.t - earlier.t, 3)
        for started in evidence.of(CudaStarted):
            (was_at, cpu_before), (stack, cpu) = (
                _main_thread(look, started.pid) for look in (earlier, later)
            )
            if started.t < earlier.t and stack == was_at and cpu - cpu_before > BUSY_CORES * seconds:
                libraries = loaded_libraries(started.pid)
                cached = cached_since(started.environment, evidence.start.unix_time + later.since_t)
                if cached or has_compiler(libraries):
                    self._read_libraries(libraries)
                    self._observer.add(
                        Compiling(later.t, started.pid, seconds, stack, has_compiler(libraries), cached)
                    )
        if (finding := cuda_jit(evidence)) and finding.severity == "problem":
            self._voice.warn([finding])

    def look(self) -> None:
        stall = self._observer.evidence.stall
        if self._sampler.ident is None:
            self._sampler.start()
        self._collect()
        if len(stall) >= 2 and stall[-1].t > self._judged_t:
            self._judged_t = stall[-1].t
            self._look_for_compiler(*stall[-2:])

    def finish(self) -> None:
        self._is_over = True
        self._collect()
        for loaded in self._observer.evidence.of(LibrariesLoaded):
            self._read_libraries(loaded.paths)
