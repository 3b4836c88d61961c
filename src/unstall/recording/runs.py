"""The folder of recent runs, which is kept from filling the disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

KEPT_RUNS, KEPT_BYTES = 50, 500_000_000
SILENT_S = 86_400  # after which another machine's run is taken to be over


def runs_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "unstall", "runs")


def recent_runs() -> list[Path]:
    """Newest first. A run recorded with --out is listed through a link to its folder."""
    try:
        return sorted(runs_folder().glob("*-*-*"), reverse=True)
    except OSError:
        return []


def recent_recordings() -> Iterator[Path]:
    """Each file once, also where several runs were given the same folder."""
    for folder in dict.fromkeys(run.resolve() for run in recent_runs()):
        yield from sorted(folder.glob("recording*.jsonl"), reverse=True)


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _may_be_running(run: Path) -> bool:
    """The nodes of a cluster share this folder, and a pid means something only on its own."""
    stamp, _, pid = run.name.rpartition("-")
    if stamp.partition("@")[2] in ("", _machine()):
        return Path("/proc", pid).exists()
    return any(time.time() - path.stat().st_mtime < SILENT_S for path in (run, *run.iterdir()))


def _forget_old_runs() -> None:
    total_bytes = 0
    for number, run in enumerate(recent_runs(), 1):
        with contextlib.suppress(OSError):
            total_bytes += 0 if run.is_symlink() else sum(path.stat().st_size for path in run.iterdir())
            if number < KEPT_RUNS and (total_bytes <= KEPT_BYTES or run.is_symlink()):
                continue
            if run.is_symlink():
                run.unlink()
            elif not _may_be_running(run):
                shutil.rmtree(run)


def new_run() -> Path:
    runs_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    _forget_old_runs()
    now = time.time()
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    return runs_folder() / f"{stamp}.{int(now % 1 * 1000):03}@{_machine()}-{os.getpid()}"
