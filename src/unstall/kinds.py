"""One row for each kind of finding: where its rules are, and how every command treats it."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

# Having fewer cores, or one slow rank, does not lengthen a wait for a disk or a server. A symptom that costs
# more than this many times its supposed cause therefore has another cause too.
PARTLY = 2


class Policy(NamedTuple):
    """The rules of a kind are in `rules/FOLDER/KIND.py`, or in the `files` of that folder."""

    folder: str
    files: tuple[str, ...] = ()
    explains: tuple[str, ...] = ()  # A problem of this kind silences these, which are its symptoms.
    explains_up_to: float = math.inf  # times its own cost in seconds
    explains_at_its_line: tuple[str, ...] = ()  # These are symptoms only where they blame the same line.
    is_said_early: bool = True  # It may interrupt the output of a job that is still running.
    is_shown_unasked: bool = True  # It appears under a notebook's cell without `%unstall`.
    is_healable: bool = False  # New workers cure a hang of this kind.
    cured_by: str = ""  # the remedy of --fix that is meant for it
    # Unless it hung or ended the job, a finding is about this stretch of the run.
    during: Literal["loop", "start-up", "compiling", "memory peak", "longest wait"] = "loop"

    def modules(self, kind: str) -> list[str]:
        return [f"{self.folder}.{file}" for file in self.files or [kind.replace("-", "_")]]


# A job stops for one reason, so among hangs and among crashes the earlier row wins.
KINDS = {
    "waiting-for-input": Policy("hangs", during="longest wait"),
    "lock-deadlock": Policy("hangs", is_healable=True, cured_by="heal-workers"),
    "gpu-unsupported": Policy("gpu", ("compatibility",)),
    "driver-too-old": Policy("gpu", ("compatibility",)),
    "fd-exhausted": Policy(
        "crashes", explains=("worker-died", "lost-batch"), is_healable=True, cured_by="raise-file-limit"
    ),
    "shm-exhausted": Policy(
        "crashes",
        explains=("worker-died", "disk-full", "lost-batch"),
        is_healable=True,
        cured_by="bypass-shm",
    ),
    "out-of-memory": Policy(
        "memory",
        ("out_of_memory", "memory_limit"),
        explains=("memory-leak", "memory-spike", "worker-died"),
    ),
    "disk-full": Policy("crashes", explains=("corrupt-checkpoint", "file-race", "worker-died")),
    "file-race": Policy("crashes", explains=("corrupt-checkpoint", "worker-died")),
    "corrupt-checkpoint": Policy("crashes"),
    "static-tls": Policy("crashes", explains=("worker-died",)),
    "wrapped-model-attribute": Policy("crashes"),
    "lost-batch": Policy("crashes", explains=("known-error",), is_healable=True),
    "known-error": Policy("crashes", explains=("worker-died",)),
    "unpicklable-dataset": Policy("crashes", explains=("worker-died",)),
    "gpu-stuck": Policy("gpu"),
    "fork-deadlock": Policy("hangs", is_healable=True, cured_by="heal-workers"),
    "worker-died": Policy("crashes", ("worker_died", "worker_died_in_text"), cured_by="heal-workers"),
    "stale-lock": Policy("hangs"),
    "busy-loop": Policy("hangs"),
    "blocked-io": Policy("hangs"),
    "exit-hang": Policy("hangs"),
    "unknown-stall": Policy("hangs"),
    "rank-died": Policy("ranks"),
    "rendezvous-stuck": Policy("ranks"),
    "rank-desync": Policy("ranks", ("rank_desync", "rank_desync_in_text")),
    "straggler": Policy(
        "ranks", explains=("input-bound", "loop-overhead", "hot-spot", "gpu-idle"), explains_up_to=PARTLY
    ),
    "wrong-python": Policy("environment"),
    "cuda-jit": Policy("gpu", explains=("slow-startup",), during="compiling"),
    "gpu-unused": Policy("gpu", explains=("gpu-idle",)),
    "gpu-idle": Policy("gpu"),
    "stray-gpu-context": Policy("gpu"),
    "shared-file-offset": Policy("crashes", explains=("worker-died",)),
    "copy-on-write": Policy("memory", explains=("input-bound", "worker-restart"), cured_by="share-data"),
    "memory-leak": Policy(
        "memory",
        ("memory_leak", "worker_caches"),
        explains=("memory-spike",),
        explains_at_its_line=("hot-spot",),
    ),
    "memory-spike": Policy(
        "memory",
        ("memory_spike", "gpu_memory_spike", "uncollected_cycles"),
        explains_at_its_line=("hot-spot",),
        during="memory peak",
    ),
    "cpu-affinity": Policy(
        "speed",
        explains=("input-bound", "thread-oversubscription", "cpu-contention", "gpu-idle"),
        cured_by="restore-cores",
    ),
    "thread-oversubscription": Policy(
        "speed", explains=("input-bound", "cpu-contention", "gpu-idle"), cured_by="size-threads"
    ),
    "cpu-contention": Policy(
        "speed",
        explains=("worker-restart",),
        explains_up_to=PARTLY,
        is_shown_unasked=False,
    ),
    "worker-restart": Policy("speed", cured_by="persistent-workers"),
    "input-bound": Policy("speed"),
    "slow-startup": Policy("speed", is_said_early=False, is_shown_unasked=False, during="start-up"),
    "loop-overhead": Policy("speed"),
    "hot-spot": Policy("speed"),
    "slowdown": Policy(
        "speed",
        explains=("gpu-idle",),
        explains_at_its_line=("hot-spot", "loop-overhead", "input-bound", "cpu-contention"),
    ),
    "duplicate-samples": Policy("speed"),
    "stale-cache": Policy("speed", during="start-up"),
    "notebook-widgets": Policy("environment"),
}
