"""Reads this rank's latest collectives from PyTorch's flight recorder."""

from __future__ import annotations

import math
import sys
from typing import Any

from ..gpu import graph_capture
from ..introspect.frames import is_user_file
from ..linux import ranges
from . import gpu_wait

RECENT = 8  # kept of each group: the oldest that are unfinished, and the last
_READERS = ("_dump_fr_trace", "_dump_nccl_trace")  # gloo has one recorder, and NCCL another
_cached: tuple[object, list[dict[str, Any]]] = (None, [])


def _read(in_full: bool) -> list[dict[str, Any]]:
    """Return every entry with its stack, or else only the unfinished ones, without."""
    import pickle  # These bytes come from torch in this same process, and go no further.

    native = sys.modules["torch"]._C._distributed_c10d
    readers = [getattr(native, name) for name in _READERS if hasattr(native, name)]
    return [pickle.loads(read(True, in_full, not in_full)) for read in readers]


def _state() -> object:
    """Return something that changes whenever the recorder does, and is cheaper to read.

    Its counters are not enough, because sends and collectives are numbered apart and share them.
    """
    return [
        (trace.get("pg_status"), [e.get("record_id") for e in trace.get("entries", ()) if not e["retired"]])
        for trace in _read(False)
    ]


def _members() -> dict[str, tuple[tuple[int, int], ...]]:
    """gloo leaves them out of the recorder."""
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    ranks = dict(world.pg_group_ranks)
    return {name: ranges(ranks[group]) for group, name in dict(world.pg_names).items() if group in ranks}


def _is_in_batch(entry: dict[str, Any], batch: dict[str, Any]) -> bool:
    is_same_call = entry.get("is_p2p") or entry["p2p_seq_id"] == batch["p2p_seq_id"]
    return not entry["retired"] and is_same_call and entry["collective_seq_id"] == batch["collective_seq_id"]


def settle_batches(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give each call in a batch the state of its batch.

    NCCL records the calls of `batch_isend_irecv` one by one, and then the batch as "coalesced". Only that
    last entry is ever retired, so the calls would look unfinished for good (pytorch issue 137969).
    """
    settled: list[dict[str, Any]] = []
    first_free = 0  # The entries before this one belong to earlier batches.
    for entry in entries:
        if not entry["profiling_name"].endswith(":coalesced"):
            settled.append(entry)
            continue
        first = len(settled)
        while first > first_free and _is_in_batch(settled[first - 1], entry):
            first -= 1
        outcome = {"retired": entry["retired"], "state": entry.get("state")}
        settled[first:] = [call | outcome for call in settled[first:]] or [entry]
        first_free = len(settled)
    return settled


def _collective(entry: dict[str, Any]) -> dict[str, Any]:
    own = [frame for frame in entry.get("frames", ()) if is_user_file(frame["filename"])]
    site = [{"file": f["filename"], "line": f["line"], "function": f["name"]} for f in own]
    if not site and entry.get("thread_name", "").startswith("pt_autograd"):
        site = list(gpu_wait.backward_site)
    is_p2p = entry.get("is_p2p", False)
    return {
        "op": entry["profiling_name"].partition(":")[2].partition(" ")[0].strip("_"),
        "seq": entry["p2p_seq_id" if is_p2p else "collective_seq_id"],
        "is_p2p": is_p2p,
        "done": entry["retired"] or entry.get("state") == "completed",  # gloo's state stays "scheduled"
        "elements": sum(map(math.prod, entry.get("input_sizes", ()))),
        "dtype": "".join(entry.get("input_dtypes", ())[:1]),
        "site": site[:4],
    }


def groups() -> list[dict[str, Any]]:
    """Return the process groups, in the shape of `evidence.snapshots.Group`."""
    with graph_capture.held_off() as is_safe:  # Reading NCCL's recorder queries its events.
        if is_safe:
            _refresh()
    return _cached[1]


def _refresh() -> None:
    """A full recorder takes 50 ms to read, with the GIL held."""
    global _cached
    status = _state()
    if status != _cached[0]:
        by_name: dict[str, list[dict[str, Any]]] = {}
        for entry in (entry for trace in _read(True) for entry in trace.get("entries", ())):
            by_name.setdefault(entry["process_group"][0], []).append(entry)
        members, found = _members(), []
        for name, recorded in by_name.items():
            entries = settle_batches(recorded)
            unfinished = [entry for entry in entries[:-RECENT] if not entry["retired"]][:RECENT]
            recent = [_collective(entry) for entry in (*unfinished, *entries[-RECENT:])]
            found.append({"name": name, "members": members.get(name, ()), "collectives": recent})
        _cached = (status, found)
