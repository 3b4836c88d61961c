"""Looks for what holds the job's memory, and decides how far each look may go.

A look starts from the variables of the running code. Only where those leave the growth unexplained does it go
on to every library's modules, and to what no variable leads to.
"""

from __future__ import annotations

import gc
import os
import sys
from _thread import get_ident
from collections.abc import Iterable, Iterator
from itertools import islice
from time import monotonic, thread_time
from types import FrameType, FunctionType, MethodType
from typing import Any

from .. import channel, linux, wire
from . import unreachable
from .frames import PROBE_FOLDER, is_user_file, local_variables, site, walk
from .holders import COMPILED, CYCLES, Group, Holders, users_function
from .reference_search import Search, file_of, is_users_class, undisturbed
from .references import identity

# These are seconds of CPU time. The modules of torch take about two.
VARIABLES_S, LIBRARIES_S, NAMING_S = 0.25, 3.0, 0.15
FIRST_ALLOWANCE_S, SHARE_OF_TIME = 6, 0.01  # for all looks together
UNEXPLAINED_BYTES = 25 << 20  # Less may be the noise of sampling.
FOLLOWED_BYTES = 8 << 20  # A library that holds this much is looked at every time.
COPIED_BYTES_AN_OBJECT = 80  # Touching an object copies its page in a forked process.
MOST_WIDE_LOOKS = 2  # What two have not found is not Python's.
MOST_VARIABLES, MOST_THREADS, MOST_OWNERLESS = 20, 32, 2000
Root = tuple[str, Any]


class _Past:
    """What the earlier looks of this process found. It holds no object of the job's."""

    def __init__(self) -> None:
        self.pid, self.began_s, self.spent_s = os.getpid(), monotonic(), 0.0
        self.unexplained: dict[bool, float] = {}  # on GPUs or not, at the first look or the last wide one
        self.first_bytes = self.wide_looks = 0
        self.followed: dict[str, None] = {}  # the names of modules, CYCLES and COMPILED
        self.sizes: dict[str, float] = {}


_past = _Past()


def _named(names: dict[Any, Any], prefix: str = "") -> list[Root]:
    pairs = list(dict.items(names))
    return [(prefix + name, value) for name, value in pairs if type(name) is str and name[:2] != "__"]


def _users_roots(frames: list[FrameType]) -> Iterator[Root]:
    """The first name for an object is kept, so those that last longest come first."""
    for frame in frames:
        if frame.f_code.co_name == "_worker_loop":
            yield "dataset", local_variables(frame).get("dataset")
    own = [frame for frame in reversed(frames) if is_user_file(frame.f_code.co_filename)]
    for frame in own:
        yield from _named(frame.f_globals)
    for frame in own:
        yield from _named(local_variables(frame))


def _other_roots(frames: list[FrameType]) -> Iterator[Root]:
    for frame in reversed(frames):
        if not is_user_file(frame.f_code.co_filename):
            yield from _named(local_variables(frame), f"{frame.f_code.co_name}().")


def _modules(names: Iterable[str]) -> list[Root]:
    found = ((name, sys.modules.get(name)) for name in names if type(name) is str)
    return [(name, module) for name, module in found if not file_of(module).startswith(PROBE_FOLDER)]


def from_variables(frames: list[FrameType], seconds: float = VARIABLES_S) -> Search:
    search = Search()
    search.follow(_users_roots(frames), seconds)
    search.follow(_other_roots(frames), seconds / 2)
    return search


def _add_cycles(search: Search, generations: range) -> None:
    garbage, weight = unreachable.garbage(generations)
    search.follow(((CYCLES, each) for each in garbage), VARIABLES_S, weight=weight)


def _add_ownerless(search: Search) -> None:
    """Compiled code is handed callbacks, the user's objects and tensors, and each keeps the next."""
    if search.unread:
        return
    classes = [each for each in search.objects if issubclass(type(each), type) and is_users_class(each)]
    tensor = sys.modules["torch"].Tensor
    found = unreachable.instances([FunctionType, MethodType, tensor, *classes])
    callbacks = [each for each in found if users_function(each)]
    tensors = [each for each in found if issubclass(type(each), tensor)]
    others = [each for each in found if not issubclass(type(each), (FunctionType, MethodType, tensor))]
    for alike in (callbacks, others, tensors):
        unseen = [each for each in alike if identity(each) not in search.seen]
        step = len(unseen) // MOST_OWNERLESS + 1
        search.follow(((COMPILED, each) for each in unseen[::step]), VARIABLES_S / 2, weight=step)


def _heap() -> dict[str, int]:
    """Return what this process's memory is made of, in the shape of `evidence.memory.Heap`."""
    status, (used, free) = linux.fields("/proc/self/status"), linux.malloc_used_and_free()
    return {
        "anon_bytes": status.get("RssAnon", status["VmRSS"])
        + status.get("VmSwap", 0),  # gVisor has only RSS.
        "shared_bytes": status.get("RssShmem", 0),
        "mapped_bytes": status.get("VmData", 0),
        "malloc_used_bytes": used,
        "malloc_free_bytes": free,
        "python_objects": sys.getallocatedblocks(),
    }


def _is_forked() -> bool:
    with open("/proc/self/stat", "rb") as file:
        return bool(int(file.read().rpartition(b")")[2].split()[6]) & 0x40)  # PF_FORKNOEXEC


