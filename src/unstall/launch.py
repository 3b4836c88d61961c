"""Starts the job as its user would have, and stays out of its way."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import importlib.util
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from itertools import takewhile
from types import FrameType
from typing import NoReturn

from .errors import UserError
from .sources.probe_files import ProbeFiles

_PR_SET_CHILD_SUBREAPER = 36
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def python_for_scripts() -> str:
    """The activated environment's Python; failing that, unstall's own if it has torch; then PATH's."""
    activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
    if not activated and importlib.util.find_spec("torch"):
        return sys.executable
    return shutil.which("python3") or shutil.which("python") or sys.executable


def resolve(words: Sequence[str]) -> list[str]:
    """The command to run for a script, `-m module` or a program."""
    first = words[0]
    if first in ("-m", "-c") and len(words) < 2:
        raise UserError(f"{first} needs something to run, as in: unstall run -m package.train")
    if first in ("-m", "-c"):
        return [python_for_scripts(), *words]
    if first.startswith("-"):
        raise UserError(f"no such option: {first} (see unstall run --help)")
    if first.endswith(".py") and os.path.isfile(first):
        return [python_for_scripts(), *words]
    if shutil.which(first):
        return list(words)
    if not os.path.exists(first):
        raise UserError(f"no such script or command: {first}", 127)
    if os.path.isdir(first):
        raise UserError(f"{first} is a folder, not a script or command", 126)
    if os.access(first, os.X_OK):
        return [os.path.join(".", first), *words[1:]]
    if first.endswith(".sh"):
        return [shutil.which("bash") or "sh", *words]
    raise UserError(f"{first} is not executable: put its interpreter before it", 126)


def skips_probe(command: Sequence[str]) -> bool:
    options = takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), command[1:])
    is_python = os.path.basename(command[0]).startswith("python")
    return is_python and any(re.match(r"-[bBdiOPqsuv]*[IES]", option) for option in options)


class _Witness:
    """An idle process in our group that leaves signals pending.

    Nothing else tells a signal sent to the whole group, which the job has had too, from one sent to us alone.
    A second SIGINT or SIGTERM would break into the job's handling of the first.
    """

    def __init__(self) -> None:
        reader, self._lifeline = os.pipe()
        actions = [(os.POSIX_SPAWN_DUP2, reader, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, reader, fd) for fd in (1, 2)]
        blocked = [getattr(signal, name) for name in _PASSED_ON]
        try:
            cat = shutil.which("cat", path=os.defpath) or "cat"
            self.pid = os.posix_spawnp(cat, ["cat"], {}, file_actions=actions, setsigmask=blocked)
        except OSError:
            self.pid = 0
        os.close(reader)

    def saw(self, number: int) -> bool:
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/status", "rb") as status:
            for line in status:
                if line.startswith(b"ShdPnd:"):
                    return bool(int(line.split()[1], 16) >> (number - 1) & 1)
        return False

    def dismiss(self) -> None:
        os.close(self._lifeline)
        if self.pid:
            os.waitpid(self.pid, 0)


class Job:
    """The running command. It inherits our terminal, descriptors, process group and signal settings."""

    def __init__(self, command: Sequence[str], fixes: Sequence[str]) -> None:
        self.command, self.unix_time, self.origin_ns = tuple(command), time.time(), time.monotonic_ns()
        self.strangers = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        self.probe_files: ProbeFiles | None = None
        self.why_unprobed, environment = "", {}
        try:
            self.probe_files = ProbeFiles(self.origin_ns)
            environment = {**self.probe_files.environment(), "UNSTALL_FIX": ",".join(fixes)}
        except OSError as error:
            self.why_unprobed = error.strerror or ""
        # Orphans come to us and not to init, so a daemonised part of the job is still part of it.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._process: subprocess.Popen[bytes] | None = None
        self._witness: _Witness | None = None
        self._early: list[int] = []
        for number in (getattr(signal, name) for name in _PASSED_ON):
            if signal.getsignal(number) is not signal.SIG_IGN:  # Ignoring is inherited; a handler is not.
                signal.signal(number, self._pass_on)
        self._process = process = self._spawn(list(command), {**os.environ, **environment})
        self.pid = process.pid
        self._witness = _Witness()
        for number in self._early:
            process.send_signal(number)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # Our own messages must not stop the group.
        self._ended = threading.Event()
        threading.Thread(target=self._collect, args=(process,), daemon=True).start()

    def _collect(self, process: subprocess.Popen[bytes]) -> None:
        process.wait()
        self._ended.set()

    @staticmethod
    def _spawn(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # A shell runs a script that has no #! line, and so do we.
                return Job._spawn(["sh", *command], environment)
            raise UserError(f"cannot run {command[0]}: {error.strerror}", 126) from None

    def _pass_on(self, number: int, _frame: FrameType | None) -> None:
        if self._process is None or self._witness is None:
            self._early.append(number)
            return
        time.sleep(0.02)  # A scheduler signals a job's processes one by one.
        with contextlib.suppress(OSError):
            job_has_it = self._witness.saw(number) and os.getpgid(self.pid) == os.getpgrp()
            if not job_has_it and self.status is None:
                os.kill(self.pid, number)
        if self._witness.saw(number):
            old, self._witness = self._witness, _Witness()
            old.dismiss()

    @property
    def helper_pid(self) -> int:
        return self._witness.pid if self._witness else 0

    @property
    def status(self) -> int | None:
        """None while it runs; negative for a signal."""
        return self._process.returncode if self._process else None

    def wait(self, seconds: float | None) -> bool:
        return self._ended.wait(seconds)


def exit_like(status: int) -> NoReturn:
    """Leave as the job did: a shell treats death by a signal differently from any exit code."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(128 - status if status < 0 else status)  # Nothing of ours needs the slow way out.
