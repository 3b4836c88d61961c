"""Reads the job's source files, so that evidence carries its lines' text and what surrounds them."""

from __future__ import annotations

import ast
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from ...evidence.base import Frame, Stack, passes_through
from ...evidence.events import Variable
from ...evidence.gpu import GpuLooks
from ...evidence.samples import Hit, Profile
from ...evidence.snapshots import Context, Decision, Thread
from ...evidence.training import PaddingSeen
from ...probe.introspect.frames import PROBE_FOLDER, is_user_file
from .assignments import bound_of, lines_of, lines_that_call
from .syntax import Cells, SourceFile, exit_tests, locks_at, read_lines, within_cell

T = TypeVar("T")
MAX_TEXT = 200
KEPT_TREES = 4  # of libraries, which would soon be most of the watcher's memory
# In an editable install, nothing else in their paths tells these from the user's code.
_IN_THE_JOB = tuple(
    os.path.normpath(f"{PROBE_FOLDER}../{part}") + os.sep for part in ("embedded", "notebook")
)
_PICKLED = "<dynamic-code>"  # cloudpickle sends a function with its line numbers, but this for its file.
_ENDLESS = re.compile(r"\b(cycle|count|repeat)\(")
# In these the first function that is entered says enough. A framework's later ones tell its steps apart.
_LOW_LEVEL = re.compile(
    r"/torch/|/python\d[\d.t]*/(?!site-packages|dist-packages|multiprocessing/process)|^<"
)


def folded(stack: Stack) -> Stack:
    """Keep the user's frames, and between them each library's first. Of an import keep only its start."""
    library = next((depth for depth, frame in enumerate(stack) if frame.user), len(stack))
    imports = [depth for depth in range(library) if stack[depth].is_in("importlib._bootstrap>")]
    kept: dict[tuple[object, ...], Frame] = {}
    caller, is_in_model = None, False
    for frame in reversed(stack[max(imports, default=0) :]):
        if frame.user:
            caller, is_in_model = frame, False
            kept.setdefault((frame,), frame)
        else:
            is_in_model |= frame.is_in("/torch/nn/modules/module.py")
            function = "" if is_in_model or _LOW_LEVEL.search(frame.file) else frame.function
            kept.setdefault((caller, frame.file, function), Frame(frame.file, 0, frame.function))
    return tuple(reversed(kept.values()))


def _merged(hits: Iterable[Hit], stacks: Iterable[Stack]) -> tuple[Hit, ...]:
    counts: Counter[Stack] = Counter()
    for hit, stack in zip(hits, stacks, strict=True):
        counts[stack] += hit.count
    return tuple(Hit(*entry) for entry in counts.most_common())


def condensed_looks(looks: GpuLooks, annotate: Callable[[Stack], Stack]) -> GpuLooks:
    """Shorten these stacks just as a profile's are, so that the two can be matched."""
    idle, busy = (
        _merged(hits, (folded(annotate(hit.stack)) for hit in hits)) for hits in (looks.idle, looks.busy)
    )
    return replace(looks, idle=idle, busy=busy)


def condensed(profile: Profile, annotate: Callable[[Stack], Stack]) -> Profile:
    stacks = [folded(annotate(hit.stack)) for hit in profile.hits]
    hits = _merged(profile.hits, stacks)
    places = {hit.stack: place for place, hit in enumerate(hits)}
    moved = [places[stack] for stack in stacks]
    return replace(
        profile,
        hits=hits,
        order=tuple(moved[place] for place in profile.order),
        threads=_merged(profile.threads, (folded(annotate(hit.stack)) for hit in profile.threads)),
    )


def _within_stack(thread: Thread) -> Thread:
    depth = len(thread.stack)
    handles = tuple(handle for handle in thread.handles if handle.depth < depth)
    return replace(thread, handles=handles, trends=tuple(t for t in thread.trends if t.depth < depth))


