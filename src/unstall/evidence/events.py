"""What the probe tells from inside the job, as it happens."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from .base import Fact, Record, Stack
from .memory import Contents, Heap, StepMemory
from .snapshots import Thread


class FileState(Fact, frozen=True):
    path: str
    is_missing: bool = False
    age_s: float = 0  # since it was last written
    modified_ns: int = 0
    has_changed: bool = False  # It was written again, or appeared, just after the failure.
    writers: tuple[int, ...] = ()  # the processes that have it open for writing
    mount: str = ""
    total_bytes: int = 0
    free_bytes: int = 0
    free_inodes: int = -1  # Some file systems have no such limit.
    written_bytes: int = 0  # in and beside its folder, by this user, since the process began
    written_files: int = 0


class Event(Record, frozen=True):
    pid: int


class Attached(Event, frozen=True):
    slot: int
    python: str = ""
    script: str = ""
    script_crc: int = 0
    environment: dict[str, str] = {}


class TorchLoaded(Event, frozen=True):
    version: str
    cuda: str = ""


class Forked(Event, frozen=True):
    """Sent by the child: its parent's threads at the moment of the fork."""

    parent: int
    site: Stack = ()
    thread_count: int = 1
    others: tuple[Thread, ...] = ()


class ChildStarted(Event, frozen=True):
    child: int
    site: Stack = ()
    loader: int = 0


class ThreadStarted(Event, frozen=True):
    """Sent once for each line of the user's own that starts a thread."""

    site: Stack = ()


class ChildFailed(Event, frozen=True):
    """A child ended badly without its parent having asked it to. Negative statuses are signals."""

    child: int
    status: int


class LoaderSeen(Event, frozen=True):
    loader: int
    site: Stack = ()  # where it was built
    loop: Stack = ()  # where it was first iterated
    dataset: str = ""
    workers: int = 0
    batch_size: int = 0
    persistent: bool = False
    pin_memory: bool = False
    prefetch: int = 0
    start_method: str = ""
    torch_threads: int = 0
    framework: str = ""  # fastai or transformers, which built it; lightning or accelerate, which drives it
    evaluates: bool = False  # known only of the Trainer's
    in_daemon: bool = False  # multiprocessing lets no daemonic process have children.


class LoaderUsed(Event, frozen=True):
    """Running totals for one loader. Warming is starting workers, their first batches and stopping them."""

    loader: int
    epochs: int = 0
    batches: int = 0
    wait_s: float = 0
    warming_s: float = 0
    finishing_s: float = 0  # the part of the wait in which the main process transformed whole batches
    is_empty: bool = False  # Its latest epochs gave no batch, and there was no progress between them.


class BatchSeen(Event, frozen=True):
    """A loader's first batch, or one much larger than any before it."""

    loader: int
    step: int
    shape: tuple[int, ...]


class Variable(Fact, frozen=True):
    """A container or tensor in the job, by the name that its user knows."""

    name: str
    items: int = 0
    size_bytes: int = 0
    item_type: str = ""
    container: str = ""
    files: tuple[str, ...] = ()  # where the code that fills it may be
    owner: str = ""
    sites: Stack = ()
    addresses: tuple[int, ...] = ()
    has_graph: bool = False
    capacity: int = 0
    descriptors: int = 0
    chain: tuple[str, ...] = ()  # the shortest chain of references to it, from a variable or a module
    copies: int = 1  # how many objects the name stands for, as `rows[...].tags` does for one in each row
    gpu_bytes: int = 0  # the part of its size that is on a GPU
    graph_bytes: int = 0  # the part that only autograd graphs keep
    contents: Contents | None = None
    calls: tuple[str, ...] = ()  # classes and packages whose calls may make what it holds
    release: str = ""  # the method or function of a library's that lets go of it
    is_partial: bool = False  # The time ran out before all of it was sized.
    kept_by: str = ""  # "cycles" or "compiled code", where no variable leads to it
    keeper: str = ""  # the library's class that it is a part of, as in "itertools.cycle"
    callback: str = ""  # a function or method of the user's through which it keeps its contents


class Holdings(Event, frozen=True):
    """The large collections of Python objects that a loader's workers or other children can reach."""

    loader: int  # 0 for the other children
    variables: tuple[Variable, ...] = ()


