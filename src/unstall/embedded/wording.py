"""Advice that is written for a script, put as it applies to a cell."""

from __future__ import annotations

from msgspec.structs import replace

from ..findings import Finding

_IN_A_CELL = {
    'The script then needs an if __name__ == "__main__": guard.': "What they run must then be imported from"
    " a .py file.",
    "raise --stall-after.": "allow more:\n%unstall --stall-after 600",
}
_KEPT = "The traceback keeps the failed call's tensors alive. Before you try again:\n%unstall free"


def _fix(text: str) -> str:
    for for_script, for_cell in _IN_A_CELL.items():
        text = text.replace(for_script, for_cell)
    return text


def for_a_cell(finding: Finding) -> Finding:
    evidence = (*finding.evidence, _KEPT) if finding.kind == "out-of-memory" else finding.evidence
    return replace(finding, evidence=evidence, fixes=tuple(map(_fix, finding.fixes)))
