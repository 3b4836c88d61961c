"""What to do about slow loading: a fix that fits the slow function, and the workers that would pay."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.events import LoaderSeen
from ...evidence.run import Evidence
from ...evidence.training import StreamSeen
from ...units import plural
from .. import advice
from ..phrases import blame, library_part
from .loop_costs import option_in_command

MOST_WORKERS = 16  # for one rank. More cost memory and start-up, and the main process soon sets the pace.
FEWEST_FOR_WAITING = 4  # Storage may not keep up with more, so beyond this they are only doubled.
HAND_OVER_S = 0.001  # of CPU time, for a batch to go from a worker to the loop
NEAR_BEST = 1.05  # A further worker that gains less than this is not worth its memory.
WORTHWHILE = 1.1  # A smaller gain is within the error of the prediction.
QUICK_SAMPLE_S, LARGE_BATCH = 100e-6, 32  # Such samples cost more to fetch one by one than to make.

WHOLE_BATCHES = (
    "Fetch a whole batch with one index, or give the dataset a __getitems__:\n"
    "order = BatchSampler(RandomSampler(data), {size}, drop_last=False)\n"
    "DataLoader(data, sampler=order, batch_size=None)"
)
ONCE = (
    "Do that work once, ahead of training, and store the result in a form that is quick to read. What must"
    " differ each time, such as random augmentation, can be done on whole batches as tensors."
)
_NEARER = "Copy the data to a local disk, or pack many small files into a few large ones."
# Each pattern is searched in the slow line's text and in the files and functions under it.
_FITTING = {
    r"/zipfile|/gzip\.py|/bz2\.py|/lzma\.py": (
        'It is decompressed at every read. Store it uncompressed, and map it:\nnp.load(path, mmap_mode="r")'
    ),
    r"/PIL/(ImageFile|\w+ImagePlugin)\.py|/PIL/Image\.py:(open|convert|resize)|decode_(jpeg|image)|imread": (
        "Resize the images once, ahead of training, to about the size that the model takes. A large JPEG can"
        ' also be decoded at a fraction of its size:\nimage.draft("RGB", (width, height))'
    ),
    r"/datasets/formatting/|/pyarrow/": (
        "Give the dataset a format, and nested lists a typed column, so that they are not made into Python"
        " lists at every read:\n"
        'data.cast_column(name, Array2D(shape, "float32")).with_format("torch")'
    ),
    r"/pandas/core/(indexing|frame|series|generic)\.py": (
        "Reading a DataFrame row by row is slow. Convert its columns once, and index those:\n"
        "features = torch.tensor(frame[columns].to_numpy())"
    ),
    r"\btorch\.(tri[lu]|ones|eye|arange|meshgrid)\(": (
        "A tensor that is the same for every batch, such as a mask, can be made once before the loop. If the"
        " model is on a GPU, make it there:\ntorch.ones(..., device=device)"
    ),
    r"\.execute\(": (
        "If that query picks rows by a column that has no index, it reads the whole table each time:\n"
        "CREATE INDEX by_key ON samples (key)"
    ),
    r"/tokenization_\w+\.py|/tokenizers/|/tiktoken/": "Tokenize once, ahead of training, and store the ids.",
    r"\bfromfile\(|/_?npyio\w*\.py:(load|loadtxt|genfromtxt)|/serialization\.py:load|/pandas/io/": (
        "If that reads more than the batch needs, read the file once before the loop, or map it:\n"
        'np.memmap(path, dtype, mode="r")'
    ),
}


class Pipeline(NamedTuple):
    """The times of one batch, and the cores that one rank can count on."""

    load_s: float
    load_cpu_s: float
    step_s: float  # of the loop, without its wait
    step_cpu_s: float
    cores: float
    most_gain: float = math.inf  # times as fast, were loading free

    def batch_s(self, workers: int) -> float:
        """Predict the time for a batch, which the slowest of the loop, the workers and the cores sets."""
        if not workers:
            return self.load_s + self.step_s
        cpu_s = self.load_cpu_s + self.step_cpu_s + HAND_OVER_S
        return max(self.step_s + HAND_OVER_S / 2, self.load_s / workers, cpu_s / self.cores)

    def gain(self, now: int, workers: int) -> float:
        return min(self.most_gain, self.batch_s(now) / self.batch_s(workers))

    def best_workers(self, now: int) -> int:
        """Return the fewest workers that come near the best pace."""
        is_cpu = self.load_cpu_s > self.load_s / 2
        most = min(MOST_WORKERS, math.ceil(self.cores) if is_cpu else max(FEWEST_FOR_WAITING, 2 * now))
        counts = range(now, max(now, most) + 1)
        return next(n for n in counts if self.batch_s(n) <= NEAR_BEST * min(map(self.batch_s, counts)))


def fitting_fix(stacks: Sequence[Stack], is_cpu: bool) -> str:
    """Return the fix for the costliest line that has one of its own."""
    texts = (
        " ".join(
            [*(f.text for f in blame(stack)[:1]), *(f"{f.file}:{f.function}" for f in library_part(stack))]
        )
        for stack in stacks
    )
    fitting = (fix for text in texts for pattern, fix in _FITTING.items() if re.search(pattern, text))
    return next(fitting, ONCE) if is_cpu else _NEARER


def is_row_by_row(loader: LoaderSeen, pipeline: Pipeline, stacks: Sequence[Stack]) -> bool:
    """A dataset that makes an image of each row cannot be given a list of indices."""
    if any(re.search(r"/PIL/|/torchvision/", frame.file) for stack in stacks for frame in stack):
        return False
    is_quick = pipeline.load_cpu_s < QUICK_SAMPLE_S * loader.batch_size
    return is_quick and loader.batch_size >= LARGE_BATCH and pipeline.load_cpu_s > pipeline.load_s / 2


def _with_workers(evidence: Evidence, loader: LoaderSeen, count: int) -> str:
    """Return the script's own option where the count came from one, and else the code."""
    if option := option_in_command(evidence, r"-j|[-\w.+]*workers?", lambda n: n == loader.workers):
        return f"{option[0]}{count}"
    written = re.search(r"\bnum_workers\s*=\s*([A-Za-z_][\w.]*)", loader.site[0].text if loader.site else "")
    call = advice.loader_call(loader, num_workers=count)
    return f"{call}  # now set by {written[1]}" if written else call


