"""Finds the libraries in a Python environment that have GPU code."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

from msgspec.structs import replace

from ...evidence.gpu import Library
from ...evidence.installation import Python
from ...probe.linux import read
from . import fatbins

# NVIDIA's own libraries and other frameworks choose among their code in ways that cannot be judged here.
_NOT_EXTENSIONS = re.compile(
    r"torch|nvidia|triton|cusparselt|tensorrt.*|tensorflow.*|jax.*|onnxruntime|paddle|lib(cu|raft|rmm).*"
    r"|.*\.(libs|dist-info)|__pycache__|node_modules|\..*"
)


def _shared_objects(folder: str, wanted: bool = False) -> Iterator[str]:
    """Yields "" for each folder, so that the caller can give up at any point."""
    for parent, folders, names in os.walk(folder):
        is_top = parent == folder and not wanted
        # Outside site-packages only what can be imported is looked into: it may be a whole home folder.
        folders[:] = [
            name
            for name in folders
            if name != "__pycache__"
            and not (is_top and _NOT_EXTENSIONS.fullmatch(name))
            and (not is_top or folder.endswith("-packages") or os.path.exists(f"{parent}/{name}/__init__.py"))
        ]
        yield ""
        yield from (f"{parent}/{name}" for name in names if re.search(r"\.so(\.\d+)*$", name))


def _editable(python: Python) -> Iterator[str]:
    for folder in python.folders:
        for record in Path(folder).glob("*.dist-info/direct_url.json"):
            text = read(str(record))
            if '"editable": true' in text and (url := re.search(r'"file://([^"]+)"', text)):
                yield from (unquote(url[1]), unquote(url[1]) + "/src")


def _distribution(python: Python, module: str) -> str:
    """The name that pip knows a package by."""
    for folder in python.folders:
        for listing in Path(folder).glob("*-info/top_level.txt"):
            if module in read(str(listing)).split():
                with contextlib.suppress(KeyError):
                    return metadata.PathDistribution(listing.parent).name or module
    return module


def libraries(python: Python) -> Iterator[Library | None]:
    """torch's first. Yields None now and then while there is nothing new."""
    own = [f"{python.torch_folder}/lib"] * bool(python.torch_folder)
    others = [
        folder for folder in python.folders if not re.search(r"/python\d[\d.t]*(/lib-dynload)?$", folder)
    ]
    seen: set[str] = set()
    for folder in dict.fromkeys([*own, *others, *_editable(python)]):
        for path in _shared_objects(folder, wanted=folder in own):
            is_new = path and (real := os.path.realpath(path)) not in seen and os.path.isfile(real)
            library = fatbins.read(path) if is_new else None
            if library is not None:
                seen.add(real)
                module = re.split(r"[/.]", os.path.relpath(path, folder))[0]
                library = replace(
                    library, package="torch" if folder in own else _distribution(python, module)
                )
            yield library
