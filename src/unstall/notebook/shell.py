"""Follows an IPython shell: when a cell runs, what its code is called, and what is the shell's own."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from ..embedded.client import Attachment, Host
from ..embedded.connection import Source, Surroundings
from ..findings import Report
from ..probe import linux
from ..render import terminal
from ..sources import processes
from ..sources.code.syntax import TIMED
from . import output
from .awaits import Awaits

_OWN_THREADS = ("ipykernel", "IPython", "debugpy", "pydevd", "_pydev", "prompt_toolkit", f"{__package__}.")
# %%time compiles the rest of its cell itself.
_TIMED_CELL = re.compile(r"(%%unstall\b.*\n\s*)?%%time\b.*\n(\s*\n)*")
_PORTS = ("shell_port", "iopub_port", "stdin_port", "control_port", "hb_port")
MOST_REMEMBERED = 50  # runs that had something to report
MOST_WORDS = 500  # Comparing takes quadratic time, and happens before every cell.
ALIKE = 0.8  # of their words. A correction changes a line or two, and `train(a)` is no rerun of `train(b)`.


class CellRun(NamedTuple):
    name: str
    cell_id: str  # the front end's own; IPython's terminal has none
    words: list[str]

    @classmethod
    def of(cls, name: str, cell_id: str | None, text: str) -> CellRun:
        code = re.sub(r"\A\s*%%unstall\b.*", "", text)
        return cls(name, cell_id or "", re.findall(r"\w+", code))

    def repeats(self, earlier: CellRun) -> bool:
        if self.cell_id and earlier.cell_id:
            return self.cell_id == earlier.cell_id or self.words == earlier.words
        matcher = SequenceMatcher(None, earlier.words[:MOST_WORDS], self.words[:MOST_WORDS], autojunk=False)
        return (
            matcher.real_quick_ratio() >= ALIKE
            and matcher.quick_ratio() >= ALIKE
            and matcher.ratio() >= ALIKE
        )


class Reruns:
    def __init__(self) -> None:
        self._reported = deque[CellRun](maxlen=MOST_REMEMBERED)

    def remember(self, run: CellRun) -> None:
        if run not in self._reported:
            self._reported.append(run)

    def repeated_by(self, run: CellRun) -> tuple[str, ...]:
        return tuple(each.name for each in self._reported if each.name != run.name and run.repeats(each))


def running_cells() -> list[Any]:
    """Return IPython's records of the running cells, outermost first. A magic may run a cell of its own."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    runs = [
        frame.f_locals["result"]
        for frame in frames
        if frame.f_code.co_name == "run_cell_async" and "result" in frame.f_locals
    ]
    return [run for run in reversed(runs) if not run.info.silent]


def notebook_name() -> str:
    """Return the notebook's path, which Jupyter's server gives its kernels, or else the working folder."""
    return os.environ.get("JPY_SESSION_NAME") or os.readlink("/proc/self/cwd")


def _is_shells(thread: threading.Thread) -> bool:
    makers = (type(thread), getattr(thread, "_target", None))
    return any(str(getattr(maker, "__module__", "")).startswith(_OWN_THREADS) for maker in makers)


def _zmq_threads() -> set[int]:
    tids = processes.thread_ids(os.getpid())
    return {tid for tid in tids if linux.read(f"/proc/self/task/{tid}/comm").startswith("ZMQbg")}


def _lines_before(code: str, cell: str) -> int:
    """IPython drops a cell's leading blank lines, and a cell magic's own line, but the editor counts them."""
    return cell[: cell.rindex(code.strip())].count("\n")


