"""The table of known errors fits what the real torch raises."""

import copy
import traceback

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from unstall.rules import explain


def weight():
    return torch.ones(3, requires_grad=True)


def changed_in_place():
    result = weight().exp()
    result += 1
    result.sum().backward()


def made_in_inference_mode():
    with torch.inference_mode():
        table = torch.ones(3)
    return weight() * table


def block_that_differs():
    sizes = iter([3, 2])
    checkpoint(lambda x: x[: next(sizes)].exp().sin(), weight(), use_reentrant=False).sum().backward()


def scaler_without_gradients():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight().sum()).backward()
    scaler.step(torch.optim.SGD([weight()]))


FAULTS = {
    "changed in place": changed_in_place,
    "inference mode": made_in_inference_mode,
    "checkpointed block": block_that_differs,
    "gradient scaler": scaler_without_gradients,
    "not connected": lambda: weight().detach().sum().backward(),
    "autograd graph was copied": lambda: copy.deepcopy(weight() * 2),
    "too large for float16": lambda: torch.ones(1).half().masked_fill(torch.tensor([True]), -1e9),
    "random state": lambda: torch.set_rng_state(torch.get_rng_state().float()),
    "cannot be put into a batch": lambda: torch.utils.data.default_collate([None, None]),
    "flipped": lambda: torch.from_numpy(np.ones(3)[::-1]),
    "joined no ranks": lambda: torch.utils.data.DistributedSampler(range(3)),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_real_error_gets_its_row(words):
    with pytest.raises(Exception) as raised:  # noqa: B017, RUF100
        FAULTS[words]()

    [found] = explain.report("".join(traceback.format_exception(raised.value))).findings

    assert found.kind == "known-error"
    assert words in found.summary
