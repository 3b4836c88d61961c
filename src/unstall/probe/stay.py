"""The probe in a program that calls for it: it comes late, counts span by span, and goes again."""

from __future__ import annotations

import os

from . import agent, channel, crashes, gpu, install, loaders, loop, models
from .frames import PROBE_FOLDER
from .patching import safely
from .ranks import waiting
from .remedies import allowance, apply, telling

_BOOT = f"{PROBE_FOLDER}boot"


def _without_boot() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _BOOT] if path else []


def arrive(address: str, is_script: bool) -> None:
    """Through the environment it also reaches each Python that the program starts from now on."""
    os.environ[channel.VARIABLE] = address
    os.environ["PYTHONPATH"] = os.pathsep.join([_BOOT, *_without_boot()])
    allowance.note_cores()
    install.install(is_script)


def begin_span(fixes: tuple[str, ...]) -> None:
    channel.clear_counters()
    for forget in (
        loop.forget_parent,
        models.start_over,
        loaders.start_over,
        crashes.start_over,
        gpu.start_over,
        waiting.start_over,
        telling.start_over,
    ):
        safely(forget)
    if fixes:
        safely(apply.for_now, fixes)


def has_worked() -> bool:
    return bool(channel.slot[channel.BEATS])


def end_span(error: BaseException | None) -> None:
    safely(apply.no_longer)
    if isinstance(error, Exception):
        safely(crashes.report, error, "main")
    safely(loaders.report_all)
    safely(gpu.sum_up, error is not None)


def depart() -> None:
    """The hooks stay, since other code may have wrapped them in turn, but they tell nobody anything."""
    safely(agent.stop)
    safely(loop.found_better_sign)  # This takes the one costly hook off.
    channel.disconnect()
    os.environ.pop(channel.VARIABLE, None)
    os.environ["PYTHONPATH"] = os.pathsep.join(_without_boot())
    if not os.environ["PYTHONPATH"]:
        del os.environ["PYTHONPATH"]