def more_workers(
    evidence: Evidence, loader: LoaderSeen, pipeline: Pipeline, stream: StreamSeen | None
) -> str | None:
    """Return advice to add workers, unless they would gain little. A stream is safe in one worker only."""
    count = pipeline.best_workers(loader.workers)
    safe = min(count, max(1, loader.workers)) if stream and not stream.ignores_index else count
    faster, at_best = (pipeline.gain(loader.workers, n) for n in (safe, count))
    if at_best < WORTHWHILE:
        return None
    if loader.in_daemon:
        return (
            "Workers would help, but a multiprocessing.Pool's process, or any daemon, may not start them."
            " Train in one that may:\nconcurrent.futures.ProcessPoolExecutor()"
        )
    shards = (
        f"Up to {count} workers would help, but only if the dataset gives each its own shards: a stream that"
        " is not split is repeated by every worker"
    )
    if faster < WORTHWHILE:
        return f"{shards}."
    words = f"Load in {plural(safe, 'worker')}, which would make the loop about {faster:.1f} times as fast"
    if safe < count:
        words += f". {shards}"
    elif stream and stream.ignores_index:
        words += (
            ". The dataset ignores its index: if it has a generator or a stream of its own, each worker needs"
            " another, or they repeat the same samples"
        )
    return f"{words}:\n{_with_workers(evidence, loader, safe)}"
