"""A disk, its table of files or the user's quota on it is full."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...evidence.base import passes_through
from ...evidence.events import Error, FileState, Raised
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ...units import plural, size
from ..certainty import proven_if_excluded
from ..model.what_failed import failed_files, fatal, is_full
from ..pasted.cleaning import Text
from ..phrases import blame, error_line, locations, quoted
from ..registry import on_failure, on_message, problem, proven_if_raised

_KEEP_FEWER = (
    "Write to another disk, or keep only the last few checkpoints and delete the older ones as you go."
)
_LOOK = 'See which disk is full, of bytes or of files:\ndf -h . "${TMPDIR:-/tmp}" ~/.cache; df -i .; quota -s'


def _is_of_a_disk(error: Error) -> bool:
    """Linux gives the same error for shared memory, for semaphores and for too many watched files."""
    is_shared = signatures.SHARED_MEMORY_FULL.search(error.message) or "inotify" in error.message
    return not (is_shared or passes_through(error.stack[:1], "multiprocessing/synchronize.py"))


def _state(file: FileState, is_quota: bool) -> tuple[str, str, str]:
    """Return the summary, the figures, and the command that shows what fills it."""
    mount = quoted(file.mount)
    room = f"{file.mount} holds {size(file.total_bytes)}, with {size(file.free_bytes)} free."
    if is_quota:
        return "Your quota on the disk is used up", room, "See your limits:\nquota -s"
    if file.free_inodes == 0:
        story = f"{room} It has no inodes left, so no further file can be made."
        look = (
            "Pack small files into archives. To see where they are:\n"
            f"du -x --inodes -d 2 {mount} | sort -n | tail"
        )
        return "The disk has room for no more files", story, look
    if not is_full(file):
        room += " What did not fit may have been deleted since."
    return "The disk is full", room, f"See what fills it:\ndu -xh -d 2 {mount} | sort -h | tail"


def _finding(evidence: Evidence, raised: Raised, file: FileState) -> Finding | None:
    said = [e for e in raised.errors if signatures.NO_SPACE.search(e.printed) and _is_of_a_disk(e)]
    failed_write = any(signatures.WRITE_FAILED.search(error.printed) for error in raised.errors)
    was_cut = raised.damaged is not None and raised.damaged.damage == "cut-short"
    if not (said or (is_full(file) and (failed_write or was_cut))):
        return None
    summary, room, look = _state(file, any("quota" in error.message for error in said))
    story = [f"Writing {file.path} failed with {error_line((said or raised.errors)[0])}", room]
    if not (said or failed_write):
        story[0] = f"{file.path} is cut short, which happens to a file that is written to a full disk."
    is_own_doing = file.written_bytes > file.total_bytes / 10 or (
        file.free_inodes == 0 and file.written_files > 1
    )
    if file.written_files:
        story[1] += (
            f" This run has written {size(file.written_bytes)} there, in"
            f" {plural(file.written_files, 'file')}."
        )
    return Finding(
        "disk-full",
        "problem",
        proven_if_excluded(
            interrupted_download=said or failed_write,
            # A message with no error number may only quote a server or another program.
            other_fault=any(error.errno for error in said) or is_full(file),
        ),
        summary,
        locations(
            *(blame(error.stack) for error in raised.errors), *(blame(e.stack) for _, e in fatal(evidence))
        ),
        evidence=tuple(story),
        fixes=(_KEEP_FEWER, look) if is_own_doing and file.free_inodes else (look,),
    )


@on_failure
def disk_full(evidence: Evidence) -> Iterator[Finding]:
    return filter(None, (_finding(evidence, *failed) for failed in failed_files(evidence)))


@on_message(signatures.NO_SPACE, signatures.WRITE_FAILED)
def _in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    is_said = signatures.NO_SPACE.search(found[0])
    if not _is_of_a_disk(error):
        return None
    summary = "Your quota on the disk is used up" if "quota" in found[0] else "The disk is full"
    story = (
        f"A write failed with: {found[0]}"
        if is_said
        else "torch could not finish the file. A full disk or quota is the usual cause."
    )
    return problem("disk-full", proven_if_raised(error, other_fault=is_said), summary, error, story, _LOOK)
