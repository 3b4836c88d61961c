"""The table of errors whose message hides its cause or its fix. Each row serves `run` and `explain`."""

from ....probe import signatures
from . import cuda, data, processes, training

# A kernel's assertion says more than CUDA's error after it, so the rows about data come first.
TABLE = (*processes.TABLE, *data.TABLE, *cuda.TABLE, *training.TABLE)
CLUES = tuple(signatures.CLUES)  # Making the rows has added theirs.
