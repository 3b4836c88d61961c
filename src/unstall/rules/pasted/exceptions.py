"""Failures of imports, models, weights, memory and notebooks that a text decides."""

from __future__ import annotations

import re

from ...evidence.events import Error
from ...findings import Finding
from .. import crashes
from ..check.pythons import RESTART_JUPYTER
from ..wording import blame, locations
from . import dumps
from .cleaning import Text
from .signs import on, problem

CLUES = (
    "static TLS", "Parallel' object", "key(s) in state_dict", "allocate", "not enough memory", "MemoryError",
    "oom-kill", "oom_kill", "OOMKilled", "Killed process", "StreamReader", "npickl", "deserializing",
    "unexpected EOF", "Ran out of input", "idget", "No module named", "SyntaxError",
)  # fmt: skip
_FIRST_BYTES = {"v": "a Git LFS pointer", "<": "a web page", "{": "JSON text", "\\x1f": "a gzip archive"}


@on(
    r"(?:(?<![^\s:'\"])[^\s:'\"]{1,300}\.so[\w.]*: )?(?:dlopen: )?cannot (?:allocate memory in"
    r"|load any more object with) static TLS(?: block)?"
)
def _static_tls(text: Text, error: Error, _found: re.Match[str]) -> Finding | None:
    return crashes.static_tls_in(error, dumps.glibc_in(text))


@on(r"'((?:Distributed)?DataParallel)' object has no attribute '(\w+)'")
def _wrapped(_text: Text, error: Error, found: re.Match[str]) -> Finding:
    return problem(
        "wrapped-model-attribute",
        "likely",
        f"{found[1]} hides your model's {found[2]}",
        error,
        "The wrapper around your model passes on only forward().",
        f"Reach your model through .module:\nmodel.module.{found[2]}",
    )


@on(r'(Missing|Unexpected) key\(s\) in state_dict: "module\.([^"]+)"')
def _wrapped_keys(text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if f'"{found[2]}"' not in text.flat:
        return None
    return problem(
        "wrapped-model-attribute",
        "proven",
        "The weights were saved and loaded with different wrappers",
        error,
        'DataParallel and DistributedDataParallel put "module." before every name, and only one side has it.',
        "Load into the model inside the wrapper:\nmodel.module.load_state_dict(weights)"
        if found[1] == "Missing"
        else 'Take it off:\nmodel.load_state_dict({k.removeprefix("module."): v for k, v in'
        " weights.items()})",
    )


@on(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|Unable to allocate [\d.]+ \w+ for an array"
    r"|\[Errno 12\] Cannot allocate memory|(?i:out of memory): Kill(?:ed)? process \d+"
    r"|Detected \d+ oom[-_]kill event|Reason: OOMKilled|(?<![\w'\"(])(?<!except )(?<!raise )MemoryError\b"
)
def _host_memory(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if found[0] == "MemoryError" and not error.stack:
        return None
    asked = re.search(r"allocate (\d{1,20} bytes|[\d.]+ ?[KMGTP]i?B)", error.message)
    story = (
        "The system killed a process to get memory back."
        if "kill" in found[0].lower()
        else (f"A request for {asked[1] if asked else 'more'} was refused.")
    )
    return problem(
        "out-of-memory",
        "proven",
        "The job ran out of memory (RAM, not the GPU's)",
        error,
        story,
        "Use a smaller batch or fewer loader workers. If memory grows as the job goes on, `unstall run` names"
        " the variable that holds it.",
    )


@on(
    r"PytorchStreamReader failed reading (?:zip archive|file)|invalid load key, '(.{1,4}?)'"
    r"|Unsupported operand (\d{1,3})\b"
    r"|unexpected EOF(?:, expected \d+ more bytes|\. The file might be corrupted)|Ran out of input"
    r"|pickle data was truncated"
    r"|Error while deserializing header: (?:Header|Metadata|InvalidHeader|header too|incomplete|invalid)"
)
def _checkpoint(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    is_loading = any(
        re.search(r"serialization\.py|_weights_only", f.file) or "torch.load(" in f.text for f in error.stack
    )
    first = found[1] or (ascii(chr(int(found[2])))[1:-1] if found[2] else "")
    if (
        found[0].startswith(("Ran", "pickle", "invalid"))
        and not is_loading
        and (error.stack or first not in ("v", "<"))
    ):
        return None  # Any pickle can fail so, such as one on its way from a worker.
    if found[2] and first not in _FIRST_BYTES:
        return None  # A sound file of a newer pickle protocol.
    really = _FIRST_BYTES.get(first, "not in torch's format" if first else "cut short or damaged")
    if "header" in found[0].lower() and re.search("too ?large", error.message[:80], re.I):
        really = "not a safetensors file: often a Git LFS pointer or a web page"
    return problem(
        "corrupt-checkpoint",
        "likely",
        "The weights file is damaged, or is not weights at all",
        error,
        f"The error suggests that it is {really}. No loading option can read it.",
        crashes.how_to_fetch_again("FILE", really),
        "If it is in a cache, `unstall check` names it.",
    )


@on(
    r"Failed to display Jupyter Widget of type|Error displaying widget(?:: model not found)?"
    r"|Widget Javascript not detected"
    r"|(?:IProgress|IntProgress|FloatProgress) not found\. Please update jupyter|No module named '?ipywidgets"
)
def _widgets(_text: Text, error: Error, found: re.Match[str]) -> Finding:
    is_missing = "Progress" in found[0] or "module" in found[0]
    story = (
        "The kernel has no ipywidgets."
        if is_missing
        else (
            "The kernel sent a widget that the page cannot draw: Jupyter's half of ipywidgets is"
            " missing or of"
            " another version. A saved notebook shows this too, harmlessly."
        )
    )
    return Finding(
        "notebook-widgets",
        "problem" if error.stack or not is_missing else "note",
        "likely",
        "The notebook cannot display widgets",
        locations(blame(error.stack)),
        (),
        (story,),
        (
            f"Run this in the kernel's environment and in Jupyter's, {RESTART_JUPYTER}:\n"
            "python -m pip install --upgrade ipywidgets",
        ),
    )


@on(
    r"SyntaxError: (?:invalid syntax|Non-ASCII character)|No module named ('?)(torch|torchvision|fastai"
    r"|pathlib)\b(?!\.)"
)
def _wrong_python(text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    in_python_2 = any("/python2." in frame.file for frame in error.stack)
    if in_python_2 or "Non-ASCII" in found[0] or (found[1] == "" and f"ImportError: {found[0]}" in text.flat):
        summary, story = "This ran under Python 2", "torch and its libraries need Python 3."
    elif found[2] == "torch" and (
        dumps.setup_in(text).build.version
        or re.search(r"(already satisfied:|Successfully installed.{0,400}?) torch\b", text.flat)
    ):
        summary, story = (
            "This ran under another Python than the one that has torch",
            "The text shows torch installed, yet it could not be imported.",
        )
    else:
        return None
    return problem(
        "wrong-python",
        "likely",
        summary,
        error,
        story,
        "Activate the right environment, or choose its kernel. `unstall check` shows which has torch.",
    )


SIGNS = (_static_tls, _wrapped, _wrapped_keys, _host_memory, _checkpoint, _widgets, _wrong_python)
