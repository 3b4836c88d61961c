"""The names of the events that the probe sends, as in `channel.emit(wire.Setting, name=..., value=...)`.

To mypy each is its class in `evidence`, so the fields of every `emit` are checked against what the watcher
will decode. In the job, which may have neither that package nor msgspec, each is only its own name.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

Nested: TypeAlias = Any


def nested(part: object) -> Nested:
    """Mark a part of an event that is sent as plain lists and dicts. Only the watcher checks its inside."""
    return part


if TYPE_CHECKING:
    from ..evidence.events import *  # noqa: F403
    from ..evidence.gpu import *  # noqa: F403  # noqa: F403
    from ..evidence.ranks import *  # noqa: F403
    from ..evidence.remedies import *  # noqa: F403
    from ..evidence.samples import *  # noqa: F403
    from ..evidence.snapshots import *  # noqa: F403
    from ..evidence.training import *  # noqa: F403
    from ..evidence.trials import *  # noqa: F403
else:

    def __getattr__(name: str) -> str:
        if not name[:1].isupper():  # Tools that go through all modules ask each for names of their own.
            raise AttributeError(name)
        return name
