"""What NVIDIA's driver says through NVML, which creates no CUDA context, and its traces of compiling PTX."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..evidence.gpu import Driver, Gpu, GpusFound, Tenant
from ..evidence.snapshots import Device, GpuFault

BUSY_PERCENT = 90  # A kernel that does not end keeps this at 100.


class GpuState(NamedTuple):
    uuid: str
    pids: frozenset[int]
    device: Device  # with the driver's index


def devices_of(
    pid: int, states: Sequence[GpuState], told: Sequence[Device] = (), uuids: Mapping[int, str] | None = None
) -> tuple[Device, ...]:
    """Add what the driver says to what a process's probe has `told` of its GPUs, if it has one."""

    def seen(state: GpuState) -> Device:
        return replace(state.device, is_busy=state.device.is_busy and state.pids == {pid})

    if not told:
        return tuple(seen(state) for state in states if pid in state.pids)
    by_uuid = {state.uuid: seen(state) for state in states}
    return tuple(
        replace(
            by_uuid.get((uuids or {}).get(device.index, "unknown"), device),
            index=device.index,
            has_work=device.has_work,
            markers_passed=device.markers_passed,
        )
        for device in told
    )


class NoDriver(Exception):
    """The message says why, in words for the user."""

    def __init__(self, message: str, is_installed: bool) -> None:
        super().__init__(message)
        self.is_installed = is_installed


class Nvml:
    """Any call may be slow, or never return on a GPU that has failed: keep it off the main thread."""

    def __init__(self) -> None:
        import pynvml

        self._library = pynvml
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                raise NoDriver("no NVIDIA driver is installed", is_installed=False) from None
            if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
                raise NoDriver("the NVIDIA driver is not loaded", is_installed=False) from None
            if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
                raise NoDriver(
                    "the NVIDIA driver was updated, and needs a restart of the machine", True
                ) from None
            raise NoDriver(f"the NVIDIA driver does not answer (NVML error {error.value})", True) from None
        handles = (
            self._ask("DeviceGetHandleByIndex", index) for index in range(self._ask("DeviceGetCount") or 0)
        )
        self._devices = [
            (index, handle, self._ask("DeviceGetUUID", handle) or "")
            for index, handle in enumerate(handles)
            if handle is not None
        ]

    def _ask(self, question: str, *arguments: Any) -> Any:
        """None where this driver lacks the function or refuses, as it does for a GPU split by MIG."""
        try:
            return getattr(self._library, f"nvml{question}")(*arguments)
        except self._library.NVMLError:
            return None

    def _gpus(self) -> Iterator[Gpu]:
        for index, handle, uuid in self._devices:
            major, minor = self._ask("DeviceGetCudaComputeCapability", handle) or (0, 0)
            total = getattr(self._ask("DeviceGetMemoryInfo", handle), "total", 0)
            yield Gpu(
                self._ask("DeviceGetName", handle) or "NVIDIA GPU", 10 * major + minor, index, uuid, total
            )

    def found(self) -> GpusFound:
        # The second version asks libcuda, so it knows of a forward compatibility package.
        cuda = self._ask("SystemGetCudaDriverVersion_v2") or self._ask("SystemGetCudaDriverVersion")
        driver = Driver(
            self._ask("SystemGetDriverVersion") or "", f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else ""
        )
        return GpusFound(0, tuple(self._gpus()), driver, platform.machine())

    def tenants(self) -> tuple[Tenant, ...]:
        return tuple(
            Tenant(uuid, process.pid, process.usedGpuMemory or 0)
            for _, handle, uuid in self._devices
            for process in self._ask("DeviceGetComputeRunningProcesses", handle) or ()
        )

    def busy_percent(self) -> dict[int, int]:
        rates = {index: self._ask("DeviceGetUtilizationRates", handle) for index, handle, _ in self._devices}
        return {index: rate.gpu for index, rate in rates.items() if rate is not None}

    def _faults(self, handle: Any) -> Iterator[GpuFault]:
        nvml = self._library
        try:
            if nvml.nvmlDeviceGetTotalEccErrors(
                handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
            ):
                yield "memory-errors"
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                yield "lost"
            elif error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                yield "needs-reset"

    def states(self) -> list[GpuState]:
        tenants, states = self.tenants(), []
        for index, handle, uuid in self._devices:
            device = Device(index, faults=tuple(self._faults(handle)))
            if (rates := self._ask("DeviceGetUtilizationRates", handle)) is not None:
                device = replace(device, is_busy=rates.gpu >= BUSY_PERCENT, memory_percent=rates.memory)
            states.append(GpuState(uuid, frozenset(t.pid for t in tenants if t.uuid == uuid), device))
        return states

    def free_bytes(self) -> dict[str, int]:
        """Return the free memory of each GPU that says, by its UUID."""
        memory = {uuid: self._ask("DeviceGetMemoryInfo", handle) for _, handle, uuid in self._devices}
        return {uuid: each.free for uuid, each in memory.items() if each is not None}


def has_compiler(libraries: Iterable[str]) -> bool:
    return any("/libnvidia-ptxjitcompiler." in path for path in libraries)


def cached_since(environment: Mapping[str, str], unix_time: float) -> int:
    """The bytes of compiled code that have been put in the driver's cache."""
    folder = environment.get("CUDA_CACHE_PATH") or f"{environment.get('HOME', '')}/.nv/ComputeCache"
    total = 0
    for parent, _, names in os.walk(folder):
        for name in set(names) - {"index"}:  # The index changes when the cache is only read.
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(parent, name))
                total += status.st_size if status.st_mtime >= unix_time else 0
    return total


def free_gpu_bytes() -> dict[str, int]:
    """Return each GPU's free memory by its UUID, or nothing where there is no NVIDIA driver."""
    try:
        return Nvml().free_bytes()
    except NoDriver:
        return {}
