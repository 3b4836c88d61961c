"""Keeps the recording for as long as the disk allows, and says so when it does not."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from .. import recording
from ..evidence.base import Record

_GOES_ON = "The job runs and is watched all the same."


class Recorder:
    def __init__(self, folder: Path | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._writer: recording.Writer | None = None
        try:
            self._writer = recording.Writer(folder)
        except OSError as error:
            say(f"cannot record in {folder or recording.runs_folder()} ({error.strerror}). {_GOES_ON}")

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
