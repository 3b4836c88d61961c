"""Memory ran out, on a GPU or in RAM."""

from __future__ import annotations

import errno
import re
import signal

from msgspec.structs import replace

from ...evidence.base import Stack, passes_through
from ...evidence.events import BatchSeen, Error, Keepers, Raised, Variable
from ...evidence.gpu import Allocated, GpuRefused
from ...evidence.installation import Installation
from ...evidence.run import Evidence
from ...evidence.samples import MemoryRose, Tick
from ...findings import Certainty, Finding
from ...probe import signatures
from ...units import size
from .. import advice
from ..certainty import proven_if_excluded
from ..model import rank_roster, timeline
from ..model.memory_holders import Holder, account, is_inside, looks_at_gpu, looks_at_ram, names_of
from ..model.memory_series import gpu_points, gpu_series, rising_floor, series_of
from ..model.what_failed import bad_statuses, deaths, led_to_failure, loader_in_use
from ..pasted import tracebacks
from ..pasted.cleaning import Text
from ..phrases import blame, error_line, locations
from ..registry import on_check, on_failure, on_message, on_text, on_unexplained_text, problem
from . import cuda_oom_message, holder_words, loading_on_every_rank, memory_options

LITTLE_MEMORY_BYTES = 2e9  # Importing a CUDA build of torch and starting two workers takes about this.
LARGE_SHARE = 1 / 4  # of the memory in use. What holds less is not why it ran out.
GROWING_SHARE = 1 / 8  # The same for a variable that was seen to grow, and was last sized before the end.
MODEL_SHARE = 3 / 4  # of a GPU's tensors. If the model takes more, a smaller batch frees too little.
LINES_COVER, LEAST_OF_A_LINE = 1 / 2, 1 / 20  # of a GPU's tensors, for allocating lines to be named
SAME_REQUEST, ROUNDING_BYTES = (
    0.02,
    20 << 20,
)  # The allocator rounds a request up, and its message rounds too.
NEARLY_FULL = 0.03  # of the machine's memory is left. The last tick comes a little before the kill.
_SMALLER = (
    "Make the batch, or what this line asks for, smaller. Gradient accumulation keeps the effective batch"
    " size."
)
_KEPT = "The traceback keeps the failed call's tensors alive. Before you try again:\n%unstall free"


def _contents(refused: GpuRefused) -> tuple[list[str], str]:
    """What the tensors were, and the fix if the model itself is what does not fit."""
    model = refused.parameter_bytes + refused.gradient_bytes + refused.optimizer_bytes
    story = []
    if model:
        story.append(
            f"Of the tensors, parameters take {size(refused.parameter_bytes)}, gradients"
            f" {size(refused.gradient_bytes)}, optimizer state {size(refused.optimizer_bytes)}, and"
            f" activations and everything else {size(max(0, refused.allocated_bytes - model))}."
        )
    if top := _largest(refused):
        story.append(
            f"Most was allocated at {', '.join(f'{a.site[0].place} ({size(a.size_bytes)})' for a in top)}."
        )
    if model > MODEL_SHARE * (refused.allocated_bytes + refused.requested_bytes):
        return story, f"A smaller batch will not help much. {memory_options.MODEL_TOO_LARGE}"
    return story, ""


def _largest(refused: GpuRefused) -> list[Allocated]:
    """Lines are not recorded all the time, so they are named only where they cover most of the memory."""
    covered = sum(line.size_bytes for line in refused.lines) > LINES_COVER * refused.allocated_bytes
    return [
        line
        for line in refused.lines[:3]
        if covered and line.site and line.size_bytes > LEAST_OF_A_LINE * refused.allocated_bytes
    ]


def _growth_on_gpu(evidence: Evidence, pid: int) -> tuple[float, Holder | None]:
    """Return how much of a GPU had leaked away, if that was much, and what held it."""
    for readings in (each for each in gpu_series(evidence) if each[0].pid == pid):
        points = gpu_points(readings)
        if (rise := rising_floor(points)) and rise.grown > LARGE_SHARE * readings[-1].peak_bytes:
            holders = account(looks_at_gpu(evidence, pid, points), rise.grown, on_gpu=True).holders
            return rise.grown, next(iter(holders), None)
    return 0, None


