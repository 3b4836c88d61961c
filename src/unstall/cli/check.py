"""unstall check"""

from __future__ import annotations

import os
import shutil
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from .. import launch
from ..errors import UserError
from ..render import check as view
from ..render import output_file
from ..rules import check as rules
from ..sources import installation
from ..sources.installation import gpu_pairs


class Format(str, Enum):
    text = "text"
    markdown = "markdown"


def _interpreter(given: str) -> str:
    path = f"{given}/bin/python" if os.path.isdir(given) else given
    if found := shutil.which(path):
        return os.path.abspath(found)  # Links stay unresolved: one is what makes a virtual environment.
    raise UserError(f"{path} is not executable" if os.path.exists(path) else f"no such interpreter: {path}")


def check(
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Check this interpreter, or the environment in this folder."),
    ] = None,
    format: Annotated[
        Format, typer.Option(help="markdown is for a forum post, and leaves out user and host names.")
    ] = Format.text,
    json: Annotated[Path | None, typer.Option(help="Also write the report to this file, as JSON.")] = None,
    gpus: Annotated[
        bool, typer.Option("--gpus", help="Also try a short all-reduce between each pair of GPUs.")
    ] = False,
    gpus_timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long each of those may take.")
    ] = gpu_pairs.PAIR_LIMIT_S,
) -> None:
    """Find what will go wrong on this machine before a job starts."""
    path = launch.python_for_scripts() if python is None else _interpreter(python)
    found = installation.examine(path, was_chosen=python is not None)
    if gpus:
        found = replace(found, gpu_pairs=gpu_pairs.try_all(found.python, gpus_timeout))
    report = rules.report(found)
    if format is Format.markdown:
        output_file.print_document(view.markdown(found, report, installation.private_names()))
    else:
        output_file.print_page(view.page(found, report))
    if json is not None:
        output_file.save_json(report, json)
