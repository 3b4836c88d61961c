"""unstall tune"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import typer

from .. import launch
from ..errors import UserError
from ..render import output_file, terminal
from ..render import tune as view
from ..sources import machine
from ..tune import arguments, summary
from ..tune.batch_size import Sizes
from ..tune.budget import Budget
from ..tune.loader_settings import Inputs
from ..tune.result import Tuning
from ..tune.trial_series import Session

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
WARNING = (
    "each trial runs your program for a few steps, so it may write or overwrite files (logs, checkpoints)"
    " as a real run does. Ctrl-C stops, and keeps what was learned."
)


def _check(command: list[str], ranges: list[arguments.Range]) -> None:
    if command[0].startswith("-") and command[0] not in ("-m", "-c"):
        raise UserError(f"no such option: {command[0]} (see unstall tune --help)")
    launch.resolve(arguments.fill(command, {each.name: each.low for each in ranges}))


def _finish(session: Session) -> None:
    result, budget = session.result, session.budget
    result.budget_bytes, result.margin = budget.total_bytes, budget.margin
    result.memory = "gpu" if budget.card else "ram"
    fitted = [tried.run for tried in session.history if tried.trial.fits]
    if result.best and fitted:
        result.unseen = summary._not_met(fitted[-1])


def tune(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", show_default=False)] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LOW:HIGH", help="A value to search, written {NAME} in the command."),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A budget, such as 4GB. Default: what is free.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Training steps in a trial.")] = 5,
    margin: Annotated[
        float | None,
        typer.Option(
            min=0, max=90, metavar="PERCENT", help="Budget to leave free. Default: 1, or 5 on a GPU."
        ),
    ] = None,
    effective_batch: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The batch that accumulation should add up to.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="Give up on a trial after this long with no step.")
    ] = 600,
    json: Annotated[Path | None, typer.Option(help="Also write the result to this file, as JSON.")] = None,
) -> None:
    """Find the batch size or length that fits in memory or, without --vary, the fastest loader settings."""
    if not command:
        raise UserError(
            "nothing to run. Try: unstall tune --vary batch=1:512 -- train.py --batch-size {batch}"
        )
    ranges = arguments.parse_ranges(vary or [], command)
    _check(command, ranges)
    if margin is not None and math.isnan(margin):
        raise UserError("--margin takes a percentage, such as 5")
    asked = None if memory is None else arguments.parse_size(memory)
    budget = Budget(asked, machine.available_bytes(machine.Cgroups()), margin and margin / 100)
    session = Session(command, budget, timeout)
    if json and not output_file.is_stream(json):  # A bad path should fail now, and not after the trials.
        output_file.save_json(Tuning(status="interrupted"), json)
    terminal.to_stderr(view.paragraph(WARNING))
    tuner = Sizes(session, ranges, steps, effective_batch) if ranges else Inputs(session, steps)
    tuner.run()
    _finish(session)
    if json:
        output_file.save_json(session.result, json)
    page = summary.of_sizes(session, tuner) if isinstance(tuner, Sizes) else summary.of_inputs(session, tuner)
    output_file.print_page([[], *page])
    status = session.result.status
    raise typer.Exit(128 + session.signal_number if status == "interrupted" else int(status != "done"))
