"""Time in the loop goes into chores, and neither into loading nor into computing."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...evidence.base import Stack
from ...evidence.events import Setting
from ...evidence.run import Evidence
from ...findings import Finding, Severity
from ...units import duration
from ..certainty import proven_if_excluded
from ..model import timeline
from ..model.chores import (
    ANOMALY_DETECTION,
    EMPTYING_CACHE,
    GARBAGE_COLLECTION,
    LOGGING,
    READING,
    SAVING,
    chore_of,
)
from ..model.compiling import compilations
from ..model.known_frames import marks_of
from ..model.time_account import Account, Estimate, Spent, grouped
from ..phrases import blame, library_part, locations, sentence
from ..registry import on_cost
from ..severity import severity_of_time
from .loop_costs import gain, has_exact_samples, how_much, in_any_account, loop_name, severity_of, top_lines

_CHORE_SETTINGS = {
    ("transformers", SAVING): 'TrainingArguments(..., save_strategy="steps", save_steps=500)',
    ("transformers", LOGGING): "TrainingArguments(..., logging_steps=100)",
    ("transformers", EMPTYING_CACHE): "TrainingArguments(..., torch_empty_cache_steps=None)",
    ("lightning", SAVING): "ModelCheckpoint(..., every_n_train_steps=1000)",
    ("lightning", LOGGING): "Trainer(..., log_every_n_steps=100)",
    ("lightning", ANOMALY_DETECTION): "Trainer(..., detect_anomaly=False)",
}
_CHORE_OWNERS = {
    "transformers": re.compile(r"/transformers/trainer\.py$"),
    "lightning": re.compile(r"/(pytorch_lightning|lightning/pytorch)/(loops|trainer)/"),
}
_LESS_OFTEN = "Do it less often:\nif step % 100 == 0:"
_CHORE_FIXES = {
    READING: "Read it once before the loop, or in workers while the model computes:\n"
    "torch.utils.data.DataLoader(dataset, num_workers=2)",
    ANOMALY_DETECTION: "Turn it on only while you hunt a NaN:\ntorch.autograd.set_detect_anomaly(False)",
    GARBAGE_COLLECTION: "Take gc.collect() out of the loop, or call it once an epoch.",
    EMPTYING_CACHE: "Take it out of the loop: torch reuses its cached memory without it.",
}
_FREEZE = (
    "Python collects by itself, and each time walks all of the job's objects. Before the loop, set the"
    " long-lived ones aside:\ngc.collect(); gc.freeze()"
)
# Loading makes many objects, and so sets collections off. Below this share of it, they are part of its cost.
MOSTLY_COLLECTING = 2 / 3
FEWEST_STEPS = 3  # Among fewer, something that is done once would look like a habit.
USUAL_VERSIONS = 4  # of one function: for training and for evaluation, each with a first and a general shape


class Chore(NamedTuple):
    name: str
    entries: list[Spent]
    cost: Estimate
    severity: Severity


def chore_setting(chore: str, library: Stack) -> str | None:
    """Return the setting behind a chore that a framework does, given the frames inside the user's call."""
    owners = (name for name, path in _CHORE_OWNERS.items() if any(path.search(f.file) for f in library))
    return _CHORE_SETTINGS.get((next(owners, ""), chore))


def _anomaly_setting(evidence: Evidence) -> Setting | None:
    return next(
        (s for s in reversed(evidence.of(Setting)) if s.name == "anomaly detection" and s.value), None
    )


def costly_chores(account: Account) -> list[Chore]:
    """Return the chores that cost enough to be told. Those inside loading and evaluation are part of that."""
    own = (e for e in account.entries if e.phase not in ("data", "evaluation") and e.detail != "once")
    groups = dict(grouped(own, lambda entry: SAVING if entry.phase == "saving" else chore_of(entry.stack)))
    if not _anomaly_setting(account.evidence):
        groups.pop(ANOMALY_DETECTION, None)
    costs = {name: account.cost(entries) for name, entries in groups.items() if name}
    # The probe times every collection, also those that Python starts in the middle of any line.
    collecting_s = account.cost_of_time(account.change(lambda reading: reading.gc_s))
    is_asked_for = account.cost(groups.get(GARBAGE_COLLECTION, [])).seconds > collecting_s / 2
    loading = (e for e in account.entries if e.phase == "data" and "queue" not in marks_of(e.stack))
    if is_asked_for or collecting_s > MOSTLY_COLLECTING * account.cost(loading).seconds:
        costs[GARBAGE_COLLECTION] = Estimate(collecting_s)
    return [
        Chore(name, groups.get(name, []), cost, severity)
        for name, cost in costs.items()
        if account.steps >= FEWEST_STEPS and (severity := severity_of(account, cost))
    ]


