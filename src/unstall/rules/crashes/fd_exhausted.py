"""A process of the job ran out of file descriptors."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...evidence.base import Stack
from ...evidence.events import Error, Raised
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ..certainty import proven_if_excluded
from ..model.stall import Stall
from ..model.what_failed import errors_behind, led_to_failure, loader_in_use
from ..pasted.cleaning import Text
from ..phrases import blame, locations
from ..registry import on_check, on_failure, on_hang, on_message, problem, proven_if_raised

_DESCRIPTOR_KINDS = {"tensors": "tensors that came from workers", "pipe": "pipes", "socket": "sockets"}
TOO_FEW_FILES, USUAL_FILES = 256, 1024  # The second is Linux's default, and the first a few batches' worth.
AT_THE_LIMIT = 0.9  # The failed call has closed a few again, and the rarest kinds are not counted.


def _raise_limit(to: object) -> str:
    return f"Raise the limit, which needs no root:\nulimit -n {to}"


def _descriptors(evidence: Evidence, exceptions: Iterable[Raised], waiting: Stack = ()) -> Finding | None:
    full = [
        (r, r.descriptors)
        for r in exceptions
        if r.descriptors and sum(r.descriptors.kinds.values()) > max(0, r.descriptors.limit / 2)
    ]
    if not full:
        return None
    raised, found = max(full, key=lambda pair: bool(pair[1].keepers))
    kind, count = max(found.kinds.items(), key=lambda item: item[1])
    keeper = max(found.keepers, key=lambda variable: variable.descriptors, default=None)
    keeper = keeper if keeper and keeper.descriptors > count / 5 else None
    story = (
        f"Process {raised.pid} may have {found.limit:,} files open, and {count:,} are"
        f" {_DESCRIPTOR_KINDS.get(kind, kind)}."
    )
    if kind == "tensors":
        story += " Each holds a descriptor for as long as it is kept."
        fix = (
            "Keep a copy, which holds none:\ntensor.clone()"
            if keeper
            else "Stack each batch into a few tensors in the collate function, or keep only copies"
            " (tensor.clone())."
        )
    else:
        fix = (
            "Close each one when you have read it, and keep the data or the path in its place:\n"
            "with open(path) as file:"
        )
    kept = (f"{keeper.name} keeps them: it has {keeper.items:,} items.",) if keeper else ()
    higher = [_raise_limit(found.hard_limit)] if found.hard_limit > found.limit else []
    loader = loader_in_use(evidence, raised.pid)
    # A receiver that gets no descriptor cannot tell whether it had no room for one, or the sender had died.
    is_said = any(
        (m := signatures.OUT_OF_FILES.search(e.printed)) and not m["indirect"] for e in raised.errors
    )
    return Finding(
        "fd-exhausted",
        "problem",
        proven_if_excluded(dead_worker=is_said or sum(found.kinds.values()) > AT_THE_LIMIT * found.limit),
        "The job has too many files open",
        locations(
            keeper.sites if keeper else (),
            blame(raised.errors[0].stack),
            blame(waiting),
            loader.site if loader else (),
        ),
        variables=(keeper.name,) if keeper else (),
        evidence=(story, *kept),
        fixes=(fix, *higher),
    )


@on_failure
def fd_exhausted(evidence: Evidence) -> Finding | None:
    return _descriptors(evidence, led_to_failure(evidence))


@on_message(signatures.OUT_OF_FILES)
def _in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding:
    return problem(
        "fd-exhausted",
        proven_if_raised(error, dead_worker=not found["indirect"]),
        "The job has too many files open",
        error,
        "Each tensor that comes from a loader worker holds a file open for as long as it is kept, as does"
        " each file that is never closed.",
        "Close files when you have read them, and keep only copies of batches:\ntensor.clone()",
        _raise_limit('"$(ulimit -Hn)"'),
    )


@on_hang
def _as_a_hang(stall: Stall) -> Finding | None:
    return _descriptors(stall.evidence, *errors_behind(stall))


@on_check
def _on_this_machine(found: Installation) -> Finding | None:
    limit, most = found.limits.open_files, found.limits.most_open_files
    if not 0 <= limit < USUAL_FILES:
        return None
    story = f"A process may have {limit:,} open. Each tensor from a loader worker takes one while it is kept."
    by_name = 'Share tensors by name:\ntorch.multiprocessing.set_sharing_strategy("file_system")'
    return Finding(
        "fd-exhausted",
        "problem" if limit <= TOO_FEW_FILES else "note",
        "likely",
        "The limit on open files is low",
        evidence=(story,),
        fixes=(_raise_limit(most) if most > limit else by_name,),
    )
