"""Finds the native thread pools that are loaded in this process, and resizes them."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import linux

# Pool: a piece of its library's file name, and its functions, with {} for get or set.
_LIBRARIES = {
    "OpenBLAS": (
        "openblas",
        [f"{prefix}openblas_{{}}_num_threads{end}" for prefix in ("", "scipy_") for end in ("", "64_")],
    ),
    "BLIS": ("libblis", ["bli_thread_{}_num_threads"]),
}


class Pool(NamedTuple):
    name: str
    size: int
    resize: Callable[[int], Any]


def _in_library(path: str) -> Iterator[Pool]:
    file = os.path.basename(path)
    for name, (marker, patterns) in _LIBRARIES.items():
        if marker in file:
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for pattern in patterns:
                if hasattr(library, pattern.format("set")):
                    size, resize = (getattr(library, pattern.format(verb)) for verb in ("get", "set"))
                    yield Pool(name, size(), resize)
                    break
    if "libmkl_rt" in file:
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        yield Pool("MKL", library.MKL_Get_Max_Threads(), library.MKL_Set_Num_Threads)
    elif file.startswith(("libgomp", "libomp", "libiomp")):
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        yield Pool("OpenMP", library.omp_get_max_threads(), library.omp_set_num_threads)


def larger_than(size: int) -> list[Pool]:
    torch, cv2, pools = sys.modules.get("torch"), sys.modules.get("cv2"), []
    if torch is not None and hasattr(torch, "set_num_threads"):
        # The probe takes each call of its own stand-in for the job's.
        resize = getattr(torch.set_num_threads, "__wrapped__", torch.set_num_threads)
        pools.append(Pool("torch", torch.get_num_threads(), resize))
    if cv2 is not None and hasattr(cv2, "getNumThreads"):
        pools.append(Pool("OpenCV", cv2.getNumThreads(), cv2.setNumThreads))
    paths = sorted(path for path in linux.loaded_libraries() if not path.endswith("(deleted)"))
    pools += [pool for path in paths for pool in _in_library(path)]
    return [pool for pool in pools if pool.size > size]


def resize(pools: list[Pool], size: int) -> None:
    for pool in pools:
        pool.resize(size)


def restore(pools: list[Pool]) -> None:
    for pool in pools:
        pool.resize(pool.size)


def sizes(pools: list[Pool]) -> dict[str, int]:
    return {pool.name: pool.size for pool in sorted(pools, key=lambda pool: pool.size)}
