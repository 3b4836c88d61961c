"""Verdicts on limits and hardware that a test cannot arrange for itself."""

import pytest
from msgspec.structs import replace

from unstall.evidence.gpu import Build, Gpu, GpusFound, Kernels, Library, Setup
from unstall.evidence.installation import Installation, Limits, Python
from unstall.evidence.run import Machine
from unstall.rules import check
from unstall.rules.gpu import fit, targets
from unstall.rules.gpu.fit import visible

PYTHON = Python("/env/bin/python", "3.12.1", "/env", torch_folder="/env/torch")
MACHINE = Machine(cores=tuple(range(32)), memory_bytes=64 << 30, shm_bytes=32 << 30)
LIMITS = Limits(MACHINE, 32, 64 << 30, 32 << 30, 1024, 4096)
SOUND = Installation(
    "Linux", PYTHON, False, PYTHON, (), (), None, (), GpusFound(0), "", False, LIMITS, (), (), {}, ()
)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"limits": replace(LIMITS, shm_free_bytes=64 << 20)}, [("shm-exhausted", "problem")]),
        (
            {"limits": replace(LIMITS, machine=replace(MACHINE, cpu_quota_cores=2))},
            [("thread-oversubscription", "note")],
        ),
        (
            {"limits": replace(LIMITS, machine=replace(MACHINE, memory_bytes=1 << 30))},
            [("out-of-memory", "note")],
        ),
        ({"on_path": Python("/usr/bin/python", "2.7.18")}, [("wrong-python", "problem")]),
        ({"has_nvidia_card": True}, [("gpu-unused", "note")]),
        ({"has_nvidia_card": True, "build": Build("2.9.1", "12.8")}, [("gpu-unused", "problem")]),
    ],
)
def test_limits(change, expected):
    assert [(f.kind, f.severity) for f in check.report(replace(SOUND, **change)).findings] == expected


@pytest.mark.parametrize(
    ("target", "gpu", "outcome"),
    [
        ("sm_86", 89, "runs"),
        ("sm_86", 80, "fails"),
        ("sm_86", 87, "fails"),
        ("sm_90", 120, "fails"),
        ("compute_90", 120, "jit"),
        ("compute_90", 86, "fails"),
        ("compute_90a", 100, "fails"),
        ("compute_100a", 103, "fails"),
        ("compute_100f", 103, "jit"),
        ("compute_100f", 120, "fails"),
    ],
)
def test_which_code_a_gpu_can_run(target, gpu, outcome):
    assert targets.outcome(Kernels((target,)), gpu) == outcome


def test_the_libraries_of_the_cu130_wheel_suit_a_t4_though_one_has_no_code_for_it():
    usual = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
    main = Library("/lib/libtorch_cuda.so", "torch", (Kernels(usual, 474), Kernels((*usual, "sm_89"))))
    linalg = Library("/lib/libtorch_cuda_linalg.so", "torch", (Kernels(usual[1:], 65),))
    assert not fit.mismatches(Setup((Gpu("T4", 75),), libraries=(main, linalg)))
    assert targets.usual_targets(main) == usual


def test_a_part_of_torch_with_only_ptx_is_found():
    """As in https://github.com/pytorch/pytorch/issues/18359, where NCCL was built for sm_30 alone."""
    kernels = (Kernels(("sm_61",), 200), Kernels(("sm_30", "compute_30"), 6, 63))
    [found] = fit.mismatches(
        Setup((Gpu("1080 Ti", 61),), libraries=(Library("/libtorch.so", "torch", kernels),))
    )
    assert found.kind == "cuda-jit" and "6 of the 206 parts" in found.evidence[0]


def test_a_package_with_a_library_for_each_cuda_needs_only_one_that_fits():
    old, new = (
        Library(f"/q/libq_cuda{n}.so", "q", (Kernels((t,)),)) for n, t in ((118, "sm_90"), (128, "sm_120"))
    )
    assert not fit.mismatches(Setup((Gpu("5090", 120),), libraries=(old, new)))


@pytest.mark.parametrize(("setting", "left"), [("1", [1]), ("1,7,0", [1]), ("-1", []), ("GPU-a", [0])])
def test_visible_devices(setting, left):
    gpus = (Gpu("A100", 80, 0, "GPU-aa"), Gpu("A100", 80, 1, "GPU-bb"))
    assert [gpu.index for gpu in visible(gpus, {"CUDA_VISIBLE_DEVICES": setting})] == left