class Shell(Host):
    watcher_module = f"{__package__}.output"
    is_script = False

    def __init__(self, shell: Any) -> None:
        self._shell, self._kernel = shell, getattr(shell, "kernel", None)
        self._undo = contextlib.ExitStack()
        self._relay: dict[str, Any] = {}
        self._zmq_threads: set[int] = set()
        self._notebook, self._reruns = notebook_name(), Reruns()
        self._cell: CellRun | None = None
        self._shown_error = id(getattr(sys, "last_value", None))

    @property
    def command(self) -> tuple[str, ...]:
        return ("notebook" if self._kernel else "ipython",)

    def is_busy(self) -> bool:
        return bool(running_cells())

    def surroundings(self) -> Surroundings:
        own = [thread for thread in threading.enumerate() if _is_shells(thread)]
        threads = {thread.native_id or 0 for thread in own} | self._zmq_threads
        app = getattr(self._kernel, "parent", None)
        ports = tuple(getattr(app, name) for name in _PORTS if hasattr(app, name))
        parent = {"parent": self._shell.parent_header.get("header", {})} if self._relay else {}
        names = tuple(thread.name for thread in own)
        return Surroundings(tuple(threads), names, ports, {**self._relay, **parent}, self._notebook)

    def running_cell(self) -> tuple[str, tuple[str, ...]]:
        self._cell = None
        cell = next(iter(running_cells()), None)
        if cell is None or not cell.info.store_history:
            return "", ()
        cell_id = getattr(cell.info, "cell_id", None)
        self._cell = CellRun.of(f"Cell In[{cell.execution_count}]", cell_id, cell.info.raw_cell)
        return self._cell.name, self._reruns.repeated_by(self._cell)

    def note(self, report: Report) -> None:
        if self._cell is not None and (report.findings or report.remedies):
            self._reruns.remember(self._cell)

    def show(self, page: terminal.Page) -> None:
        sys.stdout.flush()  # The cell's own last lines come first.
        output.show(page, sys.stderr, in_notebook=self._kernel is not None)

    def _before_cell(self, _info: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # A subshell runs its cells in another.
            if len(running_cells()) == 1:
                self._shown_error = id(getattr(sys, "last_value", None))
            self._attachment.begin()
            self._awaits.follow()

    def _error_of(self, result: Any) -> BaseException | None:
        """%run and %%capture show an error and carry on, so their cell succeeds."""
        shown = getattr(sys, "last_value", None)
        if result is None:  # An `await` was cancelled.
            return KeyboardInterrupt()
        error: BaseException | None = result.error_in_exec
        return error or (None if id(shown) == self._shown_error else shown)

    def _after_cell(self, result: Any) -> None:
        if threading.current_thread() is threading.main_thread() and not self.is_busy():
            self._awaits.stop()
            with contextlib.suppress(KeyboardInterrupt):  # It was meant for the cell, which has ended.
                self._attachment.end(self._error_of(result))

    def _tell_of(self, path: str, code: str, cell: str, number: int | None) -> None:
        """`code` is as the user wrote it, and is the whole of `cell` or what a cell magic runs of that."""
        is_in_cell = number is not None and code.strip() in cell
        name, skipped = (f"Cell In[{number}]", _lines_before(code, cell)) if is_in_cell else (path, 0)
        typed = cell if is_in_cell else code
        self._attachment.send(Source(path, name, "".join(linecache.getlines(path)), skipped, typed))
        if timed := _TIMED_CELL.match(code.strip()):
            body = self._shell.transform_cell(timed.string[timed.end() :])
            self._attachment.send(Source(TIMED, name, body, skipped + timed[0].count("\n"), typed))

    def _tell_of_earlier_cells(self) -> None:
        manager = self._shell.history_manager
        history = dict(enumerate(manager.input_hist_raw if manager else []))
        for path, number in list(getattr(self._shell.compile, "_filename_map", {}).items()):
            code = "".join(linecache.getlines(path))
            # What a cell magic runs has that cell's number, or in IPython 9 the next one.
            cells = {n: history.get(n, "") for n in (number, number - 1)}
            magic = next((n for n, cell in cells.items() if cell[:2] == "%%" and code.strip() in cell), None)
            self._tell_of(path, code if magic else cells[number], cells[magic or number], magic or number)

    def _noting_source(self, cache: Callable[..., str]) -> Callable[..., str]:
        def cached(code: str, number: int = 0, raw_code: str | None = None) -> str:
            path = cache(code, number, raw_code)
            cell = next((run for run in running_cells()[:1] if run.info.store_history), None)
            self._tell_of(
                path, raw_code or code, cell.info.raw_cell if cell else "", cell and cell.execution_count
            )
            return path

        return cached

    def _pausing(self, ask: Callable[..., str]) -> Callable[..., str]:
        """A kernel that waits for an answer to input() is as idle as one that waits for a cell."""

        def asked(*args: Any, **kwargs: Any) -> str:
            __tracebackhide__ = True
            if not self.is_busy() or threading.current_thread() is not threading.main_thread():
                return ask(*args, **kwargs)
            self._attachment.end()
            try:
                return ask(*args, **kwargs)
            finally:
                self._attachment.begin()

        return asked

    def _noting_time(self, clear: Callable[..., None]) -> Callable[..., None]:
        def cleared(*args: Any, **kwargs: Any) -> None:
            clear(*args, **kwargs)
            self.cleared_ns = time.monotonic_ns()

        return cleared

    def _wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wrapper(original))
        self._undo.callback(setattr, owner, name, original)

    def enter(self, attachment: Attachment) -> None:
        self._attachment, shell = attachment, self._shell
        self._awaits = Awaits(attachment.send)
        self._undo.callback(self._awaits.stop)
        if threading.current_thread() is threading.main_thread() and self.is_busy():
            self._awaits.follow()
        for event, hook in (("pre_run_cell", self._before_cell), ("post_run_cell", self._after_cell)):
            shell.events.register(event, hook)
            self._undo.callback(shell.events.unregister, event, hook)
        self._tell_of_earlier_cells()
        self._wrap(shell.compile, "cache", self._noting_source)
        self._wrap(shell.display_pub, "clear_output", self._noting_time)
        if hasattr(self._kernel, "_input_request"):
            self._wrap(self._kernel, "_input_request", self._pausing)
        if hasattr(getattr(self._kernel, "iopub_thread", None), "schedule"):
            from .relay import relay

            self._relay = self._undo.enter_context(relay(self._kernel))
        self._zmq_threads = _zmq_threads() if self._kernel else set()

    def leave(self) -> None:
        self._undo.close()
