"""Workers that are not forked cannot receive the dataset, or cannot import the script."""

from __future__ import annotations

import re

from msgspec.structs import replace

from ...evidence.base import Stack, passes_through
from ...evidence.events import ChildStarted, Error, Raised
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ..certainty import proven_if_excluded
from ..model.stall import Stall
from ..model.what_failed import MOST_FAILED_STARTS, fatal
from ..pasted.cleaning import Text
from ..phrases import blame, error_line, locations
from ..registry import on_failure, on_hang, on_message, problem

_TOP_LEVEL = (
    "Make it a function or class at the top level of a module. functools.partial can bind its arguments."
)
_TOP_LEVEL_CLASS = "Define its class at the top level of a module."
_MAKE_IN_WORKER = "Store None there, and create it in each worker on first use, inside __getitem__."


def no_main_guard(stack: Stack, origin: Stack = ()) -> Finding:
    return Finding(
        "unpicklable-dataset",
        "problem",
        proven_if_excluded(started_elsewhere=passes_through(stack, "multiprocessing/spawn.py")),
        "The script starts workers but has no main guard",
        locations(blame(stack), origin),
        evidence=(
            "With spawn or forkserver each worker imports the script, so it runs this line again and fails.",
        ),
        fixes=('Put the code that runs the job under a guard:\nif __name__ == "__main__":\n    main()',),
    )


def not_importable(name: str, error: Error, origin: Stack = ()) -> Finding:
    return Finding(
        "unpicklable-dataset",
        "problem",
        proven_if_excluded(
            another_pickle=passes_through(error.stack[:1], "multiprocessing/spawn.py"),
            name_missing_from_a_library=signatures.NOT_IN_MAIN.search(error.message),
        ),
        f"Workers cannot find {name}",
        locations(blame(error.stack), origin),
        variables=(name,),
        evidence=(
            "With spawn or forkserver each worker imports the script afresh, and that does not"
            f" define {name}.",
        ),
        fixes=(
            f"Define {name} at the top level of a module: not under the main guard, in a function or"
            " in a notebook.",
        ),
    )


def _child_cannot_start(evidence: Evidence, raised: Raised) -> Finding | None:
    error = raised.errors[0]
    origin = next((child.site for child in evidence.of(ChildStarted) if child.child == raised.pid), ())
    if passes_through(error.stack, "multiprocessing/spawn.py", "_check_not_importing_main"):
        return no_main_guard(error.stack, origin)
    name = re.search(r"(?:Can't get|has no) attribute '(\w+)'", error.message)
    if name and passes_through(error.stack[:1], "multiprocessing/spawn.py"):
        return not_importable(name[1], error, origin)
    return None


@on_hang
def children_cannot_start(stall: Stall) -> Finding | None:
    """A parent can wait for ever on children that die as they start."""
    is_stuck = stall.is_still or len(stall.evidence.of(Raised)) > MOST_FAILED_STARTS
    found = (_child_cannot_start(stall.evidence, raised) for raised in stall.evidence.of(Raised) if is_stuck)
    return next(filter(None, found), None)


@on_failure
def unpicklable_dataset(evidence: Evidence) -> Finding | None:
    for raised, error in fatal(evidence):
        if (culprit := raised.unpicklable) is not None:
            is_function = culprit.container in ("function", "method")
            what = (
                f"{culprit.item_type.rpartition('.')[2]}, a function with no importable name"
                if is_function
                else f"a {culprit.container}"
            )
            fix = _TOP_LEVEL_CLASS if "local" in error.message else _MAKE_IN_WORKER
            return Finding(
                "unpicklable-dataset",
                "problem",
                proven_if_excluded(
                    another_pickle=passes_through(error.stack, "multiprocessing/reduction.py")
                ),
                f"{culprit.name} cannot be sent to the workers",
                locations(culprit.sites, blame(error.stack)),
                variables=(culprit.name,),
                evidence=(
                    f"With spawn or forkserver, workers get their data by pickle. {culprit.name} is {what}:"
                    f" {error_line(error)}",
                ),
                fixes=(_TOP_LEVEL if is_function else fix,),
            )
        if finding := _child_cannot_start(evidence, raised):
            parent = locations(*(blame(each.stack) for _, each in fatal(evidence)))
            return finding if finding.locations else replace(finding, locations=parent)
    return None


@on_message(signatures.NO_MAIN_GUARD)
def _no_guard_in_text(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    return no_main_guard(error.stack)


@on_message(signatures.NOT_IN_MAIN)
def _not_importable_in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if not passes_through(error.stack, "multiprocessing/spawn.py"):
        return None
    return not_importable(found[1] or found[2], error)


@on_message(signatures.CANNOT_PICKLE)
def _unpicklable_in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if passes_through(error.stack, "multiprocessing/queues.py", "_feed") or not any(
        re.search(r"popen_(spawn|forkserver)|data/dataloader\.py", frame.file) for frame in error.stack
    ):
        return None
    return problem(
        "unpicklable-dataset",
        proven_if_excluded(another_pickle=any("/popen_" in frame.file for frame in error.stack)),
        "Something cannot be sent to the workers",
        error,
        f"With spawn or forkserver, workers get their data by pickle: {found[0]}",
        _TOP_LEVEL if re.search("local|lambda", found[0]) else _MAKE_IN_WORKER,
    )
