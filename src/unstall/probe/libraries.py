"""The shared libraries that a process has loaded."""

from __future__ import annotations


def loaded_in(process: int | str = "self") -> set[str]:
    try:
        with open(f"/proc/{process}/maps", errors="surrogateescape") as maps:
            return {line[line.index("/") :].rstrip("\n") for line in maps if ".so" in line and "/" in line}
    except OSError:  # It has ended.
        return set()
