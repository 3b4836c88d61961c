"""Knows what NVIDIA's drivers and PyTorch's published builds support, and which build to install."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...evidence.gpu import Build, Driver, Kernels, Setup
from ..phrases import quoted
from .targets import Outcome, dotted, outcome

Version = tuple[int, ...]

# The driver branch that came with each CUDA. Only branches are compared: 384.66 runs CUDA 9.0,
# although the published minimum is 384.81.
_BRANCHES = {
    (7, 5): 352, (8, 0): 367, (9, 0): 384, (9, 1): 387, (9, 2): 396, (10, 0): 410, (10, 1): 418,
    (10, 2): 440, (11, 0): 450, (11, 1): 455, (11, 2): 460, (11, 3): 465, (11, 4): 470, (11, 5): 495,
    (11, 6): 510, (11, 7): 515, (11, 8): 520, (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545,
    (12, 4): 550, (12, 5): 555, (12, 6): 560, (12, 7): 565, (12, 8): 570, (12, 9): 575, (13, 0): 580,
}  # fmt: skip
_FIRST_CUDA = {6: (8, 0), 7: (9, 0), 8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (12, 8), 12: (12, 8)}
_PTX_OUT_OF_STEP = {63: (10, 0), 64: (10, 1), 65: (10, 2), 86: (12, 7), 87: (12, 8), 88: (12, 9)}
# The first match wins. nvidia-smi cuts long names short, so patterns ask for as little as decides.
_MODELS = (
    (121, r"GB10\b"),
    (120, r"RTX PRO \d|RTX ?50[5-9]"),
    (103, r"G?B300\b"),
    (100, r"G?B[12]00\b"),
    (90, r"G?H(100|200|800|20)\b"),
    (89, r"RTX \d{3,4} (SFF )?Ad|RTX ?40[5-9]|L(4|20|40S?)\b"),
    (87, r"Orin\b"),
    (86, r"RTX ?A\d{3}|A[2-6]000\b|RTX ?30[5-9]|RTX ?2050|A(2|10G?|16|40)\b|MX570"),
    (80, r"A(100|800|30)\b"),
    (75, r"Quadro RTX|TITAN RTX|RTX ?20[6-8]|GTX ?16[3-6]|T(4G?|[4-6]00|1[02]00|2000)\b|MX[45]50"),
    (72, r"Xavier\b"),
    (70, r"G?V100|TITAN V\b"),
    (
        61,
        r"GTX ?10[5-8]|10[78]0 ?Ti\b|GT ?1030|TITAN X(p| \(?Pascal)|P40?\b|Quadro P\d|MX(150|2[35]0|3[35]0)",
    ),
    (60, r"G?P100\b"),
    (53, r"Tegra X1"),
    (50, r"GTX ?(9[56]0M|750\b|850M)|9[34]0MX?\b|MX1[13]0|Tesla M10\b|Quadro K(620|1200|2200)\b"),
    (52, r"GTX ?9[5-8][05]|GTX TITAN X\b|Tesla M[46]0?\b|Quadro M[2456]000\b"),
    (37, r"K80\b"),
    (35, r"Tesla K[24]0|GTX ?780( ?Ti)?\b|GTX TITAN( Black| Z|$)|GT ?710\b"),
    (30, r"GTX ?(6[5-9]0|7[67]0)\b|GRID K520|GT ?[67]50M"),
)


class _Wheel(NamedTuple):
    cuda: Version
    first: Version  # of the torch releases known to be published for it
    last: Version
    x86_64: tuple[int, ...]
    aarch64: tuple[int, ...] = ()

    @property
    def tag(self) -> str:
        return f"cu{self.cuda[0]}{self.cuda[1]}"


_WHEELS = (
    _Wheel((12, 6), (2, 6), (2, 14), (50, 60, 70, 75, 80, 86, 90), (80, 90)),
    _Wheel((12, 8), (2, 7), (2, 11), (75, 80, 86, 90, 100, 120), (90, 100, 120)),
    _Wheel((13, 0), (2, 9), (2, 14), (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),
    _Wheel((13, 2), (2, 12), (2, 14), (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),
    _Wheel((13, 4), (2, 14), (2, 14), (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),
    _Wheel((11, 8), (2, 0), (2, 7), (37, 50, 60, 70, 75, 80, 86, 90)),
)


def numbers(version: str | None) -> Version:
    """Return (12, 4) for "12.4.1", (13, 0) for "13", and () for anything else."""
    found = re.match(r"(\d{1,4})(?:\.(\d{1,4}))?", version or "")
    return (int(found[1]), int(found[2] or 0)) if found else ()


def named(version: Version) -> str:
    return ".".join(map(str, version))


def driver_cuda(driver: Driver) -> Version:
    branch = numbers(driver.version)[:1]
    by_branch = max((cuda for cuda, first in _BRANCHES.items() if (first,) <= branch), default=())
    return numbers(driver.cuda) or by_branch


def needed_to_start(cuda: Version) -> Version:
    """From CUDA 11 on, any driver of the same major version runs finished code."""
    return (cuda[0], 0) if cuda >= (11,) else cuda


def driver_for(cuda: Version) -> str:
    return f"{_BRANCHES[cuda]} or newer" if cuda in _BRANCHES else f"one for CUDA {named(cuda)}"


def cuda_of_ptx(version: int) -> Version:
    return _PTX_OUT_OF_STEP.get(version, (version // 10 + 4, version % 10) if version >= 70 else ())


def is_published(build: Build) -> bool:
    """Source and container builds, such as 2.3.0a0+6ddf5cf, are made for other GPUs than releases are."""
    return bool(re.fullmatch(r"\d+\.\d+(\.\d+)?(\.post\d+|\.dev\d+)?(\+cu\d+)?", build.version))


def outcome_by_version(build: Build, gpu: int) -> tuple[Outcome, str] | None:
    """Return what must go wrong with a build whose targets are not known and why, or None if nothing must."""
    torch, cuda = numbers(build.version), numbers(build.cuda)
    oldest = 75 if cuda >= (13,) else 50 if cuda >= (12,) else 35 if cuda >= (11,) else 0
    if gpu < oldest:
        return "fails", f"CUDA {named(cuda)} cannot compile for anything below {dotted(oldest)}"
    if build.cuda == "" or not is_published(build):
        return None
    if cuda >= (12, 8) and not build.from_conda:
        oldest = 70 if (2, 8) <= torch < (2, 11) and cuda < (13,) else 75
    elif torch >= (1, 4):
        oldest = 37
    if gpu < oldest:
        return "fails", f"the published build has no code for anything below {dotted(oldest)}"
    # Where the text does not give the CUDA version, the release's date still bounds it.
    newest = cuda or (
        (10, 2) if torch < (1, 7) else (11, 7) if torch < (2, 0) else (12, 6) if torch < (2, 7) else ()
    )
    first = _FIRST_CUDA.get(gpu // 10)
    if newest and first and newest < first:
        has_ptx = torch < (1, 6) or (build.from_conda and torch < (2, 0))
        return (
            "jit" if has_ptx else "fails",
            f"this build predates CUDA {named(first)}, the first for that GPU",
        )
    return None


def _serves(wheel: _Wheel, gpus: list[int], processor: str) -> bool:
    built = wheel.aarch64 if processor == "aarch64" else wheel.x86_64
    kernels = Kernels(tuple(f"sm_{number}" for number in built))
    return bool(built) and all(outcome(kernels, gpu) == "runs" for gpu in gpus)


def _keeps_version(build: Build, wheel: _Wheel) -> bool:
    versions = (build.version, *build.companions.values())
    is_release = all(re.fullmatch(r"\d+\.\d+\.\d+(\+(cu\d+|cpu))?", each) for each in versions)
    return is_release and wheel.first <= numbers(build.version) <= wheel.last


def _command(setup: Setup, wheel: _Wheel) -> str:
    build = setup.build
    versions = {"torch": build.version, **build.companions}
    if _keeps_version(build, wheel):
        # Without the suffix pip would take the installed build as good enough.
        packages = [f"{name}=={each.partition('+')[0]}+{wheel.tag}" for name, each in versions.items()]
    else:
        packages = ["--force-reinstall", *versions]
    index = f"https://download.pytorch.org/whl/{wheel.tag}"
    return f"{quoted(setup.python)} -m pip install {' '.join(packages)} --index-url {index}"


def install_advice(setup: Setup) -> str | None:
    """Advise the published build that suits the GPUs and the driver, or return None if there is none."""
    known = sorted({gpu.capability for gpu in setup.gpus if gpu.capability})
    choices = (known, known[-1:])  # One old card for the display must not rule out every build.
    suits = ([wheel for wheel in _WHEELS if _serves(wheel, gpus, setup.processor)] for gpus in choices)
    wheels = next(filter(None, suits), None)
    if wheels is None:
        return (
            "No published build of torch that unstall knows has code for this GPU. Build torch from source."
        )
    driver, torch = driver_cuda(setup.driver), numbers(setup.build.version)
    usable = [wheel for wheel in wheels if not driver or needed_to_start(wheel.cuda) <= driver]
    if not usable:
        return None
    wheel = min(
        usable,
        key=lambda w: (
            w.cuda < (12,),
            not w.first <= torch <= w.last,
            bool(driver) and w.cuda[0] != driver[0],
        ),
    )
    needs = "" if driver else f", which needs driver {driver_for(needed_to_start(wheel.cuda))}"
    if torch and not _keeps_version(setup.build, wheel):
        needs += f". This also changes torch's version, from {named(torch)} to the newest that has this build"
    return f"Install the build for CUDA {named(wheel.cuda)}{needs}:\n{_command(setup, wheel)}"


def capability_of(name: str) -> int:
    """Return 86 for "NVIDIA GeForce RTX 3090", and 0 for a name that does not decide it."""
    return next((number for number, model in _MODELS if re.search(rf"\b(?:{model})", name, re.I)), 0)
