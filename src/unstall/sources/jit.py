"""The traces that NVIDIA's driver leaves when it compiles PTX."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping


def has_compiler(libraries: Iterable[str]) -> bool:
    return any("/libnvidia-ptxjitcompiler." in path for path in libraries)


def cached_since(environment: Mapping[str, str], unix_time: float) -> int:
    """The bytes of compiled code that have been put in the driver's cache."""
    folder = environment.get("CUDA_CACHE_PATH") or f"{environment.get('HOME', '')}/.nv/ComputeCache"
    total = 0
    for parent, _, names in os.walk(folder):
        for name in set(names) - {"index"}:  # The index changes when the cache is only read.
            with contextlib.suppress(OSError):
                status = os.stat(os.path.join(parent, name))
                total += status.st_size if status.st_mtime >= unix_time else 0
    return total
