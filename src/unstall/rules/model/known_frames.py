"""What the frames of libraries say about the work that a stack is doing. Only this module lists them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from ...evidence.base import Frame, Stack, passes_through
from ..phrases import blame, library_part

Mark = Literal[
    "loader", "environment", "queue", "saving", "evaluation", "backward", "optimizer", "model", "metric",
    "callback", "ranks", "",
]  # fmt: skip

# Each pattern is searched in "FILE:FUNCTION". The first that fits wins.
_MARKS: dict[Mark, re.Pattern[str]] = {
    "loader": re.compile(
        r"/utils/data/(dataloader|_utils/\w+|sampler)\.py:|/fastai/data/load\.py:"
        r"|(loader|fetchers|loading|/dali/\w+|/torchdata/.*|/webdataset/\w+|/iterable_dataset|/arrow_dataset)"
        r"\.py:(__next__|__iter__|next|iter)$"
    ),
    "environment": re.compile(r"/(gym|gymnasium|pettingzoo|envpool|dm_env|vec_env|torchrl/envs)/"),
    "queue": re.compile(
        r"/(queue|multiprocessing/queues)\.py:get$|/multiprocessing/connection\.py:(recv|recv_bytes|wait|poll)$"
        r"|/multiprocessing/pool\.py:(next|get|map|starmap)$|/futures/_base\.py:(result|result_iterator)$"
    ),
    "saving": re.compile(
        r"/torch/serialization\.py:save$|/safetensors/\w+\.py:save|/distributed/checkpoint/"
        r"|:_?save_(checkpoint|model|pretrained|state)$|/_?npyio\w*\.py:save"
    ),
    "evaluation": re.compile(
        r"/(evaluation|prediction)_loop\.py:|/transformers/trainer\w*\.py:(_?evaluate|predict)$"
        r"|/fastai/learner\.py:(_do_epoch_validate|validate|get_preds)$|:evaluate_policy$"
    ),
    "backward": re.compile(r"/torch/autograd/(__init__|graph)\.py:|/torch/_tensor\.py:backward$"),
    "optimizer": re.compile(
        r"/torch/optim/|/fastai/optimizer\.py:|/torch/nn/utils/clip_grad\.py:|/amp/grad_scaler\.py:"
        r"|/torch/nn/modules/module\.py:zero_grad$"
    ),
    "metric": re.compile(r"/(torchmetrics|torcheval|sklearn/metrics|ignite/metrics)/"),
    "model": re.compile(
        r"/torch/nn/modules/module\.py:(_wrapped_call_impl|_call_impl)$|/_dynamo/eval_frame\.py:"
        r"(__call__|_fn|compile_wrapper)$|/torch/_functorch/|/generation/utils\.py:"
    ),
    "callback": re.compile(r"/(callbacks?|trainer_callback)(/\w+)*\.py:(?!call_event)"),
    "ranks": re.compile(r"/torch/distributed/(distributed_c10d|c10d_logger)\.py:"),
}
# These names are protocols that frameworks call, so they mean the same in every program.
_HOOKS: dict[Mark, re.Pattern[str]] = {
    "callback": re.compile(r"_?on_[a-z_]+$|(before|after)_(batch|epoch|step|fit|train)$"),
    "evaluation": re.compile(r"(validation|test|predict)_step$"),
}
STEP_HOOKS = ("training_step", "compute_loss")  # A framework takes the gradient of what these return.
ENVIRONMENT_METHODS = ("step", "reset", "step_wait")
_FRAMEWORK = re.compile(
    r"/(pytorch_lightning|lightning|transformers|fastai|stable_baselines3|sb3_contrib|ignite|composer|keras"
    r"|skorch|trl|ultralytics)/"
)
_WRAPPER = re.compile(r"^(<\w+>|_.*|inner|wrap\w*|decorate\w*|closure|new_forward)$")


@lru_cache(maxsize=8192)
def mark_of(frame: Frame) -> Mark:
    if frame.user:
        return next((mark for mark, names in _HOOKS.items() if names.match(frame.function)), "")
    place = f"{frame.file}:{frame.function}"
    return next((mark for mark, pattern in _MARKS.items() if pattern.search(place)), "")


def marks_of(stack: Stack) -> set[Mark]:
    return set(map(mark_of, stack))


def is_framework(frame: Frame) -> bool:
    return not frame.user and bool(_FRAMEWORK.search(frame.file))


def is_plumbing(frame: Frame) -> bool:
    """Tell whether a library's function has a name that would say nothing to its user."""
    return bool(_WRAPPER.match(frame.function))


def is_import(stack: Stack) -> bool:
    library = library_part(stack)
    return passes_through(library, "importlib._bootstrap>") or any(
        f.function == "<module>" for f in library[:-1]
    )


def by_line(samples: Iterable[tuple[Stack, float]]) -> list[tuple[float, Stack]]:
    """Seconds for each of the user's lines, with a stack that shows it, the largest first."""
    seconds: defaultdict[Frame, float] = defaultdict(float)
    example: dict[Frame, Stack] = {}
    for stack, each in samples:
        for frame in blame(stack)[:1]:
            seconds[frame] += each
            example.setdefault(frame, stack)
    return sorted(((total, example[frame]) for frame, total in seconds.items()), key=lambda entry: -entry[0])
