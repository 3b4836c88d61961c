"""What one node knows of its ranks: all that the verdict on the whole job needs.

It holds durations and orders but no moments, so clocks need not agree between nodes.
"""

from __future__ import annotations

from typing import Literal

from ...evidence.base import Fact, Stack
from ...evidence.snapshots import Decision, GpuFault, Group
from ...findings import Finding, TimeSplit

State = Literal[
    "working",
    "idle",  # still, and not for other ranks
    "waiting",  # in a collective
    "finished",
    "failed",  # by an error of its own, a crash or a kill
    "stranded",  # failed because another rank was gone
    "gave-up",  # failed because another rank never came
    "stopped",  # by its launcher or its user
]
Cause = Literal[
    "",
    "error",  # It raised an exception of its own.
    "mismatch",  # torch found that the ranks' calls differ.
    "native-abort",  # A thread that runs no Python aborted it, as gloo's does over a mismatch.
    "suspended",  # A signal has stopped it, and it can go on.
]


class Pace(Fact, frozen=True):
    """Seconds for each step."""

    step_s: float
    peer_wait_s: float
    data_wait_s: float
    cpu_s: float
    queued_s: float
    wall_s: float  # of its node's whole run
    shape: tuple[int, ...] = ()
    loader: Stack = ()
    lines: tuple[Stack, ...] = ()  # where its own time goes, the most first
    loading: tuple[Stack, ...] = ()
    more_workers: str = ""  # the code that gives its loader more, in its framework's words
    gpu_waits: dict[int, float] = {}  # by step, for the latest that were timed on the GPU  # noqa: RUF012


class Standing(Fact, frozen=True):
    rank: int
    world: int
    pid: int
    state: State
    stage: int = 0
    address: str = ""
    backend: str = ""
    steps: int = 0
    doing: str = ""  # in words; for one that waits or gave up, the collective's name
    cause: Cause = ""
    site: Stack = ()
    groups: tuple[Group, ...] = ()
    seconds: float = 0  # for which it has been still
    is_overdue: bool = False
    is_sending: bool = False
    status: int | None = None
    is_first: bool = False  # of its node's ranks to end badly
    pace: Pace | None = None
    uses_nccl: bool = False  # This is known only of a rank that was seen in a stall.
    gpu_faults: tuple[GpuFault, ...] = ()
    inside: str = ""  # in words: the framework's functions that it stands in
    decisions: tuple[Decision, ...] = ()
    split: TimeSplit | None = None
    split_if_hung: TimeSplit | None = None  # Only all nodes together can tell whether a stall is a hang.
    refused_at: Stack = ()  # where its GPU last ran out of memory, which it may have caught


class Meeting(Fact, frozen=True):
    """A launcher that waits, or waited in vain, for those of other nodes."""

    nodes: int
    address: str = ""
    seconds: float = 0
    is_overdue: bool = False
    gave_up: str = ""


class Node(Fact, frozen=True):
    host: str = ""
    number: int = -1
    job: str = ""  # the scheduler's
    attempt: int = 0
    is_over: bool = False
    exit_code: int = 0
    was_interrupted: bool = False
    in_notebook: bool = False
    is_glimpse: bool = False  # It was only visited, for a few seconds.
    ranks: tuple[Standing, ...] = ()
    restarted_after: tuple[Standing, ...] = ()  # the ranks of the start before this one
    meeting: Meeting | None = None
    stopper: Finding | None = None  # what hung or ended it, where that cause is on this node
    costs: tuple[Finding, ...] = ()
    is_working: bool = False  # Though no step is taken, something on it computes, reads or starts.
    may_be_starting: bool = False  # The same, of a process that has not said which rank it is.
