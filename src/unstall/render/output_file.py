"""Puts what was rendered into a file or onto stdout. Where it cannot, that is one line of error."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import msgspec

from ..errors import UserError
from ..recording import to_json
from . import terminal

_CONTROLS = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # JSON allows them raw; terminals obey them


def is_stream(path: Path) -> bool:
    """Whether a second write would add to the first, as on a pipe or a terminal."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _replace(text: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save(text: str, path: Path) -> None:
    """A regular file is replaced whole, so that a reader never sees half of it."""
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_text(text, encoding="utf-8")
        else:
            _replace(text, path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _stdout() -> Iterator[TextIO]:
    if sys.stdout is None:
        raise UserError("cannot write to stdout: it is closed")
    try:
        yield sys.stdout
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has seen enough, as `head` does. typer leaves quietly.
        raise
    except OSError as error:
        with contextlib.suppress(OSError):  # Or Python would try again as it exits.
            sys.stdout.close()
        raise UserError(f"cannot write to stdout: {error.strerror}") from None


def print_page(page: terminal.Page) -> None:
    with _stdout() as stream:
        terminal.show(page, stream)


def print_document(text: str) -> None:
    """As UTF-8, whatever the locale is."""
    with _stdout() as stream:
        stream.buffer.write(text.encode())


def as_json(value: msgspec.Struct) -> str:
    text = msgspec.json.format(to_json(value)).decode()
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def save_json(value: msgspec.Struct, path: Path) -> None:
    save(as_json(value), path)