def told_collections_s(account: Account) -> float:
    """Return the cost of collections that this rule tells of, but that were sampled as other lines' time."""
    told = (chore for chore in costly_chores(account) if chore.name == GARBAGE_COLLECTION)
    return sum(max(0, chore.cost.seconds - account.cost(chore.entries).seconds) for chore in told)


def _finding(account: Account, chore: Chore) -> Finding:
    evidence, name = account.evidence, chore.name
    lines = [stack for _, stack in top_lines(chore.entries)]
    stacks, fix = [blame(stack) for stack in lines], _CHORE_FIXES.get(name, _LESS_OFTEN)
    setting = chore_setting(name, library_part(lines[0])) if lines else None
    if name == ANOMALY_DETECTION and (anomaly := _anomaly_setting(evidence)):
        stacks = [anomaly.site]
        # Where a framework turned it on, the line is the call of that framework, and stays on the stack.
        under = (entry.stack for entry in chore.entries if anomaly.site and anomaly.site[0] in entry.stack)
        setting = chore_setting(name, next(under, ()))
    if name == GARBAGE_COLLECTION and account.cost(chore.entries).seconds < chore.cost.seconds / 2:
        fix = _FREEZE
    if setting:
        fix = f"{fix.splitlines()[0]}\n{setting}"
    loops = [loader.loop for loader, _ in timeline.loaders_of(evidence, account.pid)[:1]]
    return Finding(
        "loop-overhead",
        chore.severity,
        proven_if_excluded(
            biased_samples=name == GARBAGE_COLLECTION or has_exact_samples(evidence),
            waiting_for_gpu=account.tells_waits_from_work,
        ),
        f"{name} takes {chore.cost.seconds / account.seconds:.0%} of {loop_name(account)}",
        locations(*(stacks or loops)),
        evidence=(
            f"It took {how_much(account, chore.cost)}, {duration(chore.cost.seconds / account.steps)} a step."
            f" {sentence(gain(account, chore.cost))} without it.",
        ),
        fixes=(fix,),
        cost_seconds=round(chore.cost.seconds, 2),
    )


@on_cost
def loop_overhead(evidence: Evidence) -> list[Finding]:
    def judge(account: Account) -> Iterator[Finding]:
        return (_finding(account, chore) for chore in costly_chores(account))

    return in_any_account(evidence, judge)


@on_cost
def recompiling(evidence: Evidence) -> Finding | None:
    spans = compilations(evidence)
    versions = 1 + max((span.began.version for span in spans), default=0)
    again = [span for span in spans if span.began.version]
    seconds, wall = sum(span.seconds for span in again), evidence.now
    severity = severity_of_time(seconds, wall)
    if versions <= USUAL_VERSIONS or severity is None:
        return None
    loop = timeline.loop_of(evidence)
    goes_on = loop and max(span.began.t for span in again) > (loop.first_step_t or loop.began_t)
    return Finding(
        "loop-overhead",
        severity,
        proven_if_excluded(one_version_for_each_layer=goes_on),  # Those are all made in the first step.
        f"Compiling the same code again takes {seconds / wall:.0%} of the run",
        locations(min(again, key=lambda span: span.began.t).began.site),  # The backward pass's comes after.
        evidence=(
            f"torch.compile made {versions} versions of one function, because something that it depends on"
            f" keeps changing. Those after the first took {duration(seconds)} of {duration(wall)}.",
        ),
        fixes=(
            "See what changes. Pass a changing number as a tensor, and for changing shapes use"
            " torch.compile(..., dynamic=True):\nexport TORCH_LOGS=recompiles",
        ),
        cost_seconds=round(seconds, 2),
    )
