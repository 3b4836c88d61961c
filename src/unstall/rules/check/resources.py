"""Limits that a job will run into, and cached weights that it will fail to load."""

from __future__ import annotations

from collections.abc import Iterator

from ...evidence.installation import Installation, Limits
from ...findings import Finding
from ...units import plural, size
from ..crashes import how_to_fetch_again
from ..limits import FEWER_BATCHES, LARGER_SHM
from ..wording import quoted

# Two workers with two batches each on their way, of 64 ImageNet-sized pictures, take 154 MB.
TOO_LITTLE_SHM_BYTES, LITTLE_SHM_BYTES = 160e6, 1e9
TOO_FEW_FILES, USUAL_FILES = 256, 1024
LITTLE_MEMORY_BYTES = 2e9
MOST_FILES_NAMED = 20


def _limits(limits: Limits) -> Iterator[Finding]:
    machine, free = limits.machine, limits.shm_free_bytes
    if free < LITTLE_SHM_BYTES:
        is_filled = free < machine.shm_bytes / 2
        yield Finding(
            "shm-exhausted",
            "problem" if free < TOO_LITTLE_SHM_BYTES else "note",
            "likely",
            "Shared memory (/dev/shm) has little room for batches",
            evidence=(
                f"It holds {size(machine.shm_bytes)}, with {size(free)} free. Loader workers pass every batch"
                " through it, two each at a time, and 64 pictures of 224 by 224 take 39 MB.",
            ),
            fixes=("See what fills it:\nls -lS /dev/shm" if is_filled else LARGER_SHM, FEWER_BATCHES),
        )
    if 0 <= limits.open_files < USUAL_FILES:
        yield Finding(
            "fd-exhausted",
            "problem" if limits.open_files <= TOO_FEW_FILES else "note",
            "likely",
            "The limit on open files is low",
            evidence=(
                f"A process may have {limits.open_files:,} open. Each tensor from a loader worker takes"
                " one while it is kept.",
            ),
            fixes=(
                f"Raise the limit, which needs no root:\nulimit -n {limits.most_open_files}"
                if limits.most_open_files > limits.open_files
                else 'Share tensors by name:\ntorch.multiprocessing.set_sharing_strategy("file_system")',
            ),
        )
    if machine.memory_bytes < min(LITTLE_MEMORY_BYTES, limits.ram_bytes):
        yield Finding(
            "out-of-memory",
            "note",
            "likely",
            "Jobs here may use little memory",
            evidence=(
                f"A cgroup allows {size(machine.memory_bytes)} of the machine's {size(limits.ram_bytes)}."
                " Beyond that a job is killed with no message.",
            ),
            fixes=("Ask for more: docker run --memory, or sbatch --mem.",),
        )


def _cores(found: Installation) -> Iterator[Finding]:
    cores, usable = len(found.limits.machine.cores), found.limits.usable_cores
    if 2 * cores <= usable:
        yield Finding(
            "cpu-affinity",
            "problem" if cores == 1 else "note",
            "proven",
            f"Jobs started here may use only {cores} of {usable} cores",
            evidence=("This shell has a narrow affinity mask, which a job and all of its workers inherit.",),
            fixes=(
                "Unless the other cores are someone else's, widen it:\n"
                f"taskset -pc 0-{max(1023, usable - 1)} $$",
            ),
        )
    quota, threads = found.limits.machine.cpu_quota_cores, found.environment.get("OMP_NUM_THREADS", "")
    if quota and min(cores, int(threads) if threads.isdecimal() else cores) > 2 * max(1, quota):
        yield Finding(
            "thread-oversubscription",
            "note",
            "likely",
            "Libraries will start more threads than the CPU limit can run",
            variables=("OMP_NUM_THREADS",),
            evidence=(f"They see {cores} cores, but a cgroup allows the time of only {quota:g}.",),
            fixes=(f"Size their pools to the limit:\nexport OMP_NUM_THREADS={max(1, int(quota))}",),
        )


def _caches(found: Installation) -> Iterator[Finding]:
    for file in found.damaged[:MOST_FILES_NAMED]:
        more = len(found.damaged) - MOST_FILES_NAMED if file is found.damaged[:MOST_FILES_NAMED][-1] else 0
        yield Finding(
            "corrupt-checkpoint",
            "problem",
            "proven",
            "A cached weights file is damaged",
            evidence=(
                f"{file.path} ({size(file.size_bytes)}) is {file.really}. No loading option can read it.",
                *[f"{plural(more, 'more file is', 'more files are')} damaged too."] * (more > 0),
            ),
            # In a cache even a Git LFS pointer is cured by downloading again.
            fixes=(how_to_fetch_again(file.path, file.really.replace("LFS", "")),),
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


def all_of(found: Installation) -> list[Finding]:
    return [*_caches(found), *_limits(found.limits), *_cores(found)]
