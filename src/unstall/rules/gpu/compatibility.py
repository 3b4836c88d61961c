"""Finds `gpu-unsupported` and `driver-too-old`, where a GPU, its driver and the code do not suit."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ...evidence.events import Error
from ...evidence.gpu import Setup, TorchBuilt
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Certainty, Finding, Kind
from ...probe import signatures
from ..certainty import proven_if_excluded
from ..model.what_failed import fatal
from ..pasted import env_dumps, tracebacks
from ..pasted.cleaning import Text
from ..phrases import blame, locations
from ..registry import on_check, on_failure, on_text, proven_if_raised
from . import fit, releases, targets
from .fit import machine_setup, setup_of


def _first(findings: list[Finding], *kinds: Kind) -> Finding | None:
    return next((finding for finding in findings if finding.kind in kinds), None)


def _no_kernel(setup: Setup, certainty: Certainty) -> Finding:
    if known := _first(fit.mismatches(setup), "gpu-unsupported"):
        return replace(known, certainty=certainty)
    gpu = max(setup.gpus, key=lambda each: each.capability, default=None)
    own = [library for library in setup.libraries if targets.is_torch(library)]
    story = (
        f"CUDA found no code for {f'the {fit.gpu_name(gpu)}' if gpu else 'this GPU'} in a library that"
        " the job called."
    )
    fixes: tuple[str, ...] = (fit.rebuild(setup, "", gpu),)
    if gpu is None or not gpu.capability:
        fixes = ("Run `unstall check` on that machine: it names the library and the build to install.",)
    elif own and all(fit.fit_of(setup, library, gpu).outcome == "runs" for library in own):
        story += " torch itself has code for it, so look to an extension."
    elif _first(fit.mismatches(setup), "cuda-jit"):
        fixes = (fit.better_torch(setup),)
    else:
        story += " That is an extension or torch itself: `unstall check` on that machine says which."
        fixes += (fit.better_torch(setup),)
    summary = "A library has no code for this GPU"
    return Finding("gpu-unsupported", "problem", certainty, summary, evidence=(story,), fixes=fixes)


def _new_ptx(setup: Setup, certainty: Certainty) -> Finding:
    gpu = max(setup.gpus, key=lambda each: each.capability, default=None)
    story = "A library has only PTX for this GPU, from a newer CUDA than the driver can compile."
    known = _first(fit.mismatches(replace(setup, cuda_starts=True)), "driver-too-old")
    return known or fit.ptx_too_new(setup, "problem", certainty, story, fit.rebuild(setup, "", gpu))


def _old_driver(setup: Setup, error: Error, found: str | None) -> Finding:
    if found:
        cuda = f"{int(found) // 1000}.{int(found) % 1000 // 10}"
        setup = replace(setup, driver=replace(setup.driver, cuda=cuda))
    if fit.is_driver_too_old(setup) or (found and not setup.build.cuda):
        return fit.driver_too_old(setup, proven_if_raised(error))
    story = "CUDA refused to start: the driver is older than a library that the job loaded."
    if not releases.driver_cuda(setup.driver):
        story += " It says the same where there is no driver, as in a container started without --gpus."
    finding = fit.driver_too_old(replace(setup, build=replace(setup.build, cuda=None)), "likely", story)
    return replace(finding, summary="The NVIDIA driver is too old for a library", fixes=finding.fixes[-1:])


def explain(error: Error, setup: Setup, forces_ptx: bool = False) -> Finding | None:
    """Explain one of CUDA's refusals. CUDA_FORCE_PTX_JIT=1 makes it refuse code that suits the GPU."""
    certainty = proven_if_excluded(finished_code_ignored=not forces_ptx)
    if signatures.NO_KERNEL.search(error.printed):
        finding = _no_kernel(setup, certainty)
    elif signatures.NEW_PTX.search(error.printed):
        finding = _new_ptx(setup, certainty)
    elif old := signatures.OLD_DRIVER.search(error.printed):
        finding = _old_driver(setup, error, old[1])
    elif signatures.NO_CUDA.search(error.printed):
        finding = fit.cpu_build(setup)
        if not setup.gpus:
            other = (
                "If the machine has no NVIDIA GPU, choose the device to suit:\n"
                'device = "cuda" if torch.cuda.is_available() else "cpu"'
            )
            finding = replace(finding, fixes=(*finding.fixes, other))
    else:
        return None
    return replace(finding, severity="problem", locations=locations(blame(error.stack)))


@on_failure
def cuda_failure(evidence: Evidence) -> Finding | None:
    for raised, error in fatal(evidence):
        setup, built = setup_of(evidence, raised.pid), evidence.last(TorchBuilt, raised.pid)
        finding = explain(error, setup, bool(built and built.environment.get("CUDA_FORCE_PTX_JIT") == "1"))
        if finding and (setup.gpus or finding.certainty == "proven"):  # The rest need a GPU to be true.
            return finding
    return None


def _warnings(text: Text, setup: Setup) -> Iterator[Finding]:
    if (slow := signatures.ONLY_PTX.search(text.flat)) and int(slow[2]) > int(slow[3]):
        story = f"torch was built with an older CUDA than the {slow[1]} needs, so it has only PTX for it."
        yield fit.mismatch("jit", "torch", "problem", "likely", story, fit.better_torch(setup))
    if signatures.GPU_DROPPED.search(text.flat):
        story = (
            "torch says that it no longer supports the"
            f" {fit.gpu_name(setup.gpus[0]) if setup.gpus else 'GPU'}."
        )
        yield fit.mismatch("fails", "torch", "problem", "likely", story, fit.better_torch(setup))


def mismatches_in(text: Text, setup: Setup) -> list[Finding]:
    """Return what a text about one machine shows. An error that happened outranks one that is foreseen."""
    sought = [signatures.NO_KERNEL, signatures.NEW_PTX, signatures.OLD_DRIVER]
    if setup.gpus or not re.search(r"macOS|/Users/\w+/(?!AppData)|/opt/homebrew", text.flat):
        sought.append(signatures.NO_CUDA)
    errors = [error for each in sought for error, _ in list(tracebacks.errors(text, each))[:1]]
    forces_ptx = "CUDA_FORCE_PTX_JIT=1" in text.flat
    happened = [finding for error in errors if (finding := explain(error, setup, forces_ptx))]
    if _first(happened, "gpu-unsupported") or signatures.GPU_REFUSED.search(text.flat):
        setup = replace(setup, cuda_starts=True)
    foreseen = [*fit.mismatches(setup), *_warnings(text, setup)]
    has_failed = _first(happened[:1], "gpu-unsupported", "driver-too-old")
    return [*happened, *(each for each in foreseen if not (has_failed and each.kind == "cuda-jit"))]


@on_text
def _in_text(text: Text) -> list[Finding]:
    return [finding for machine in env_dumps.setups(text) for finding in mismatches_in(*machine)]


@on_check
def _on_this_machine(found: Installation) -> list[Finding]:
    setup = machine_setup(found)
    return fit.mismatches(setup) if setup else []
