"""Runs the real `unstall` command on real programs."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

UNSTALL = [sys.executable, "-m", "unstall"]
WATCH = ["run", "--json", "out.json", "--out", "recording", "--on-hang", "exit"]


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def problems(self):
        """Tests share their machine, so other programs having the cores is no false alarm."""
        findings = self.report["findings"]
        return [f for f in findings if f["severity"] == "problem" and f["kind"] != "cpu-contention"]

    @property
    def kinds(self):
        return [finding["kind"] for finding in self.problems]


def wait_until(condition, limit_s=90):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never came true: {condition}"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Bench:
    """A scratch folder with its own list of recordings. Whatever is started in it ends with the test."""

    def __init__(self, folder):
        self.folder = Path(folder)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self.env = {
            **os.environ,
            "XDG_STATE_HOME": str(self.folder / "state"),
            "PATH": path,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._started = []

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def start(self, *command, env=None, **options):
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        }
        command = [str(word) for word in command]
        environment = {**self.env, **(env or {})}
        process = subprocess.Popen(
            command, cwd=self.folder, env=environment, errors="replace", start_new_session=True, **options
        )
        self._started.append(process)
        return process

    def finish(self, process, input=None):
        stdout, stderr = process.communicate(input, timeout=120)
        return Outcome(process.returncode, stdout, stderr, self.report())

    def report(self):
        path = self.folder / "out.json"
        return json.loads(path.read_text()) if path.exists() else None

    def run(self, *command, **options):
        return self.finish(self.start(*command, **options))

    def unstall(self, *arguments, **options):
        return self.run(*UNSTALL, *arguments, **options)

    def watch(self, *arguments, **options):
        """`unstall run`, with a JSON report and a recording, ending the job if it hangs."""
        (self.folder / "out.json").unlink(missing_ok=True)
        return self.unstall(*WATCH, *arguments, **options)

    def close(self):
        for process in self._started:
            with contextlib.suppress(psutil.Error):  # torchrun gives each rank a session of its own.
                for child in psutil.Process(process.pid).children(True) if process.poll() is None else ():
                    child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.wait()