def _is_of_this_step(variable: Variable, loop: Stack, failed: Stack) -> bool:
    """Tell whether a variable is assigned between the loop's header and the line that failed."""
    return any(
        site.file == header.file == frame.file and header.line < site.line <= frame.line
        for site in variable.sites
        for header in loop
        for frame in failed
        if frame.function == header.function
    )


def _bystander(raised: Raised, refused: GpuRefused, loop: Stack) -> Variable | None:
    """Return the job's largest variable on the GPU that is no part of a model, an optimizer or a step."""
    of_models = list(filter(_is_of_the_model, raised.keepers))
    large = (
        each
        for each in raised.keepers
        if each.gpu_bytes > GROWING_SHARE * refused.allocated_bytes
        and each.sites
        and not _is_of_this_step(each, loop, blame(raised.errors[0].stack))
        and not (each.has_graph or "()." in each.name or each in of_models)
        and not any(is_inside(part, each) or is_inside(each, part) for part in of_models)
        and not any(each.name in re.findall(r"\w+", frame.text) for frame in blame(raised.errors[0].stack))
    )
    return max(large, key=lambda each: each.gpu_bytes, default=None)


def _with_contents(evidence: Evidence, raised: Raised, error: Error, finding: Finding) -> Finding:
    pid, stack, seen = raised.pid, blame(error.stack), cuda_oom_message.figures(error.message)
    story, fix, asked = list(finding.evidence), "", seen.requested or 0
    refused, largest = evidence.last(GpuRefused, pid), list[Stack]()
    if refused and abs(refused.requested_bytes - asked) > SAME_REQUEST * asked + ROUNDING_BYTES:
        refused = None  # That was an earlier refusal, which the job caught.
    if refused:
        told, fix = _contents(refused)
        story, largest = story + told, [line.site[:1] for line in _largest(refused)]
    grown, holder = _growth_on_gpu(evidence, pid)
    if grown:
        story.append(f"Its tensors had grown with every step, by {size(grown)} in all.")
        story += [holder_words.story(holder)] if holder else []
        fix = holder_words.advice(holder, on_gpu=True) if holder else holder_words.KEEP_OFF_GPU
    loader = evidence.loader(pid, evidence.progress(pid).loader)
    if refused and refused.batch_shape:
        built = f", from the loader built at {loader.site[0].place}" if loader and loader.site else ""
        story.append(f"The batch had shape {list(refused.batch_shape)}{built}.")
    fixes, why = finding.fixes, cuda_oom_message.cause(error.message)
    is_shared = len(rank_roster.current(evidence)) > 1 and seen.outside > cuda_oom_message.CONTEXT_BYTES
    if is_shared and passes_through(error.stack, "torch/serialization.py", "load"):
        fixes = (loading_on_every_rank.TO_OWN_GPU,)
    elif why.is_own_tensors:
        others = (why.fix,) if why.fix else ()
        found = memory_options.options(evidence, raised, error, refused, seen.spare) if refused else None
        if found and not grown:
            story, fixes = [*finding.evidence, *found.story], (*found.fixes, *others)
        elif fix or not others:
            fixes = (fix or advice.with_halved_batch(fixes[0], loader), *others)
        if refused and not grown and (idle := _bystander(raised, refused, loader.loop if loader else ())):
            holder = Holder(idle, 1, Keepers(raised.t, pid, raised.keepers))
            story.insert(1, f"{idle.name} holds {size(idle.gpu_bytes)} there, and is no part of the model.")
            to_cpu = ' (map_location="cpu")' if "load(" in idle.sites[0].text else ""
            fixes = (
                f"Keep it on the CPU{to_cpu}, or delete it once it has been used:\ndel {idle.name}",
                *fixes,
            )
    return replace(
        finding,
        locations=locations(
            holder.variable.sites[:1] if holder else (), stack, loader.site if loader else (), *largest
        ),
        variables=names_of([holder]) or finding.variables,
        evidence=(*story, _KEPT) if evidence.start.in_notebook else tuple(story),
        fixes=fixes,
    )


@on_failure
def out_of_gpu_memory(evidence: Evidence) -> Finding | None:
    for raised in led_to_failure(evidence):
        for error in raised.errors:
            if finding := cuda_oom_message.explain(error):
                return _with_contents(evidence, raised, error, finding)
    return None


