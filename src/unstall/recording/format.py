"""One JSON record a line, after a header that gives the version."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from operator import or_

import msgspec

from .. import evidence as evidence_package
from ..evidence.base import Record

FORMAT = "unstall-recording"
VERSION = 2
FILE_NAME = "recording.jsonl"


class Header(msgspec.Struct):
    format: str
    version: int


def _record_types(base: type[Record] = Record) -> Iterator[type[Record]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _record_types(kind)


for _module in pkgutil.iter_modules(evidence_package.__path__):
    import_module(f"{evidence_package.__name__}.{_module.name}")
decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(reduce(or_, _record_types()))


def _valid_text(value: object) -> object:
    """File names and arguments need not be valid Unicode, and JSON must be."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_valid_text(key): _valid_text(item) for key, item in value.items()}
    return [_valid_text(item) for item in value] if isinstance(value, (list, tuple)) else value


def to_json(value: msgspec.Struct) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # Walking every record for this would cost more than gathering it.
        return msgspec.json.encode(_valid_text(msgspec.to_builtins(value)))
