"""What a text says of its machine: collect_env, show_install, nvidia-smi, warnings and package lists."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from ...evidence.gpu import Build, Driver, Gpu, Kernels, Library, Setup
from ..gpu.releases import capability_of
from .cleaning import Text

CLUES = (" capability ", "PyTorch version", "Driver Version", "=== Software")
_VERSION = r"(\d{1,2}\.\d{1,2}(?:\.\d+)?(?:[.+a-z][\w.+]*\w)?)"
_NAME = r"([A-Za-z][\w ().-]{1,60}?)"
# For each fact, the ways in which it is told, the most trustworthy first.
_TORCH = (
    rf"PyTorch version: {_VERSION}",
    rf"^torch ?: {_VERSION}",
    rf"^torch {_VERSION}, (?:CUDA|CPU only)",
    r"(?i)^(?:[-*] )?(?:py)?torch(?:[ .]_*version_*)?(?: \(e\.g\.,? 1\.0\))?(?: \(GPU\?\))? ?[:=]"
    rf" ?'?{_VERSION}",
    rf"Your installed torch=={_VERSION}",
    rf"^(?:\[(?:pip3?|conda)\] )?(?:py)?torch(?:==| ){_VERSION}(?: |$)",
    rf"\btorch-{_VERSION} (?:CUDA:\d|CPU)",
)
_CUDA = (
    r"CUDA used to build PyTorch: (\d+(?:\.\d+)?|None)",
    r"^torch cuda(?: ver)? ?: (\d+\.\d+|None)",
    r"^torch \S+, CUDA (\d+\.\d+)",
    r"torch\.version\.cuda ?[:=] ?'?(\d+\.\d+|None)",
    r"^(?:\[conda\] )?pytorch \S+ py\S*_cuda(\d+\.\d+)",
)
_DRIVER = (
    r"(?i)(?:driver version|nvidia driver) ?: (\d{3}\.\d+(?:\.\d+)?)",
    r"^Driver (\d{3}\.\d+(?:\.\d+)?), for",
)
_DRIVER_CUDA = (r"Driver Version: [\d.]+ CUDA Version: (\d+\.\d+)", r"^Driver \S+ for CUDA up to (\d+\.\d+)")
_STARTS = (
    r"(?:Is CUDA available: |cuda\.is_available\(\) ?[:=] ?|^torch cuda(?: is)? ?: (?:\S+ / (?:is )?)?)"
    r"(True|False|Yes|No\b|available|Not available)",
)
_ASKED = re.compile(
    r"(?m)^(?:>>>|In \[\d+\]:) (?:print\()?(torch\.[\w.]+(?:\(\d?\))?)\)?\n(?:Out\[\d+\]: )?(?!>>>)"
)
_RUN_TOGETHER = re.compile(
    r" (?=GPU \d+: |GPU models and|Nvidia driver version|cuDNN version|Is \w+ \w+:|\[pip3?\] |\[conda\] )"
)
_LISTED_GPUS = (
    r"GPU \d+: (?:(?:NVIDIA|Tesla|GeForce|Quadro) )?[^:,;]{2,60}?(?= \(UUID| GPU \d+:|[,;]|$)",
    r"GPU models? and configuration: (?!GPU \d|Could not|No CUDA).+",
    r"^- gpu\d+ ?: .+",
    r"get_device_name\(\d?\): .+",
    r"^\| \d+ [A-Za-z].{1,40}? (?:Off|On|WDDM|TCC) \|",
    r"(?i)^(?:[-*] )?(?:GPU(?: model| name| type)?|Product Name|Device name) ?: .+",
    r"^GPU (?:\d+ x )?(?:NVIDIA|Tesla|GeForce|Quadro) [^,]+",
    r"CUDA:\d \([^,]+(?=, \d+MiB\))",
)
_LABEL = re.compile(
    r"^(?:\| \d+ |GPU (?=NVIDIA|Tesla|GeForce|Quadro|\d+ x )|CUDA:\d \(|[^:]+: (?:\d+ ?MB \| )?)| (?:Off"
    r"|On|WDDM|TCC) \|$"
)
_WARNED_GPUS = (
    re.compile(r"with CUDA capability sm_(?P<major>\d{1,2})(?P<minor>\d) is not compatible"),
    re.compile(
        rf"Found GPU\d+ {_NAME} which is of (?:cuda"
        rf"|compute) capability (?:\(CC\) )?(?P<major>\d{{1,2}})\.(?P<minor>\d)"
    ),
)
_TARGETS = r"((?:'?(?:sm|compute)_\d{2,3}[af]?'?,? ?){1,40})"
_ARCH_LISTS = (
    rf"install supports CUDA capabilities {_TARGETS}",
    rf"arch[_ ]list(?:\(\))?\)? ?[:=]? ?\[?{_TARGETS}",
    rf"\[(?='sm_\d+', '){_TARGETS}\]",
    rf"torch \S+, CUDA [\d.]+, {_TARGETS}",
)


def _one(body: str, patterns: tuple[str, ...]) -> str:
    """Nothing, where the text contradicts itself."""
    for pattern in patterns:
        if values := set(re.findall(pattern, body, re.MULTILINE)):
            return str(values.pop()) if len(values) == 1 else ""
    return ""


def _build(body: str) -> Build:
    version, cuda = _one(body, _TORCH), _one(body, _CUDA)
    if not cuda and (tag := re.search(r"\+cu(\d{1,2})(\d)\b", version)):
        cuda = f"{tag[1]}.{tag[2]}"
    rocm = "+rocm" in version or bool(re.search(r"ROCM used to build PyTorch: \d", body))
    is_cpu = "+cpu" in version or bool(re.search(r"(?m)^(?:\[conda\] )?pytorch \S+ (?:py[\d.]+_)?cpu", body))
    is_without = cuda == "None" or (not cuda and (rocm or is_cpu))
    listed = re.findall(rf"(?m)^(?:\[\w+\] )?(torchvision|torchaudio)(?:==| ){_VERSION}", body)
    from_conda = bool(re.search(r"(?m)^(?:\[conda\] )?pytorch \S+ (?:py|cuda)\S*", body))
    return Build(version, "" if is_without else cuda or None, rocm, from_conda, dict(listed))


def _gpus(text: Text, body: str) -> Iterator[Gpu]:
    for pattern in _LISTED_GPUS:
        for found in re.finditer(pattern, body, re.MULTILINE):
            name = _LABEL.sub("", found[0][:120]).strip(" '")
            if (capability := capability_of(name)) or re.match(r"NVIDIA|GeForce|Tesla|Quadro", name):
                yield Gpu(name, capability)
    for warning in _WARNED_GPUS:
        for found in warning.finditer(text.flat):
            line = text.lines[text.line_at(found.start())]
            name = found[1] if found.re.groups == 3 else line.partition("with CUDA")[0].rpartition(": ")[2]
            yield Gpu(name.strip()[-60:] or "GPU", 10 * int(found["major"]) + int(found["minor"]))


def _targets(flat: str) -> tuple[str, ...]:
    for pattern in _ARCH_LISTS:
        if found := re.search(pattern, flat):
            return tuple(re.findall(r"\w+", found[1]))
    built = re.findall(r"- (\d{1,2})\.(\d) which supports hardware CC", flat)
    if span := re.search(
        r"capability supported by this version of PyTorch is \((\d{1,2})\.(\d)\) - \((\d{1,2})\.(\d)\)", flat
    ):
        built = [
            (span[1], span[2]),
            *((str(major), "0") for major in range(int(span[1]) + 1, int(span[3]) + 1)),
        ]
    if built:
        return tuple(dict.fromkeys(f"sm_{major}{minor}" for major, minor in built))
    flags = re.search(r"NVCC architecture flags: (\S+)", flat)  # torch.__config__.show()
    return tuple(re.findall(r"code=(\w+)", flags[1])) if flags else ()


def _body(text: Text) -> str:
    """One fact a line, as "name: value". Outside a code block, a forum may run a dump's lines together."""
    parts = (_RUN_TOGETHER.split(line) if "PyTorch version: " in line else [line] for line in text.lines)
    lines = (line[:400].replace("**", "") for part in parts for line in part)
    return _ASKED.sub(r"\1: ", "\n".join(lines))


