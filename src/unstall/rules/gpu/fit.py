"""Gathers a job's GPUs, their driver and the installed code, and judges whether they suit each other."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ...evidence.gpu import (
    Build,
    ContextMade,
    CudaStarted,
    Driver,
    Gpu,
    GpusFound,
    Kernels,
    Library,
    LibraryRead,
    Setup,
    TorchBuilt,
)
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Certainty, Finding, Severity
from ..certainty import proven_if_excluded
from ..phrases import quoted
from . import releases, targets
from .releases import Version, named, numbers
from .targets import Fit, Outcome, dotted

KEEP_COMPILED = (
    "Have the driver keep what it compiles, so that you wait only once:\nexport CUDA_CACHE_MAXSIZE=4294967296"
)
JETSONS_UNIFIED_FROM = (13, 2)  # From this CUDA on, Jetson parts run the code of their family's larger GPUs.
_UPDATE_DRIVER = "Have an administrator update the NVIDIA driver to {}."


def visible(gpus: tuple[Gpu, ...], environment: Mapping[str, str]) -> tuple[Gpu, ...]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES leaves, or all of them where it does not tell which."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None or setting.startswith("MIG-"):
        return gpus
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        number = re.match(r"\d{1,4}", entry)
        if number:
            matches = [gpu for gpu in gpus if gpu.index == int(number[0])]
        else:
            matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if not matches:  # CUDA ignores everything from the first bad entry on.
            break
        is_mixed = len({gpu.name for gpu in gpus}) > 1
        if number and is_mixed and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            return gpus  # CUDA numbers them fastest first, and the driver does not say which that is.
        chosen.append(matches[0])
    return tuple(chosen)


def setup_of(evidence: Evidence, pid: int) -> Setup:
    found = next(iter(evidence.of(GpusFound)), GpusFound(0))
    built, started = evidence.last(TorchBuilt, pid), evidence.last(CudaStarted, pid)
    environment = built.environment if built else {}
    libraries = tuple(read.library for read in evidence.of(LibraryRead))
    if started and started.targets and not any(map(targets.is_torch, libraries)):
        libraries += (Library("torch", "torch", (Kernels(started.targets),)),)
    gpus = started.gpus if started else visible(found.gpus, environment)
    used = {made.device for made in evidence.of(ContextMade) if made.pid == pid}
    return Setup(
        tuple(gpu for gpu in gpus if gpu.index in used) or gpus,
        found.driver,
        built.build if built else Build(),
        libraries,
        cuda_starts=True if started else None,
        python=built.python if built else "python",
        processor=found.processor,
    )


def machine_setup(found: Installation) -> Setup | None:
    """Return what a job that is started here would have, if it would have both torch and a GPU."""
    nvidia, gpus = found.nvidia, visible(found.nvidia.gpus, found.environment)
    if not gpus or found.build is None:
        return None
    return Setup(gpus, nvidia.driver, found.build, found.libraries, None, found.python.path, nvidia.processor)


def torch_name(setup: Setup) -> str:
    return f"torch {setup.build.version}".strip()


def gpu_name(gpu: Gpu) -> str:
    return f"{gpu.name} (compute capability {dotted(gpu.capability)})" if gpu.capability else gpu.name


def driver_story(driver: Driver) -> str:
    cuda = releases.driver_cuda(driver)
    subject = f"Driver {driver.version}" if driver.version else "The driver"
    return f"{subject} supports CUDA up to {named(cuda)}." if cuda else ""


def better_torch(setup: Setup) -> str:
    return releases.install_advice(setup) or (
        "No current build of torch runs on both this GPU and this driver. Have an administrator update"
        " the NVIDIA driver, then run `unstall check`."
    )


def rebuild(setup: Setup, package: str, gpu: Gpu | None) -> str:
    if gpu is None or not gpu.capability:
        return f"Rebuild {package or 'the extension'} on this machine, so that it gets code for this GPU."
    setting = f"TORCH_CUDA_ARCH_LIST={dotted(gpu.capability)}"
    if not package:
        return f"Rebuild the extension for this GPU, after setting:\nexport {setting}"
    return (
        f"Rebuild {package} for this GPU (give its folder, if you built it from one):\n{setting}"
        f" {quoted(setup.python)} -m pip install --force-reinstall --no-deps --no-cache-dir"
        f" --no-build-isolation --no-binary {quoted(package)} {quoted(package)}"
    )


def cure_for(setup: Setup, library: Library, gpu: Gpu) -> str:
    comes_with_torch = library.package in setup.build.companions or targets.is_vendors(library)
    if targets.is_torch(library) or comes_with_torch:
        return better_torch(setup)
    return rebuild(setup, library.package, gpu)


def library_story(setup: Setup, library: Library, gpu: Gpu, fit: Fit) -> str:
    name = torch_name(setup) if library.path == "torch" else library.path
    lacks = "no finished code, only PTX," if fit.outcome == "jit" else "no code"
    if fit.files < fit.total:
        return f"{fit.files:,} of the {fit.total:,} parts of {name} have {lacks} for the {gpu_name(gpu)}."
    return (
        f"{name} has {lacks} for the {gpu_name(gpu)}. It was built for"
        f" {' '.join(targets.usual_targets(library))}."
    )


def fit_of(setup: Setup, library: Library, gpu: Gpu) -> Fit:
    return targets.fit(library, gpu.capability, unified=numbers(setup.build.cuda) >= JETSONS_UNIFIED_FROM)


def certainty_of_driver(setup: Setup) -> Certainty:
    """A compatibility package lets an old driver run a newer CUDA, which only the driver can tell."""
    return proven_if_excluded(compatibility_package=setup.driver.cuda)


def driver_too_old(setup: Setup, certainty: Certainty, *seen: str) -> Finding:
    cuda = numbers(setup.build.cuda)
    needed = releases.driver_for(releases.needed_to_start(cuda)) if cuda else "a newer one"
    story = (
        f"{torch_name(setup)} is built for CUDA {named(cuda)}, which needs driver {needed}." if cuda else ""
    )
    advice = releases.install_advice(setup) if releases.driver_cuda(setup.driver) else None
    return Finding(
        "driver-too-old",
        "problem",
        certainty,
        "The NVIDIA driver is too old for this torch",
        evidence=tuple(filter(None, (*seen, f"{story} {driver_story(setup.driver)}".strip()))),
        fixes=tuple(filter(None, (advice, _UPDATE_DRIVER.format(needed)))),
    )


def ptx_too_new(
    setup: Setup, severity: Severity, certainty: Certainty, story: str, cure: str, cuda: Version = ()
) -> Finding:
    return Finding(
        "driver-too-old",
        severity,
        certainty,
        "The NVIDIA driver is too old to compile a library's PTX",
        evidence=(f"{story} {driver_story(setup.driver)}".strip(),),
        fixes=(cure, _UPDATE_DRIVER.format(releases.driver_for(cuda) if cuda else "a newer one")),
    )


def mismatch(
    result: Outcome, who: str, severity: Severity, certainty: Certainty, story: str, cure: str
) -> Finding:
    if result == "fails":
        summary = f"{who} has no code for this GPU"
        return Finding("gpu-unsupported", severity, certainty, summary, evidence=(story,), fixes=(cure,))
    return Finding(
        "cuda-jit",
        severity,
        certainty,
        f"The driver has to compile {who} for this GPU",
        variables=("CUDA_CACHE_MAXSIZE",),
        evidence=(
            story,
            "The driver compiles PTX on first use and prints nothing. A large library takes minutes.",
        ),
        fixes=(cure, KEEP_COMPILED),
    )


def _of_library(setup: Setup, library: Library, gpu: Gpu, matters: bool) -> Finding | None:
    fit, is_torch = fit_of(setup, library, gpu), targets.is_torch(library)
    if fit.outcome == "runs" or (is_torch and fit.outcome == "fails" and not fit.is_whole):
        return None  # torch leaves some kernels out for older GPUs on purpose.
    severity: Severity = "problem" if matters and (fit.is_whole or is_torch) else "note"
    story, cure = library_story(setup, library, gpu, fit), cure_for(setup, library, gpu)
    needed, driver = releases.cuda_of_ptx(fit.ptx_version), releases.driver_cuda(setup.driver)
    if fit.outcome == "jit" and driver and needed > driver:
        story += f" That PTX is from CUDA {named(needed)}."
        return ptx_too_new(setup, severity, certainty_of_driver(setup), story, cure, needed)
    who = "torch" if is_torch else library.package or library.path.rpartition("/")[2]
    return mismatch(
        fit.outcome, who, severity, proven_if_excluded(parts_never_called=fit.is_whole), story, cure
    )


def _of_torch(setup: Setup, gpu: Gpu, matters: bool) -> Finding | None:
    if libraries := [library for library in setup.libraries if targets.is_torch(library)]:
        return next(filter(None, (_of_library(setup, each, gpu, matters) for each in libraries)), None)
    if verdict := releases.outcome_by_version(setup.build, gpu.capability):
        story = f"{torch_name(setup)} has no finished code for the {gpu_name(gpu)}: {verdict[1]}."
        return mismatch(
            verdict[0], "torch", "problem" if matters else "note", "likely", story, better_torch(setup)
        )
    return None


def _of_extensions(setup: Setup, gpu: Gpu, matters: bool) -> Iterator[Finding]:
    packages: dict[str, list[Library]] = {}
    for library in setup.libraries:
        if not (targets.is_torch(library) or targets.is_vendors(library)):
            packages.setdefault(library.package or library.path, []).append(library)
    for libraries in packages.values():
        running = [each for each in libraries if fit_of(setup, each, gpu).outcome == "runs"]
        # A package may ship one library for each CUDA or GPU, and load the one that fits.
        covered = {re.sub(r"\d+", "", each.path) for each in running}
        for library in libraries:
            is_special = all(not target[-1].isdigit() for target in targets.usual_targets(library))
            if re.sub(r"\d+", "", library.path) in covered or (running and is_special):
                continue
            if finding := _of_library(setup, library, gpu, matters and not running):
                yield finding
                break


def cpu_build(setup: Setup) -> Finding:
    found = f"This machine has a GPU ({setup.gpus[0].name}), but " if setup.gpus else ""
    return Finding(
        "gpu-unused",
        "problem",
        proven_if_excluded(machine_without_gpu=setup.gpus),
        "This torch cannot use an NVIDIA GPU",
        evidence=(
            f"{found}{torch_name(setup)} was built {'for AMD GPUs' if setup.build.rocm else 'without CUDA'}.",
        ),
        fixes=(better_torch(setup),),
    )


def is_driver_too_old(setup: Setup) -> bool:
    """If CUDA was seen to start, that outranks any table, since a compatibility package may be installed."""
    cuda, driver = numbers(setup.build.cuda), releases.driver_cuda(setup.driver)
    return bool(cuda and driver) and not setup.cuda_starts and driver < releases.needed_to_start(cuda)


def mismatches(setup: Setup) -> list[Finding]:
    if setup.build.cuda == "":
        return [cpu_build(setup)] if setup.gpus and not setup.cuda_starts else []
    findings = []
    if is_driver_too_old(setup):
        findings.append(driver_too_old(setup, certainty_of_driver(setup)))
    models = {gpu.capability: gpu for gpu in setup.gpus if gpu.capability}
    for capability, gpu in sorted(models.items(), reverse=True):
        matters = capability == max(models)  # CUDA puts the fastest GPU first.
        of_torch = _of_torch(setup, gpu, matters)
        findings += [of_torch] if of_torch else []
        others = _of_extensions(setup, gpu, matters)
        findings += [found for found in others if not (of_torch and found.fixes[0] == of_torch.fixes[0])]
    return findings
