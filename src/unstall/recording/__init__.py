"""A run's evidence on disk: append-only, and readable if cut at any byte."""

from .format import FILE_NAME, FORMAT, VERSION, decoder, to_json
from .reading import distrusted, read
from .runs import recent_recordings, recent_runs, runs_folder
from .writing import Writer

__all__ = [
    "FILE_NAME",
    "FORMAT",
    "VERSION",
    "Writer",
    "decoder",
    "distrusted",
    "read",
    "recent_recordings",
    "recent_runs",
    "runs_folder",
    "to_json",
]
