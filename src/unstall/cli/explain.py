"""unstall explain"""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UserError
from ..render import output_file, terminal
from ..rules import explain as rules
from ..sources.log_excerpts import excerpts


def explain(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A traceback, log or environment dump; - is stdin.")
    ],
    json: Annotated[Path | None, typer.Option(help="Also write the report to this file, as JSON.")] = None,
) -> None:
    """Diagnose a pasted traceback, log or environment dump."""
    try:
        with open(0 if file == "-" else file, "rb") as stream:
            if stream.isatty():
                terminal.to_stderr(terminal.remark("paste the text, then press Ctrl-D on a new line."))
            is_packed = not stream.isatty() and stream.peek(2).startswith(b"\x1f\x8b")
            text = excerpts(gzip.GzipFile(fileobj=stream) if is_packed else stream, rules.CLUES)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"cannot unpack {file} ({error}). Try: zcat FILE | unstall explain -") from None
    except OSError as error:
        raise UserError(f"cannot read {'stdin' if file == '-' else file}: {error.strerror}") from None
    report = rules.report(text)
    output_file.print_page(terminal.report(report))
    if json is not None:
        output_file.save_json(report, json)
