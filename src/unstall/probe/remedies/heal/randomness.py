"""Saves and restores the random generators that a dataset draws from."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

from ...frames import is_a
from ...objects import Found, explore


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if kind.__module__.startswith("numpy.random"):
        return kind.__name__ in ("Generator", "RandomState")
    return kind is random.Random or (kind is sys.modules["torch"].Generator and value.device.type == "cpu")


def _is_torchs(generator: Any) -> bool:
    return is_a(generator, "torch._C", "Generator")


def _state(generator: Any) -> Any:
    if _is_torchs(generator):
        state = generator.get_state()
        return state.numpy().tobytes() if "numpy" in sys.modules else bytes(state.tolist())
    if type(generator).__name__ == "Generator":
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if _is_torchs(generator):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif type(generator).__name__ == "Generator":
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


class Generators:
    """Python's, NumPy's and torch's own, and any that the dataset or collate function holds."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        roots = [Found("dataset", dataset), Found("collate_fn", collate_fn)]
        named: dict[str, Any] = {"random": random, "torch": sys.modules["torch"].default_generator}
        if numpy := sys.modules.get("numpy.random"):  # torch imports it to seed each worker.
            named["numpy"] = numpy
        held = (found for found in explore(roots, 0.1) if _is_generator(found.value))
        for found in held:
            name = found.name
            while name in named:  # Items of one list have one name.
                name += "'"
            named[name] = found.value
        self._named = named

    def save(self) -> bytes:
        return pickle.dumps({name: _state(generator) for name, generator in self._named.items()})

    def can_restore(self, saved: bytes) -> bool:
        return bool(pickle.loads(saved).keys() <= self._named.keys())

    def restore(self, saved: bytes) -> None:
        for name, state in pickle.loads(saved).items():
            if name in self._named:
                _set_state(self._named[name], state)
