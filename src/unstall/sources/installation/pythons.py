"""Finds Python environments and Jupyter kernels, and asks each about itself. None imports torch."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ...evidence.gpu import Build
from ...evidence.installation import Python
from ...probe.linux import read

ANSWER_LIMIT_S = 3
PACKAGES = (
    "torch", "torchvision", "torchaudio", "fastai", "numpy", "ipykernel", "ipywidgets", "jupyterlab",
    "jupyterlab_widgets", "notebook", "widgetsnbextension",
)  # fmt: skip
# Any Python must be able to run this. The current folder leaves the path first: it may hold a json.py.
_QUESTION = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, os
if sys.version_info[0] > 2:
    import importlib.util
    torch = getattr(importlib.util.find_spec("torch"), "origin", None) or ""
else:
    import pkgutil
    torch = getattr(pkgutil.find_loader("torch"), "filename", "")
    torch = torch and torch + "/"
version = ".".join(map(str, sys.version_info[:3]))
print("\\nunstall:" + json.dumps([version, sys.prefix, sys.path, os.path.dirname(torch)]))
"""


class NoAnswer(Exception):
    """It may be a sound Python on a slow disk."""


def _packages(folders: list[str]) -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name, path=folders)), None) for name in PACKAGES}
    return {name: each.version for name, each in found.items() if each is not None and each.metadata}


def describe(path: str) -> Python:
    try:
        answer = subprocess.run(
            [path, "-B", "-c", _QUESTION],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=ANSWER_LIMIT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{path} took over {ANSWER_LIMIT_S} s to start") from None
    except OSError:
        return Python(path)
    found = re.search(r"^unstall:(\[.*\])$", answer.stdout, re.MULTILINE)
    if found is None:
        return Python(path)
    version, prefix, folders, torch = json.loads(found[1])
    return Python(path, version, prefix, tuple(folders), torch, _packages(folders))


def build_of(python: Python) -> Build | None:
    if not python.torch_folder:
        return None
    text = read(f"{python.torch_folder}/version.py")
    values = dict(re.findall(r"""^(\w+)(?:: [^=\n]+?)? *= *(?:['"](.*)['"]|None)""", text, re.MULTILINE))
    return Build(
        values.get("__version__") or python.packages.get("torch", ""),
        values.get("cuda"),
        rocm=bool(values.get("hip")),
        companions={
            name: python.packages[name] for name in ("torchvision", "torchaudio") if name in python.packages
        },
    )


def _kernel_folders(prefix: str) -> Iterator[Path]:
    """In Jupyter's order: of two kernels with one name, the first hides the other."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    own = os.environ.get("JUPYTER_DATA_DIR") or f"{shared}/jupyter"
    listed = filter(None, os.environ.get("JUPYTER_PATH", "").split(os.pathsep))
    for root in (*listed, f"{prefix}/share/jupyter", own, "/usr/local/share/jupyter", "/usr/share/jupyter"):
        with contextlib.suppress(OSError):
            yield from sorted(Path(root, "kernels").iterdir())


def kernels(python: Python) -> dict[str, str]:
    """Each kernel's interpreter. Those started through anything else, such as ssh, are left alone."""
    commands: dict[str, str] = {}
    for folder in _kernel_folders(python.prefix):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            commands.setdefault(folder.name, os.fspath(json.loads(read(f"{folder}/kernel.json"))["argv"][0]))
    own = (
        "python",
        "python3",
        f"python{python.version.rpartition('.')[0]}",
    )  # Jupyter reads these as itself.
    return {
        name: python.path if command in own else shutil.which(command) or command
        for name, command in commands.items()
        if re.fullmatch(r"python[\d.]*", os.path.basename(command))
    }
