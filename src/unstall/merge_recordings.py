"""Finds the recordings that belong to one job, and reports on them together."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import recording, rules
from .errors import UserError
from .evidence.run import Evidence, Start
from .evidence.samples import WatcherLost
from .findings import Report
from .recording.reading import UNFINISHED
from .rules import ranks
from .rules.ranks.node_summary import Node
from .sources import watched_jobs

KILLED = "The recording stops before the job's end, because unstall was killed or stopped."
GROUP_KILL = (
    "Here the kernel kills it with the job when memory runs out, even by one large request. To confirm that,"
    " look for OOMKilled in `kubectl describe pod`, or for OUT_OF_MEMORY in `sacct -j JOB`."
)


class Merged(NamedTuple):
    report: Report
    evidence: Evidence  # of one node: that of the first rank to blame, or else of rank 0
    starts: list[Start]  # of every node


class _Part(NamedTuple):
    path: Path
    node: Node
    remarks: list[str]
    seconds: float
    start: Start


def _read(place: Path) -> tuple[Evidence, list[str]]:
    """A recording cannot tell of its watcher's death, but the status beside it can."""
    evidence, remarks = recording.read(place)
    first, last = (evidence.spans or [evidence])[0], (evidence.spans or [evidence])[-1]
    if last.end is None:
        jobs, _ = watched_jobs.in_folders([_file(place).parent])
        if any(job.state == "lost" and job.began_unix_time == first.start.unix_time for job in jobs):
            last.add(WatcherLost(last.now))
            remarks = [KILLED if remark is UNFINISHED else remark for remark in remarks]
            remarks += [GROUP_KILL] if last.start.machine.kills_whole_group else []
    return evidence, remarks


def _part(path: Path, evidence: Evidence, remarks: list[str]) -> _Part | None:
    """Only a digest is kept, so that memory does not grow with the length of a thousand recordings."""
    if not ranks.is_distributed(evidence):
        return None
    return _Part(path, rules.digest(evidence, rules.costs(evidence)), remarks, evidence.now, evidence.start)


def _numbers(node: Node) -> set[int]:
    return {rank.rank for rank in node.ranks}


def _one_job(folder: Path, newest: _Part) -> Iterator[_Part]:
    """A folder may hold earlier runs too. Those of one job overlap in time, by the folder's own clock."""
    yield newest
    if newest.node.ranks and len(newest.node.ranks) >= newest.node.ranks[0].world:
        return
    began, taken = newest.path.stat().st_mtime - newest.seconds, _numbers(newest.node)
    for path in sorted(folder.glob("recording.*.jsonl"), reverse=True):
        if path.stat().st_mtime < began:
            continue
        with contextlib.suppress(UserError):
            part = _part(path, *_read(path))
            if part and part.node.job == newest.node.job and not taken & _numbers(part.node):
                taken |= _numbers(part.node)
                yield part


def _file(place: Path) -> Path:
    return place / recording.FILE_NAME if os.path.isdir(place) else place


def _parts(place: Path, evidence: Evidence, remarks: list[str]) -> list[_Part]:
    part = _part(_file(place), evidence, remarks)
    if part is None:
        raise UserError(
            f"{place} is not a node of a distributed job, so it cannot be merged. To set two runs side by"
            " side, use unstall compare"
        )
    return list(_one_job(place, part)) if os.path.isdir(place) else [part]


def _check_one_job(parts: list[_Part]) -> None:
    owners: dict[int, _Part] = {}
    for part in parts:
        if part.node.job != parts[0].node.job:
            raise UserError(
                f"{parts[0].path} and {part.path} are of different jobs, by the scheduler's job id"
            )
        has_failed = part.node.exit_code not in (0, 124)  # Then another node may have taken its place.
        for rank in () if has_failed else part.node.ranks:
            if rank.backend and (other := owners.setdefault(rank.rank, part)) is not part:
                raise UserError(
                    f"{other.path} and {part.path} both hold rank {rank.rank}, so they are of different runs"
                )


def report(places: Sequence[Path]) -> Merged:
    """`places` are recordings or their folders."""
    places = list({place.resolve(): place for place in places}.values())
    evidence, remarks = _read(places[0])
    if len(places) == 1 and not ranks.is_distributed(evidence):
        return Merged(rules.report(evidence, tuple(remarks)), evidence, [evidence.start])
    parts = _parts(places[0], evidence, remarks)
    parts += (part for place in places[1:] for part in _parts(place, *_read(place)))
    parts = list({part.path.resolve(): part for part in parts}.values())
    _check_one_job(parts)
    parts.sort(key=lambda part: (not part.node.is_over, min(_numbers(part.node), default=0)))
    nodes = [part.node for part in parts]
    blamed = [rank for found in [ranks.stopper(nodes), *ranks.costs(nodes)] if found for rank in found.ranks]
    parts.sort(key=lambda part: (not part.node.is_over, not _numbers(part.node) & set(blamed[:1])))
    if parts[0].path != _file(places[0]):
        evidence, _ = _read(parts[0].path)
    remarks = list(dict.fromkeys(remark for part in parts for remark in part.remarks))
    whole = rules.report(evidence, tuple(remarks), [part.node for part in parts])
    return Merged(whole, evidence, [part.start for part in parts])
