"""One process reads a file that another has not finished writing."""

from __future__ import annotations

from collections.abc import Iterator

from ...evidence.events import Attached, FileState, FileUsed, Raised
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ..certainty import proven_if_excluded
from ..model import rank_roster
from ..model.what_failed import failed_files, fatal, is_full
from ..pasted import tracebacks
from ..pasted.cleaning import Text
from ..phrases import at, blame, error_line, locations
from ..registry import on_failure, on_text, problem

JUST_WRITTEN_S = 2  # A failure is looked at within this time of the read.
SAME_MOMENT_S = 0.1  # A file that was finished this shortly before the look was unfinished at the read.
_SUMMARY = "A file was read before it had been written whole"
_BARRIER = "Have one rank write it, and all ranks wait for that before any reads:\ndist.barrier()"
_RENAME = (
    "Write under another name and rename it, so that no reader sees half a file:\n"
    'os.replace(f"{path}.tmp", path)'
)
_CLOSE = "Close the file, or wait for the thread that writes it, before you read it."


def _name(evidence: Evidence, pid: int) -> str:
    ranks = rank_roster.ranks_of(evidence, [pid])
    return f"rank {ranks[0]}" if ranks else f"process {pid}"


def _writes_after_the_read(
    evidence: Evidence, raised: Raised, file: FileState, writes: list[FileUsed]
) -> list[FileUsed]:
    """Return the writes of other processes that may have ended between the read and the look at the file."""
    reads = [
        use
        for use in evidence.of(FileUsed)
        if (use.pid, use.path, use.wrote) == (raised.pid, file.path, False)
    ]
    if any(use.modified_ns == file.modified_ns for use in reads):
        return []
    attached = evidence.last(Attached, raised.pid)
    since_t = max(raised.t - max(file.age_s, 0) - 1, attached.t if attached else 0)
    return [use for use in writes if use.pid != raised.pid and use.t >= since_t]


def _finding(evidence: Evidence, raised: Raised, file: FileState) -> Finding | None:
    if not any(signatures.UNREADABLE_FILE.search(error.printed) for error in raised.errors):
        return None
    writes = [use for use in evidence.of(FileUsed) if use.wrote and use.path == file.path]
    later = _writes_after_the_read(evidence, raised, file, writes)
    is_fresh = file.is_missing or file.age_s < JUST_WRITTEN_S
    writer = next(iter([*file.writers, *(use.pid for use in later if is_fresh)]), None)
    if writer is None and not file.is_missing and file.age_s < SAME_MOMENT_S:
        # Only a process's first writes are recorded, so one that wrote the file's neighbours stands in.
        folder = file.path.rpartition("/")[0]
        beside = (use for use in evidence.of(FileUsed) if use.wrote and use.path.rpartition("/")[0] == folder)
        writer = next((use.pid for use in beside if use.pid != raised.pid and use.path != file.path), None)
    # A `finally` block or an exit handler of the reader's own may have made the file after the failure.
    is_own_doing = any(use.pid == raised.pid for use in writes)
    if writer is None and (not file.has_changed or (file.is_missing and is_own_doing)):
        return None
    site = next((use.site for use in writes if use.pid == writer), ())
    who = "another process" if writer is None else _name(evidence, writer)
    who = "the same process" if writer == raised.pid else who
    when = f"{who} made it only afterwards" if file.is_missing else f"{who} was still writing it"
    fixes: tuple[str, ...] = (_CLOSE,) if writer == raised.pid else (_RENAME,)
    if writer != raised.pid and rank_roster.ranks_of(evidence, [raised.pid]):
        fixes = (_BARRIER, _RENAME)
    reading = [raised.errors[0].stack, *(e.stack for each, e in fatal(evidence) if each.pid == raised.pid)]
    return Finding(
        "file-race",
        "problem",
        proven_if_excluded(
            damaged_for_good=file.has_changed or (file.is_missing and later) or (file.writers and is_fresh),
            full_disk=not is_full(file),
        ),
        _SUMMARY,
        locations(next(filter(None, map(blame, reading)), ()), site),
        evidence=(
            f"When {_name(evidence, raised.pid)} read {file.path}, {when}{at(site, ', at ')}.",
            error_line(raised.errors[0]),
        ),
        fixes=fixes,
    )


@on_failure
def file_race(evidence: Evidence) -> Iterator[Finding]:
    return filter(None, (_finding(evidence, *failed) for failed in failed_files(evidence)))


@on_text
def _in_text(text: Text) -> Finding | None:
    """A file that is damaged for good fails on every rank, and so on the first too."""
    failed = [
        each for each in tracebacks.all_errors(text) if signatures.UNREADABLE_FILE.search(each.error.printed)
    ]
    ranks = {each.rank for each in failed}
    if not failed or ranks & {None, 0} or not signatures.OTHER_RANKS_STOPPED.search(text.flat):
        return None
    story = (
        f"Rank {failed[0].rank} could not read it, and rank 0, which usually writes, had no such error. It"
        " may also be missing or damaged on that rank's machine alone."
    )
    return problem("file-race", "likely", _SUMMARY, failed[0].error, story, _BARRIER, _RENAME)
