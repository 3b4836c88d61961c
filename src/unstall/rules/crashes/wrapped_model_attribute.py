"""DataParallel or DistributedDataParallel hides an attribute of the model, or renames its weights."""

from __future__ import annotations

import re

from ...evidence.events import Error
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ..certainty import proven_if_excluded
from ..model.what_failed import fatal
from ..pasted.cleaning import Text
from ..phrases import blame, locations
from ..registry import on_failure, on_message, problem, proven_if_raised


@on_failure
def wrapped_model_attribute(evidence: Evidence) -> Finding | None:
    for raised, error in fatal(evidence):
        if (found := raised.wrapped) is not None:
            frames = blame(error.stack)
            line = frames[0].text if frames else ""
            cured = re.sub(rf"\.{re.escape(found.attribute)}\b", f".module.{found.attribute}", line, count=1)
            return Finding(
                "wrapped-model-attribute",
                "problem",
                # The probe found the name in the inner model, but maybe for an earlier error in the chain.
                proven_if_excluded(error_that_was_caught=found.attribute in error.message),
                f"{found.wrapper} hides your model's {found.attribute}",
                locations(frames),
                evidence=(
                    f"Your {found.inner} has {found.attribute}, but the wrapper around it passes on"
                    " only forward().",
                ),
                fixes=(
                    "Reach your model through .module:\n"
                    f"{cured if cured != line else f'model.module.{found.attribute}'}",
                ),
            )
    return None


@on_message(signatures.HIDDEN_ATTRIBUTE)
def _attribute_in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding:
    return problem(
        "wrapped-model-attribute",
        "likely",
        f"{found[1]} hides your model's {found[2]}",
        error,
        "The wrapper around your model passes on only forward().",
        f"Reach your model through .module:\nmodel.module.{found[2]}",
    )


@on_message(signatures.WRAPPED_KEYS)
def _keys_in_text(text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if f'"{found[2]}"' not in text.flat:
        return None
    return problem(
        "wrapped-model-attribute",
        proven_if_raised(error, another_model="size mismatch for" not in text.flat),
        "The weights were saved and loaded with different wrappers",
        error,
        'DataParallel and DistributedDataParallel put "module." before every name, and only one side has it.',
        "Load into the model inside the wrapper:\nmodel.module.load_state_dict(weights)"
        if found[1] == "Missing"
        else 'Take it off:\nmodel.load_state_dict({k.removeprefix("module."): v for k, v in'
        " weights.items()})",
    )
