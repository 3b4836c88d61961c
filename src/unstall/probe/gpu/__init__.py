"""Watches the job's use of CUDA. It never initialises CUDA, synchronises, or resets a counter.

Apart from `streams` and `idle_looks`, everything runs in the job's own threads, where they could have made
the same calls.
"""

from __future__ import annotations

import atexit
import os
import re
import sys
from _thread import get_ident
from functools import partial
from typing import Any

from .. import channel, linux, wire
from ..hooks import steps
from ..introspect.frames import site
from ..patching import after_import, around, safely
from . import (
    allocation_sites,
    allocator,
    contexts,
    graph_capture,
    idle_looks,
    idle_time,
    operations,
    out_of_memory,
    precision,
    streams,
)

_SETTINGS = re.compile(r"CUDA_(CACHE_(PATH|DISABLE)|FORCE_PTX_JIT|VISIBLE_DEVICES|DEVICE_ORDER)|HOME")
_started_in = 0


def _settings() -> dict[str, str]:
    """As they are now: scripts often set them themselves."""
    return {name: value for name, value in os.environ.items() if _SETTINGS.fullmatch(name)}


def _describe(torch: Any, index: int) -> dict[str, Any]:
    device = torch.cuda.get_device_properties(index)  # torch asks the same of each as CUDA starts.
    return {
        "name": device.name,
        "capability": 10 * device.major + device.minor,
        "index": index,
        "uuid": f"GPU-{device.uuid}" if hasattr(device, "uuid") else "",
        "total_bytes": device.total_memory,
    }


def _on_beat() -> None:
    if _started_in == os.getpid():  # A forked worker must not touch its parent's CUDA.
        allocator.read()
        idle_looks.on_beat()


def _before_backward(args: Any, _kwargs: Any) -> None:
    if get_ident() == steps.state.thread:
        _on_beat()  # Activations are at their largest now.
        precision.before_backward(args)


def start_over() -> None:
    for part in (allocator, operations, precision):
        part.start_over()


def devices() -> list[dict[str, Any]]:
    return streams.describe() if _started_in == os.getpid() else []


def sum_up(has_failed: bool) -> None:
    if _started_in != os.getpid():
        return
    idle_looks.stop()
    allocation_sites.end_history()
    if _on_beat in steps.on_beat:
        allocator.read(last=True)
    if has_failed:  # The watcher cannot list them once the job is gone.
        channel.emit(wire.LibrariesLoaded, paths=tuple(sorted(linux.loaded_libraries())))


def _at_exit() -> None:
    sum_up(getattr(sys, "last_value", None) is not None)


def _cuda_started(torch: Any) -> None:
    global _started_in
    _started_in, count = os.getpid(), torch._C._cuda_getDeviceCount()
    channel.emit(
        wire.CudaStarted,
        gpus=wire.nested([_describe(torch, index) for index in range(count)]),
        targets=tuple((torch._C._cuda_getArchFlags() or "").split()),
        site=site(),
        environment=_settings(),
    )
    contexts.start(count)
    atexit.register(safely, _at_exit)
    safely(idle_time.start, torch)
    if torch._C._cuda_getAllocatorBackend() == "pluggable":
        return  # It keeps no statistics.
    steps.on_beat.append(_on_beat)
    around(torch.autograd, "backward", _before_backward)
    if torch._C._cuda_getAllocatorBackend() == "native":
        safely(allocation_sites.start, torch)
        torch._C._cuda_attach_out_of_memory_observer(partial(safely, out_of_memory.report))


def _companions(torch: Any) -> dict[str, str]:
    names = os.listdir(os.path.dirname(os.path.dirname(torch.__file__)))
    packages = (
        name.removesuffix(".dist-info").partition("-") for name in names if name.endswith(".dist-info")
    )
    return {name: version for name, _, version in packages if name in ("torchvision", "torchaudio")}


def _before_reset(_args: Any, _kwargs: Any) -> None:
    if _started_in == os.getpid() and _on_beat in steps.on_beat:
        allocator.read(now=True)


def _watch_torch(torch: Any) -> None:
    build = {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda or "",
        "rocm": bool(getattr(torch.version, "hip", None)),
        "companions": _companions(torch),
    }
    channel.emit(wire.TorchBuilt, build=wire.nested(build), python=sys.executable, environment=_settings())
    if not torch.version.cuda:
        return
    contexts.watch(torch)
    graph_capture.watch(torch)
    allocation_sites.watch(torch)
    for module in (torch.cuda, getattr(torch, "accelerator", None)):
        if hasattr(module, "reset_peak_memory_stats"):
            around(module, "reset_peak_memory_stats", _before_reset)
    torch.cuda._lazy_call(partial(safely, _cuda_started, torch))  # Runs if the job ever starts CUDA.


def install() -> None:
    after_import("torch", _watch_torch)
