"""Describes a batch that could not be collated, since no line of the user's is on that stack."""

from __future__ import annotations

from collections import Counter
from types import FrameType
from typing import Any

from .frames import attributes, local_variables
from .objects import is_array, is_tensor, user_functions


def _made_at(dataset: Any) -> list[dict[str, Any]]:
    while not (
        makers := [f for f in user_functions(type(dataset)) if f.__name__ in ("__getitem__", "__iter__")]
    ):
        if (dataset := attributes(dataset).get("dataset")) is None:  # A Subset passes on another's samples.
            return []
    code = makers[0].__code__
    last = max(line or 0 for _, _, line in code.co_lines())
    return [{"file": code.co_filename, "line": last, "function": code.co_name}]


def describe(frames: list[FrameType]) -> dict[str, Any]:
    """Return the fields of `evidence.events.FailedBatch`."""
    fetch = next((local_variables(f) for f in frames if f.f_code.co_filename.endswith("/fetch.py")), {})
    facts: dict[str, Any] = {"made_at": _made_at(attributes(fetch.get("self")).get("dataset"))}
    parts = local_variables(frames[0]).get("batch", ())
    shapes = [tuple(part.shape) for part in parts if is_tensor(part) or is_array(part)]
    if len(shapes) == len(parts) and len(counts := Counter(shapes).most_common()) > 1:
        facts |= {"usual_shape": counts[0][0], "odd_shape": counts[-1][0]}
        indices = fetch.get("possibly_batched_index")
        if isinstance(indices, list) and type(index := indices[shapes.index(counts[-1][0])]) is int:
            facts["odd_sample"] = index
    return facts