def _killed_for_memory(evidence: Evidence) -> tuple[int, Certainty] | None:
    ticks, end = evidence.of(Tick), evidence.end
    killed = [death.pid for death in deaths(evidence) if death.status == -signal.SIGKILL]
    ranks = {rank.pid for rank in rank_roster.current(evidence)}
    killed += [
        pid
        for pid, (_, status) in bad_statuses(evidence).items()
        if pid in ranks and status == -signal.SIGKILL
    ]
    if end is not None and end.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL):
        killed += evidence.trainers or [evidence.start.pid]
    if not killed or len(ticks) < 2:
        return None
    recent = [tick for tick in ticks if any(sample.pid == killed[0] for sample in tick.samples)][
        -3:
    ] or ticks[-3:]
    was_counted = ticks[-1].oom_kills > recent[0].oom_kills
    is_full = min(tick.available_bytes for tick in recent) < NEARLY_FULL * evidence.start.machine.memory_bytes
    if not (was_counted or is_full):
        return None
    return killed[0], proven_if_excluded(killed_by_a_person_or_scheduler=was_counted)


def _settled_t(evidence: Evidence, pid: int) -> float:
    """Return when the first update was over. What fills until then, as an optimizer does, is no leak."""
    if not evidence.progress(pid).steps:
        return 0
    steps = (
        (tick.t, each.progress.steps)
        for tick in evidence.of(Tick)
        for each in tick.samples
        if each.pid == pid and each.progress
    )
    return next((t for t, count in steps if count > 1), evidence.now)


def _is_of_the_model(variable: Variable) -> bool:
    return "_parameters" in variable.name or ".optim" in variable.keeper


def _holder_of_ram(evidence: Evidence, pid: int, raised: Raised | None) -> Holder | None:
    """Return what was seen to grow, or else a collection that held much when the request was refused."""
    points = series_of(evidence).get(pid, [])
    held = max([point.held for point in points], default=timeline.peak_bytes(evidence))
    looks = [
        look for look in looks_at_ram(evidence, pid, points) if look.found.t >= _settled_t(evidence, pid)
    ]
    if holders := account(looks, held - points[0].held if points else 0).holders:
        first = holders[0]
        if first.is_unweighed or first.variable.size_bytes > GROWING_SHARE * held:
            return first
    if raised is None:
        return None
    collections = [
        each for each in raised.keepers if each.container != "Tensor" and each.items > 1 == each.copies
    ]
    large = [
        each for each in collections if each.size_bytes > LARGE_SHARE * held and not _is_of_the_model(each)
    ]
    inner = (each for each in large if not any(is_inside(other, each) for other in large))
    return next((Holder(each, 1, Keepers(raised.t, pid, raised.keepers)) for each in inner), None)


@on_failure
def out_of_memory(evidence: Evidence) -> Finding | None:
    refusals = [
        (raised, error)
        for raised in led_to_failure(evidence)
        for error in raised.errors
        if error.errno == errno.ENOMEM or signatures.RAM_REFUSED.search(error.printed)
    ]
    peak = timeline.peak_bytes(evidence)
    if refusals:
        raised, error = refusals[0]
        pid, stack = raised.pid, blame(error.stack)
        # ENOMEM also comes of too many mappings or too much locked memory, but an allocator's word is final.
        certainty = proven_if_excluded(
            another_limit=signatures.RAM_REFUSED.search(error.printed),
            only_quoted=signatures.FROM_AN_ALLOCATOR.search(error.type),
        )
        in_use = f"With {size(peak)} of RAM in use, a" if peak else "A"
        story = [f"{in_use} request for memory was refused. {error_line(error)}"]
    elif evidence.failed and (kill := _killed_for_memory(evidence)):
        pid, certainty = kill
        stack = next((blame(rise.stack) for rise in reversed(evidence.of(MemoryRose)) if rise.pid == pid), ())
        story = [
            f"Process {pid} was killed with the job at {size(peak)}, of"
            f" {size(evidence.start.machine.memory_bytes)} that it may use."
        ]
    else:
        return None
    holder = _holder_of_ram(evidence, pid, refusals[0][0] if refusals else None)
    loader = loader_in_use(evidence, pid)
    fixes: tuple[str, ...] = (advice.with_halved_batch(_SMALLER, loader),)
    found = memory_options.options(evidence, raised, error) if refusals else None
    if holder and not (found and found.is_evaluation):
        story.append(holder_words.story(holder))
        fixes = (holder_words.advice(holder),)
    elif found:
        story, fixes = story + found.story, found.fixes
    elif not refusals and (copies := loading_on_every_rank.spare_copies(evidence, peak)):
        story, fixes, stack = [*story, copies.story], (copies.fix,), copies.site
    if loader:
        batches = [
            seen for seen in evidence.of(BatchSeen) if (seen.pid, seen.loader) == (loader.pid, loader.loader)
        ]
        built = f" built at {loader.site[0].place}" if loader.site else ""
        shape = f", and its largest batch had shape {list(batches[-1].shape)}" if batches else ""
        story.append(f"The loader in use{built} has batch size {loader.batch_size or 'None'}{shape}.")
    return Finding(
        "out-of-memory",
        "problem",
        certainty,
        "The job ran out of memory",
        locations(holder.variable.sites[:1] if holder else (), loader.site if loader else (), stack),
        variables=names_of([holder]),
        evidence=(*story, _KEPT) if evidence.start.in_notebook else tuple(story),
        fixes=fixes,
        cost_bytes=peak,
        ranks=rank_roster.ranks_of(evidence, [pid]),
    )


