"""Frees the main process's own copy of a packed container, where nothing in the job could tell.

A worker runs only the dataset's code, but the main process runs all of the job's. So the bar is higher
here: every reference to the container and its records must be accounted for, and all of the user's code must
use it only through its methods.
"""

from __future__ import annotations

import ctypes
import dis
import gc
import sys
import threading
from importlib.machinery import PathFinder
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import getweakrefcount

from ... import channel, wire
from ...introspect.frames import attributes, is_user_file, local_variables, walk
from ...introspect.objects import Found, nearby, user_functions
from .. import scope
from . import job_code, proxies
from .change_check import CHUNK_ROWS, rows_of
from .code_check import Place, Uses
from .copyable_types import build_of, flatten, is_copied_unseen
from .packing import Share

MOST_FROZEN = 1000  # Python 3.12 starts with a few hundred objects that the collector does not list.

Holder = tuple[str, CodeType | None]  # a variable's name, and its function if it is a local


def _user_frames(frame: FrameType | None) -> list[FrameType]:
    return [each for each in walk(frame) if is_user_file(each.f_code.co_filename)]


def _unseen_code() -> str:
    """Return why some code that may use the container cannot be read now."""
    if scope.undoings is not None or sys.flags.inspect or hasattr(sys, "ps1") or "IPython" in sys.modules:
        return "code that is typed in later could need it"
    others = (frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident())
    if any(map(_user_frames, others)):
        return "another thread may be using it"
    return "gc.freeze() hides some of the job's code" if gc.get_freeze_count() > MOST_FROZEN else ""


def _first_offset_to_come(frame: FrameType) -> int:
    """Return the earliest instruction that a running frame can still jump back to."""
    first = frame.f_lasti
    for step in reversed(list(dis.get_instructions(frame.f_code))):
        if "JUMP" in step.opname and step.offset >= first:
            first = min(first, step.argval)
    return first


def _is_users(function: FunctionType) -> bool:
    """unstall itself looks like the user's code where it was installed from a checkout."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return is_user_file(function.__code__.co_filename) and package != "unstall"


def _is_users_and_unloaded(module: str) -> bool:
    if not module or module in sys.modules:
        return False
    spec = PathFinder.find_spec(module.partition(".")[0])
    return spec is not None and any(map(is_user_file, spec.submodule_search_locations or [spec.origin or ""]))


class _Program:
    """All of the user's code in this process, and how far its running parts have come."""

    def __init__(self, roots: list[Found]) -> None:
        uses, in_workers, frames = Uses(), Uses(), _user_frames(sys._getframe())
        self._to_come = {frame.f_code: _first_offset_to_come(frame) for frame in frames}
        self._recurs = len(self._to_come) < len(frames)
        for frame in frames:
            uses.read_code(frame.f_code, frame.f_globals, {})
        functions = [each for each in gc.get_objects() if type(each) is FunctionType]
        functions = [each for each in functions if _is_users(each)]
        for function in functions:
            uses.read(function)
        for function in job_code.run_by_loading(functions, [root.value for root in roots]):
            in_workers.read(function)
        # `uses` is not kept, since it refers to the job's objects and their references are to be counted.
        self.identity_test = uses.identity_test(set(), set())
        self.compared = [each for each in uses.compared_objects() if is_copied_unseen(each)]
        self.handed_on, self.unpacking = uses.handed_on, in_workers.unpacking
        imports = (place for name, place in uses.imports.items() if _is_users_and_unloaded(name))
        self.later_import = next(imports, None)

    def hands_on(self, holder: Holder) -> Place | None:
        """Return where code that may yet run gives the container to something that might read its memory."""
        name, function = holder
        for place, is_local in self.handed_on.get(name, ()):
            runs_once = (is_local or place.code.co_name == "<module>") and not self._recurs
            is_past = runs_once and place.offset < self._to_come.get(place.code, 0)
            if not is_past and (place.code is function if function else not is_local):
                return place
        return None


def _holders(container: Any, roots: list[Found]) -> list[Holder]:
    """Return the user's attributes, globals and local variables that refer to a container."""
    owners = [found.value for found in nearby(roots) if user_functions(type(found.value))]
    spaces: list[tuple[dict[str, Any], CodeType | None]] = [(attributes(owner), None) for owner in owners]
    for module in {id(each): each for each in list(sys.modules.values())}.values():
        if type(module) is ModuleType and is_user_file(vars(module).get("__file__") or ""):
            spaces.append((vars(module), None))
    for frame in _user_frames(sys._getframe()):
        cells = frame.f_code.co_cellvars + frame.f_code.co_freevars
        spaces.append(({n: v for n, v in local_variables(frame).items() if n not in cells}, frame.f_code))
    return [(name, code) for space, code in spaces for name, value in space.items() if value is container]


def _other_references(share: Share) -> int:
    ours, theirs = (sys.getrefcount(each.container) for each in (share._replace(container=[]), share))
    return theirs - ours


def _are_records_held(container: Any) -> bool:
    """Tell whether anything but its own record refers to a part that can be changed."""
    rows = rows_of([container])
    while level := list(islice(rows, CHUNK_ROWS)):
        while level:
            builds = {kind: build_of(kind) for kind in set(map(type, level))}
            composite = {kind: b for kind, b in builds.items() if b and (b.is_mutable or b.parts)}
            yardstick: list[Any] = [[]]  # Its item has one holder, as each part should.
            level = [each for each in level if type(each) in composite] + yardstick
            *counts, usual = map(sys.getrefcount, level)
            level.pop()
            if any(map(getweakrefcount, level)):
                return True
            if any(flatten(level[n])[1] for n, count in enumerate(counts) if count != usual):
                return True
            level = [part for each in level if (parts := composite[type(each)].parts) for part in parts(each)]
    return False


def _why_kept(share: Share, roots: list[Found], program: _Program) -> str:
    if type(share.container) not in (list, dict) or share.packed.kept:
        return "only a list or dict of which every row is packed can be replaced there"
    originals = set(map(id, share.packed.rows.originals))
    if program.identity_test or not originals.issuperset(map(id, program.compared)):
        return f"the job {program.identity_test or 'compares values with `is`'}"
    if program.later_import:
        return f"the code that {program.later_import} imports cannot be checked until it is loaded"
    holders = _holders(share.container, roots)
    if _other_references(share) != len(holders):
        return "something other than the job's own variables refers to it"
    if place := next(filter(None, map(program.hands_on, holders)), None):
        return f"{place} hands it to code that may need the real one"
    for name, _ in holders:  # Each worker would build all of it, where now it copies only what it touches.
        if place := program.unpacking.get((name, type(share.container))):
            return f"the workers need the real one at {place}"
    if share.packed.is_mutable and _are_records_held(share.container):
        return "something else refers to its records"
    return ""


def free(shares: list[Share], roots: list[Found]) -> list[Share]:
    """Hollow out those that have just been packed, if that is safe, and return the shares that remain."""
    new = [share for share in shares if share.is_new]
    if not new:
        return shares
    unseen = _unseen_code()
    program = None if unseen else _Program(roots)
    reasons: dict[str, str] = {}
    for share in new:  # A name stands for all of its containers, so they are freed together or not at all.
        reasons[share.name] = reasons.get(share.name) or (
            _why_kept(share, roots, program) if program else unseen
        )
    for share in new:
        if not reasons[share.name]:
            proxies.hollow_out(share.container, share.packed, share.start)
    for name, reason in reasons.items():
        channel.emit(wire.MainCopy, name=name, kept_because=reason)
    if not all(reasons.values()) and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return [share for share in shares if proxies.view_of_hollow(share.container) is None]
