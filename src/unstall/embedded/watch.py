"""What `unstall.watch()` returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType

from .. import recording, rules
from ..findings import Finding, Report
from ..probe.remedies import names
from ..render import terminal
from ..rules import spans
from .client import Attachment, Host, Interest, channel

_attachment: Attachment | None = None


def _in_child() -> None:
    if _attachment is not None:
        _attachment.disown()


os.register_at_fork(after_in_child=_in_child)


def interest_in(stall_after: float | None, fix: bool | str | Iterable[str]) -> Interest:
    if stall_after is not None and not 1 <= stall_after < float("inf"):
        raise ValueError(f"the time before a likely hang is told must be 1 s or more, not {stall_after}")
    if isinstance(fix, bool):
        return Interest(stall_after, names.DEFAULT if fix else ())
    fixes = tuple(map(str.strip, fix.split(",") if isinstance(fix, str) else fix))
    if unknown := [name for name in fixes if name not in names.NAMES]:
        raise ValueError(f"no remedy called {unknown[0]!r}. There are: {', '.join(names.NAMES)}")
    return Interest(stall_after, fixes)


def _recording_of(watcher_pid: int) -> Path | None:
    for fd in Path(f"/proc/{watcher_pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if (path := fd.readlink()).name == recording.FILE_NAME:
                return path.parent
    return None


def _say_already_watched(host: Host, interest: Interest) -> None:
    """A script loses nothing but its remedies. Each worker that it spawns may come through here."""
    lacks_remedies = not set(interest.fixes) <= set(os.environ.get("UNSTALL_FIX", "").split(","))
    if lacks_remedies or not host.is_script:
        message = f"process {channel.watcher_pid} already watches this one, and prints what it finds."
        host.show(terminal.remark(message + " Only it can apply remedies." * lacks_remedies))


class Watch:
    """A watch lasts from the moment that it is made until `stop()`, the end of its `with` block, or exit."""

    def __init__(self, interest: Interest, host: Callable[[], Host], out: Path | None = None) -> None:
        global _attachment
        self._interest = interest
        self._attachment: Attachment | None = None
        if not (_attachment and _attachment.is_open):
            if channel.is_watched():  # The probe reports to one watcher, and that must not lose sight of it.
                interest.recording = _recording_of(channel.watcher_pid)
                _say_already_watched(host(), interest)
                return
            _attachment = Attachment(host(), out)
        elif out is not None:
            raise ValueError("this process is already being recorded, so `out` cannot be set")
        self._attachment = _attachment
        _attachment.join(interest)

    def report(self) -> Report:
        """Return what has been found so far, or in all once the watch has stopped."""
        if self._attachment is not None:
            return spans.merged(self._attachment.so_far(self._interest))
        return rules.report(recording.read(self.recording)[0]) if self.recording else spans.merged([])

    @property
    def findings(self) -> tuple[Finding, ...]:
        """These are the open findings, with the most important first."""
        return self.report().findings

    @property
    def recording(self) -> Path | None:
        """This is the folder to give to `unstall report`."""
        return self._interest.recording

    def stop(self) -> Report:
        self.__exit__(None, None, None)
        return self.report()

    def __enter__(self) -> Watch:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._attachment is not None:
            self._attachment.part(self._interest, error)
