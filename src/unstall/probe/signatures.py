"""The one table of other programs' error messages, for the probe, the rules, `explain` and `tune`.

An exception is matched as Python prints it, `Type: message`, so a log and a live error give the same answer.
"""

from __future__ import annotations

import re

CLUES: list[str] = []  # `explain` reads a long log closely only near one of these.


class Signature:
    """Every text that `pattern` matches has one of the `clues` in or near it."""

    def __init__(self, pattern: str, *clues: str) -> None:
        self.pattern = pattern  # It is compiled on first use, so that a job's start does not wait for that.
        CLUES.extend(clues)

    def search(self, text: str) -> re.Match[str] | None:
        return re.search(self.pattern, text)


RAM_REFUSED = Signature(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|Unable to allocate [\d.]+ \w+ for an array"
    r"|Cannot allocate memory(?! in static)|std::bad_alloc|Insufficient memory\) Failed to allocate"
    r"|(?<![\w'\"(])(?<!except )(?<!raise )(?:_Array|Arrow)?MemoryError\b"
    r"|(?<=RuntimeError: )[Oo]ut of memory\b"
    r"|(?<![\w'\"(])OutOfMemoryError: (?!CUDA|HIP|XPU|Allocation|Out of)",
    *("allocate", "not enough memory", "MemoryError", "bad_alloc", "ut of memory"),
)
KILLED_FOR_MEMORY = Signature(
    r"(?i:out of memory): Kill(?:ed)? process \d+|Detected \d+ oom[-_]kill event|Reason: OOMKilled",
    *("oom-kill", "oom_kill", "OOMKilled", "Killed process"),
)
KILLED = Signature(
    r"Signals\.SIGKILL|[Ss]ignal:? 9 \((?:SIGKILL|Killed)\)|(?:with|by) signal (?:SIGKILL|9\b)"
    r"|(?i:(?:exit|return) ?(?:code|status))\W{1,4}(?:-9|137)\b|Exited \(137\)"
    r"|(?:^|(?<=[\]\d:] )|(?<=[\]%]))Killed(?: python.*| torchrun.*| accelerate.*| \W.*)?$",
    *("SIGKILL", "Killed", "ode = -9", "ode: -9", "ode 137"),
)
KILLED_ON_PURPOSE = Signature(
    r"DUE TO (?:TIME LIMIT|PREEMPTION)|CANCELLED AT|forcefully exitt?ing via|failed liveness probe"
    r"|kill -(?:9|KILL)\b|timeout -s (?:9|KILL)",
    *("DUE TO", "CANCELLED", "forcefully", "liveness"),
)
GPU_REFUSED = Signature(
    r"(?:CUDA|HIP|XPU) out of memory\. (?:Tried to allocate|Allocation was preemptively)"
    r"|(?<=Error: )(?:CUDA|HIP|XPU) out of memory|(?:CUDA|HIP) error: out of memory"
    r"|cuda runtime error \(2\) ?: out of memory|Allocation on device \d* ?would exceed allowed memory"
    r"|(?<=MemoryError: )Out of memory allocating|MPS backend out of memory"
    r"|(?P<library>(?:CU|HIP)(?:BLAS|DNN|SPARSE|SOLVER|FFT)_\w*ALLOC\w*_FAILED)",
    *("out of memory", "exceed allowed memory", "_FAILED"),
)
SHARED_MEMORY_FULL = Signature(
    r"unable to (?:write to|allocate shared memory ?\(shm\) for) file <?/torch_\w+>?"
    r"(?:: (?=No space)|(?!>?:|\w))",
    *("shared memory", "</torch_"),
)
NO_SPACE = Signature(
    r"No space left on device|Disk quota exceeded|database or disk is full|Not enough (?:free )?disk space",
    *("No space left", "quota exceeded", "disk is full", "disk space"),
)
WRITE_FAILED = Signature(
    r"PytorchStreamWriter failed writing file|unexpected pos \d+ vs \d+|\d+ requested and \d+ written",
    *("StreamWriter", "unexpected pos", "requested and"),
)
BUS_ERROR = Signature(
    r"worker \(pid \d+\) is killed by signal: Bus error|Unexpected bus error encountered in worker",
    "us error",
)
OUT_OF_FILES = Signature(
    r"(?:\[Errno 24\]|: |\()\s?Too many open files(?! in system)|Too many open files\. Communication"
    r"|(?P<indirect>received 0 items of ancdata)",
    *("open files", "ancdata"),
)
STATIC_TLS = Signature(
    r"(?:(?<![^\s:'\"])(?P<library>[^\s:'\"]{1,300}\.so[\w.]*): )?(?:dlopen: )?"
    r"cannot (?:allocate memory in static TLS(?: block)?|(?P<old>load any more object with static TLS))",
    "static TLS",
)
PICKLE_CUT_SHORT = Signature(
    r"unexpected EOF(?:, expected \d+ more bytes|\. The file might be corrupted)"
    r"|(?P<any_pickle>Ran out of input|pickle data was truncated)",
    *("unexpected EOF", "Ran out of input", "truncated"),
)
ARCHIVE_DAMAGED = Signature(r"PytorchStreamReader failed reading (?:zip archive|file)", "StreamReader")
DAMAGED_WEIGHTS = Signature(
    rf"{PICKLE_CUT_SHORT.pattern}|{ARCHIVE_DAMAGED.pattern}|invalid load key, '(?P<key>.{{1,4}}?)'"
    r"|Unsupported operand (?P<operand>\d{1,3})\b"
    r"|Error while deserializing (?P<header>header):"
    r" (?:Header|Metadata|InvalidHeader|header too|incomplete|invalid)",
    *("npickl", "deserializing"),
)
UNREADABLE_FILE = Signature(
    rf"{DAMAGED_WEIGHTS.pattern}|FileNotFoundError|UnpicklingError|BadZipFile|EmptyDataError"
    r"|JSONDecodeError(?!: Extra data)"  # More bytes would not have cured that.
    r"|UnidentifiedImageError|image file is truncated|No data left in file|Failed to read all data|^EOFError"
    r"|cannot reshape array of size|mmap length is greater|truncated file|Parquet magic bytes|ArrowInvalid"
    r"|Compressed file ended|\[Errno 22\] Invalid argument|unable to lock file"
)
GARBLED_READ = Signature(
    r"Bad CRC-32 for file|Bad magic number for file header|Error -3 while decompressing|Overlapped entries",
    *("Bad CRC", "Bad magic", "decompressing", "Overlapped"),
)
NOBODY_ANSWERED = Signature(r"EOFError: EOF when reading a line|\bbdb\.BdbQuit", "reading a line", "BdbQuit")
UNUSED_PARAMETERS = Signature(
    r"Expected to have finished reduction in the prior iteration"
    r"|LightningModule has parameters that were not used in producing the loss",
    *("finished reduction", "not used in producing"),
)
UNEVEN_SAMPLES = Signature(
    r"Trying to resize storage that is not resizable"
    r"|stack expects each tensor to be equal size, but got(?=.{0,80} at entry)",
    *("not resizable", "equal size"),
)
WATCHDOG_TIMEOUT = Signature(
    r"Rank (?P<rank>\d{1,7})\] (?:Watchdog c|C)aught collective operation timeout"
    r": WorkNCCL\((?:SeqNum=(?P<number>\d{1,18}), )?OpType=(?P<op>\w+)(?:, NumelIn=(?P<elements>\d{1,18}))?",
    "collective operation timeout",
)
COLLECTIVES_DIFFER = Signature(
    r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match expected size"
    r"|Detected mismatch between collectives on ranks|DDP expects same model across all ranks",
    *("preamble", "match expected size", "mismatch between", "same model"),
)
COLLECTIVE_TIMED_OUT = Signature(
    r"Timed out waiting \d+ms for (?:recv|send) operation|failed to pass monitoredBarrier",
    "Timed out",
    "monitored",
)
PEER_GONE = Signature(
    r"(?i:Connection (?:was likely )?(?:closed|reset)|Read error|Broken pipe|Socket (?:unexpectedly )?closed"
    r"|remote process exited|ncclRemoteError|Failed to recv|communicator was aborted)",
    *("by peer", "process exited"),
)
FROM_TRANSPORT = Signature(r"(?i:^Dist\w*Error|gloo|nccl|c10d|(?:TCP|File)Store|monitoredBarrier)")
NEVER_JOINED = Signature(
    r"Timed out after \d+ seconds waiting for clients\. \d+/\d+ clients joined|RendezvousTimeoutError"
    r"|client socket has timed out after \w+ while trying to connect|Timed out initializing process group",
    *("clients joined", "RendezvousTimeout", "client socket", "Timed out"),
)
ROOT_CAUSE = Signature(
    r"Root Cause \(first observed failure\):.{0,300}?rank ?: (?P<rank>\d{1,7})"
    r".{0,40}?exitcode ?: (?P<status>-?\d{1,3})"
    r"|failed \(exitcode: (?P<code>-?\d{1,3})\) local_rank: (?P<local>\d{1,7})",
    *("Root Cause", "(exitcode: "),
)
OTHER_RANKS_STOPPED = Signature(r"Sending process \d+ closing signal|Connection (?:closed|reset) by peer")
WORKER_DIED = Signature(
    r"DataLoader worker \(pid(?:\(s\))? [\d, ]+\) (?:is killed by signal: (?!Bus)[A-Z]|exited unexpectedly)"
    r"|Unexpected (?P<signal>segmentation fault) encountered in worker"
    r"|(?P<pool>A (?:child )?process (?:in the process pool was )?terminated abruptly"
    r"|process \d+ terminated with (?:signal|exit code))",
    *("worker (pid", "terminated"),
)
NO_MAIN_GUARD = Signature(
    r"An attempt has been made to start a new process before the current process has finished",
    "bootstrapping",
)
NOT_IN_MAIN = Signature(
    r"Can't get attribute '(\w+)' on <module '__(?:mp_)?main__'"
    r"|module '__(?:mp_)?main__' has no attribute '(\w+)'",
    *("get attribute", "main__' has no"),
)
CANNOT_PICKLE = Signature(
    r"(?:[Cc]an't|cannot) (?:pickle|get local object) (?:local object )?(?:<function \S+|'[^']+'|\S+)"
    r"|\b\w{1,40} objects cannot be pickled",
    *("pickle", "local object"),
)
HIDDEN_ATTRIBUTE = Signature(
    r"'((?:Distributed)?DataParallel)' object has no attribute '(\w+)'", "Parallel' object"
)
WRAPPED_KEYS = Signature(
    r'(Missing|Unexpected) key\(s\) in state_dict: "module\.([^"]+)"', "key(s) in state_dict"
)
NO_KERNEL = Signature(
    r"(?i:no kernel image is available for execution"
    r"|(?:cudaError|CUDA_ERROR_)NO_?(?:KernelImage|BINARY_FOR))",
    "no kernel image",
)
NEW_PTX = Signature(
    r"provided PTX was compiled with an unsupported toolchain|CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    "unsupported toolchain",
)
OLD_DRIVER = Signature(
    r"NVIDIA driver (?:on your system is )?too old \(found (?:version )?(\d{4,5})\)"
    r"|CUDA driver version is insufficient for CUDA runtime version",
    *("too old", "version is insufficient"),
)
NO_CUDA = Signature(r"(?<=AssertionError: )Torch not compiled with CUDA enabled", "not compiled with CUDA")
ONLY_PTX = Signature(
    r"Found GPU\d+ (.{1,60}?) which requires CUDA_VERSION >= (\d{1,5}) (?:for optimal performance"
    r"|to work properly).{0,80}? compiled with CUDA_VERSION (\d{1,5})\b",
    "CUDA_VERSION >=",
)
GPU_DROPPED = Signature(r"Found GPU\d.{0,120}? PyTorch no longer supports this GPU because it is too old")
DRIVER_NOT_RELOADED = Signature(
    r"Failed to initialize NVML: Driver/library version mismatch", "version mismatch"
)
NO_WIDGETS = Signature(
    r"Failed to display Jupyter Widget of type|Error displaying widget(?:: model not found)?"
    r"|Widget Javascript not detected"
    r"|(?P<missing>(?:I|Int|Float)Progress not found\. Please update jupyter|No module named '?ipywidgets)",
    "idget",
)
WRONG_PYTHON = Signature(
    r"SyntaxError: (?:invalid syntax|Non-ASCII character)"
    r"|No module named ('?)(torch|torchvision|fastai|pathlib)\b(?!\.)",
    *("No module named", "SyntaxError"),
)


# An allocator raises one of these, and a pool or a loader passes its message on in one.
FROM_AN_ALLOCATOR = Signature(
    r"(?i)^$|memory|runtime|accelerator|cuda|^OSError|^Exception|Process|Remote|^error$"
)


def is_about_memory(error: str) -> bool:
    """Return whether a smaller batch could have avoided the error."""
    return any(signature.search(error) for signature in (RAM_REFUSED, GPU_REFUSED, SHARED_MEMORY_FULL))
