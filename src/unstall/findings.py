"""What unstall concludes. These records are the `--json` output, field for field."""

from __future__ import annotations

from typing import Literal

import msgspec

Severity = Literal["problem", "note"]
Certainty = Literal["proven", "likely"]
Kind = Literal[
    "fork-deadlock",
    "lock-deadlock",
    "stale-lock",
    "blocked-io",
    "busy-loop",
    "exit-hang",
    "waiting-for-input",
    "unknown-stall",
    "worker-died",
    "lost-batch",
    "shm-exhausted",
    "fd-exhausted",
    "corrupt-checkpoint",
    "shared-file-offset",
    "unpicklable-dataset",
    "static-tls",
    "wrapped-model-attribute",
    "input-bound",
    "cpu-affinity",
    "thread-oversubscription",
    "cpu-contention",
    "worker-restart",
    "slow-startup",
    "loop-overhead",
    "stale-cache",
    "copy-on-write",
    "memory-leak",
    "memory-spike",
    "out-of-memory",
    "rank-desync",
    "straggler",
    "rank-died",
    "rendezvous-stuck",
    "cuda-jit",
    "gpu-unsupported",
    "driver-too-old",
    "gpu-unused",
    "stray-gpu-context",
    "wrong-python",
    "notebook-widgets",
]


class Location(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str = ""
    text: str = ""


class Finding(msgspec.Struct, frozen=True):
    """One cause. In `evidence` and `fixes`, lines after an entry's first are code, to show as they are."""

    kind: Kind
    severity: Severity
    certainty: Certainty
    summary: str
    locations: tuple[Location, ...] = ()
    variables: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    fixes: tuple[str, ...] = ()
    cost_seconds: float | None = None
    cost_bytes: int | None = None
    ranks: tuple[int, ...] = ()  # to blame, in a distributed job


class Remedy(msgspec.Struct, frozen=True):
    """What `--fix` did about one thing, or why it stood down."""

    name: str
    applied: bool
    effect: str
    permanent: str = ""  # the edit that does the same


class TimeSplit(msgspec.Struct, frozen=True):
    startup: float
    waiting_for_data: float
    computing: float
    other: float


class Job(msgspec.Struct, frozen=True):
    exit_code: int | None  # as a shell reports it; None while it runs or if the recording is cut short
    steps: int
    command: tuple[str, ...]
    wall_seconds: float
    seconds: TimeSplit | None  # None if no loop was seen
    peak_memory_bytes: int


class Report(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    job: Job | None
    findings: tuple[Finding, ...]
    remedies: tuple[Remedy, ...] = ()
    remarks: tuple[str, ...] = ()  # what could not be seen, and why

    @property
    def has_problem(self) -> bool:
        return any(finding.severity == "problem" for finding in self.findings)
