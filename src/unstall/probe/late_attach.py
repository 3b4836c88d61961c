"""The probe in a program that calls for it: it comes late, counts span by span, and goes again."""

from __future__ import annotations

import os

from . import agent, channel, gpu, install, linux
from .hooks import exceptions, growing_sizes, loaders, model_calls, steps
from .introspect.frames import PROBE_FOLDER
from .patching import safely
from .ranks import peer_wait
from .remedies import registry, scope

_BOOT = f"{PROBE_FOLDER}boot"


def _without_boot() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != _BOOT] if path else []


def arrive(address: str, is_script: bool) -> None:
    """Through the environment it also reaches each Python that the program starts from now on."""
    os.environ[channel.VARIABLE] = address
    os.environ["PYTHONPATH"] = os.pathsep.join([_BOOT, *_without_boot()])
    linux.note_cores()
    install.install(is_script)


def begin_span(fixes: tuple[str, ...]) -> None:
    channel.clear_counters()
    for forget in (
        steps.forget_parent,
        model_calls.start_over,
        growing_sizes.install,
        loaders.start_over,
        exceptions.start_over,
        gpu.start_over,
        peer_wait.start_over,
        scope.forget_what_was_told,
    ):
        safely(forget)
    if fixes:
        safely(registry.for_now, fixes)


def has_worked() -> bool:
    return bool(channel.slot[channel.BEATS])


def end_span(error: BaseException | None) -> None:
    safely(registry.no_longer)
    if isinstance(error, Exception):
        safely(exceptions.report, error, "main")
    safely(loaders.report_all)
    safely(gpu.sum_up, error is not None)


def depart() -> None:
    """The hooks stay, since other code may have wrapped them in turn, but they tell nobody anything."""
    safely(agent.stop)
    safely(steps.found_better_sign)  # This takes the one costly hook off.
    channel.disconnect()
    os.environ.pop(channel.VARIABLE, None)
    os.environ["PYTHONPATH"] = os.pathsep.join(_without_boot())
    if not os.environ["PYTHONPATH"]:
        del os.environ["PYTHONPATH"]
