"""Steps grow slower, although each is given the same work."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.events import BatchSeen, Variable
from ...evidence.run import Evidence
from ...evidence.training import SizesSeen
from ...findings import Finding
from ...units import duration, size
from ..certainty import proven_if_excluded
from ..memory.holder_words import REMOVE_HOOK
from ..model import timeline
from ..model.chores import LOGGING, READING, SAVING, chore_of
from ..model.known_frames import marks_of
from ..model.time_account import Account, Estimate, Spent, all_to_judge, grouped
from ..phrases import blame, library_part, locations
from ..registry import on_cost
from .loop_costs import denied_share, how_much, in_any_account, loop_name, place_of, severity_of

# Shares of the loop's time. The first is short, since steps that grow steadily are soon slow.
PARTS = ((0, 0.12), (0.12, 0.4), (0.4, 0.7), (0.7, 1))
FEWEST_STEPS = 3  # in each part
SLOWER = 1.5  # late against early. A busy machine makes the pace drift by less.
STILL_RISING = 1.08  # from each part to the next. One jump is a change of plan, such as unfrozen layers.
LEAST_SLOWER = 1.2  # by the clock, where a step has also grown against its backward pass
YARDSTICK = 0.05  # of a step. A shorter backward pass is too noisy to measure the rest by.
IN_STEP = 1 / 6  # Larger inputs lengthen both passes, and neither by less than this share of the other.
GROWN = 1.3  # a size, between two looks
NEAR_LINES = 5  # A variable that is filled this near the slow line belongs to the same piece of work.
SHORT_OF_MEMORY = 0.05  # of all memory still available; then the kernel swaps, or drops cached files
MANY_DENORMALS = 0.02  # of a tensor. Each can take as long as a hundred other numbers.
_LOOK = "That line works on more at every step. Unless you planned that, have it do only what the step needs."


class _Part(NamedTuple):
    account: Account
    used: timeline.Usage
    had: float  # the share of its time that other programs did not take

    def a_step(self, seconds: float) -> float:
        return seconds * self.had / self.account.steps

    @property
    def step_s(self) -> float:
        return self.a_step(self.account.seconds)

    @property
    def throttled_s(self) -> float:
        return self.a_step(self.used.change(lambda tick: tick.throttled_s))

    @property
    def blocked_s(self) -> float:
        pid, used = self.account.pid, self.used
        return self.a_step(used.seconds - used.main_cpu_s[pid] - used.main_queued_s[pid])

    def spent_s(self, belongs: Callable[[Spent], bool]) -> float:
        return self.a_step(sum(entry.seconds for entry in self.account.entries if belongs(entry)))


class _Cause(NamedTuple):
    story: str
    fix: str
    variable: Variable | None = None
    is_sure: bool = True


def _rises(parts: list[_Part]) -> list[bool]:
    return [later.step_s > STILL_RISING * earlier.step_s for earlier, later in pairwise(parts)]


def _timings(account: Account) -> Iterator[list[_Part]]:
    """Yield the loop's parts as the clock times them, and then as measured against their backward passes.

    The machine's own pace drifts, which can hide a step's growth from the clock but not from that measure.
    """
    parts = [part for shares in PARTS if (part := account.part(*shares)) and part.steps >= FEWEST_STEPS]
    if len(parts) < len(PARTS):
        return
    timed = [_Part(p, timeline.usage(p.evidence, p.from_t, p.to_t), 1 - denied_share(p)) for p in parts]
    yield timed
    backward_s = [part.change(lambda reading: reading.backward_s) / part.steps for part in parts]
    has_slowed = timed[-1].step_s > LEAST_SLOWER * min(part.step_s for part in timed[:2])
    if has_slowed and min(backward_s) > YARDSTICK * timed[0].step_s and account.gpu is None:
        usual_s = min(backward_s) * timed[0].had
        yield [part._replace(had=usual_s / own_s) for part, own_s in zip(timed, backward_s, strict=True)]


def _once_warm(parts: list[_Part]) -> list[_Part]:
    """Leave out a slow beginning that would hide the growth after it."""
    return parts[1:] if parts[0].step_s > parts[1].step_s and all(_rises(parts[1:])) else parts


def _grows_at_its_ends(parts: list[_Part]) -> bool:
    """One jump within the middle of three parts looks like two rises, but leaves the other two level."""
    factors = []
    for part in (parts[0], parts[-1]):
        first, second = part.account.part(0, 0.5), part.account.part(0.5, 1)
        if not (first and second and first.steps and second.steps):
            return True
        factors.append(second.seconds / second.steps / (first.seconds / first.steps))
    return math.prod(factors) > STILL_RISING


def _line_that_grew(early: _Part, late: _Part) -> list[Spent]:
    def growth_s(entries: list[Spent]) -> float:
        line = entries[0].line
        return late.spent_s(lambda each: each.line == line) - early.spent_s(lambda each: each.line == line)

    return max((entries for _, entries in grouped(late.account.entries, lambda e: e.line)), key=growth_s)


def _both_passes_grew(early: _Part, late: _Part) -> bool:
    """Tell whether the model looks to have been given more. A kept graph lengthens only the backward pass."""

    def growth_s(phase: str) -> float:
        return late.spent_s(lambda e: e.phase == phase) - early.spent_s(lambda e: e.phase == phase)

    forward_s, backward_s = growth_s("forward"), growth_s("backward")
    if forward_s + backward_s < IN_STEP * (late.step_s - early.step_s):
        return False  # So small a part of the step has too few samples to go by.
    before_s = early.spent_s(lambda entry: entry.phase in ("forward", "backward"))
    if before_s + forward_s + backward_s < before_s * math.sqrt(late.step_s / early.step_s):
        return False  # They grew far less than the step, as they do when other work crowds the caches.
    is_training = late.spent_s(lambda entry: entry.phase == "backward") > 0
    return forward_s > IN_STEP * backward_s and (backward_s > IN_STEP * forward_s or not is_training)


def _batches_grew(account: Account, early: _Part) -> bool:
    """Loaders that are built at one line are taken for one, as when each epoch has its own."""
    sizes: defaultdict[Stack, list[tuple[float, int]]] = defaultdict(list)
    for seen in account.evidence.of(BatchSeen):
        loader = account.evidence.loader(seen.pid, seen.loader)
        if loader and seen.pid == account.pid and seen.t < account.to_t:
            sizes[loader.site[:1]].append((seen.t, math.prod(seen.shape)))
    return any(
        t > early.account.to_t and later > GROWN * max(earlier for _, earlier in own[:n])
        for own in sizes.values()
        for n, (t, later) in enumerate(own[1:], 1)
    )


def _looks(account: Account) -> list[SizesSeen]:
    seen = account.evidence.of(SizesSeen)
    return [look for look in seen if look.pid == account.pid and account.from_t < look.t <= account.to_t]


def _nearness(variable: Variable, stack: Stack) -> int:
    """Return how surely the code in a stack works on a variable, or 0 if nothing shows that it does."""
    name, lines = variable.name.partition("[")[0].rpartition(".")[2], blame(stack)
    if variable.has_graph:  # The loss has the same graph, but it is some state that carries it on.
        return 2 + (variable.name != name) if "backward" in marks_of(stack) else 0
    if name.endswith("_hooks"):
        return 3 * ("model" in marks_of(stack) and all(line.function != "forward" for line in lines[:1]))
    is_filled_there = "model" not in marks_of(library_part(stack)) and any(
        (site.file, site.function) == (line.file, line.function) and abs(site.line - line.line) < NEAR_LINES
        for site in variable.sites
        for line in lines[:1]
    )
    return 2 * any(re.search(rf"\b{re.escape(name)}\b", line.text) for line in lines) + is_filled_there


def _variable_that_grew(account: Account, stack: Stack) -> _Cause | None:
    looks = _looks(account)
    first = {variable.name: variable.items for look in reversed(looks) for variable in look.variables}
    first |= {name: 0 for name in first if name.endswith("_hooks")}  # No layer needs as many as are listed.
    grown = [v for look in looks[-1:] for v in look.variables if v.items > GROWN * first[v.name]]
    best = max(grown, key=lambda variable: (_nearness(variable, stack), variable.items), default=None)
    if best is None or not _nearness(best, stack):
        return None
    change = f"grew from {first[best.name]:,} to {best.items:,}"
    if best.has_graph:
        return _Cause(
            f"{best.name} keeps the autograd graph of earlier steps, which {change} nodes. Each backward pass"
            " goes through all of it.",
            "Detach each tensor that is carried from one step to the next, and then leave retain_graph off:\n"
            "state = state.detach()",
            best,
        )
    if best.name.endswith("_hooks"):
        return _Cause(
            f"{best.name} has {best.items:,} hooks, and each runs at every call.", REMOVE_HOOK, best
        )
    return _Cause(
        f"{best.name} {change} items meanwhile.",
        f"Work only on what is new in {best.name}: keep a running result, append to a file in place of"
        " rewriting it, or keep only the latest items. To draw a batch from it, choose the indices first.",
        best,
        is_sure=_nearness(best, stack) > 1,  # Every loop has a list of losses that grows beside its work.
    )


def _file_that_grew(account: Account, stack: Stack) -> _Cause | None:
    looks = _looks(account)
    if not looks or chore_of(stack) not in (READING, SAVING, LOGGING):
        return None
    first = {path: count for look in reversed(looks) for path, count in look.file_bytes.items()}
    grown = {path: count for path, count in looks[-1].file_bytes.items() if count > GROWN * first[path]}
    if not grown:
        return None
    path = max(grown, key=grown.__getitem__)
    return _Cause(
        f"{path}, which the job writes, grew from {size(first[path])} to {size(grown[path])} meanwhile.",
        "Append what is new to the file, and neither read nor write all of it at each step.",
    )


def _denormals(account: Account) -> _Cause | None:
    share = max((look.denormal_share for look in _looks(account)), default=0)
    if share < MANY_DENORMALS or account.gpu:
        return None
    return _Cause(
        f"{share:.0%} of a tensor's numbers have shrunk to nearly zero (denormals), as weight decay makes"
        " unused weights do. A CPU computes far more slowly with those.",
        "Have them count as zero. Put this first in the script:\ntorch.set_flush_denormal(True)",
    )


def _machine_cause(account: Account, early: _Part, late: _Part) -> _Cause | None:
    """Return what the machine did to slow the steps, if that explains most of their growth."""
    half_s, memory_bytes = (late.step_s - early.step_s) / 2, account.evidence.start.machine.memory_bytes
    if late.throttled_s - early.throttled_s > half_s:
        fix = "Ask for more CPUs, or use fewer threads and workers."
        return _Cause("A CPU quota has begun to throttle the job.", fix)
    is_short = any(0 < tick.available_bytes < SHORT_OF_MEMORY * memory_bytes for tick in late.used.ticks)
    if is_short and late.blocked_s - early.blocked_s > half_s:
        story = "Memory has nearly run out and the loop now waits off its core, as when the machine swaps."
        return _Cause(story, "Use less memory, or ask for more.")
    return None


def _share_story(slow: Spent, early: _Part, late: _Part) -> str:
    before, after = (part.spent_s(lambda e: e.line == slow.line) / part.step_s for part in (early, late))
    return f"The share of a step went from {before:.0%} to {after:.0%} for {place_of(slow.stack)}."


def _judge(account: Account) -> Iterator[Finding]:
    found = (finding for parts in _timings(account) for finding in _in_parts(account, _once_warm(parts)))
    return islice(found, 1)


def _in_parts(account: Account, parts: list[_Part]) -> Iterator[Finding]:
    if parts[-1].step_s < SLOWER * parts[0].step_s or _batches_grew(account, parts[0]):
        return
    early, late = parts[0], parts[-1]
    cost = Estimate(sum(max(0, 1 - early.step_s / max(p.step_s, 1e-9)) * p.account.seconds for p in parts))
    if (severity := severity_of(account, cost)) is None:
        return
    slow, machine = _line_that_grew(early, late)[0], _machine_cause(account, early, late)
    cause = machine or _variable_that_grew(account, slow.stack) or _file_that_grew(account, slow.stack)
    variable, passes_grew = cause and cause.variable, _both_passes_grew(early, late)
    if denormals := _denormals(account) if passes_grew and not machine else None:
        cause, variable = denormals, None
    elif not machine:
        rises = _rises(parts)
        is_rising = rises.count(False) <= bool(cause)  # With what grew in hand, one uneven part is noise.
        is_rising = is_rising and bool(cause or len(parts) == len(PARTS) or _grows_at_its_ends(parts))
        # Without a loader's batches to go by, the variable that grew may be the input itself.
        is_bank = account.training_loader and variable and not variable.has_graph
        if not is_rising or (passes_grew and not is_bank):
            return
        has_episodes = any(entry.detail == "environment" for entry in account.entries)
        if (has_episodes or not cause) and (slow.detail == "environment" or slow.phase == "evaluation"):
            return  # Episodes and generated texts grow longer as a model learns.
        if not cause and slow.phase == "forward" and "model" in marks_of(library_part(slow.stack)):
            severity = "note"  # The model's layers are called more often, as a schedule may have them be.
    story = [
        f"A step took {duration(early.step_s)} early in {loop_name(account)} and {duration(late.step_s)}"
        f" late. That has cost {how_much(account, cost)} so far."
    ]
    if slow.line and not (machine or denormals):
        story.append(_share_story(slow, early, late))
    yield Finding(
        "slowdown",
        severity,
        proven_if_excluded(
            larger_inputs=not passes_grew, slower_machine=cause and cause.is_sure and not machine
        ),
        f"Steps have grown {late.step_s / early.step_s:.1f} times slower",
        () if machine else locations(blame(slow.stack), variable.sites if variable else ()),
        variables=(variable.name,) if variable else (),
        evidence=(*story, cause.story) if cause else tuple(story),
        fixes=(cause.fix if cause else _LOOK,),
        cost_seconds=round(cost.seconds, 2),
    )


@on_cost
def slowdown(evidence: Evidence) -> list[Finding]:
    """Several trainings may have models of different sizes, so only each by itself can be said to slow."""
    several = {account.pid for account in all_to_judge(evidence) if account.name}
    return in_any_account(evidence, lambda a: _judge(a) if a.name or a.pid not in several else ())
