"""Time that goes neither into loading nor into computing: before the first step, and between steps."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from ..evidence.base import Frame, Stack, passes_through, user_frames
from ..evidence.events import FileUsed, Setting, TorchLoaded
from ..evidence.run import EarlierWrite, Evidence
from ..findings import Finding
from ..units import duration
from . import frameworks, timeline
from .compiling import is_compiling
from .wording import blame, locations, package, quoted, severity_of_time

_ONLY_WAITS = re.compile(r"\b(sleep|input|breakpoint|set_trace)\(")
_LOG, _READ = "Logging", "Reading data"
_READS = re.compile(r"(safe_)?load|read|(raw_)?decode|genfromtxt|__(next|iter|getitem)__")
_PROGRESS_BAR = re.compile(r"/(tqdm|rich)/")
_CHORE_LIBRARIES = {
    "Anomaly detection": r"/traceback\.py$",
    "Saving": r"/torch/serialization|/safetensors/|/_?npyio|/shutil\.py|/distributed/checkpoint/",
    _LOG: r"/(logging|json|tqdm|rich|wandb|mlflow|tensorboardX?|matplotlib|pandas/io|yaml)/"
    r"|/csv\.py|_tensor_str",
    "Talking to a server": r"/(http/client|socket|ssl)\.py$",
    "Profiling": r"/torch/profiler/|/tracemalloc\.py|/psutil/",
    "Copying": r"/copy\.py$",
    "Running other programs": r"/subprocess\.py$",
}
_CHORE_CALLS = {  # Built-in functions leave no frame, so they are known by the user's own line.
    "Saving": r"\bpickle\.dump\(",
    _READ: r"\bpickle\.loads?\(|\.read(lines?)?\(",
    _LOG: r"\b(print|fsync|flush|write|open)\(",
    "Garbage collection": r"\bgc\.collect\(",
    "Emptying the GPU cache": r"\bempty_cache\(",
    "Running other programs": r"\bos\.system\(",
}
_LESS_OFTEN = "Do it less often:\nif step % 100 == 0:"
_CHORE_FIXES = {
    _READ: "Read it once before the loop, or in workers while the model computes:\n"
    "torch.utils.data.DataLoader(dataset, num_workers=2)",
    "Anomaly detection": "Turn it on only while you hunt a NaN:\ntorch.autograd.set_detect_anomaly(False)",
    "Garbage collection": "Remove any gc.collect() from the loop, and before the loop set long-lived"
    " objects aside:\n"
    "gc.freeze()",
}


def _library_part(stack: Stack) -> Stack:
    return stack[: next((depth for depth, frame in enumerate(stack) if frame.user), len(stack))]


def _is_import(stack: Stack) -> bool:
    library = _library_part(stack)
    return passes_through(library, "importlib._bootstrap>") or any(
        f.function == "<module>" for f in library[:-1]
    )


def _by_line(samples: Iterable[tuple[Stack, float]]) -> list[tuple[float, Stack]]:
    """Seconds for each of the user's lines, with a stack that shows it, the largest first."""
    seconds: defaultdict[Frame, float] = defaultdict(float)
    example: dict[Frame, Stack] = {}
    for stack, each in samples:
        for frame in blame(stack)[:1]:
            seconds[frame] += each
            example.setdefault(frame, stack)
    return sorted(((total, example[frame]) for frame, total in seconds.items()), key=lambda entry: -entry[0])


def _before_first_step(evidence: Evidence, pid: int, first_t: float) -> list[tuple[Stack, float]]:
    """The first batch and forward pass are part of the first step, and so is any line of the loop."""
    loop = evidence.progress(pid)
    in_loop = {user_frames(stack) for stack, _ in timeline.profiled(evidence, {pid}, first_t, loop.last_t)}
    skipped = ["/torch/distributed/"]  # It waits for the slowest rank.
    if loop.wait_before_step_s < 3 * loop.wait_s / max(1, loop.batches) + 1:
        skipped.append("/torch/utils/data/dataloader.py")
    if not in_loop:
        skipped.append("/torch/nn/modules/module.py")
    samples = timeline.profiled(evidence, {pid}, 0, first_t)
    return [
        (stack, seconds)
        for stack, seconds in samples
        if not (
            _is_import(stack)
            or is_compiling(stack)
            or user_frames(stack) in in_loop
            or any(part in f.file for f in stack for part in skipped)
        )
    ]


