"""What the probe tells during a trial of `unstall tune`."""

from __future__ import annotations

from .base import Fact
from .events import Event


class CardUse(Fact, frozen=True):
    """One process's use of a GPU. The context is what CUDA takes before any tensor."""

    name: str
    peak_bytes: int
    context_bytes: int
    available_bytes: int  # to this process, its context included


class TrialStep(Event, frozen=True):
    """Sent as a step's backward pass ends. On a GPU, the sizes are the GPU's."""

    held_bytes: int = 0  # allocated as the backward pass began
    freed_bytes: int = 0  # by the backward pass, less what it allocated
    below_peak_bytes: int = 0  # how far the start of the backward pass lay below the peak so far
    peak_bytes: int = 0  # of this process alone; 0 if it tells nothing
    updates: int = 0  # by an optimizer
    batches: int = 0
    loader: int = 0
    epoch: int = 0
    streams: bool = False  # the loader reads an IterableDataset
    threads: int = 0
    card: CardUse | None = None
    earlier_peak_bytes: int = 0  # as the backward pass began; on a GPU, as it ended


class TrialDone(Event, frozen=True):
    """The job has run for long enough, and now waits to be ended."""

    optimizer_idle: bool = False  # one was built, and never updated the weights
    frozen_bytes: int = 0
    shapes_vary: bool = False


class OptionDefaults(Event, frozen=True):
    """The whole-number defaults of the job's command-line options."""

    defaults: dict[str, int] = {}


class OptimizerBuilt(Event, frozen=True):
    """The job means to train, however long it takes to begin."""
