"""The report as JSON."""

from __future__ import annotations

import os
import re
from pathlib import Path

import msgspec

from ..errors import UserError
from ..recording import to_json

_CONTROLS = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # JSON allows them raw; terminals obey them


def render(value: msgspec.Struct) -> str:
    text = msgspec.json.format(to_json(value)).decode()
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def save(text: str, path: Path) -> None:
    """A regular file is replaced whole, so that a reader never sees half of it."""
    in_place = path.is_symlink() or (path.exists() and not path.is_file())
    partial = path if in_place else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if not in_place:
            path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        if not in_place:
            partial.replace(path)
    except OSError as error:
        if not in_place and os.path.exists(partial):
            partial.unlink()
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def write(value: msgspec.Struct, path: Path) -> None:
    save(render(value), path)
