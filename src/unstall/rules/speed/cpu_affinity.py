"""The job or its workers are confined to fewer cores than they were given."""

from __future__ import annotations

from ...evidence.events import Setting
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Finding
from ...units import duration, plural
from .. import advice
from ..certainty import proven_if_excluded
from ..model import timeline
from ..phrases import locations
from ..registry import on_check, on_cost
from ..severity import severity_of_time

IDLE_CORES = 0.5  # With fewer to spare, the job might queue for cores under any mask.
NARROW = 1 / 2  # of the usable cores. A shell with more has only had a few set aside for others.


def _narrowing(evidence: Evidence) -> tuple[Setting | None, tuple[str, ...], str, str]:
    """The setting that narrowed the cores, the variables to blame, and that in words with its fix."""
    settings = evidence.of(Setting)
    cause = next((s for s in settings if s.name == "cores"), None)
    bindings = [s.during for s in settings if s.name == "binding"]
    if bindings and (cause is None or cause.during or not cause.site):
        names = tuple(dict.fromkeys(binding.partition("=")[0] for binding in bindings))
        return (
            cause,
            names,
            f"{bindings[0]} made OpenMP pin the main thread.",
            f"Leave it unset:\nunset {' '.join(names)}",
        )
    if cause is not None and cause.during:
        return (
            cause,
            (),
            f"`{cause.during}` narrowed them.",
            advice.restore_cores(timeline.main_loader(evidence)),
        )
    if cause is not None and cause.site:
        return (
            cause,
            (),
            "This line narrowed them, and workers inherit that.",
            "Remove the call, or give it one core for each worker as well.",
        )
    if tool := next(
        (word for word in evidence.start.command if word.rpartition("/")[2] in ("taskset", "numactl")), None
    ):
        return None, (), f"{tool} in the command narrowed them.", f"Give {tool} more cores, or leave it out."
    return (
        None,
        (),
        "What narrowed them was not seen: it was compiled code, or a launcher.",
        advice.restore_cores(timeline.main_loader(evidence)),
    )


@on_cost
def cpu_affinity(evidence: Evidence) -> Finding | None:
    used = timeline.loop_usage(evidence)
    if used is None:
        return None
    trainer, allowed = evidence.trainers[0], evidence.start.machine.cores
    workers = {pid for each in evidence.trainers for pid in timeline.workers_of(evidence, each)}
    last = {sample.pid: sample for tick in used.ticks for sample in tick.samples}
    masks = {pid: sample.core_set for pid, sample in last.items()}
    cores = frozenset[int]().union(
        *(mask for pid, mask in masks.items() if pid in (workers or evidence.trainers))
    )
    if not cores or len(cores) >= len(allowed):
        return None
    confined = [pid for pid, mask in masks.items() if mask <= cores]
    had = sum(used.cpu_s[pid] for pid in confined) / used.seconds
    wanted = had + sum(used.queued_s[pid] for pid in confined) / used.seconds
    loop = evidence.progress(trainer)
    free_cores = timeline.free_cores(evidence, used)
    could_have = min(wanted, had + free_cores)
    lost = (loop.last_t - loop.began_t) * (1 - had / could_have) if had else 0
    if trainer not in confined:
        lost = min(lost, loop.wait_s)
    severity = severity_of_time(lost, evidence.now)
    if severity is None:
        return None
    cause, names, story, fix = _narrowing(evidence)
    loader = timeline.main_loader(evidence)
    many = plural(loader.workers, "worker") if loader and workers else "The job's threads"
    return Finding(
        "cpu-affinity",
        severity,
        proven_if_excluded(busy_machine=free_cores > IDLE_CORES),
        f"{'The workers are' if workers else 'The job is'} confined to {plural(len(cores), 'core')} of"
        f" {len(allowed)}",
        locations(cause.site if cause else (), loader.site if loader else ()),
        variables=names,
        evidence=(
            f"{many} may run only on core {', '.join(map(str, sorted(cores)[:8]))}, and queued for it while"
            f" {used.idle_cores:.1f} of the job's cores stood idle. That cost about"
            f" {duration(lost)}. {story}",
        ),
        fixes=(fix,),
        cost_seconds=round(lost, 2),
    )


@on_check
def _on_this_machine(found: Installation) -> Finding | None:
    cores, usable = len(found.limits.machine.cores), found.limits.usable_cores
    if cores > NARROW * usable:
        return None
    return Finding(
        "cpu-affinity",
        "problem" if cores == 1 else "note",
        proven_if_excluded(quota_that_allows_no_more=not 0 < found.limits.machine.cpu_quota_cores <= cores),
        f"Jobs started here may use only {cores} of {usable} cores",
        evidence=("This shell has a narrow affinity mask, which a job and all of its workers inherit.",),
        fixes=(
            f"Unless the other cores are someone else's, widen it:\ntaskset -pc 0-{max(1023, usable - 1)} $$",
        ),
    )
