"""Errors of ranks, workers and the installation that they run in."""

from __future__ import annotations

from ....probe import signatures
from ....probe.signatures import Signature
from .row import KnownError

UNUSED_PARAMETERS = KnownError(
    signatures.UNUSED_PARAMETERS,
    "Some parameters take no part in the loss",
    "DDP waits for a gradient of every parameter, and in the step before some got none.",
    (
        "Remove or freeze them before the model is wrapped:\nlayer.requires_grad_(False)",
        "If only some steps leave them out, have DDP look for them, which costs a little time:\n"
        "DistributedDataParallel(model, find_unused_parameters=True)",
    ),
    has_other_causes=True,  # A forward pass with no backward pass gives the same message.
)
CUDA_BEFORE_FORK = KnownError(
    Signature(r"Cannot re-initialize CUDA in forked subprocess", "re-initialize CUDA"),
    "A forked child uses CUDA, which its parent had already started",
    "CUDA does not survive a fork, so a dataset, a collate function or a child process may not touch the"
    " GPU.",
    (
        "Keep the data on the CPU there, and move each batch in the loop:\nbatch = batch.to(device)",
        'If the children need the GPU, start them afresh:\nmultiprocessing.set_start_method("spawn")',
    ),
)
DAEMON_CHILDREN = KnownError(
    Signature(r"daemonic processes are not allowed to have children", "daemonic"),
    "Workers were started inside a process that may not have any",
    "The processes of a multiprocessing.Pool, and loader workers themselves, are daemons.",
    (
        "If they are a loader's, load without workers there:\nDataLoader(..., num_workers=0)",
        "Use a pool whose processes may have children:\nconcurrent.futures.ProcessPoolExecutor()",
    ),
)
TABLE = (
    UNUSED_PARAMETERS,
    CUDA_BEFORE_FORK,
    DAEMON_CHILDREN,
    KnownError(
        Signature(r"Expected to mark a variable ready only once", "ready only once"),
        "DDP got a parameter's gradient twice in one step",
        "Reentrant activation checkpointing does this to shared layers, as does using a parameter outside"
        " forward().",
        (
            "Use the newer checkpointing:\ntorch.utils.checkpoint.checkpoint(..., use_reentrant=False)",
            "If every step runs the same layers, say so:\nDistributedDataParallel(model, static_graph=True)",
        ),
        has_other_causes=True,
    ),
    KnownError(
        Signature(
            r"CUDA error: invalid device ordinal|Duplicate GPU detected", "device ordinal", "Duplicate GPU"
        ),
        "A process asked for a GPU that is not there for it",
        "Each rank needs a GPU of its own, and the visible ones are always numbered from 0.",
        (
            "Start no more ranks than there are GPUs, and have each choose its own:\n"
            'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        ),
        ("CUDA_VISIBLE_DEVICES",),
    ),
    KnownError(
        Signature(
            # Without an exception this is only a warning, which each torchrun but the first on a host prints.
            r"(?:(?<=Error: )The server socket has failed to (?:listen|bind)|Dist\w+Error).{0,300}?"
            r"(?:EADDRINUSE|[Aa]ddress already in use)|(?<=RuntimeError: )Address already in use",
            "ddress already in use",
        ),
        "The port where the ranks meet is taken",
        "Another job is using it, or the ranks of an earlier run are still alive.",
        (
            "On one machine, let torchrun choose a free port:\ntorchrun --standalone ...",
            "Choose another:\ntorchrun --master-port 29517 ...  # or: export MASTER_PORT=29517",
        ),
        ("MASTER_PORT",),
    ),
    KnownError(
        Signature(
            r"environment variable (?P<name>RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set",
            "but not set",
        ),
        "A distributed script was started without its launcher",
        "It needs {name}, which torchrun sets.",
        ("Start it with:\ntorchrun --standalone --nproc-per-node 2 train.py",),
    ),
    KnownError(
        Signature(r"(?<=SignalException: )Process \d+ got signal: 1\b", "got signal: 1"),
        "torchrun ended the job on a hangup signal",
        "That is usually sent as a terminal or an SSH session closes. torchrun handles it even under nohup.",
        ("Start it inside tmux or screen, or in a session of its own:\nsetsid torchrun ... > log.txt 2>&1",),
        has_other_causes=True,
    ),
    KnownError(
        Signature(r"AF_UNIX path too long", "AF_UNIX"),
        "TMPDIR is too long for the workers' sockets",
        "Workers hand tensors over through a socket in TMPDIR, whose whole path may have only 107"
        " characters.",
        ("Use a shorter folder, also where the script sets it:\nexport TMPDIR=/tmp",),
        ("TMPDIR",),
        raised_in=r"multiprocessing/",
    ),
    KnownError(
        Signature(
            r"operator torchvision::nms does not exist|Couldn't load custom C\+\+ ops"
            r"|\.so[\w.]*: undefined symbol: _ZN\d(?:c10|at|torch)",
            "torchvision::nms",
            "custom C++",
            "undefined symbol",
        ),
        "A library was built for another release of torch",
        "torchvision, torchaudio and compiled extensions each work with one build of torch only.",
        (
            "Install them together with torch, in one command and from one index. Rebuild an extension:\npip"
            " install --force-reinstall --no-deps --no-cache-dir --no-build-isolation PACKAGE",
        ),
    ),
    KnownError(
        Signature(
            r"can't start new thread|libgomp: Thread creation failed|pthread_create failed",
            "new thread",
            "Thread creation",
            "pthread_create",
        ),
        "The job may start no more threads",
        "The limit counts all of your threads on the machine, and each worker's libraries start one for"
        " every core.",
        (
            "Have them start fewer:\nexport OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1",
            "See the limit. A container may have one of its own:\nulimit -u",
        ),
        has_other_causes=True,
    ),
    KnownError(
        Signature(
            r"No backend type associated with device type cpu|Tensors must be CUDA and dense",
            *("No backend type", "CUDA and dense"),
        ),
        "A tensor on the CPU was passed to NCCL",
        "NCCL exchanges only GPU tensors. A count, a flag or a metric's state is usually the one left"
        " behind.",
        (
            "Move it to the rank's GPU before the collective:\ntensor = tensor.to(device)",
            'Or have gloo exchange those on the CPU:\ndist.init_process_group("cpu:gloo,cuda:nccl")',
        ),
    ),
    KnownError(
        Signature(r"Default process group has not been initialized", "Default process group"),
        "Distributed code ran in a process that has joined no ranks",
        "SyncBatchNorm and DistributedSampler ask for the ranks by themselves. So may code that runs in a"
        " spawned worker, or after destroy_process_group().",
        (
            "Start the job with torchrun, or use that code only where there are ranks:\nif"
            " dist.is_initialized():",
        ),
    ),
)
