"""There is a GPU, and the job computes without it."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from ...evidence.gpu import CudaStarted, GpuMemory, GpuTenants, Setup
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ...units import duration
from ..certainty import proven_if_excluded
from ..model import timeline
from ..pasted import env_dumps
from ..pasted.cleaning import Text
from ..phrases import locations
from ..registry import on_check, on_cost, on_text
from ..severity import severity_of_time
from . import fit
from .compatibility import mismatches_in
from .fit import setup_of, visible

TRIAL_ALLOCATIONS = 2  # Many scripts put a tensor or two on the GPU only to see that it works.
ALLOCATIONS_A_STEP = 1 / 2  # A loop that computes there makes at least one tensor in most steps.
SMALLEST_MODEL_BYTES = 10e6  # A GPU that holds more may be running a model, though nothing is allocated.


@on_cost
def gpu_unused(evidence: Evidence) -> Finding | None:
    pid = next(iter(evidence.trainers), 0)
    loop, setup = evidence.progress(pid), setup_of(evidence, pid)
    if not setup.gpus or setup.build.cuda is None or setup.build.rocm or not (loop.steps or loop.passes):
        return None
    readings = evidence.of(GpuMemory)
    is_unmeasured = bool(evidence.of(CudaStarted)) and not readings
    is_tenant = any(t.pid in evidence.latest for seen in evidence.of(GpuTenants) for t in seen.tenants)
    if (
        is_unmeasured
        or (is_tenant and not readings)
        or any(r.allocations > TRIAL_ALLOCATIONS + ALLOCATIONS_A_STEP * loop.steps for r in readings)
    ):
        return None
    if any(reading.peak_bytes > SMALLEST_MODEL_BYTES for reading in readings):
        return None  # Replaying a CUDA graph allocates nothing.
    split = timeline.summary(evidence).seconds
    seconds = split.computing if split else 0
    severity = severity_of_time(seconds, evidence.now) or "note"
    spent = f"The job computed on the CPU for {duration(seconds)}."
    if setup.build.cuda == "":
        finding = fit.cpu_build(setup)
    elif fit.is_driver_too_old(setup):
        finding = fit.driver_too_old(setup, fit.certainty_of_driver(setup))
    else:
        finding = Finding(
            "gpu-unused",
            "problem",
            "likely",
            "The model never reached the GPU",
            evidence=(
                f"{fit.torch_name(setup)} has CUDA and there is a GPU ({setup.gpus[0].name}), but the loop"
                " puts no tensors there.",
            ),
            fixes=(
                'Move the model and each batch:\nmodel.to("cuda"); batch = batch.to("cuda")',
                "If the CPU is what you meant, say so:\nexport CUDA_VISIBLE_DEVICES=",
            ),
        )
    loader = evidence.loader(pid, loop.loader)
    return replace(
        finding,
        severity=severity,
        locations=locations(loader.loop if loader else ()),
        evidence=(*finding.evidence, spent),
        cost_seconds=round(seconds, 2),
    )


def _unreachable(setup: Setup) -> Iterator[Finding]:
    if setup.gpus and setup.build.cuda and setup.cuda_starts is False and not fit.is_driver_too_old(setup):
        yield Finding(
            "gpu-unused",
            "problem",
            "likely",
            "torch cannot reach the GPU",
            evidence=(
                f"{fit.torch_name(setup)} has CUDA and there is a GPU ({setup.gpus[0].name}), yet CUDA is"
                " not available. The text does not say why.",
            ),
            fixes=(
                "Check that CUDA_VISIBLE_DEVICES is unset, then have torch give its reason:\n"
                'python -c "import torch; torch.cuda.init()"',
            ),
        )


@on_check
def _on_this_machine(found: Installation) -> Iterator[Finding]:
    gpus, settings = visible(found.nvidia.gpus, found.environment), found.environment
    if found.has_nvidia_card:
        yield Finding(
            "gpu-unused",
            "problem" if found.build and found.build.cuda else "note",
            "likely",
            "There is an NVIDIA GPU, but nothing can use it",
            evidence=(f"Jobs will run on the CPU or fail, because {found.no_driver}.",),
            fixes=(
                "Have an administrator install or reload the driver. In a container, ask for the GPU:\n"
                "docker run --gpus all ...",
            ),
        )
    elif found.nvidia.gpus and not gpus:
        setting = settings["CUDA_VISIBLE_DEVICES"]
        yield Finding(
            "gpu-unused",
            "note" if setting in ("", "-1") else "problem",
            proven_if_excluded(
                uuid_not_read=not setting.startswith("GPU-") or all(gpu.uuid for gpu in found.nvidia.gpus)
            ),
            "CUDA_VISIBLE_DEVICES hides every GPU",
            variables=("CUDA_VISIBLE_DEVICES",),
            evidence=(
                f"It is set to '{setting}', and the GPUs here are numbered 0 to"
                f" {len(found.nvidia.gpus) - 1}.",
            ),
            fixes=("Unless you meant that:\nunset CUDA_VISIBLE_DEVICES",),
        )


@on_text
def _in_text(text: Text) -> Iterator[Finding]:
    if signatures.DRIVER_NOT_RELOADED.search(text.flat):
        yield Finding(
            "gpu-unused",
            "problem",
            "likely",
            "The GPU cannot be used until its driver is reloaded",
            evidence=(
                "The driver's libraries and the part of it that the kernel runs differ, as after an update.",
            ),
            fixes=("Restart the machine.",),
        )
    for part, setup in env_dumps.setups(text):
        if not (mismatches_in(part, setup) or signatures.GPU_REFUSED.search(part.flat)):
            yield from _unreachable(setup)
