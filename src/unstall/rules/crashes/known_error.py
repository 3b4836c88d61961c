"""The job failed with an error that is in the table of known errors."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ...evidence.base import passes_through
from ...evidence.events import ChildStarted, Error, FailedBatch, Raised
from ...evidence.gpu import CudaStarted
from ...evidence.ranks import Rank
from ...evidence.run import Evidence, Exited
from ...findings import Finding
from ...units import plural
from ..model.what_failed import fatal, led_to_failure, loader_in_use
from ..pasted import tracebacks
from ..pasted.cleaning import Text
from ..phrases import at, blame, ending, error_line, library_part, locations
from ..registry import on_failure, on_text, proven_if_raised
from . import known_errors
from .known_errors.processes import CUDA_BEFORE_FORK, DAEMON_CHILDREN
from .known_errors.row import KnownError
from .worker_died import FOR_SIGNAL

MOST_NAMES = 6
_LOAD_ON_CPU = 'The file holds GPU tensors. Load them on the CPU:\ntorch.load(path, map_location="cpu")'


def _comes_from(error: Error, row: KnownError) -> bool:
    """An error that a worker passed on has its first traceback in its message."""
    places = (error.message, *(f"{frame.file} {frame.function} {frame.text}" for frame in error.stack))
    return not error.stack or any(re.search(row.raised_in, place) for place in places)


def known(error: Error) -> tuple[KnownError, Finding] | None:
    """Return the table's row for an error, and what it says of that error."""
    for row in known_errors.TABLE:
        if (found := row.signature.search(error.printed)) and _comes_from(error, row):
            return row, Finding(
                "known-error",
                "problem",
                proven_if_raised(error, other_cause=not row.has_other_causes),
                row.summary,
                locations(blame(error.stack)),
                row.variables,
                (row.story.format_map(found.groupdict()),),
                row.fixes,
            )
    return None


def _with_parameters(finding: Finding, raised: Raised, error: Error) -> Finding:
    unused = raised.unused_parameters
    if unused is None:
        return finding
    if len(unused.names) == unused.total:
        return replace(
            finding,
            summary="DDP ran a forward pass that had no backward pass",
            evidence=("No parameter got a gradient from the pass before, and DDP waits for all of them.",),
            fixes=(
                "Call backward() after every forward pass. Make any other pass without gradients:\nwith"
                " torch.no_grad():",
            ),
        )
    least = "at least " if unused.is_partial else ""
    more = f", and {len(unused.names) - MOST_NAMES:,} more" if len(unused.names) > MOST_NAMES else ""
    story = (
        f"That is {least}{len(unused.names):,} of {plural(unused.total, 'parameter')}:"
        f" {', '.join(unused.names[:MOST_NAMES])}{more}."
    )
    return replace(
        finding,
        certainty=proven_if_raised(error, no_backward_pass=not unused.is_partial),
        locations=locations(*(layer.sites[:1] for layer in unused.layers), blame(error.stack)),
        variables=unused.names[:MOST_NAMES],
        evidence=(*finding.evidence, story),
    )


def _with_batch(finding: Finding, evidence: Evidence, raised: Raised) -> Finding:
    """A loader fails outside the user's code, so the dataset's and the loader's lines are shown."""
    stack, batch = raised.errors[0].stack, raised.batch or FailedBatch()
    if not any("/utils/data/" in frame.file for frame in library_part(stack)):
        return finding
    loader, story = loader_in_use(evidence, raised.pid), list(finding.evidence)
    if batch.odd_shape != batch.usual_shape:
        sample = f"Sample {batch.odd_sample}" if batch.odd_sample >= 0 else "One sample"
        story.append(f"{sample} has shape {list(batch.odd_shape)}, against {list(batch.usual_shape)}.")
    places = locations(batch.made_at, loader.site if loader else (), blame(stack))
    return replace(finding, locations=places, evidence=tuple(story))


def _with_parent(finding: Finding, evidence: Evidence, raised: Raised, row: KnownError) -> Finding:
    """Add the parent's lines, which the child's traceback lacks."""
    child = next((each for each in evidence.of(ChildStarted) if each.child == raised.pid), None)
    if child is None or not child.site:
        return finding
    story, stacks = f"This process was started{at(child.site)}.", [child.site]
    if row is CUDA_BEFORE_FORK and (cuda := evidence.last(CudaStarted, child.pid)) and cuda.site:
        story, stacks = f"{story} Its parent had started CUDA{at(cuda.site)}.", [cuda.site, *stacks]
    places = locations(blame(raised.errors[0].stack), *stacks)
    if row is CUDA_BEFORE_FORK and passes_through(raised.errors[0].stack, "/serialization.py"):
        finding = replace(finding, fixes=(_LOAD_ON_CPU,))
    return replace(finding, locations=places, evidence=(*finding.evidence, story))


def _with_remote_line(finding: Finding, evidence: Evidence, raised: Raised, row: KnownError) -> Finding:
    """A pool catches its worker's exception, and passes the traceback on only as text."""
    remote = (Text(error.message) for error in raised.errors if error.type.endswith("RemoteTraceback"))
    stack = next((error.stack for text in remote for error, _ in tracebacks.errors(text, row.signature)), ())
    lines = [replace(frame, file=frame.file.removeprefix(f"{evidence.start.cwd}/")) for frame in blame(stack)]
    return replace(finding, locations=(*locations(lines[:1]), *finding.locations))


@on_failure
def known_error(evidence: Evidence) -> Iterator[Finding]:
    """An error that a worker passed on is taken where it was first raised."""
    ended_with = {found[0] for _, error in fatal(evidence) if (found := known(error))}
    for raised in sorted(led_to_failure(evidence), key=lambda each: each.where == "load"):
        for error in raised.errors:
            if (found := known(error)) and found[0] in ended_with:
                row, finding = found
                finding = replace(finding, evidence=(error_line(error), *finding.evidence))
                if row in (CUDA_BEFORE_FORK, DAEMON_CHILDREN):
                    finding = _with_parent(finding, evidence, raised, row)
                finding = _with_batch(finding, evidence, raised)
                yield _with_parameters(_with_remote_line(finding, evidence, raised, row), raised, error)


@on_failure
def native_crash(evidence: Evidence) -> Finding | None:
    """A fatal signal ended the job's own process. Workers and ranks have rules of their own."""
    status = evidence.end.exit_code if evidence.end else 0
    status = 128 - status if status > 128 else status  # as a shell passes it on
    children = {child.child for child in evidence.of(ChildStarted)}
    crashed = (each for each in evidence.of(Exited) if each.crash and each.last.pid not in children)
    if status not in FOR_SIGNAL or evidence.of(Rank) or (exited := next(crashed, None)) is None:
        return None
    progress = evidence.progress(exited.last.pid)
    is_loading = progress.sample >= 0 and progress.sample_is_exact
    return Finding(
        "known-error",
        "problem",
        "likely",  # The line is known. The cause is only the usual one for that signal.
        "The job crashed in compiled code",
        locations(blame(exited.crash)),
        evidence=(f"It {ending(status)}{f', loading sample {progress.sample}' if is_loading else ''}.",),
        fixes=(FOR_SIGNAL[status],),
    )


@on_text
def _in_text(text: Text) -> Iterator[Finding]:
    """A kernel prints its assertion before the traceback, so that gives the cause and this the line."""
    told = [
        found[1]
        for row in known_errors.TABLE
        for error, _ in tracebacks.errors(text, row.signature)
        if (found := known(error))
    ]
    for finding in told[:1]:
        yield replace(finding, locations=next((each.locations for each in told if each.locations), ()))
