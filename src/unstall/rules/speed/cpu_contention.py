"""Other programs, or a CPU quota, deny the job the cores that it asks for."""

from __future__ import annotations

from ...evidence.run import Evidence
from ...findings import Finding
from ...units import duration, plural
from ..certainty import proven_if_excluded
from ..model import time_account, timeline
from ..model.timeline import contention
from ..registry import on_cost
from ..severity import severity_of_time


@on_cost
def cpu_contention(evidence: Evidence) -> Finding | None:
    used, machine, wall = timeline.loop_usage(evidence), evidence.start.machine, evidence.now
    if used is None:
        return None
    taken, throttled, denied_share, lost = contention(evidence, used)
    account = time_account.of_run(evidence)
    if account and account.gpu_busy_share is not None:  # A host that is late costs nothing while kernels run.
        lost = min(lost, (1 - account.gpu_busy_share) * used.seconds)
    severity = severity_of_time(lost, wall)
    if severity is None:
        return None
    if throttled >= taken:
        summary = "A CPU quota is holding the job back"
        story = (
            f"It sees {plural(len(machine.cores), 'core')}, but its cgroup allows the time of"
            f" {machine.cpu_quota_cores:g}."
        )
        fix = (
            "Ask for more CPUs: docker run --cpus, a higher limit in Kubernetes, or --cpus-per-task in Slurm."
        )
    else:
        summary = "Other programs are using the job's cores"
        story = (
            f"Programs outside the job took {used.others_core_s / used.seconds:.1f} of its"
            f" {plural(len(machine.cores), 'core')}."
        )
        fix = "See what else is running (top), and stop it or move the job to cores of its own."
    return Finding(
        "cpu-contention",
        severity,
        proven_if_excluded(narrow_mask=throttled >= taken or used.idle_cores < 1),
        summary,
        evidence=(
            f"{story} The job was denied {denied_share:.0%} of the CPU time that it asked for,"
            f" which cost about {duration(lost)} of {duration(wall)}. That loss is not its own code's doing.",
        ),
        fixes=(fix,),
        cost_seconds=round(lost, 2),
    )