def _may_touch(objects: int, grown: int) -> bool:
    """A forked process may be made to copy no more than it has grown by."""
    return not _is_forked() or objects * COPIED_BYTES_AN_OBJECT <= grown


def _unexplained(search: Search, figures: dict[str, int], gpu_bytes: int) -> float:
    """Free space in the heap is nobody's, so no search would find it."""
    if gpu_bytes:
        return gpu_bytes - sum(search.gpu_bytes.values())
    in_use = figures["anon_bytes"] + figures["shared_bytes"] - figures["malloc_free_bytes"]
    return in_use - sum(search.own_bytes)


def _widen(search: Search, figures: dict[str, int], gpu_bytes: int, collector_is_off: bool) -> bool:
    """Go on to the libraries if that is called for, and return whether it was."""
    _past.first_bytes = _past.first_bytes or figures["anon_bytes"]
    grown, objects = figures["anon_bytes"] - _past.first_bytes + UNEXPLAINED_BYTES, figures["python_objects"]
    young, on_gpu = gc.get_count()[0], gpu_bytes > 0
    may_list = unreachable.can_list(objects) and _may_touch(objects, grown)
    if collector_is_off and unreachable.can_list(young + 1) and _may_touch(young, grown):
        _add_cycles(search, range(1))
    elif may_list and CYCLES in _past.followed:
        _add_cycles(search, range(3))
    if _past.followed:
        search.follow(_modules(_past.followed), VARIABLES_S, into_libraries=True)
    now = _unexplained(search, figures, gpu_bytes)
    more = now - _past.unexplained.setdefault(on_gpu, now)
    is_due = more > max(UNEXPLAINED_BYTES, 0 if on_gpu else grown / 3)
    is_wide = (
        is_due and _may_touch(min(objects, search.MOST_OBJECTS), grown) and _past.wide_looks < MOST_WIDE_LOOKS
    )
    if is_wide:
        if may_list:
            _add_cycles(search, range(3))
        search.follow(_modules(list(sys.modules)), LIBRARIES_S, into_libraries=True)
        _past.unexplained[on_gpu] = _unexplained(search, figures, gpu_bytes)
        _past.wide_looks += 1
    if may_list and (is_wide or COMPILED in _past.followed):
        _add_ownerless(search)
    return is_wide


def _described(holders: Holders, groups: list[Group], frames: list[FrameType]) -> list[dict[str, Any]]:
    paths = [*(frame.f_code.co_filename for frame in frames), file_of(sys.modules.get("__main__"))]
    files = tuple(dict.fromkeys(filter(is_user_file, paths)))
    return [holders.describe(group, files) for group in groups[:MOST_VARIABLES]]


def find(frames: Iterable[FrameType]) -> list[dict[str, Any]]:
    """Return what these frames' variables hold most of, in the shape of `evidence.events.Variable`."""
    with undisturbed():
        frames = list(frames)
        holders = Holders(from_variables(frames))
        groups = holders.groups(NAMING_S)
        groups.sort(key=lambda group: (-holders.descriptors(group), -holders.size(group)))
        return _described(holders, groups, frames)


def _other_threads() -> list[FrameType]:
    tops = sys._current_frames()
    del tops[
        get_ident()
    ]  # This frame would otherwise refer to itself, and keep its callers' variables alive.
    return [frame for top in islice(tops.values(), MOST_THREADS) for frame in walk(top)]


def _look(
    figures: dict[str, int], gpu_bytes: int, collector_is_off: bool
) -> tuple[list[dict[str, Any]], bool]:
    frames = walk(sys._getframe().f_back)
    search = from_variables(frames)
    others = _other_threads()
    search.follow([*_users_roots(others), *_other_roots(others)], VARIABLES_S / 2)
    is_wide = _widen(search, figures, gpu_bytes, collector_is_off)
    holders = Holders(search)
    groups = holders.groups(NAMING_S)
    sizes = {group.name: holders.size(group) for group in groups}
    if is_wide:
        large = (group.chain[0] for group in groups if holders.size(group) > FOLLOWED_BYTES)
        _past.followed.update(
            (root, None) for root in large if root in (CYCLES, COMPILED) or root in sys.modules
        )
    groups.sort(key=lambda group: (sizes[group.name] == _past.sizes.get(group.name), -holders.size(group)))
    _past.sizes = sizes
    return _described(holders, groups, frames), is_wide


def report(gpu_bytes: int = 0) -> None:
    """Call this between two steps, in the loop's own thread: no other may walk its autograd graphs."""
    global _past
    if _past.pid != os.getpid():
        _past = _Past()
    if _past.spent_s > FIRST_ALLOWANCE_S + SHARE_OF_TIME * (monotonic() - _past.began_s):
        return
    began, figures = thread_time(), _heap()
    collector_is_off = not gc.isenabled() or not gc.get_threshold()[0]
    try:
        with undisturbed():
            variables, is_wide = _look(figures, gpu_bytes, collector_is_off)
    finally:
        _past.spent_s += thread_time() - began
    channel.emit(
        wire.Keepers,
        variables=wire.nested(variables),
        grad_enabled=sys.modules["torch"].is_grad_enabled(),
        site=site(),
        heap=wire.nested(figures),
        gpu_bytes=gpu_bytes,
        collector_is_off=collector_is_off,
        covers_libraries=is_wide,
    )