def setup_in(text: Text) -> Setup:
    body = _body(text)
    gpus = {gpu.capability: gpu for gpu in reversed(list(_gpus(text, body)))}
    if len(gpus) > 1:
        gpus.pop(0, None)  # Most likely one of the others, with its name cut short.
    if not gpus and re.search(r"(?m)^nvidia gpus ?: [1-9]", body):
        gpus[0] = Gpu("NVIDIA GPU")
    targets, starts = _targets(text.flat), _one(body, _STARTS)
    return Setup(
        tuple(gpus.values()),
        Driver(_one(body, _DRIVER), _one(body, _DRIVER_CUDA)),
        _build(body),
        (Library("torch", "torch", (Kernels(targets),)),) * bool(targets),
        cuda_starts=starts in ("True", "Yes", "available") if starts else None,
        processor="aarch64" if "aarch64" in body else "x86_64",
    )


def glibc_in(text: Text) -> str:
    return _one(text.flat, (r"glibc[- ]?(2\.\d+)",))


def _machines(text: Text) -> list[Text]:
    """A thread may hold the dumps of several machines, whose facts must not be mixed."""
    starts = [
        n for n, line in enumerate(text.lines) if line.startswith(("PyTorch version: ", "=== Software"))
    ]
    if len(starts) < 2:
        return [text]
    bounds = zip([0, *starts[1:]], [*starts[1:], len(text.lines)], strict=True)
    parts = [Text("\n".join(text.lines[start:end])) for start, end in list(bounds)[:20]]
    setups = [setup_in(part) for part in parts]
    builds = {(setup.build.version, setup.build.cuda) for setup in setups}
    models = {frozenset(gpu.capability for gpu in setup.gpus) for setup in setups if setup.gpus}
    return parts if len(builds) > 1 or len(models) > 1 else [text]


@lru_cache(maxsize=1)
def setups(text: Text) -> list[tuple[Text, Setup]]:
    """Return the part of the text about each machine, with what it says of that machine."""
    return [(part, setup_in(part)) for part in _machines(text)]