class Code:
    """Each file is read once, so that editing it during the run does not shift the lines."""

    def __init__(self, cwd: str, cells: Cells | None = None) -> None:
        self._cwd, self._cells = cwd, cells or Cells()
        self._files: dict[str, SourceFile] = {}
        self._libraries: list[SourceFile] = []
        # Stacks repeat, so their frames are made once and shared.
        self.frame = lru_cache(maxsize=4096)(self._frame)
        self._home = lru_cache(maxsize=1024)(self._find_home)
        self._context = lru_cache(maxsize=1024)(self._read_context)

    def file(self, path: str) -> SourceFile:
        if path in self._cells.files:
            return self._cells.files[path]
        path = os.path.join(self._cwd, path)
        if path not in self._files:
            self._files[path] = SourceFile(read_lines(path))
        return self._files[path]

    def _users_files(self) -> dict[str, SourceFile]:
        """Return the newest cells first, and then the files in the order in which the job showed them."""
        files = {path: file for path, file in self._files.items() if is_user_file(path)}
        return {**dict(reversed(self._cells.files.items())), **files}

    def _find_home(self, line: int, function: str) -> tuple[str, int]:
        """Return the place of a function that came by cloudpickle. Failing that, it is a library's."""
        places = (
            (path, line + self._cells.skipped(path), file) for path, file in self._users_files().items()
        )
        return next(
            ((path, at) for path, at, file in places if file.defines(function, at)), ("<pickled>", line)
        )

    def _place(self, frame: Frame) -> tuple[str, int]:
        if frame.file == _PICKLED:
            return self._home(frame.line, frame.function)
        return self._cells.place(frame.file, frame.line, frame.function)

    def _frame(self, path: str, line: int, function: str = "", with_text: bool = False) -> Frame:
        user = is_user_file(path) and not path.startswith(_IN_THE_JOB)
        lines = self.file(path).lines[line - 1 : line] if user or with_text else []
        if user and not path.startswith("<"):
            path = os.path.normpath(path).removeprefix(self._cwd.rstrip("/") + "/")
        return Frame(path, line, function, "".join(lines).strip()[:MAX_TEXT], user)

    def _stack(self, stack: Stack, with_text: bool = True) -> Stack:
        own = within_cell(tuple(frame for frame in stack if not frame.file.startswith(PROBE_FOLDER)))
        return tuple(
            self.frame(*self._place(f), f.function, with_text=with_text and not depth)
            for depth, f in enumerate(own)
        )

    def _read_context(self, depth: int, frame: Frame) -> Context:
        file = self.file(frame.file)
        path = file.around(frame.line)
        if not frame.user and file not in self._libraries:
            self._libraries.append(file)
            if len(self._libraries) > KEPT_TREES:
                del self._libraries.pop(0).tree
        wants, holds = locks_at(path, frame.line)
        context = Context(depth, wants=tuple(wants), holds=tuple(holds))
        for node in reversed(path):
            if isinstance(node, ast.While) or (
                isinstance(node, ast.For) and _ENDLESS.search(ast.unparse(node.iter))
            ):
                header = self.frame(frame.file, node.lineno, frame.function, with_text=True)
                return replace(context, loop=(header,), tests=exit_tests(node))
        return context

    def _contexts(self, stack: Stack) -> tuple[Context, ...]:
        deepest = 2 if passes_through(stack[:12], "importlib._bootstrap>") else 12  # Parsing is slow.
        near = (
            self._context(depth, frame) for depth, frame in enumerate(stack) if frame.user or depth < deepest
        )
        return tuple(context for context in near if context != Context(context.depth))

    def _sites(self, variable: Variable) -> Stack:
        paths = [self._cells.place(path)[0] for path in variable.files]

        def found_by(find: Callable[[Variable, ast.AST], list[int]]) -> list[Frame]:
            return [self.frame(path, line) for path in paths for line in find(variable, self.file(path).tree)]

        sites = [*found_by(lines_of), *self._stack(variable.sites), *found_by(lines_that_call)]
        sites.sort(
            key=lambda site: f"{variable.keeper.rpartition('.')[2]}(" not in site.text or not variable.keeper
        )
        return tuple({site.place: site for site in sites}.values())[:3]

    def _bound(self, variable: Variable) -> int:
        paths = (self._cells.place(path)[0] for path in variable.files if variable.chain)
        return max((bound_of(variable, self.file(path).tree) for path in paths), default=0)

    def annotate(self, value: T) -> T:
        """The same evidence, with its frames' text and its variables' lines filled in."""
        return cast("T", self._annotate(value))

    def _annotate(self, value: Any) -> Any:
        if isinstance(value, tuple) and value:
            return self._stack(value) if isinstance(value[0], Frame) else tuple(map(self._annotate, value))
        if isinstance(value, Variable):
            return replace(
                value,
                sites=self._sites(value),
                capacity=value.capacity or self._bound(value),
                files=(),
                calls=(),
            )
        if isinstance(value, Decision):
            files = self._users_files().items()
            made = [
                (name, self.frame(path, line))
                for name in value.callbacks
                for path, file in files
                for line in file.calls_of(name)
            ]
            return Decision(value.flag, tuple(dict(made)), tuple(frame for _, frame in made))
        if isinstance(value, PaddingSeen):
            files = self._users_files().items()
            return replace(value, sites=tuple(self.frame(path, n) for path, f in files for n in f.paddings()))
        if isinstance(value, Profile):
            return condensed(value, partial(self._stack, with_text=False))
        if isinstance(value, GpuLooks):
            return condensed_looks(value, partial(self._stack, with_text=False))
        if not isinstance(value, msgspec.Struct):
            return value
        value = replace(
            value, **{name: self._annotate(getattr(value, name)) for name in value.__struct_fields__}
        )
        if isinstance(value, Thread):
            return replace(_within_stack(value), contexts=self._contexts(value.stack))
        return value
