"""Gathers everything that `unstall check` judges, side by side and within a time limit."""

from __future__ import annotations

import contextlib
import getpass
import glob
import os
import platform
import resource
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

import psutil

from ...errors import UserError
from ...evidence.events import DamagedFile
from ...evidence.gpu import GpusFound
from ...evidence.installation import Installation, Kernel, Limits, Partial, Python
from ...probe.hooks.settings import ENVIRONMENT
from ...probe.linux import read
from .. import machine
from ..nvml import NoDriver, Nvml
from . import cuda_libraries, pythons, weight_caches

T = TypeVar("T")
TIME_LIMIT_S = 4


class _Search(Generic[T]):
    """Runs in a thread that can be abandoned, as a dead mount or a failed GPU never answers."""

    def __init__(self, what: str, find: Callable[[], Iterable[T | None]]) -> None:
        self._what, self._found, self._gap = what, list[T](), ""
        self._thread = threading.Thread(target=self._run, args=(find,), daemon=True)
        self._thread.start()

    def _run(self, find: Callable[[], Iterable[T | None]]) -> None:
        try:
            for item in find():
                if item is not None:
                    self._found.append(item)
        except Exception as error:
            self._gap = f"{self._what}: {error}"

    def result(self, deadline: float, unread: list[str]) -> list[T]:
        self._thread.join(max(0, deadline - time.monotonic()))
        if gap := f"{self._what}: time ran out" if self._thread.is_alive() else self._gap:
            unread.append(gap)
        return list(self._found)


def _nvidia() -> Iterator[GpusFound | NoDriver]:
    try:
        yield Nvml().found()
    except NoDriver as error:
        yield error


def _has_nvidia_card() -> bool:
    """Class 03 is a display or 3D controller."""
    devices = glob.glob("/sys/bus/pci/devices/*")
    return any(
        read(f"{d}/vendor").strip() == "0x10de" and read(f"{d}/class").startswith("0x03") for d in devices
    )


def _usable_cores() -> int:
    """The kernel cuts a request for every core down to those that the cgroup allows."""
    own = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        try:
            os.sched_setaffinity(0, range(max(os.cpu_count() or 1, max(own) + 1)))
            return len(os.sched_getaffinity(0))
        finally:
            os.sched_setaffinity(0, own)
    return len(own)


def _limits() -> Limits:
    described = machine.describe(machine.Cgroups())
    free = shutil.disk_usage("/dev/shm").free if described.shm_bytes else 0
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Limits(described, _usable_cores(), psutil.virtual_memory().total, free, *files)


def _system() -> str:
    name = "Linux"
    with contextlib.suppress(OSError):
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    return f"{name}, {platform.machine()}"


def private_names() -> dict[str, str]:
    """What identifies the user and the machine, each with the word that can stand for it."""
    names = {
        os.path.expanduser("~").rstrip("/"): "~",
        platform.node(): "HOST",
        platform.node().partition(".")[0]: "HOST",
    }
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "USER"
    return {name: word for name, word in names.items() if name not in ("", "root")}


def _examined(path: str) -> Python:
    try:
        python = pythons.describe(path)
    except pythons.NoAnswer as error:
        raise UserError(f"{error}. Try again: a network disk is often quicker the second time", 1) from None
    if not python.version:
        raise UserError(f"{path} does not run as a Python interpreter")
    return python


def _describe(path: str) -> list[Python]:
    return [pythons.describe(path)]


def examine(path: str, was_chosen: bool) -> Installation:
    deadline, unread, limits = time.monotonic() + TIME_LIMIT_S, list[str](), _limits()
    driver, weights = _Search("the GPUs", _nvidia), _Search("the caches of weights", weight_caches.examine)
    python = _examined(path)
    libraries = _Search("CUDA extensions", partial(cuda_libraries.libraries, python))
    on_path, kernels = shutil.which("python") or shutil.which("python3"), pythons.kernels(python)
    paths = {on_path, sys.executable, shutil.which("python3"), *kernels.values()} - {path}
    asked = [_Search(other, partial(_describe, other)) for other in sorted(filter(None, paths))]
    known = {each.path: each for search in asked for each in search.result(deadline, unread)} | {path: python}
    nvidia, files = next(iter(driver.result(deadline, unread)), None), weights.result(deadline, unread)
    return Installation(
        system=_system(),
        python=python,
        was_chosen=was_chosen,
        on_path=known.get(on_path or ""),
        elsewhere=tuple(each for each in known.values() if each.prefix != python.prefix),
        kernels=tuple(Kernel(name, known[command]) for name, command in kernels.items() if command in known),
        build=pythons.build_of(python),
        libraries=tuple(libraries.result(deadline, unread)),
        nvidia=nvidia if isinstance(nvidia, GpusFound) else GpusFound(0),
        no_driver=""
        if isinstance(nvidia, GpusFound)
        else str(nvidia or "the NVIDIA driver did not answer in time"),
        has_nvidia_card=nvidia.is_installed or _has_nvidia_card() if isinstance(nvidia, NoDriver) else False,
        limits=limits,
        damaged=tuple(file for file in files if isinstance(file, DamagedFile)),
        partial=tuple(file for file in files if isinstance(file, Partial)),
        environment={
            k: v for k, v in os.environ.items() if ENVIRONMENT.fullmatch(k) or k.startswith("CUDA_")
        },
        unread=tuple(unread),
    )
