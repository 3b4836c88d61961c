"""Reads the counters of torch's GPU allocator as the loop goes round."""

from __future__ import annotations

import sys
from time import monotonic
from typing import Any

from .. import channel, wire
from ..introspect import holder_search
from ..introspect.frames import site
from . import allocation_sites, contexts

SHARE_OF_TIME, LATER_SHARE_OF_TIME, YOUNG_S = 0.005, 0.001, 15
EVERY_STEP_UNTIL = 16
GROWTH_BYTES = 32 << 20


class _Device:
    low: int = sys.maxsize  # since the last report, as `high` is
    high: int = 0
    latest: int = 0
    peak: int = 0
    told_peak: int = 0
    told_work: int = -1
    told_s: float = 0
    base: int = -1  # the floor once the loop was warm
    looked: int = 0  # the floor at the last search for a leak
    looks: int = 0
    before_first_backward: int = 0


_devices: dict[int, _Device] = {}
_began_s = _due_s = 0.0


def start_over() -> None:
    global _began_s
    _devices.clear()
    _began_s = 0


def busiest() -> int | None:
    return max(_devices, key=lambda index: _devices[index].peak, default=None)


def before_first_backward(index: int) -> int:
    return _devices[index].before_first_backward if index in _devices else 0


def current_step() -> int:
    slot = channel.slot
    return slot[channel.STEPS] or slot[channel.BATCHES] or slot[channel.PASSES]


def _follow_growth(index: int, device: _Device) -> None:
    """Each look needs half as much growth again as there has been, so looks get ever rarer."""
    if device.base < 0:
        device.base = device.looked = device.low
    elif device.low - device.looked > max(GROWTH_BYTES, (device.looked - device.base) / 2):
        device.looked, device.looks = device.low, device.looks + 1
        if device.looks > 1:  # One rise is a new phase.
            allocation_sites.report(index)
            allocation_sites.record_until(2 * current_step())
            holder_search.report(sum(each.latest for each in _devices.values()))


def _report(index: int, device: _Device, stats: dict[str, Any], last: bool) -> None:
    channel.emit(
        wire.GpuMemory,
        device=index,
        step=current_step(),
        work=channel.slot[channel.BEATS],
        low_bytes=device.low,
        high_bytes=device.high,
        peak_bytes=device.peak,
        reserved_bytes=stats["reserved_bytes"]["all"]["current"],
        returned_bytes=stats["reserved_bytes"]["all"]["freed"],
        allocations=stats["allocation"]["all"]["allocated"],
        benchmark=sys.modules["torch"].backends.cudnn.benchmark,
        site=wire.nested(site() if device.peak > device.told_peak else []),
    )
    if current_step() >= allocation_sites.FIRST_STEPS and not last:
        _follow_growth(index, device)
    device.low, device.high = sys.maxsize, 0
    device.told_peak, device.told_work, device.told_s = device.peak, channel.slot[channel.BEATS], monotonic()


def read(now: bool = False, last: bool = False) -> None:
    """The allocator's own high-water mark catches whatever happens between two readings."""
    global _began_s, _due_s
    began, work = monotonic(), channel.slot[channel.BEATS]
    is_early = work <= 2 * EVERY_STEP_UNTIL
    if began < _due_s and not (now or last or is_early):
        return
    _began_s = _began_s or began
    contexts.look()
    readings = [(index, sys.modules["torch"]._C._cuda_memoryStats(index)) for index in contexts.devices]
    share = SHARE_OF_TIME if began - _began_s < YOUNG_S else LATER_SHARE_OF_TIME
    # A reading that another program broke into must not leave much of a short loop unread.
    _due_s = began + min(0.1, (began - _began_s) / 30, (monotonic() - began) / share)
    for index, stats in readings:
        device, allocated = _devices.setdefault(index, _Device()), stats["allocated_bytes"]["all"]
        # By the last reading the loop's function may have freed what it kept, which would hide a leak.
        if not (last and device.latest):
            device.latest = allocated["current"]
        if not channel.slot[channel.STEPS] and not last:
            device.before_first_backward = device.latest
        device.low, device.high = min(device.low, device.latest), max(device.high, device.latest)
        device.peak = max(device.peak, allocated["peak"])
        has_jumped = device.peak > 1.1 * device.told_peak + GROWTH_BYTES
        # Three beats span a whole step, so that `low` and `high` mean the same in every report.
        is_due = work - device.told_work >= 3 and (
            is_early or began - device.told_s > (began - _began_s) / 50
        )
        if has_jumped or is_due or last:
            _report(index, device, stats, last)
    allocation_sites.stop_if_due(current_step())
