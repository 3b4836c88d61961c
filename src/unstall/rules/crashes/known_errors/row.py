"""What the table says of one error."""

from __future__ import annotations

from typing import NamedTuple

from ....probe.signatures import Signature


class KnownError(NamedTuple):
    """`story` and `fixes` may name groups of the signature, as in `{port}`."""

    signature: Signature
    summary: str
    story: str
    fixes: tuple[str, ...]
    variables: tuple[str, ...] = ()
    has_other_causes: bool = False  # The story is the usual cause, and the message does not exclude others.
    raised_in: str = ""  # Other code raises the same message, so a traceback must match this pattern.
