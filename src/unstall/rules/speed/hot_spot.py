"""The loop's time goes into work that does not train the model, or is wasted inside the model's passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...evidence.run import Evidence
from ...findings import Certainty, Finding
from ...units import duration, plural
from ..certainty import proven_if_excluded
from ..model import timeline
from ..model.chores import only_waits
from ..model.known_frames import mark_of
from ..model.time_account import Account, Estimate, Spent, grouped, line_of
from ..phrases import blame, library_part, locations, package, sentence
from ..registry import on_cost
from .loop_costs import (
    HABIT,
    gain,
    has_exact_samples,
    how_much,
    in_any_account,
    loop_name,
    option_in_command,
    places,
    severity_of,
    top_lines,
    where_it_goes,
)
from .loop_overhead import costly_chores, told_collections_s
from .waste_in_passes import WHOLE_TENSORS, largest_waste

USUAL_EVALUATION = 1 / 2  # Up to this share of the loop is accepted from an evaluation once an epoch.
ADVISED_EVALUATION = 1 / 20  # of the loop
STANDS_OUT = 1 / 3  # of an evaluation. A line with less is only one of the model's layers.
EXTRA_EVALUATIONS = 2  # Some frameworks also evaluate before the first epoch and after the last.

_EVALUATE_LESS = {
    "transformers": 'TrainingArguments(..., eval_strategy="steps", eval_steps={steps})',
    "lightning": "Trainer(..., val_check_interval={steps}, check_val_every_n_epoch=None)",
    "pytorch_lightning": "Trainer(..., val_check_interval={steps}, check_val_every_n_epoch=None)",
    "stable_baselines3": "EvalCallback(..., eval_freq=...)  # {times} times what it is",
}
_EVALUATION_OPTION = r"[-\w.+]*(val(uation|idation)?[-_](check[-_])?(interval|steps|every\w*|freq\w*))"


def _certainty(account: Account) -> Certainty:
    return proven_if_excluded(
        biased_samples=has_exact_samples(account.evidence),
        waiting_for_gpu=account.tells_waits_from_work,
    )


def _evaluation_advice(account: Account, entries: Sequence[Spent], cost: Estimate) -> str:
    """Give the framework's setting where it is a framework that decides when to evaluate."""
    allowed_s = max(account.seconds - cost.seconds, 1e-9) * ADVISED_EVALUATION / (1 - ADVISED_EVALUATION)
    times = min(100, max(2, round(cost.seconds / allowed_s)))
    words, stack = f"Evaluate {times} times less often, or on that much less data", entries[0].stack
    if option := option_in_command(account.evidence, _EVALUATION_OPTION, bool):
        return f"{words}:\n{option[0]}{option[1] * times}"
    marked = [n for n, frame in enumerate(stack) if mark_of(frame) == "evaluation"]
    callers = stack[marked[-1] + 1 :][:1] if marked else ()
    setting = next((_EVALUATE_LESS.get(package(frame)) for frame in callers if not frame.user), None)
    if setting is None:
        return f"{words}."
    steps = times * max(1, round(account.steps / account.occasions(entries, 1)))
    return f"{words}:\n" + setting.format(steps=round(steps, 1 - len(str(steps))), times=times)


def _evaluation(account: Account) -> Finding | None:
    entries = [entry for entry in account.entries if entry.phase == "evaluation"]
    cost = account.cost(entries)
    severity = severity_of(account, cost)
    if severity is None or (occasions := account.occasions(entries)) < HABIT:
        return None
    epochs = [used.epochs for _, used in timeline.loaders_of(account.evidence, account.pid)]
    is_once_an_epoch = len(epochs) > 1 and max(epochs) <= min(epochs) + EXTRA_EVALUATIONS
    if is_once_an_epoch and cost.seconds - cost.error_s < USUAL_EVALUATION * account.seconds:
        severity = "note"
    sites = [(site,) for site, _ in grouped(entries, lambda entry: entry.site)[:1] if site]
    lines = [
        (s, stack) for s, stack in top_lines(entries) if s > STANDS_OUT and blame(stack)[:1] not in sites
    ]
    return Finding(
        "hot-spot",
        severity,
        _certainty(account),
        f"Evaluation takes {cost.seconds / account.seconds:.0%} of {loop_name(account)}",
        locations(*sites, *(blame(stack) for _, stack in lines), blame(entries[0].stack)[-1:]),
        evidence=(
            f"It took {how_much(account, cost)}, on at least {occasions} occasions in"
            f" {plural(account.steps, 'step')}. {sentence(gain(account, cost))} without it.",
            *([where_it_goes(lines)] if lines else ()),
        ),
        fixes=(_evaluation_advice(account, entries, cost),),
        cost_seconds=round(cost.seconds, 2),
    )


def _side_work(account: Account, entries: list[Spent], collecting_s: float) -> Finding | None:
    whole = account.cost(entries)
    cost = Estimate(whole.seconds - collecting_s, whole.error_s)
    severity, lines, site = severity_of(account, cost), top_lines(entries), entries[0].site
    line = line_of(lines[0][1]) if lines else None
    if severity is None or line is None or account.occasions(entries) < HABIT:
        return None
    fixes = ["Do it less often, or on a sample of the data:\nif step % 100 == 0:"]
    if only_waits(line.text):
        severity, fixes = "note", []
    elif not library_part(lines[0][1]):
        fixes.append(WHOLE_TENSORS)
    is_called = site is not None and site.function != line.function and not line.function.startswith("<")
    subject = f"{line.function}()" if is_called else "Work beside the model"
    return Finding(
        "hot-spot",
        severity,
        _certainty(account),
        f"{subject} takes {cost.seconds / account.seconds:.0%} of {loop_name(account)}",
        places(entries),
        evidence=(
            f"It took {how_much(account, cost)}, {duration(cost.seconds / max(1, account.steps))} a step,"
            f" outside the model's passes and the optimizer. {sentence(gain(account, cost))} without it.",
            where_it_goes(lines),
        ),
        fixes=tuple(fixes),
        cost_seconds=round(cost.seconds, 2),
    )


def _all_side_work(account: Account) -> Iterator[Finding | None]:
    """What one function sets aside is one piece of work, and its sleeps are another.

    A chore that is told by its name is left out.
    """

    def piece_of(entry: Spent) -> tuple[object, bool]:
        site, line = entry.site, entry.line
        return site and (site.file, site.function), bool(line and only_waits(line.text))

    told = {entry for chore in costly_chores(account) for entry in chore.entries}
    collecting_s = told_collections_s(account)
    aside = (entry for entry in account.entries if entry.detail == "aside" and entry not in told)
    for _, entries in grouped(aside, piece_of):
        yield _side_work(account, entries, collecting_s)


@on_cost
def hot_spot(evidence: Evidence) -> list[Finding]:
    def judge(account: Account) -> Iterator[Finding]:
        yield from filter(None, (_evaluation(account), *_all_side_work(account), largest_waste(account)))

    return in_any_account(evidence, judge)