class Keepers(Event, frozen=True):
    """The largest collections that the running code can reach."""

    variables: tuple[Variable, ...] = ()
    grad_enabled: bool = False
    site: Stack = ()
    heap: Heap | None = None
    gpu_bytes: int = 0  # in all of the process's tensors
    collector_is_off: bool = False
    covers_libraries: bool = False


class TorchCompiling(Event, frozen=True):
    """torch.compile has begun on a function, or on its backward pass."""

    site: Stack = ()
    version: int = 0  # how often it has compiled this function before


class TorchCompiled(Event, frozen=True):
    """It has finished, or failed."""


class ThreadPools(Event, frozen=True):
    """Size of each native thread pool in a process, by library."""

    sizes: dict[str, int] = {}


class Setting(Event, frozen=True):
    """The job changed something that costs time: its cores, a pool's size or a debug mode."""

    name: str
    value: int = 0
    site: Stack = ()
    during: str = ""


class FileUsed(Event, frozen=True):
    path: str
    wrote: bool
    modified_ns: int = 0
    site: Stack = ()


class SharedHandle(Event, frozen=True):
    """A worker moved the offset of a file that it shares with its parent."""

    path: str
    parent: int
    variables: tuple[Variable, ...] = ()


class Error(Fact, frozen=True):
    type: str
    message: str
    stack: Stack = ()
    errno: int = 0

    @property
    def printed(self) -> str:
        """The exception as Python prints it, which is what a signature is matched against."""
        return f"{self.type}: {self.message}"


class Descriptors(Fact, frozen=True):
    limit: int
    hard_limit: int
    kinds: dict[str, int]
    keepers: tuple[Variable, ...] = ()


class SharedMemory(Fact, frozen=True):
    total_bytes: int
    free_bytes: int
    batch_bytes: int = 0  # what the batch's tensors would take if copied
    storage_bytes: int = 0  # what their storages take


class DamagedFile(Fact, frozen=True):
    path: str
    size_bytes: int
    really: str
    code: str = ""  # as in `probe.introspect.weight_files.Damage`

    @property
    def damage(self) -> str:
        """Recordings from before `code` tell it only by their words, which can no longer change."""
        released = {"LFS": "lfs-pointer", "gzip": "gzip", "cut short": "cut-short", "empty": "cut-short"}
        return self.code or next((code for words, code in released.items() if words in self.really), "other")


class WrappedAttribute(Fact, frozen=True):
    wrapper: str
    inner: str
    attribute: str


class UnusedParameters(Fact, frozen=True):
    """The parameters for which DDP got no gradient, and the user's layers that hold them."""

    names: tuple[str, ...]
    total: int
    is_partial: bool = False  # torch lists only the first hundred.
    layers: tuple[Variable, ...] = ()


class FailedBatch(Fact, frozen=True):
    """The samples that torch's collate function could not put together."""

    made_at: Stack = ()  # the last line of the user's `__getitem__`
    odd_shape: tuple[int, ...] = ()
    usual_shape: tuple[int, ...] = ()
    odd_sample: int = -1


class Raised(Event, frozen=True):
    """An exception, with its causes, and the facts that bear on it."""

    where: str  # main, process, thread, future, fetch, feeder or load
    errors: Annotated[tuple[Error, ...], Meta(min_length=1)]
    name: str = ""
    origin: Stack = ()  # the line that started the thread
    handles: tuple[int, ...] = ()  # ids of the queues and locks that its frames could name
    sample: int = -1
    stdin_is_terminal: bool = False
    descriptors: Descriptors | None = None
    shared_memory: SharedMemory | None = None
    damaged: DamagedFile | None = None
    wrapped: WrappedAttribute | None = None
    unpicklable: Variable | None = None
    keepers: tuple[Variable, ...] = ()
    file: FileState | None = None
    unused_parameters: UnusedParameters | None = None
    step_memory: StepMemory | None = None
    batch: FailedBatch | None = None


class ScriptEnded(Event, frozen=True):
    """What follows is Python's own shutdown."""


class Missing(Event, frozen=True):
    """Evidence that could not be gathered, and why."""

    what: str
    why: str
