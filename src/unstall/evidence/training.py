"""What the probe tells of the work that a loop gives its model."""

from __future__ import annotations

from .base import Stack
from .events import Event, Variable


class TrainingBegan(Event, frozen=True):
    """An optimizer was made after some steps had been taken, as at the start of another fold or trial."""

    steps: int


class DenseGradient(Event, frozen=True):
    """A step filled the gradient of a whole embedding table."""

    site: Stack  # where it was built
    rows: int
    rows_used: int  # estimated from a sample of the rows
    share_of_weights: float  # of all that the optimizer updates
    optimizer: str = ""


class PaddingSeen(Event, frozen=True):
    """How much of a loader's first batches of sequences was padding."""

    loader: int
    batches: int
    length: int  # the mean that they were padded to
    longest: float  # the mean of each batch's longest sequence
    mean: float  # of all sequences
    sites: Stack = ()  # the user's calls that pad to a set length


class StreamSeen(Event, frozen=True):
    """A loader reads an iterable dataset, or one that ignores its index. Its workers deliver in turn."""

    loader: int
    checksums: tuple[int, ...] = ()  # of the first batches of several workers; 0 for one that was unreadable
    site: Stack = ()  # the dataset's __iter__ or __getitem__, where the user wrote it

    @property
    def ignores_index(self) -> bool:
        return any(frame.function == "__getitem__" for frame in self.site)


class SizesSeen(Event, frozen=True):
    """The longest containers and graphs that the loop's code can reach. They are sought once it slows."""

    steps: int
    variables: tuple[Variable, ...] = ()
    file_bytes: dict[str, int] = {}  # of the files that the script has written
    denormal_share: float = 0  # the highest among the float32 tensors on the CPU
