"""What NVIDIA's driver says through NVML, which creates no CUDA context."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from typing import Any

from ..evidence.gpu import Driver, Gpu, GpusFound, Tenant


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
