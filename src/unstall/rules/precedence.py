"""Which findings are only symptoms of others, and in what order the rest come."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..findings import Finding, Kind


class Symptoms(NamedTuple):
    kinds: set[Kind]
    up_to: float = math.inf  # times the cause's own cost in seconds: a greater one has another cause too


# A problem of the first kind explains the others, which are then not reported.
SYMPTOMS: dict[Kind, Symptoms] = {
    "cuda-jit": Symptoms({"slow-startup"}),
    "cpu-affinity": Symptoms({"input-bound", "thread-oversubscription", "cpu-contention"}),
    "thread-oversubscription": Symptoms({"input-bound", "cpu-contention"}),
    # Having fewer cores does not lengthen a wait for a disk or a server.
    "cpu-contention": Symptoms({"input-bound", "worker-restart", "loop-overhead"}, up_to=2),
    "copy-on-write": Symptoms({"input-bound", "worker-restart"}),
    # Nor does one slow rank explain what slows them all.
    "straggler": Symptoms({"input-bound", "loop-overhead"}, up_to=2),
    "memory-leak": Symptoms({"memory-spike"}),
    "out-of-memory": Symptoms({"memory-leak", "memory-spike"}),
    "shared-file-offset": Symptoms({"worker-died"}),
}


def _explains(cause: Finding, symptom: Finding) -> bool:
    symptoms = SYMPTOMS.get(cause.kind)
    if symptoms is None or cause.severity != "problem" or symptom.kind not in symptoms.kinds:
        return False
    return not cause.cost_seconds or (symptom.cost_seconds or 0) < symptoms.up_to * cause.cost_seconds


def _by_cost(finding: Finding) -> tuple[bool, float]:
    """Wrong results, which have no cost, come before memory, and memory before time."""
    return finding.cost_seconds is not None, -(finding.cost_seconds or finding.cost_bytes or math.inf)


def ranked(stopper: Finding | None, costs: Sequence[Finding]) -> list[Finding]:
    """The causes, most important first."""
    found = sorted(costs, key=_by_cost)
    if stopper is not None and stopper.severity == "problem":
        found = [finding for finding in found if finding.cost_seconds is None]  # Speed is beside the point.
    findings = [stopper, *(f for f in found if f.kind != stopper.kind)] if stopper else found
    causes = (f for f in findings if not any(_explains(other, f) for other in findings))
    return sorted(causes, key=lambda f: f.severity != "problem")
