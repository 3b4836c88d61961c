"""Tells when another training begins, and whether a step fills the gradient of a large table."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from time import monotonic
from types import ModuleType
from typing import Any

from .. import channel, wire
from ..introspect.frames import Line, attributes, callers, is_user_file, site, unobserved
from ..patching import after_import, around
from . import fatal_signals, steps

SHORTEST_TRAINING_S = 1  # Optimizers that come faster than this belong to an inner loop.
MOST_TRAININGS = 1000
# Vocabularies of text are smaller, and a dense gradient for one of those is what everybody pays.
LARGE_TABLE_ROWS = 60_000
SAMPLED_ROWS = 4096
SETTLED_STEPS = 3

_optimizers: deque[weakref.ref[Any]] = deque(maxlen=8)
_tables: deque[tuple[weakref.ref[Any], list[Line]]] = deque(maxlen=32)
_built_s, _trainings = 0.0, 0


def _optimizer_built(args: tuple[Any, ...], _result: None) -> None:
    global _built_s, _trainings
    fatal_signals.trace()  # The first step may crash before it can be counted.
    _optimizers.append(weakref.ref(args[0]))
    age_s, _built_s = monotonic() - _built_s, monotonic()
    if channel.slot[channel.STEPS] and age_s > SHORTEST_TRAINING_S and _trainings < MOST_TRAININGS:
        _trainings += 1
        channel.emit(wire.TrainingBegan, steps=channel.slot[channel.STEPS])


def _share_and_optimizer(weight: Any, tables: int) -> tuple[float, str]:
    """Return a table's share of what its optimizer updates, and that optimizer's name."""
    for optimizer in [reference() for reference in _optimizers]:
        groups = attributes(optimizer).get("param_groups", ())
        weights = [each for group in groups for each in group["params"] if type(each) is type(weight)]
        if any(each is weight for each in weights):
            total = sum(each.numel() for each in weights if each.requires_grad)
            return weight.numel() / total, type(optimizer).__name__
    return 1 / tables, ""


@unobserved()
def _report_dense_gradients() -> None:
    """A table on a GPU is left alone, since reading its gradient would make the job wait."""
    torch, tables = sys.modules["torch"], list(_tables)
    _tables.clear()
    for reference, built_at in tables:
        weight = attributes(reference()).get("_parameters", {}).get("weight")
        gradient: Any = weight.grad if type(weight) is torch.nn.Parameter and weight.is_cpu else None
        if type(gradient) is torch.Tensor and gradient.layout is torch.strided:
            sampled = gradient.detach()[:: len(gradient) // SAMPLED_ROWS]
            used = int(sampled.any(dim=1).sum()) * len(gradient) // len(sampled)
            share, optimizer = _share_and_optimizer(weight, len(tables))
            channel.emit(
                wire.DenseGradient,
                site=wire.nested(built_at),
                optimizer=optimizer,
                rows=len(gradient),
                rows_used=used,
                share_of_weights=share,
            )


def _table_built(args: tuple[Any, ...], _result: None) -> None:
    stored = vars(args[0])
    if stored["num_embeddings"] >= LARGE_TABLE_ROWS and not stored["sparse"]:
        paths = (frame.f_code.co_filename for frame in callers())
        if is_user_file(next((path for path in paths if "/torch/" not in path), "")):
            _tables.append((weakref.ref(args[0]), site()))
            steps.after_steps(SETTLED_STEPS, _report_dense_gradients)


def _watch_torch(torch: ModuleType) -> None:
    around(torch.optim.Optimizer, "__init__", after=_optimizer_built)
    for table in (torch.nn.Embedding, torch.nn.EmbeddingBag):
        around(table, "__init__", after=_table_built)


def install() -> None:
    after_import("torch", _watch_torch)
