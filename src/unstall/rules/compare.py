"""What differs between two runs, and what the difference costs."""

from __future__ import annotations

from ..comparison import Comparison, LinePair, Measure, SettingPair
from ..evidence.events import Attached, Setting, TorchLoaded
from ..evidence.run import Evidence
from ..findings import CostlyLine, Finding, Job
from ..units import duration, size
from . import report
from .model import time_account, timeline

SAME_WITHIN = 0.05  # Two runs of one program on one machine differ by this much.
NAMED_GROWTH = 0.1  # of the whole difference. A line that grew by less explains too little to be named.
MOST_LINES = 3
STEP, WALL, MEMORY = "time per step", "whole run", "peak memory"
_WAITING, _COMPUTING, _OTHER = "waiting for data", "computing", "other"
_BEARS_ON = {  # the settings that can change each part of a step, the likeliest first
    _WAITING: "workers, cores, CPU quota, batch size, persistent workers, prefetch, start method, CPU",
    _COMPUTING: "batch size, anomaly detection, CUDA, CUDA_LAUNCH_BLOCKING, torch threads, cores,"
    " CPU quota, CPU,"
    " torch, OMP_NUM_THREADS, workers",
    _OTHER: "cores, CPU quota",
}


def _measures(evidence: Evidence) -> dict[str, float]:
    job, loop = timeline.summary(evidence), timeline.loop_of(evidence)
    measures = {}
    if loop is not None and job.seconds is not None and loop.iterations:
        total, waiting, steps = loop.last_t - loop.began_t, loop.wait_s, loop.iterations
        computing = max(0, job.seconds.computing - timeline.after_loop_s(evidence, evidence.trainers[0]))
        other = max(0, total - waiting - computing)
        if (steady := time_account.of_run(evidence)) and steady.steps:  # The lines' shares are of this loop.
            other_share = other / (other + computing or 1)
            total, waiting, steps = (
                steady.seconds,
                steady.change(lambda reading: reading.wait_s),
                steady.steps,
            )
            other = other_share * max(0, total - waiting)
        parts = {STEP: total, _WAITING: waiting, _COMPUTING: max(0, total - waiting - other), _OTHER: other}
        measures = {name: seconds / steps for name, seconds in parts.items()}
        measures["start-up"] = job.seconds.startup
    return {**measures, WALL: job.wall_seconds, MEMORY: job.peak_memory_bytes}


def settings_of(evidence: Evidence) -> dict[str, str]:
    machine = evidence.start.machine
    settings: dict[str, object] = {"steps": timeline.summary(evidence).steps}
    for pid in evidence.trainers[:1]:
        for loader, _ in timeline.loaders_of(evidence, pid)[:1]:
            settings |= {
                "batch size": loader.batch_size,
                "workers": loader.workers,
                "persistent workers": loader.persistent,
                "prefetch": loader.prefetch,
                "pinned memory": loader.pin_memory,
                "start method": loader.start_method,
                "torch threads": loader.torch_threads,
            }
    settings |= {
        s.name: s.value for s in evidence.of(Setting) if s.name in ("anomaly detection", "torch threads")
    }
    settings |= {
        "cores": len(machine.cores),
        "CPU quota": machine.cpu_quota_cores or "none",
        "CPU": machine.cpu_model,
        "memory limit": size(machine.memory_bytes),
        "/dev/shm": size(machine.shm_bytes),
    }
    for attached in evidence.of(Attached)[-1:]:
        settings["Python"] = attached.python
    for loaded in evidence.of(TorchLoaded)[:1]:
        settings |= {"torch": loaded.version, "CUDA": loaded.cuda or "none"}
    return {name: str(value) for name, value in {**settings, **timeline.environment_of(evidence)}.items()}


def _same_line(line: CostlyLine, others: tuple[CostlyLine, ...]) -> list[CostlyLine]:
    """An edit may have moved a line or changed it, or have been made in a copy under another name."""
    name = line.file.rpartition("/")[2]
    alike = [o for o in others if o.function == line.function]
    near = [o for o in alike if o.file.rpartition("/")[2] == name]
    same = [o for o in near or alike if line.text and o.text == line.text]
    return same or [o for o in near if o.line == line.line]


