"""Reads the job's stacks and variables without running any of its code."""

from __future__ import annotations

import dis
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import compress, repeat
from types import CodeType, FrameType, GetSetDescriptorType, MemberDescriptorType, ModuleType, TracebackType
from typing import Any

from ..wire import Nested

PROBE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
HOOK_PREFIX = "_unstall_"  # of every name that we add to a library's function or module
MAX_DEPTH = 200
MOST_BEYOND = 20  # of the user's own frames
_CO_OPTIMIZED = 1
_USE_LOCALS = frozenset({"eval", "exec", "locals"})
_OWN_REFERENCES = 5  # the frame, a variable, repeat(), the bound pop() and getrefcount()'s argument
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python\d[\d.t]*/|^<(?!string>|stdin>|dynamic-code>|ipython|timed e)"
    r"|^[^/].*\.(pyx|pxi|pxd|c)$"  # Cython's frames have the paths of their build.
    r"|/bin/[\w-]+$|^$|/torchinductor_|/c[a-z2-7]{51}\.py$"  # the last two: inductor's generated code
)

Line = dict[str, Any]


@lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    return not (path.startswith(PROBE_FOLDER) or _LIBRARY.search(path))


def walk(frame: FrameType | None) -> list[FrameType]:
    """The job's frames from `frame` outwards. Imports and compilers go deep, so the far end is kept."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < MAX_DEPTH + MOST_BEYOND:
        path = frame.f_code.co_filename
        if is_user_file(path) if len(frames) >= MAX_DEPTH else not path.startswith(PROBE_FOLDER):
            frames.append(frame)
        frame = frame.f_back
    return frames


def callers() -> list[FrameType]:
    """For a hook: the job's frames, from the one that called the hooked function outwards."""
    frames = walk(sys._getframe())
    is_hooked = frames and any(name.startswith(HOOK_PREFIX) for name in frames[0].f_code.co_cellvars)
    return frames[1:] if is_hooked else frames


@lru_cache(maxsize=256)
def _line_after(code: CodeType, offset: int) -> int:
    """The jump back to a loop's head may have no line, and is just where a busy thread lets go of the GIL."""
    jumps = (s.argval for s in dis.get_instructions(code) if s.offset == offset and "JUMP" in s.opname)
    target = next(jumps, offset)
    return next((line for _, end, line in code.co_lines() if end > target and line), 0)


def line_of(frame: FrameType, number: int | None = None) -> Line:
    code = frame.f_code
    line = number or frame.f_lineno or _line_after(code, frame.f_lasti)
    return {"file": code.co_filename, "line": line, "function": code.co_name}


def site() -> Nested:
    """The user's lines that led to the present call."""
    return [line_of(f) for f in walk(sys._getframe()) if is_user_file(f.f_code.co_filename)][:4]


def unwind(trace: TracebackType | None) -> list[tuple[FrameType, int]]:
    """A traceback's frames and line numbers, innermost first."""
    entries = []
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(PROBE_FOLDER):
            entries.append((trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    return entries[::-1][:MAX_DEPTH]


@lru_cache(maxsize=1024)
def _uses_its_locals(code: CodeType) -> bool:
    """These built-ins work on the dict behind f_locals, and some do not even count as a reference to it."""
    if _USE_LOCALS.isdisjoint(code.co_names):
        return False
    return any(
        step.opname == "LOAD_GLOBAL" and step.argval in _USE_LOCALS for step in dis.get_instructions(code)
    )


def local_variables(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if not code.co_flags & _CO_OPTIMIZED:
        return {}
    if sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if frame.f_trace is not None or sys.getprofile() is not None or _uses_its_locals(code):
        return {}  # A debugger writes f_locals back into the frame.
    # Before 3.13 the frame keeps this dict, which would keep alive every tensor that it names now.
    cached = frame.f_locals
    variables = dict(cached)
    # Another thread may take it at any bytecode, so the test and the removal are one call into C.
    is_unshared = map(_OWN_REFERENCES.__ge__, map(sys.getrefcount, repeat(cached)))
    names = compress(code.co_varnames + code.co_cellvars + code.co_freevars, is_unshared)
    deque(map(cached.pop, names, repeat(None)), maxlen=0)
    return variables


def attributes(value: Any) -> dict[str, Any]:
    """An object's stored attributes. Properties and __getattr__ are the job's code, and are not run."""
    found: dict[str, Any] = {}
    for kind in type(value).__mro__[:-1]:
        members = vars(kind)
        if type(members.get("__dict__")) in (GetSetDescriptorType, MemberDescriptorType):
            found.update(members["__dict__"].__get__(value))
        if "__slots__" in members:
            for name, member in members.items():
                if type(member) is MemberDescriptorType:
                    try:
                        found[name] = member.__get__(value)
                    except AttributeError:
                        continue
    return {name: item for name, item in found.items() if type(name) is str}


def is_a(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing the module or consulting the object."""
    return any(kind.__name__ == name and kind.__module__ == module for kind in type(value).__mro__)


def nameable(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Every variable and dotted attribute that a frame's code can spell, with its value."""
    names = set(frame.f_code.co_names)
    level = {name: frame.f_globals[name] for name in names if name in frame.f_globals}
    level.update(local_variables(frame))
    for _ in range(3):
        yield from level.items()
        level = {
            f"{path}.{name}": item
            for path, value in list(level.items())[:200]
            if type(value) is not ModuleType or is_user_file(vars(value).get("__file__") or "")
            for name, item in attributes(value).items()
            if name in names
        }


@contextmanager
def unobserved() -> Iterator[None]:
    """A mode of the job's would otherwise count, log or change our operations as if they were its own."""
    compiled = sys.modules["torch"]._C
    with compiled.DisableTorchFunction(), compiled._DisableTorchDispatch():
        yield


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from names_in(inner)
