"""GPUs, the code that is compiled for them, and the job's use of both."""

from __future__ import annotations

from .base import Fact, Record, Stack
from .events import Event
from .samples import Hit


class Gpu(Fact, frozen=True):
    name: str
    capability: int = 0  # 86 for 8.6; 0 if unknown
    index: int = 0  # NVML and CUDA may number the same GPUs differently: only the UUID joins them
    uuid: str = ""
    total_bytes: int = 0


class Driver(Fact, frozen=True):
    version: str = ""
    cuda: str = ""  # the newest CUDA that it says it supports


class Kernels(Fact, frozen=True):
    """Those of a library's compiled source files that were built for the same targets."""

    targets: tuple[str, ...]  # sm_86 is finished code, compute_86 is PTX
    files: int = 1
    ptx_version: int = 0  # 87 for PTX 8.7


class Library(Fact, frozen=True):
    path: str
    package: str
    kernels: tuple[Kernels, ...]


class Build(Fact, frozen=True):
    """An installed torch."""

    version: str = ""
    cuda: str | None = None  # "" for a build without CUDA; None if unknown
    rocm: bool = False
    from_conda: bool = False
    companions: dict[str, str] = {}  # the versions of packages that must be replaced along with it


class Setup(Fact, frozen=True):
    """What decides whether CUDA code can run, as far as it is known."""

    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    build: Build = Build()
    libraries: tuple[Library, ...] = ()
    cuda_starts: bool | None = None  # what torch.cuda.is_available() says
    python: str = "python"
    processor: str = "x86_64"


class GpusFound(Record, frozen=True):
    """What the driver says of the machine."""

    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    processor: str = "x86_64"


class Tenant(Fact, frozen=True):
    uuid: str
    pid: int  # in a container this may be the host's number for the process
    used_bytes: int = 0


class GpuTenants(Record, frozen=True):
    tenants: tuple[Tenant, ...] = ()


class GpuBusy(Record, frozen=True):
    """For each GPU by its index, the share of the last moment in which any program's kernel ran."""

    percent: dict[int, int] = {}


class LibraryRead(Record, frozen=True):
    library: Library


class Compiling(Record, frozen=True):
    """A process that uses CUDA kept a core busy for `seconds` without leaving one line."""

    pid: int
    seconds: float
    stack: Stack = ()
    compiler_loaded: bool = False
    cache_grown_bytes: int = 0


class TorchBuilt(Event, frozen=True):
    build: Build
    python: str = "python"
    environment: dict[str, str] = {}


class CudaStarted(Event, frozen=True):
    """The job has initialised CUDA. Devices are numbered as it sees them."""

    gpus: tuple[Gpu, ...] = ()
    targets: tuple[str, ...] = ()
    site: Stack = ()
    environment: dict[str, str] = {}


class LibrariesLoaded(Event, frozen=True):
    paths: tuple[str, ...] = ()


class ContextMade(Event, frozen=True):
    device: int
    call: str = ""  # the call that made it, if it was made during one that is watched
    site: Stack = ()


class GpuMemory(Event, frozen=True):
    """torch's allocator on one device, since the last such event."""

    device: int
    step: int
    work: int = 0  # every batch, whether or not it was trained on
    low_bytes: int = 0
    high_bytes: int = 0
    peak_bytes: int = 0  # ever, including between two readings
    reserved_bytes: int = 0
    returned_bytes: int = 0  # given back to the driver, ever
    allocations: int = 0
    benchmark: bool = False
    site: Stack = ()


class Allocated(Fact, frozen=True):
    site: Stack
    size_bytes: int


class GpuLines(Event, frozen=True):
    """The lines whose tensors hold the most on one device."""

    device: int
    lines: tuple[Allocated, ...] = ()


class GpuRefused(Event, frozen=True):
    """What filled a device when a request was refused. The job may have caught the error."""

    device: int
    requested_bytes: int
    allocated_bytes: int = 0
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    lines: tuple[Allocated, ...] = ()
    batch_shape: tuple[int, ...] = ()
    before_backward_bytes: int = 0  # what was allocated as the job's first backward pass began
    site: Stack = ()


class GpuLooks(Event, frozen=True):
    """The loop's stacks in the `seconds` before `t`, by whether any of its GPUs had work at that moment."""

    seconds: float
    idle: tuple[Hit, ...] = ()
    busy: tuple[Hit, ...] = ()
    backward_s: float = 0  # what the probe's clock of the backward passes gained meanwhile
    hidden_wait_s: float = 0  # the part of that which was a wait for data behind running kernels
    blocks_launches: bool = False  # CUDA_LAUNCH_BLOCKING is set


class GpuOperations(Event, frozen=True):
    """How many tensors each of the user's lines made on a GPU in one step. Each took a kernel to fill."""

    lines: tuple[Hit, ...] = ()


class MatrixProducts(Event, frozen=True):
    """The matrix products on a GPU that one backward pass led through, by the elements of their results."""

    float32_elements: int = 0
    half_elements: int = 0  # float16 and bfloat16
    allows_tf32: bool = False
    site: Stack = ()