def slow_startup(evidence: Evidence) -> Finding | None:
    loop, wall = timeline.loop_of(evidence), evidence.now
    pids = evidence.trainers[:1] or [loaded.pid for loaded in evidence.of(TorchLoaded)[-1:]]
    was_cut_short = evidence.end is not None and evidence.end.exit_code < 0
    if loop is None and not (was_cut_short and pids):
        return None
    first_t = wall if loop is None else loop.first_step_t or loop.began_t
    samples = _before_first_step(evidence, pids[0], first_t)
    lines = _by_line(samples)
    if not lines:
        return None
    first = blame(lines[0][1])[0]
    # Lines in the same function are usually one piece of work.
    together = [
        (s, stack)
        for s, stack in lines
        if (blame(stack)[0].file, blame(stack)[0].function) == (first.file, first.function)
    ]
    seconds = sum(s for s, _ in together if s > lines[0][0] / 5)
    used = timeline.usage(evidence, 0, first_t)
    queued = min(1, used.main_queued_s[pids[0]] / max(used.seconds, 1e-9))  # No fault of the line's.
    severity = severity_of_time(seconds * (1 - queued), wall * (1 - queued))
    if severity is None or (loop is None and evidence.stall and _ONLY_WAITS.search(first.text)):
        return None
    library = _library_part(lines[0][1])
    inside = f", inside {package(library[-1])}" if library else ""
    return Finding(
        "slow-startup",
        "note" if _ONLY_WAITS.search(first.text) else severity,
        "proven",
        "The job takes long to reach its first step",
        locations(*(blame(stack) for s, stack in together[:2] if s > lines[0][0] / 5)),
        evidence=(
            f"{'No step had come' if loop is None else 'The first step came'} after"
            f" {duration(first_t)}, and about"
            f" {duration(seconds)} of that went into"
            f" {first.function}{'()' * (first.function != '<module>')} at {first.place}{inside}.",
        ),
        fixes=(
            "Do this once and save the result for later runs, or do it for each sample when that is"
            " first needed.",
        ),
        cost_seconds=round(seconds, 2),
    )


def _past_progress_bar(library: Stack) -> Stack:
    """A bar's frame also stands under whatever produces the items that it counts."""
    inner = library
    while inner and _PROGRESS_BAR.search(inner[-1].file) and inner[-1].function in ("__iter__", "track"):
        inner = inner[:-1]
    return inner or library


def chore_of(stack: Stack) -> str | None:
    if (
        _is_import(stack)
        or passes_through(stack, "data/dataloader.py")
        or passes_through(stack, "/fastai/data/load.py")
        or is_compiling(stack)
    ):
        return None
    library = _past_progress_bar(_library_part(stack))
    for name, pattern in _CHORE_LIBRARIES.items():
        if entries := [frame for frame in library if re.search(pattern, frame.file)]:
            entry = entries[-1]  # The libraries that write files also read them.
            reads = _READS.match(entry.function) and not _PROGRESS_BAR.search(entry.file)
            return _READ if reads and name in ("Saving", _LOG) else name
    line = stack[0].text if stack and not library else ""
    if re.search(r"\.(item|cpu|tolist)\(", line):
        return None  # This is where a loop waits for its GPU.
    return next((name for name, pattern in _CHORE_CALLS.items() if re.search(pattern, line)), None)


def loop_overhead(evidence: Evidence) -> Finding | None:
    loop, wall = timeline.loop_of(evidence), evidence.now
    if loop is None or loop.iterations < 4:
        return None
    anomaly = next(
        (s for s in reversed(evidence.of(Setting)) if s.name == "anomaly detection" and s.value), None
    )
    chores: defaultdict[str, list[tuple[Stack, float]]] = defaultdict(list)
    for stack, seconds in timeline.profiled(
        evidence, set(evidence.trainers[:1]), loop.first_step_t or loop.began_t, loop.last_t
    ):
        if (name := chore_of(stack)) and (name != "Anomaly detection" or anomaly):
            chores[name].append((stack, seconds))
    totals = {name: sum(seconds for _, seconds in samples) for name, samples in chores.items()}
    totals["Garbage collection"] = loop.gc_s
    name = max(totals, key=totals.__getitem__)
    severity = severity_of_time(totals[name], wall)
    if severity is None:
        return None
    lines = [stack for _, stack in _by_line(chores[name])[:2]]
    stacks, fix = [blame(stack) for stack in lines], _CHORE_FIXES.get(name, _LESS_OFTEN)
    setting = frameworks.chore_setting(name, _library_part(lines[0])) if lines else None
    if name == "Anomaly detection" and anomaly:
        stacks = [anomaly.site]
        # Where a framework turned it on, the line is the call of that framework, and stays on the stack.
        under = (stack for stack, _ in chores[name] if anomaly.site and anomaly.site[0] in stack)
        setting = frameworks.chore_setting(name, next(under, ()))
    if setting:
        fix = f"{fix.splitlines()[0]}\n{setting}"
    loops = [loader.loop for loader, _ in timeline.loaders_of(evidence, evidence.trainers[0])[:1]]
    return Finding(
        "loop-overhead",
        severity,
        "proven",
        f"{name} takes {totals[name] / wall:.0%} of the run",
        locations(*(stacks or loops)),
        evidence=(
            f"It took about {duration(totals[name])} of {duration(wall)},"
            f" {duration(totals[name] / loop.iterations)} a step.",
        ),
        fixes=(fix,),
        cost_seconds=round(totals[name], 2),
    )


def stale_cache(evidence: Evidence) -> Finding | None:
    rewritten = {use.path for use in evidence.of(FileUsed) if use.wrote}
    for write in evidence.of(EarlierWrite):
        load = next((use for use in evidence.of(FileUsed) if use.path == write.path), None)
        if load is not None and write.path not in rewritten:
            age = duration(evidence.start.unix_time - write.unix_time)
            return Finding(
                "stale-cache",
                "note",
                "likely",
                "The job loaded a file that an older version of the script made",
                locations(load.site),
                evidence=(
                    f"A run {age} ago wrote {write.path}. The script has changed since, and this run"
                    " loaded the file"
                    " without writing it again. If you changed how it is made, the change had no effect.",
                ),
                fixes=(f"Have it made again:\nrm {quoted(write.path)}",),
            )
    return None
