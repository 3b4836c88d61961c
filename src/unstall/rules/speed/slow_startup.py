"""The job takes long to reach its first step."""

from __future__ import annotations

from ...evidence.base import Stack, passes_through, user_frames
from ...evidence.events import ChildStarted, TorchCompiled, TorchLoaded
from ...evidence.gpu import CudaStarted
from ...evidence.run import Evidence
from ...evidence.samples import Profile
from ...findings import Finding
from ...units import duration, plural
from ..certainty import proven_if_excluded
from ..model import timeline
from ..model.chores import only_waits
from ..model.compiling import compilations, is_compiling
from ..model.known_frames import by_line, is_import
from ..model.time_account import sampling_error_s
from ..phrases import blame, library_part, locations, package
from ..registry import on_cost
from ..severity import severity_of_time
from .loop_costs import has_exact_samples
from .loop_overhead import recompiling

FILLED_BYTES_A_SECOND = 500e6  # Fresh memory is filled at about this pace, by any means.
MOST_FILLING_S = 2  # Data that takes longer to fill memory with is better mapped than loaded.
SLOW_FIRST_BATCH, STARTING_WORKERS_S = 3, 1  # times the usual wait, and then as long as workers take to start
SAME_WORK = (
    1 / 5
)  # A line with this share of the costliest's time, in the same function, is part of its work.
WORTH_TELLING_S = 5  # of compiling. Every compiled model takes a few seconds.


def _starts_cuda(stack: Stack, started: CudaStarted | None) -> bool:
    """The driver makes its context in the first call that needs the GPU, which no edit can avoid."""
    library = library_part(stack)
    if started is None or not all("/torch/" in frame.file for frame in library):
        return any(frame.is_in("/torch/cuda/__init__.py") for frame in library)
    is_loading = any(frame.is_in("/torch/serialization.py") for frame in library)
    return not is_loading and [f.place for f in user_frames(stack)[:1]] == [f.place for f in started.site[:1]]


_SAVE_IT = (
    "Do this once and save the result for later runs, or do it for each sample when that is first needed."
)
_START_FEWER = (
    "This line waits for new processes to start and set themselves up. Unless they are forked, each imports"
    " the script again, so keep imports and work that they do not need under the main guard."
)


def _before_first_step(evidence: Evidence, pid: int, first_t: float) -> list[tuple[Stack, float]]:
    """The first batch and forward pass are part of the first step, and so is any line of the loop."""
    loop = evidence.progress(pid)
    in_loop = {user_frames(stack) for stack, _ in timeline.profiled(evidence, {pid}, first_t, loop.last_t)}
    skipped = ["/torch/distributed/"]  # It waits for the slowest rank.
    if loop.wait_before_step_s < SLOW_FIRST_BATCH * loop.wait_s / max(1, loop.batches) + STARTING_WORKERS_S:
        skipped.append("/torch/utils/data/dataloader.py")
    if not in_loop:
        skipped.append("/torch/nn/modules/module.py")
    samples = timeline.profiled(evidence, {pid}, 0, first_t)
    return [
        (stack, seconds)
        for stack, seconds in samples
        if not (
            is_import(stack)
            or is_compiling(stack)
            or _starts_cuda(stack, evidence.last(CudaStarted, pid))
            or user_frames(stack) in in_loop
            or any(part in f.file for f in stack for part in skipped)
        )
    ]


def _filling_s(evidence: Evidence, pid: int, first_t: float) -> float:
    """Loading a saved result would have to fill the same memory, so that much time cannot be saved."""
    loaded = evidence.last(TorchLoaded, pid)
    ticks = timeline.usage(evidence, loaded.t if loaded else 0, first_t).ticks
    sizes = [sample.anon_bytes for tick in ticks for sample in tick.samples if sample.pid == pid]
    return min(MOST_FILLING_S, max(0, sizes[-1] - sizes[0]) / FILLED_BYTES_A_SECOND) if sizes else 0


def _starts_processes(evidence: Evidence, stack: Stack) -> bool:
    """Return whether the line starts processes, or awaits the first word of those that it has started."""
    library = library_part(stack)
    if passes_through(library, "multiprocessing/process.py", "start"):
        return True
    is_site = any(child.site[:1] == blame(stack)[:1] for child in evidence.of(ChildStarted))
    hands_out_work = passes_through(stack, "multiprocessing/managers.py")
    return is_site and passes_through(library, "multiprocessing/connection.py") and not hands_out_work


@on_cost
def slow_startup(evidence: Evidence) -> Finding | None:
    loop = timeline.loop_of(evidence)
    if loop is None:
        return None
    pid, first_t = evidence.trainers[0], loop.first_step_t or loop.began_t
    lines = by_line(_before_first_step(evidence, pid, first_t))
    if not lines:
        return None
    first = blame(lines[0][1])[0]
    together = [
        (s, stack)
        for s, stack in lines
        if (blame(stack)[0].file, blame(stack)[0].function) == (first.file, first.function)
        and s > SAME_WORK * lines[0][0]
    ]
    seconds = sum(s for s, _ in together)
    used = timeline.usage(evidence, 0, first_t)
    had = 1 - min(1, used.main_queued_s[pid] / max(used.seconds, 1e-9))  # The rest is no fault of the line's.
    samples = sum(hit.count for p in evidence.of(Profile) if p.pid == pid and p.t < first_t for hit in p.hits)
    filling_s = _filling_s(evidence, pid, first_t)  # This is a guess, so all of it may be an error.
    error_s = had * sampling_error_s(seconds, first_t, samples) + filling_s
    severity = severity_of_time(seconds * had - filling_s, evidence.now * had, error_s)
    if severity is None:
        return None
    library = library_part(lines[0][1])
    inside = f", inside {package(library[-1])}" if library else ""
    starts = _starts_processes(evidence, lines[0][1])
    return Finding(
        "slow-startup",
        "note" if starts or only_waits(first.text) else severity,
        proven_if_excluded(biased_samples=has_exact_samples(evidence)),
        "The job takes long to reach its first step",
        locations(*(blame(stack) for _, stack in together[:2])),
        evidence=(
            f"The first step came after {duration(first_t)}, and about {duration(seconds)} of that went into"
            f" {first.function}{'()' * (first.function != '<module>')} at {first.place}{inside}.",
        ),
        fixes=(_START_FEWER if starts else _SAVE_IT,),
        cost_seconds=round(seconds, 2),
    )


@on_cost
def compilation(evidence: Evidence) -> Finding | None:
    spans = compilations(evidence)
    seconds, wall = sum(span.seconds for span in spans), evidence.now
    if recompiling(evidence) or seconds < WORTH_TELLING_S or severity_of_time(seconds, wall) is None:
        return None
    return Finding(
        "slow-startup",
        "note",
        proven_if_excluded(hang_in_the_compiler=len(evidence.of(TorchCompiled)) >= len(spans)),
        f"Compiling the model (torch.compile) took {duration(seconds)}",
        locations(max(spans, key=lambda span: span.seconds).began.site),
        evidence=(
            f"That is {seconds / wall:.0%} of the run, in {plural(len(spans), 'compilation')}. No step is"
            " taken meanwhile, and a long run pays it only once.",
        ),
        fixes=(
            "Later runs are quicker while torch's cache lasts. If /tmp is emptied between them, move it:\n"
            "export TORCHINDUCTOR_CACHE_DIR=~/.cache/torchinductor",
        ),
        cost_seconds=round(seconds, 2),
    )
