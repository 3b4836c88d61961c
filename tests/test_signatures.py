"""`run`, `explain` and `tune` read one table of error messages, so they agree."""

import pytest

from unstall import rules
from unstall.evidence.events import Error, Raised
from unstall.evidence.run import End, Evidence, Machine, Start
from unstall.probe import signatures
from unstall.rules import explain

OUT_OF_MEMORY = [
    "RuntimeError: std::bad_alloc",
    "MemoryError: std::bad_alloc",
    "MemoryError: ",
    "_ArrayMemoryError: Unable to allocate 7.28 TiB for an array with shape (10, 10) and data type float64",
    "OSError: [Errno 12] Cannot allocate memory",
    "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
    "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.",
    "OutOfMemoryError: CUDA out of memory.",
]
SOMETHING_ELSE = [
    "ValueError: Unable to allocate a port for the logger",
    "ValueError: the replay buffer is out of memory slots",
    "KeyError: 'MemoryError'",
    "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
    "RuntimeError: CUDA error: an illegal memory access was encountered",
    "OSError: [Errno 28] No space left on device: 'model.pt'",
]


@pytest.mark.parametrize("printed", [*OUT_OF_MEMORY, *SOMETHING_ELSE])
def test_every_command_agrees_on_what_is_out_of_memory(printed):
    raised = Raised(1, 7, "main", (Error(*printed.split(": ", 1)),))
    run = Evidence(Start(0, ("python",), "/job", 0, 7, Machine()), [raised, End(2, 1)])
    log = f'Traceback (most recent call last):\n  File "train.py", line 3, in train\n    main()\n{printed}\n'

    verdicts = [
        "out-of-memory" in [finding.kind for finding in report.findings]
        for report in (rules.report(run), explain.report(log))
    ]

    assert [*verdicts, signatures.is_about_memory(printed)] == [printed in OUT_OF_MEMORY] * 3
    assert printed in SOMETHING_ELSE or any(clue in printed for clue in signatures.CLUES)


def test_a_message_that_another_error_only_quotes_proves_nothing():
    quoted = Error("ConnectionError", "the server replied: CUDA out of memory. Tried to allocate 2.00 GiB.")
    run = Evidence(
        Start(0, ("python",), "/job", 0, 7, Machine()), [Raised(1, 7, "main", (quoted,)), End(2, 1)]
    )

    assert [finding.certainty for finding in rules.report(run).findings] == ["likely"]