def _lines_that_grew(a: Job, b: Job, step: Measure | None) -> list[LinePair]:
    """Return the lines that take longer in a step of the slower run, by more than their errors."""
    if step is None or abs(step.b - step.a) <= SAME_WITHIN * min(step.a, step.b):
        return []
    (quick_s, quick), (slow_s, slow) = sorted([(step.a, a), (step.b, b)], key=lambda pair: pair[0])
    pairs = []
    for line in {(line.file, line.line): line for line in slow.lines}.values():
        now = [each for each in slow.lines if (each.file, each.line) == (line.file, line.line)]
        before = _same_line(line, quick.lines)
        now_s, before_s = slow_s * sum(e.share for e in now), quick_s * sum(e.share for e in before)
        error_s = slow_s * sum(e.error for e in now) + quick_s * sum(e.error for e in before)
        if not quick.lines:  # Its loop was too short to be sampled, so any line may have had all of it.
            error_s += quick_s
        if now_s - before_s > max(error_s, NAMED_GROWTH * (slow_s - quick_s)):
            times = (before_s, now_s) if slow is b else (now_s, before_s)
            pairs.append(LinePair(line.file, line.line, line.text, *times))
    return sorted(pairs, key=lambda pair: -abs(pair.b - pair.a))


def _growth_story(line: LinePair) -> str:
    slow, quick = "BA" if line.b > line.a else "AB"
    most_s, least_s = max(line.a, line.b), min(line.a, line.b)
    other = f"{duration(least_s)} in {quick}" if least_s else f"too little to be sampled in {quick}"
    return f"{line.file}:{line.line} takes {duration(most_s)} a step in {slow}, and {other}: {line.text}"


def _explanation(
    by_name: dict[str, Measure],
    settings: list[SettingPair],
    lines: list[LinePair],
    findings: tuple[list[Finding], list[Finding]],
) -> list[str]:
    main = by_name.get(STEP) or by_name[WALL]
    slow, each = int(main.b > main.a), " a step" if main.name == STEP else ""
    gap, names = abs(main.b - main.a), "AB"
    if gap <= SAME_WITHIN * min(main.a, main.b):
        return [f"The two runs take the same time{each}, to within {SAME_WITHIN:.0%}."]
    ratio = max(main.a, main.b) / max(min(main.a, main.b), 1e-9)
    said = [
        f"{names[slow]} takes {ratio:.2f} times as long{each} as {names[1 - slow]}: {duration(gap)} more."
    ]
    if main.name == STEP:
        extra = {name: (by_name[name].b - by_name[name].a) * (1 if slow else -1) for name in _BEARS_ON}
        phase = max(extra, key=extra.__getitem__)
        said[0] += (
            f" The largest part, {duration(extra[phase])}, is"
            f" {phase if phase != _OTHER else 'neither data nor computing'}."
        )
        relevant = _BEARS_ON[phase].split(", ")
        differing = sorted(
            (s for s in settings if s.a != s.b and s.name in relevant), key=lambda s: relevant.index(s.name)
        )
        if differing:
            listed = "; ".join(
                f"{s.name} {s.a or 'unset'} in A, {s.b or 'unset'} in B" for s in differing[:3]
            )
            said.append(f"Settings that bear on that: {listed}.")
    said += map(_growth_story, lines[:MOST_LINES])
    also_in_faster = {finding.kind for finding in findings[1 - slow]}
    for finding in findings[slow]:
        if finding.cost_seconds and finding.kind not in also_in_faster:
            place = "".join(f" ({at.file}:{at.line})" for at in finding.locations[:1])
            said.append(
                f"Only {names[slow]} has {finding.kind}, costing {duration(finding.cost_seconds)}:"
                f" {finding.summary}{place}."
            )
    return said


def compare(a: Evidence, b: Evidence) -> Comparison:
    measured, set_up = (_measures(a), _measures(b)), (settings_of(a), settings_of(b))
    by_name = {
        name: Measure(name, "bytes" if name == MEMORY else "seconds", value, measured[1][name])
        for name, value in measured[0].items()
        if name in measured[1]
    }
    settings = [
        SettingPair(name, *(each.get(name, "") for each in set_up)) for name in {**set_up[0], **set_up[1]}
    ]
    reports = report(a), report(b)
    findings = (list(reports[0].findings), list(reports[1].findings))
    baseline, job = reports[0].job or timeline.summary(a), reports[1].job or timeline.summary(b)
    lines = _lines_that_grew(baseline, job, by_name.get(STEP))
    explanation = _explanation(by_name, settings, lines, findings)
    if any(pair.name == "batch size" and pair.a and pair.b and pair.a != pair.b for pair in settings):
        explanation.append("The batch sizes differ, so a step is not the same amount of work in both.")
    memory = by_name[MEMORY]
    if abs(memory.b - memory.a) > max(100e6, min(memory.a, memory.b) / 4):
        explanation.append(f"{'AB'[memory.b > memory.a]} uses {size(abs(memory.b - memory.a))} more memory.")
    return Comparison(
        job=job,
        findings=tuple(findings[1]),
        baseline=baseline,
        lines=tuple(lines),
        explanation=tuple(explanation),
        measures=tuple(by_name.values()),
        settings=tuple(sorted(settings, key=lambda pair: pair.a == pair.b)),
    )
