"""Errors that CUDA reports late, or in words that do not give their cause."""

from __future__ import annotations

from ....probe.signatures import Signature
from .row import KnownError

_BLOCKING = (
    "CUDA reports errors late. To get the line that is at fault, run once with:\n"
    "export CUDA_LAUNCH_BLOCKING=1"
)
TABLE = (
    KnownError(
        Signature(r"device-side assert triggered", "device-side assert"),
        "A check failed inside a GPU kernel",
        "That is nearly always an index out of range: a label, a token or a position. The line shown only"
        " noticed it.",
        (_BLOCKING, "Run the same batch on the CPU, whose error gives the value."),
        ("CUDA_LAUNCH_BLOCKING",),
        has_other_causes=True,
    ),
    KnownError(
        Signature(
            r"CUDA error: (?:an illegal memory access was encountered|misaligned address)", "CUDA error: "
        ),
        "A GPU kernel touched memory that is not its own",
        "The line shown only noticed it. Extensions, and tensors on different GPUs, are the usual causes.",
        (_BLOCKING,),
        ("CUDA_LAUNCH_BLOCKING",),
        has_other_causes=True,
    ),
    KnownError(
        Signature(r"CUBLAS_STATUS_(?:NOT_INITIALIZED|EXECUTION_FAILED)", "CUBLAS_STATUS_"),
        "A matrix product failed after an earlier fault on the GPU",
        "The usual ones are an index outside an embedding table, and a GPU with no memory left for cuBLAS.",
        (_BLOCKING, "Run the same batch on the CPU, whose error gives the cause."),
        ("CUDA_LAUNCH_BLOCKING",),
        has_other_causes=True,
    ),
    KnownError(
        Signature(
            r"not permitted when stream is capturing|previous error during capture|during CUDA graph capture",
            *("is capturing", "during capture", "graph capture"),
        ),
        "Code in a CUDA graph's capture needs the host",
        "A capture only records kernels, so nothing in it may wait for one or copy from ordinary memory.",
        (
            "Move .item(), prints, tests of a tensor's value and new CPU tensors out of the capture, and warm"
            " the step up before it. An optimizer in it needs:\ncapturable=True",
        ),
    ),
)
