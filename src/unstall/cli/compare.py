"""unstall compare"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from .. import recording
from ..errors import UserError
from ..render import compare as view
from ..render import output_file
from ..rules import compare as rules


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The recording to compare against.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The other recording.")],
    json: Annotated[
        Path | None, typer.Option(help="Also write the comparison to this file, as JSON.")
    ] = None,
    fail_if_slower: Annotated[
        float | None,
        typer.Option(min=0, metavar="PERCENT", help="Exit with 1 if B's steps take this much longer."),
    ] = None,
    fail_if_larger: Annotated[
        float | None,
        typer.Option(min=0, metavar="PERCENT", help="Exit with 1 if B's peak memory is this much larger."),
    ] = None,
) -> None:
    """Say what differs between two recorded runs, and what it costs."""
    (first, remarks_a), (second, remarks_b) = recording.read(a), recording.read(b)
    remarks = (*(f"A: {remark}" for remark in remarks_a), *(f"B: {remark}" for remark in remarks_b))
    with recording.distrusted(a, b):
        comparison = replace(rules.compare(first, second), remarks=remarks)
    output_file.print_page(view.page(comparison, str(a), str(b)))
    if json is not None:
        output_file.save_json(comparison, json)
    measures = {measure.name: measure for measure in comparison.measures}
    speed = measures.get(rules.STEP) or measures[rules.WALL]
    for measure, limit in ((speed, fail_if_slower), (measures[rules.MEMORY], fail_if_larger)):
        if limit is not None and measure.percent_more > limit:
            raise UserError(
                f"B's {measure.name} is {measure.percent_more:.0f}% above A's; the limit is {limit:g}%", 1
            )
