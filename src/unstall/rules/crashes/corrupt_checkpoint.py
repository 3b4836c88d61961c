"""A file that should hold weights is damaged, or is something else."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...evidence.events import DamagedFile, Error, FileUsed
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ...probe.introspect.weight_files import Damage
from ...units import plural, size
from ..certainty import proven_if_excluded
from ..model.what_failed import fatal, is_full, led_to_failure
from ..pasted.cleaning import Text
from ..phrases import blame, locations, quoted
from ..registry import on_check, on_failure, on_message, problem

_FIRST_BYTES = {
    "v": Damage("lfs-pointer", "a Git LFS pointer"),
    "<": Damage("other", "a web page"),
    "{": Damage("other", "JSON text"),
    "\\x1f": Damage("gzip", "a gzip archive"),
    "": Damage("cut-short", "cut short or damaged"),
}
_NAMES_OF_TEXT = (".json", ".jsonl", ".txt", ".csv", ".yaml", ".yml", ".html", ".xml")
MOST_FILES_NAMED = 20
SETTLED_S = 30  # A file that was written more lately may still be growing, from another machine.
_WRITE_WHOLE = (
    "This run wrote the file itself. Check that it was written whole, and closed, before it is read."
)


def how_to_fetch_again(path: str, damage: str) -> str:
    if damage == "lfs-pointer":
        return "Fetch the real file, in the repository that it came from:\ngit lfs install && git lfs pull"
    if damage == "gzip":
        if path.endswith((".pkl", ".pickle", ".gz")) and not path.endswith(".tar.gz"):
            return 'Unpack it as it is read:\nfile = gzip.open(path, "rb")'
        return f"Unpack it, and load the file inside:\ntar -xzf {quoted(path)}"
    if path.endswith(_NAMES_OF_TEXT):
        return "By its name it is meant to be text. Check the path, or read it with its own format's reader."
    if repository := re.search(r"/models--([^/]+)/", path):
        return f"Download it again:\nhf download --force-download {quoted(repository[1].replace('--', '/'))}"
    if "/checkpoints/" in path and "/hub/" in path:
        return f"Delete the cached copy, and the next run downloads it again:\nrm {quoted(path)}"
    if damage == "cut-short":
        return (
            "Download or copy it again. If a job wrote it, that was stopped half-way: use the"
            " checkpoint before."
        )
    return "Download it again, from a direct link that needs no login, and check its size."


def _fix(file: DamagedFile, is_own: bool) -> str:
    if not is_own or file.damage == "gzip" or file.path.endswith(_NAMES_OF_TEXT):
        return how_to_fetch_again(file.path, file.damage)
    return _WRITE_WHOLE


@on_failure
def corrupt_checkpoint(evidence: Evidence) -> Finding | None:
    for raised in led_to_failure(evidence):
        if (file := raised.damaged) is not None:
            state, was_never_weights = raised.file, file.damage != "cut-short"
            is_own = any(use.wrote and use.path == file.path for use in evidence.of(FileUsed))
            stacks = [blame(error.stack) for error in (*raised.errors, *(e for _, e in fatal(evidence)))]
            return Finding(
                "corrupt-checkpoint",
                "problem",
                proven_if_excluded(
                    full_disk=was_never_weights or (state and not is_full(state)),
                    unfinished_write=was_never_weights or (state and state.age_s > SETTLED_S),
                ),
                "The weights file is damaged, or is not weights at all",
                locations(*stacks),
                evidence=(
                    f"{file.path} ({size(file.size_bytes)}) is {file.really}. No loading option can read it.",
                ),
                fixes=(_fix(file, is_own),),
            )
    return None


@on_message(signatures.DAMAGED_WEIGHTS)
def _in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    is_loading = any(
        re.search(r"serialization\.py|_weights_only", f.file) or "torch.load(" in f.text for f in error.stack
    )
    first = found["key"] or (ascii(chr(int(found["operand"])))[1:-1] if found["operand"] else "")
    if (found["any_pickle"] or found["key"]) and not is_loading and (error.stack or first not in ("v", "<")):
        return None  # Any pickle can fail so, such as one on its way from a worker.
    if found["operand"] and first not in _FIRST_BYTES:
        return None  # A sound file of a newer pickle protocol.
    code, really = _FIRST_BYTES.get(first, Damage("other", "not in torch's format"))
    if found["header"] and re.search("too ?large", error.message[:80], re.I):
        code, really = "lfs-pointer", "not a safetensors file: often a Git LFS pointer or a web page"
    return problem(
        "corrupt-checkpoint",
        "likely",
        "The weights file is damaged, or is not weights at all",
        error,
        f"The error suggests that it is {really}. No loading option can read it.",
        how_to_fetch_again("FILE", code),
        "If it is in a cache, `unstall check` names it.",
    )


@on_check
def _in_caches(found: Installation) -> Iterator[Finding]:
    for file in found.damaged[:MOST_FILES_NAMED]:
        more = len(found.damaged) - MOST_FILES_NAMED if file is found.damaged[:MOST_FILES_NAMED][-1] else 0
        yield Finding(
            "corrupt-checkpoint",
            "problem",
            proven_if_excluded(unfinished_download=file.damage != "cut-short" or not found.partial),
            "A cached weights file is damaged",
            evidence=(
                f"{file.path} ({size(file.size_bytes)}) is {file.really}. No loading option can read it.",
                *[f"{plural(more, 'more file is', 'more files are')} damaged too."] * (more > 0),
            ),
            # In a cache even a Git LFS pointer is cured by downloading again.
            fixes=(how_to_fetch_again(file.path, "other" if file.damage == "lfs-pointer" else file.damage),),
        )
    if found.partial:
        largest = sorted(found.partial, key=lambda file: -file.size_bytes)[:5]
        yield Finding(
            "corrupt-checkpoint",
            "note",
            "likely",
            f"{plural(len(found.partial), 'download was', 'downloads were')} left unfinished",
            evidence=(
                f"What is left takes {size(sum(file.size_bytes for file in found.partial))}, and is"
                " never loaded.",
            ),
            fixes=(
                "Finish downloading, or delete it:"
                + "".join(f"\nrm {quoted(file.path)}" for file in largest),
            ),
        )
