"""Runs the user's `--on-problem` command."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable

from ..errors import UserError
from ..launch import callers_environment
from ..render import output_file
from .alerts import Alert

LIMIT_S = 300
SHOWN_BYTES, SHOWN_LINES = 4000, 20  # of the end of its output


def run(command: str, alert: Alert, say: Callable[[str], None]) -> None:
    """Files stand in for pipes, on which whatever the command leaves in the background would keep us."""
    with tempfile.TemporaryFile() as report, tempfile.TemporaryFile() as output:
        report.write(output_file.as_json(alert.report).encode())
        report.seek(0)
        hook = subprocess.Popen(
            command,
            shell=True,
            stdin=report,
            stdout=output,
            stderr=output,
            env=callers_environment(),
            start_new_session=True,
        )
        try:
            fault = f"it exited with status {hook.returncode}" if hook.wait(LIMIT_S) else ""
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(hook.pid, signal.SIGKILL)
            hook.wait()
            fault = f"it was still running after {LIMIT_S} s, and was killed"
        output.seek(max(0, output.tell() - SHOWN_BYTES))
        for line in output.read(SHOWN_BYTES).decode(errors="replace").splitlines()[-SHOWN_LINES:]:
            say(f"--on-problem: {line}")
    if fault:
        raise UserError(fault)
