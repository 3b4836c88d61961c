"""Appends records to a file that only its owner can read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from ..evidence.base import Record
from .format import FILE_NAME, FORMAT, VERSION, Header, to_json
from .runs import new_run, runs_folder

_GOES_ON = "The job runs and is watched all the same."


def _create(path: Path) -> int:
    """A recording that is there already is kept under another name. Its node may still be writing it."""
    while True:
        try:
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                path.rename(path.with_suffix(f".{path.lstat().st_mtime_ns}-{os.urandom(3).hex()}.jsonl"))


class Writer:
    """Raises OSError where the folder or the disk refuses."""

    def __init__(self, folder: Path | None) -> None:
        self.path = path = (folder or new_run()) / FILE_NAME
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._fd = _create(path)
        self.write(Header(FORMAT, VERSION))
        if folder is not None:
            with contextlib.suppress(OSError):
                new_run().symlink_to(folder.resolve())

    def write(self, record: msgspec.Struct) -> None:
        line = to_json(record) + b"\n"
        while line:
            line = line[os.write(self._fd, line) :]


class Recorder:
    """Keeps the recording for as long as the disk allows, and says so when it does not."""

    def __init__(self, folder: Path | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._writer: Writer | None = None
        try:
            self._writer = Writer(folder)
        except OSError as error:
            say(f"cannot record in {folder or runs_folder()} ({error.strerror}). {_GOES_ON}")

    @property
    def path(self) -> Path | None:
        return self._writer.path if self._writer else None

    def save(self, record: Record) -> None:
        try:
            if self._writer is not None:
                self._writer.write(record)
        except OSError as error:
            self._writer = None
            self._say(f"the recording stops here ({error.strerror}). {_GOES_ON}")
