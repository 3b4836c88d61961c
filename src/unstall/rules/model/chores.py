"""Names the chores that a loop does beside its work, such as saving and logging, from their stacks."""

from __future__ import annotations

import re

from ...evidence.base import Stack
from ..phrases import library_part

SAVING, LOGGING, READING = "Saving", "Logging", "Reading data"
ANOMALY_DETECTION, GARBAGE_COLLECTION = "Anomaly detection", "Garbage collection"
EMPTYING_CACHE = "Emptying the GPU cache"

_READS = re.compile(r"(safe_)?load|read|(raw_)?decode|genfromtxt|__(next|iter|getitem)__")
_PROGRESS_BAR = re.compile(r"/(tqdm|rich)/")
_LIBRARIES = {
    ANOMALY_DETECTION: r"/traceback\.py:",
    EMPTYING_CACHE: r"/torch/.*:empty_cache$",
    SAVING: r"/torch/serialization|/safetensors/|/_?npyio|/shutil\.py|/distributed/checkpoint/",
    LOGGING: r"/(logging|json|tqdm|rich|wandb|mlflow|tensorboardX?|matplotlib|pandas/io|yaml)/"
    r"|/csv\.py|_tensor_str",
    "Talking to a server": r"/(http/client|socket|ssl)\.py:",
    "Profiling": r"/torch/profiler/|/tracemalloc\.py|/psutil/",
    "Copying": r"/copy\.py:",
    "Running other programs": r"/subprocess\.py:",
}
_CALLS = {  # Built-in functions leave no frame, so they are known by the user's own line.
    SAVING: r"\bpickle\.dump\(",
    READING: r"\bpickle\.loads?\(|\.read(lines?)?\(",
    LOGGING: r"\b(print|fsync|flush|write|open)\(",
    GARBAGE_COLLECTION: r"\bgc\.collect\(",
    "Running other programs": r"\bos\.system\(",
}
_WAITS_FOR_GPU = re.compile(r"\.(item|cpu|tolist)\(")
_ONLY_WAITS = re.compile(r"\b(sleep|input|breakpoint|set_trace)\(")
_MAKES_UP_DATA = re.compile(
    r"\b(torch\.rand(n|int)?(_like)?|np\.random\.(rand\w*|normal|uniform)"
    r"|(?<!\()(torch|np)\.(ones|zeros|full|empty)(_like)?)\("
)


def _past_progress_bar(library: Stack) -> Stack:
    """A bar's frame also stands under whatever produces the items that it counts."""
    inner = library
    while inner and _PROGRESS_BAR.search(inner[-1].file) and inner[-1].function in ("__iter__", "track"):
        inner = inner[:-1]
    return inner or library


def chore_of(stack: Stack) -> str | None:
    library = _past_progress_bar(library_part(stack))
    for name, pattern in _LIBRARIES.items():
        if entries := [frame for frame in library if re.search(pattern, f"{frame.file}:{frame.function}")]:
            entry = entries[-1]  # The libraries that write files also read them.
            reads = _READS.match(entry.function) and not _PROGRESS_BAR.search(entry.file)
            return READING if reads and name in (SAVING, LOGGING) else name
    line = stack[0].text if stack and not library else ""
    if _WAITS_FOR_GPU.search(line):
        return None
    return next((name for name, pattern in _CALLS.items() if re.search(pattern, line)), None)


def only_waits(line: str) -> bool:
    """Tell whether a line sleeps or waits for a person, which its author knows to take time."""
    return bool(_ONLY_WAITS.search(line))


def makes_up_data(line: str) -> bool:
    """Tell whether a line makes random or constant numbers, which stand in for data that is not loaded."""
    return bool(_MAKES_UP_DATA.search(line))
