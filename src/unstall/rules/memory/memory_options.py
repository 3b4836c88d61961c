"""Lists the ways to make a step fit that are not yet in use, each with the memory that it frees."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from ...evidence.base import passes_through
from ...evidence.events import BatchSeen, Error, LoaderSeen, Raised
from ...evidence.gpu import CudaStarted, GpuRefused
from ...evidence.memory import StepMemory
from ...evidence.run import Evidence
from ...units import size
from .. import advice
from ..model.step_peak import Changes, Step, blocks_seen, phase_of, seen_bytes
from ..model.what_failed import loader_in_use

USABLE = 0.95  # of the room. The allocator loses some between its blocks.
WORTHWHILE = 0.05  # of what a step needs. An option that frees less is not listed for its own sake.
EXPLAINED = 0.5  # of what was allocated. If the step is less of it, something else is the cause.
MOST_PARTS = 64  # Nobody would accumulate gradients over more, so it is not advised.
GUESSED_BATCH = 2  # Where no loader tells its size, a batch is only halved.
FEWEST_UNTRAINED_PASSES = 3  # Two passes before one backward are common in training.
FIRST_WITH_BFLOAT16 = 80  # compute capability
MODEL_TOO_LARGE = "Use a smaller model, freeze some layers, or share the model among GPUs (FSDP)."


class Options(NamedTuple):
    story: list[str]
    fixes: tuple[str, ...]
    is_evaluation: bool


class _Option(NamedTuple):
    name: str
    changes: Changes
    what: str
    code: str


def _is_evaluating(evidence: Evidence, pid: int, found: StepMemory, loader: LoaderSeen | None) -> bool:
    """A model that was loaded in eval mode may be trained in it, so the mode alone does not tell."""
    steps = evidence.progress(pid).steps
    if not steps:
        return not found.optimizer or bool(loader and loader.evaluates)
    batches = (b for b in evidence.of(BatchSeen) if loader and (b.pid, b.loader) == (pid, loader.loader))
    is_untrained_loader = next((seen.step >= steps for seen in batches), False)
    passes = blocks_seen(found.activations) / max(1, found.blocks)
    if is_untrained_loader:
        return found.is_in_eval_mode or passes >= FEWEST_UNTRAINED_PASSES
    return found.is_in_eval_mode and loader is None


def _has_checkpoints(found: StepMemory, error: Error) -> bool:
    return found.activations.has_checkpoints or passes_through(error.stack, "torch/utils/checkpoint.py")


def _parts(step: Step, room: float, loader: LoaderSeen | None) -> int:
    """Return the fewest parts of a batch that fit, or else the most that it can be split into."""
    batch_size, parts = loader.batch_size if loader and loader.batch_size else GUESSED_BATCH, 1
    while 2 * parts <= min(batch_size, MOST_PARTS) and (parts == 1 or step.peak(Changes(parts=parts)) > room):
        parts *= 2
    return parts


def _unused(
    step: Step, room: float, error: Error, loader: LoaderSeen | None, capability: int | None
) -> Iterator[_Option]:
    """`capability` is None for a job that runs on the CPU."""
    found, saved = step.found, step.found.activations
    if step.evaluates:
        what = "No backward() seems to follow this pass, so turn gradients off for it"
        yield _Option("no_grad", Changes(no_grad=True), what, "with torch.no_grad():")
        return
    if step.updates_all_at_once and found.optimizer in ("Adam", "AdamW"):
        code = advice.fused_optimizer(loader, found.optimizer)
        yield _Option("a fused optimizer", Changes(fused=True), "Update the weights in place", code)
    if (parts := _parts(step, room, loader)) > 1:
        what = f"Split each batch into {parts}, and accumulate their gradients"
        yield _Option("accumulation", Changes(parts=parts), what, advice.accumulation(loader, parts))
    if found.blocks and not _has_checkpoints(found, error):
        what = f"Checkpoint {f'each {found.block_class}' if found.block_class else 'the layers'}"
        code = advice.checkpointing(loader, 0 if found.block_class else step.segments)
        yield _Option(
            "checkpointing", Changes(checkpointing=True), f"{what}, so that backward recomputes it", code
        )
    if capability is not None and not saved.has_16_bits:
        code = advice.mixed_precision(loader, has_bfloat16=capability >= FIRST_WITH_BFLOAT16)
        yield _Option("mixed precision", Changes(autocast=True), "Run the forward pass in 16 bits", code)
    if step.state >= found.trained_bytes > 0:
        what = "Use an optimizer that keeps almost no state, and tune its learning rate anew"
        yield _Option("a leaner optimizer", Changes(adafactor=True), what, advice.adafactor(loader))


def _fewest_that_fit(step: Step, room: float, options: list[_Option]) -> tuple[_Option, ...]:
    for count in range(1, len(options) + 1):
        for chosen in combinations(options, count):
            if step.peak(Changes(*map(max, Changes(), *(each.changes for each in chosen)))) <= room:
                return chosen
    return ()


def _need(step: Step, room: float) -> str:
    found, saved = step.found, step.found.activations
    parts = (
        ("parameters", found.parameter_bytes),
        ("gradients", step.gradients),
        ("optimizer state", step.state),
        ("activations", step.activations),
    )
    told = ", ".join(f"{name} {size(count)}" for name, count in parts if count)
    story = (
        f"A whole {'pass' if step.evaluates else 'step'} needs about {size(step.peak(Changes()))} ({told}),"
        f" and there is room for about {size(room)}."
    )
    if saved.blocks_left:
        story += (
            f" It stopped in block {found.blocks - saved.blocks_left} of {found.blocks}: the rest are taken"
            " to be alike, and what comes after them is not counted."
        )
    return story


def options(
    evidence: Evidence,
    raised: Raised,
    error: Error,
    refused: GpuRefused | None = None,
    free: float = 0,
) -> Options | None:
    """Return None where the step was not measured, or is not what took the memory."""
    found, phase = raised.step_memory, phase_of(error.stack)
    if found is None or (phase == "forward" and not seen_bytes(found.activations)):
        return None
    loader, asked = (
        loader_in_use(evidence, raised.pid),
        re.search(r"allocate (\d{1,18}) bytes", error.message),
    )
    requested = refused.requested_bytes if refused else int(asked[1]) if asked else 0
    step = Step(
        found,
        phase,
        requested=requested,
        allocated=refused.allocated_bytes if refused else None,
        steps=evidence.progress(raised.pid).steps - (phase == "optimizer"),
        before_backward=refused.before_backward_bytes if refused else 0,
        evaluates=phase == "forward" and _is_evaluating(evidence, raised.pid, found, loader),
    )
    need, room = step.peak(Changes()), refused.allocated_bytes + free if refused else step.known
    if step.other > (1 - EXPLAINED) * room or step.known < EXPLAINED * requested:
        return None
    started = evidence.last(CudaStarted, raised.pid)
    capability = min((gpu.capability for gpu in started.gpus), default=0) if refused and started else None
    unused = list(_unused(step, USABLE * room, error, loader, capability))
    fewest = _fewest_that_fit(step, USABLE * room, unused)
    saving = {each: need - step.peak(each.changes) for each in unused}
    is_enough = {each: need - saving[each] <= USABLE * room for each in unused}
    # What a checkpoint recomputes cannot be weighed, so all figures are then too low.
    is_exact = not _has_checkpoints(found, error)
    listed = [each for each in unused if saving[each] >= WORTHWHILE * need or each in fewest]
    story, fixes = [_need(step, room)], []
    for each in sorted(listed, key=lambda each: (not is_enough[each], each not in fewest)):
        freed = f"about {size(saving[each])}" if saving[each] >= WORTHWHILE * need / 5 else "little by itself"
        verdict = "should be enough" if is_enough[each] else "is not enough alone"
        effect = f"{freed}, which {verdict}" if is_exact else f"at least {size(max(0, saving[each]))}"
        fixes.append(f"{each.what}. That frees {effect}:\n{each.code}")
    if not is_exact:
        story.append("Checkpointing is on, and what it recomputes comes on top of that.")
        fixes = fixes or [MODEL_TOO_LARGE]
    elif len(fewest) > 1:
        story.append(f"No one change is enough, but {' with '.join(each.name for each in fewest)} should be.")
    elif not fewest:
        story.append("The usual options would not be enough, even all together.")
        fixes.append(MODEL_TOO_LARGE if step.activations < need / 2 else "Make each sample smaller.")
    return Options(story, tuple(fixes), step.evaluates)
