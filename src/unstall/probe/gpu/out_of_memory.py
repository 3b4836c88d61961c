"""Takes stock of a GPU at the moment when torch finds no room on it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import Any

from .. import channel, wire
from ..hooks import steps
from ..introspect.frames import attributes, is_a, is_user_file, local_variables, site, walk
from ..introspect.objects import Found, explore, is_tensor
from ..patching import safely
from . import allocation_sites, allocator, idle_time

_began_s = monotonic()
_spent_s = 0.0


def _roots() -> Iterator[Found]:
    """During backward this is one of autograd's threads, and the loop's variables are in another."""
    for frame in reversed(walk(sys._current_frames().get(steps.state.thread))):
        shared = frame.f_globals if is_user_file(frame.f_code.co_filename) else {}
        for name, value in {**shared, **local_variables(frame)}.items():
            if not name.startswith("__"):
                yield Found(name, value)


def _parameters(module: Any, seen: set[int]) -> Iterator[Any]:
    if module is not None and id(module) not in seen:
        seen.add(id(module))
        stored = attributes(module)
        yield from stored.get("_parameters", {}).values()
        for child in stored.get("_modules", {}).values():
            yield from _parameters(child, seen)


def _storages(values: Iterable[Any], device: int) -> dict[int, int]:
    strided = sys.modules["torch"].strided
    tensors = (v for v in values if is_tensor(v) and v.layout is strided and v.get_device() == device)
    return {(storage := tensor.untyped_storage()).data_ptr(): storage.nbytes() for tensor in tensors}


def _model(device: int) -> dict[str, int]:
    parameters: list[Any] = []
    state: list[Any] = []
    modules: set[int] = set()
    for found in explore(_roots(), seconds=0.2):
        if is_a(found.value, "torch.nn.modules.module", "Module"):
            parameters += _parameters(found.value, modules)
        elif is_a(found.value, "torch.optim.optimizer", "Optimizer"):
            stored = attributes(found.value)
            parameters += [each for group in stored.get("param_groups", ()) for each in group["params"]]
            entries = (entry for entry in stored.get("state", {}).values() if type(entry) is dict)
            state += [value for entry in entries for value in entry.values()]
    gradients = [each.grad for each in parameters if is_tensor(each) and each.is_leaf]
    groups = {"parameter_bytes": parameters, "gradient_bytes": gradients, "optimizer_bytes": state}
    return {name: sum(_storages(tensors, device).values()) for name, tensors in groups.items()}


def report(device: int, requested: int, _limit: int, _free: int) -> None:
    """cuDNN and batch size searches run out of memory on purpose, again and again: hence the budget."""
    global _spent_s
    began = monotonic()
    facts: dict[str, Any] = {}
    if _spent_s < 1 + (began - _began_s) / 100:
        facts = {**(safely(_model, device) or {}), "lines": safely(allocation_sites.largest, device) or []}
    stats = sys.modules["torch"]._C._cuda_memoryStats(device)
    channel.emit(
        wire.GpuRefused,
        device=device,
        requested_bytes=requested,
        allocated_bytes=stats["allocated_bytes"]["all"]["current"],
        before_backward_bytes=allocator.before_first_backward(device),
        site=site(),
        batch_shape=idle_time.batch_shape,
        **facts,
    )
    _spent_s += monotonic() - began
