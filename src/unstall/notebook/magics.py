"""`%load_ext unstall`, `%unstall` and `%%unstall`."""

from __future__ import annotations

import argparse
import shlex
import sys
from functools import partial
from typing import Any, NoReturn

from IPython.core.error import UsageError
from msgspec.structs import replace

from ..embedded import killed_kernel
from ..embedded.client import Interest
from ..embedded.watch import Watch, interest_in
from ..errors import UserError
from ..findings import Report
from ..probe import linux
from ..probe.remedies import names
from ..render import terminal
from ..tune.in_process_trial import release
from ..units import size
from . import output
from .shell import Shell, notebook_name, running_cells

HELP = """Say why a cell hangs, crawls or runs out of memory.

%unstall                        Show the report so far.
%unstall free                   Release what a failed cell's traceback keeps alive.
%unstall --stall-after SECONDS  Set how long a hang that is only likely must last before it is told (60).

%%unstall [--fix] [--fix-only NAME[,NAME]] [--stall-after SECONDS]
                                Report on this cell, and apply remedies to it alone.
"""
_OPENS_CELL = "unstall_this_cell"
NOTICEABLE_BYTES = 1 << 20


def _cuda() -> Any:
    """Return torch.cuda only if it is in use, since asking it anything would start it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _in_use() -> dict[str, int]:
    cuda, status = _cuda(), linux.fields("/proc/self/status")
    on_gpus = sum(map(cuda.memory_reserved, range(cuda.device_count()))) if cuda else 0
    return {"GPU memory": on_gpus, "RAM": status.get("VmRSS", 0) + status.get("VmSwap", 0)}


def free(shell: Any) -> str:
    """Release the last exception, and say in words what that freed."""
    before, had_failed = _in_use(), getattr(sys, "last_value", None) is not None
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    if shell.last_execution_result is not None:
        shell.last_execution_result.error_in_exec = None
    release()
    freed = {name: before[name] - count for name, count in _in_use().items()}
    amounts = " and ".join(
        f"{size(count)} of {name}" for name, count in freed.items() if count > NOTICEABLE_BYTES
    )
    if amounts:
        return f"freed {amounts}."
    if had_failed:
        return (
            "the traceback is gone, but no memory came back. What a notebook's own variable holds"
            " needs `del`."
        )
    return "no failed cell's traceback is being kept."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See %unstall?")


def _parse(line: str, is_cell: bool) -> tuple[argparse.Namespace, Interest]:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--stall-after", type=float)
    parser.add_argument("--fix", action="store_true")
    parser.add_argument("--fix-only", action="append", default=[])
    if not is_cell:
        parser.add_argument("action", nargs="?", choices=["free"])
    try:
        options = parser.parse_args(shlex.split(line, comments=True))
        named = [name for each in options.fix_only for name in each.split(",")]
        fixes = [*(names.DEFAULT if options.fix else ()), *named]
        if fixes and not is_cell:
            raise ValueError(f"remedies apply to one cell. Make this its first line:\n%%unstall {line}")
        return options, interest_in(options.stall_after, fixes)
    except ValueError as error:
        raise UsageError(str(error)) from None


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell, self._interest = shell, Interest()
        self._watch = self._open(self._interest)
        self._cell: Watch | None = None
        self._depth = 0
        if last_words := killed_kernel.last_words(notebook_name()):
            self._print(last_words)

    def _open(self, interest: Interest) -> Watch:
        try:
            return Watch(interest, partial(Shell, self._shell))
        except UserError as error:
            raise UsageError(str(error)) from None

    def _print(self, page: terminal.Page) -> None:
        output.show(page, sys.stdout, in_notebook=hasattr(self._shell, "kernel"))

    def magic(self, line: str, cell: str | None = None) -> None:
        if cell is not None:  # Only run_cell_magic() gets here: a typed cell goes through `transform`.
            self._shell.run_cell(f"%%unstall {line}\n{cell}")
            return
        options, _ = _parse(line, is_cell=False)
        if options.stall_after:
            self._interest.stall_after_s = options.stall_after
        if options.action == "free":
            self._print(terminal.remark(free(self._shell)))
        elif not options.stall_after:
            self._print(terminal.report(_between_cells(self._watch.report())))

    magic.__doc__ = HELP

    def transform(self, lines: list[str]) -> list[str]:
        """Leave the rest of a %%unstall cell an ordinary cell, with its await, result, error and %debug."""
        if not lines or lines[0].split()[:1] != ["%%unstall"]:
            return lines
        rest = "".join(lines[1:])
        blank = rest[: len(rest) - len(rest.lstrip())].count("\n")
        body = (
            self._shell.transform_cell(rest)
            if rest.lstrip().startswith("%%")
            else "".join(lines[1 + blank :])
        )
        call = f"get_ipython().{_OPENS_CELL}({lines[0].strip().removeprefix('%%unstall').strip()!r})\n"
        return [call, *["\n"] * blank, *body.splitlines(keepends=True)]

    transform.has_side_effects = True  # type: ignore[attr-defined]  # Keeps it from judging if input is complete.

    def open_cell(self, line: str) -> None:
        _, interest = _parse(line, is_cell=True)
        interest.shows_all = True
        self._cell, self._depth = self._open(interest), len(running_cells())

    def after_cell(self, result: Any) -> None:
        if self._cell is not None and len(running_cells()) < max(1, self._depth):
            cell, self._cell = self._cell, None
            cell.__exit__(None, result.error_in_exec if result else None, None)
            self._print(terminal.on_fresh_line(terminal.report(cell.report())))

    def close(self) -> None:
        for watch in filter(None, (self._cell, self._watch)):
            watch.stop()


def _between_cells(report: Report) -> Report:
    """The cell that asks is still running, but all before it are over."""
    return replace(report, job=replace(report.job, exit_code=0)) if report.job else report


_loaded: dict[int, _Extension] = {}


def load(shell: Any) -> None:
    if id(shell) in _loaded:
        return
    _loaded[id(shell)] = extension = _Extension(shell)
    shell.register_magic_function(extension.magic, "line_cell", "unstall")
    shell.input_transformers_cleanup.append(extension.transform)
    shell.events.register("post_run_cell", extension.after_cell)
    setattr(shell, _OPENS_CELL, extension.open_cell)


def unload(shell: Any) -> None:
    if extension := _loaded.pop(id(shell), None):
        for kind in ("line", "cell"):
            del shell.magics_manager.magics[kind]["unstall"]
        shell.input_transformers_cleanup.remove(extension.transform)
        shell.events.unregister("post_run_cell", extension.after_cell)
        delattr(shell, _OPENS_CELL)
        extension.close()