@on_text
def _gpu_in_text(text: Text) -> Finding | None:
    """Of the times that the message is printed, one that has the GPU's figures says the most."""
    refused = [error for error, _ in tracebacks.errors(text, signatures.GPU_REFUSED)]
    refused.sort(key=lambda error: cuda_oom_message.figures(error.message).total is None)
    return next(map(cuda_oom_message.explain, refused), None)


@on_message(signatures.RAM_REFUSED, signatures.KILLED_FOR_MEMORY)
def _ram_in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding | None:
    if found[0] == "MemoryError" and not error.stack:
        return None
    asked = re.search(r"allocate (\d{1,20} bytes|[\d.]+ ?[KMGTP]i?B)", error.message)
    story = (
        "The system killed a process to get memory back."
        if signatures.KILLED_FOR_MEMORY.search(found[0])
        else (f"A request for {asked[1] if asked else 'more'} was refused.")
    )
    return problem(
        "out-of-memory",
        proven_if_excluded(only_quoted=error.stack or asked or signatures.KILLED_FOR_MEMORY.search(found[0])),
        "The job ran out of memory (RAM, not the GPU's)",
        error,
        story,
        "Use a smaller batch or fewer loader workers. If memory grows as the job goes on, `unstall run` names"
        " the variable that holds it.",
    )


@on_check
def _on_this_machine(found: Installation) -> Finding | None:
    allowed, ram = found.limits.machine.memory_bytes, found.limits.ram_bytes
    if allowed >= min(LITTLE_MEMORY_BYTES, ram):
        return None
    story = (
        f"A cgroup allows {size(allowed)} of the machine's {size(ram)}. Beyond that a job is killed with no"
        " message."
    )
    fixes = ("Ask for more: docker run --memory, or sbatch --mem.",)
    return Finding(
        "out-of-memory", "note", "likely", "Jobs here may use little memory", (), (), (story,), fixes
    )


@on_unexplained_text
def _killed_in_text(text: Text) -> Finding | None:
    """A launcher also kills the ranks that are left after another has failed, and says which came first."""
    line = next((line for line in text.lines if signatures.KILLED.search(line[-2000:])), None)
    first = tracebacks.root_cause(text)
    if first is not None and first[1] not in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return None
    if line is None or (first is None and signatures.KILLED_ON_PURPOSE.search(text.flat)):
        return None
    return Finding(
        "out-of-memory",
        "problem",
        "likely",
        "The job was killed, probably for using too much RAM",
        evidence=(
            "It was ended by SIGKILL, which leaves no traceback. Most often the system does that when RAM,"
            " not the GPU's memory, runs out. A time limit or a person can too. To confirm it:\n"
            "dmesg -T | grep -i 'killed process'  # or: sacct -j JOB, kubectl describe pod",
        ),
        fixes=(
            "Ask for more memory, or use fewer loader workers. `unstall run` names what holds the memory.",
        ),
        ranks=first[:1] if first else (),
    )
