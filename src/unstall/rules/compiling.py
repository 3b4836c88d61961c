"""torch.compile at work: slow, but no hang and no fault of the line that called the model."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import NamedTuple

from ..evidence.base import Stack
from ..evidence.events import TorchCompiled, TorchCompiling
from ..evidence.run import Evidence
from ..findings import Finding
from ..units import duration, plural
from .wording import locations, severity_of_time

# Not all of inductor: compiled code runs through its output_code.py, utils.py and runtime/.
_COMPILER = re.compile(
    r"/torch/(_dynamo/(convert_frame|symbolic_convert|output_graph)"
    r"|_inductor/(compile_fx|async_compile|graph|scheduler|cpp_builder|select_algorithm))\.py$"
)
USUAL_VERSIONS = 4  # of one function: for training and for evaluation, each with a first and a general shape
WORTH_TELLING_S = 5


class _Span(NamedTuple):
    seconds: float
    began: TorchCompiling


def is_compiling(stack: Stack) -> bool:
    """Importing the compiler, as every optimizer does, is not compiling."""
    callers = takewhile(lambda f: f.function != "<module>" or "/torch/" not in f.file, reversed(stack))
    return any(_COMPILER.search(frame.file) for frame in callers)


def _spans(evidence: Evidence) -> list[_Span]:
    """Those of the process that compiled longest: ranks compile side by side."""
    spans: dict[int, list[_Span]] = {}
    for event in sorted([*evidence.of(TorchCompiling), *evidence.of(TorchCompiled)], key=lambda each: each.t):
        own = spans.setdefault(event.pid, [])
        if isinstance(event, TorchCompiling):
            own.append(_Span(evidence.now - event.t, event))
        elif own:
            own[-1] = own[-1]._replace(seconds=event.t - own[-1].began.t)
    return max(spans.values(), key=lambda own: sum(span.seconds for span in own), default=[])


def _recompiling(evidence: Evidence, spans: list[_Span]) -> Finding | None:
    versions = 1 + max(span.began.version for span in spans)
    again = sorted((span for span in spans if span.began.version), key=lambda span: -span.seconds)
    seconds, wall = sum(span.seconds for span in again), evidence.now
    severity = severity_of_time(seconds, wall)
    if versions <= USUAL_VERSIONS or severity is None:
        return None
    return Finding(
        "loop-overhead",
        severity,
        "proven",
        f"Compiling the same code again takes {seconds / wall:.0%} of the run",
        locations(again[0].began.site),
        evidence=(
            f"torch.compile made {versions} versions of one function, because something that it depends on"
            f" keeps changing. Those after the first took {duration(seconds)} of {duration(wall)}.",
        ),
        fixes=(
            "See what changes. Pass a changing number as a tensor, and for changing shapes use"
            " torch.compile(..., dynamic=True):\nexport TORCH_LOGS=recompiles",
        ),
        cost_seconds=round(seconds, 2),
    )


def compilation(evidence: Evidence) -> Finding | None:
    spans = _spans(evidence)
    if not spans:
        return None
    seconds, wall = sum(span.seconds for span in spans), evidence.now
    if again := _recompiling(evidence, spans):
        return again
    if seconds < WORTH_TELLING_S or severity_of_time(seconds, wall) is None:
        return None
    return Finding(
        "slow-startup",
        "note",
        "proven",
        f"Compiling the model (torch.compile) took {duration(seconds)}",
        locations(max(spans, key=lambda span: span.seconds).began.site),
        evidence=(
            f"That is {seconds / wall:.0%} of the run, in {plural(len(spans), 'compilation')}. No"
            " step is taken"
            " meanwhile, and a long run pays it only once.",
        ),
        fixes=(
            "Later runs are quicker while torch's cache lasts. If /tmp is emptied between them, move it:\n"
            "export TORCHINDUCTOR_CACHE_DIR=~/.cache/torchinductor",
        ),
        cost_seconds=round(seconds, 2),
    )
