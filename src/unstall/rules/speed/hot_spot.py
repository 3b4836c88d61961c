"""The loop's time goes into work that does not train the model, or is wasted inside the model's passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...evidence.events import LoaderSeen
from ...evidence.run import Evidence
from ...evidence.training import DenseGradient, PaddingSeen
from ...findings import Certainty, Finding
from ...units import duration, plural
from ..certainty import proven_if_excluded
from ..model import timeline
from ..model.chores import chore_of, only_waits
from ..model.known_frames import mark_of, marks_of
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

USUAL_EVALUATION = 1 / 2  # Up to this share of the loop is accepted from an evaluation once an epoch.
ADVISED_EVALUATION = 1 / 20  # of the loop
STANDS_OUT = 1 / 3  # of an evaluation. A line with less is only one of the model's layers.
EXTRA_EVALUATIONS = 2  # Some frameworks also evaluate before the first epoch and after the last.
MOSTLY_PADDING = 1 / 2  # With less, grouping by length could not even double the pace.
GROUPED_LENGTH = 1.2  # times the mean: the longest in a batch of sequences of like length
UNEVEN_PADDING = 0.8  # Below this, padding that only evens out each batch's sequences is what everybody pays.
FEW_ROWS = 0.05  # of a table, for a sparse gradient to be much cheaper than a dense one
BACKWARD_FOR_FORWARD = 2  # A layer's backward pass takes about this many times as long as its forward pass.

_EVALUATE_LESS = {
    "transformers": 'TrainingArguments(..., eval_strategy="steps", eval_steps={steps})',
    "lightning": "Trainer(..., val_check_interval={steps}, check_val_every_n_epoch=None)",
    "pytorch_lightning": "Trainer(..., val_check_interval={steps}, check_val_every_n_epoch=None)",
    "stable_baselines3": "EvalCallback(..., eval_freq=...)  # {times} times what it is",
}
_EVALUATION_OPTION = r"[-\w.+]*(val(uation|idation)?[-_](check[-_])?(interval|steps|every\w*|freq\w*))"
_WHOLE_TENSORS = "If it loops over items in Python, compute on whole tensors or arrays in one call."
_SPARSE_OPTIMIZERS = ("SGD", "Adagrad", "")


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
        fixes.append(_WHOLE_TENSORS)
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


def _untrained_work(account: Account) -> Finding | None:
    """Trained work takes longer backwards, so what takes far longer than that is something else."""
    forward = (
        entry for entry in account.entries if entry.phase == "forward" and entry.line and not account.gpu
    )
    backward = account.cost(entry for entry in account.entries if entry.phase == "backward")
    for _, entries in grouped(forward, lambda entry: entry.line and (entry.line.file, entry.line.function)):
        # A frozen network has no backward pass either, and simply costs what it costs.
        entries = [entry for entry in entries if _is_plain_python(entry)]
        whole = account.cost(entries)
        cost = Estimate(whole.seconds - backward.seconds, whole.error_s)
        if (
            backward.seconds
            and (severity := severity_of(account, cost))
            and account.occasions(entries) >= HABIT
        ):
            return Finding(
                "hot-spot",
                severity,
                "likely",
                f"Work on the way to the loss takes {whole.seconds / account.seconds:.0%} of"
                f" {loop_name(account)}",
                places(entries),
                evidence=(
                    f"It took {how_much(account, whole)}. All of the backward pass took"
                    f" {duration(backward.seconds)}, so little of that work is trained.",
                    where_it_goes(top_lines(entries)),
                ),
                fixes=(
                    f"{_WHOLE_TENSORS} Work out once, before the loop, whatever is the same in every step.",
                ),
                cost_seconds=round(cost.seconds, 2),
            )
    return None


def _is_plain_python(entry: Spent) -> bool:
    """Tell whether a sample is in another library than torch, or in the user's code outside any module."""
    library = library_part(entry.stack)
    is_in_model = "torch" in map(package, library) if library else "model" in marks_of(entry.stack)
    return not (is_in_model or chore_of(entry.stack) or only_waits(entry.stack[0].text))


def _waste(account: Account, phases: Sequence[str], share: float) -> Estimate:
    """Return a share of the time of some phases. Waste costs its time on a GPU too."""
    entries = [entry for entry in account.entries if entry.phase in phases]
    return Estimate(share * sum(entry.seconds for entry in entries), share * account.cost(entries).error_s)


def _padding_fix(loader: LoaderSeen, is_fixed: bool) -> str:
    if not is_fixed:
        return "Put sequences of like length in one batch, and pad each batch only to its own longest."
    if loader.framework == "transformers":
        return (
            'Tokenize without padding="max_length", and pad each batch only to its own longest sequence:\n'
            "Trainer(..., data_collator=DataCollatorWithPadding(tokenizer))"
        )
    return (
        "Pad each batch only to its own longest sequence, in the loader's collate_fn:\n"
        "torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)"
    )


def _padding(account: Account) -> Finding | None:
    loader = account.training_loader
    seen = account.evidence.of(PaddingSeen)
    batch = next((p for p in seen if loader and (p.pid, p.loader) == (loader.pid, loader.loader)), None)
    if loader is None or batch is None or (padding := 1 - batch.mean / batch.length) < MOSTLY_PADDING:
        return None
    is_fixed = batch.longest < (1 - MOSTLY_PADDING) * batch.length
    needed = batch.longest if is_fixed else GROUPED_LENGTH * batch.mean
    cost = _waste(account, ("forward", "backward"), 1 - needed / batch.length)
    if (severity := severity_of(account, cost)) is None:
        return None
    return Finding(
        "hot-spot",
        severity if is_fixed or padding > UNEVEN_PADDING else "note",
        "likely",  # A model may drop the padding before its costly layers.
        f"{padding:.0%} of each batch is padding",
        locations(*((site,) for site in batch.sites[:2]), loader.site, loader.loop),
        evidence=(
            f"In the first {batch.batches} batches, sequences of {batch.mean:.0f} items on average, and"
            f" {batch.longest:.0f} for a batch's longest, are padded to {batch.length}. The model's passes"
            f" spend about {how_much(account, cost)} on padding that could go: {gain(account, cost)}.",
        ),
        fixes=(_padding_fix(loader, is_fixed),),
        cost_seconds=round(cost.seconds, 2),
    )


def _dense_gradient(account: Account) -> Finding | None:
    seen = (t for t in account.evidence.of(DenseGradient) if t.pid == account.pid and t.t < account.to_t)
    tables = list({table.site: table for table in seen if table.rows_used < FEW_ROWS * table.rows}.values())
    if not tables:
        return None
    table, phases = max(tables, key=lambda each: each.rows), account.phase_seconds()
    updating = _waste(account, ("optimizer",), min(1, sum(each.share_of_weights for each in tables)))
    filling_s = max(
        0, phases.get("backward", 0) - BACKWARD_FOR_FORWARD * phases.get("forward", account.seconds)
    )
    cost = Estimate(updating.seconds + filling_s, updating.error_s)
    if (severity := severity_of(account, cost)) is None:
        return None
    fix = "Give the table a sparse gradient"
    if table.optimizer in _SPARSE_OPTIMIZERS:
        fix += ", which rules out weight decay for it:\nnn.Embedding(..., sparse=True)"
    else:
        fix += (
            f", and an optimizer of its own, since {table.optimizer} takes none:\n"
            "nn.Embedding(..., sparse=True)\ntorch.optim.SparseAdam(table.parameters())"
        )
    used = f"about {table.rows_used:,}" if table.rows_used else "very few"
    return Finding(
        "hot-spot",
        severity,
        "likely",  # The backward pass is not timed layer by layer.
        "Every step updates a whole embedding table for a few of its rows",
        locations(*(each.site[:1] for each in sorted(tables, key=lambda each: -each.rows)), table.site),
        evidence=(
            f"A batch uses {used} of the table's {table.rows:,} rows, but its gradient is dense. Filling"
            f" and applying it takes about {how_much(account, cost)}: {gain(account, cost)} with a sparse"
            " one.",
        ),
        fixes=(fix,),
        cost_seconds=round(cost.seconds, 2),
    )


@on_cost
def hot_spot(evidence: Evidence) -> list[Finding]:
    def judge(account: Account) -> Iterator[Finding]:
        wastes = [
            found
            for found in (_padding(account), _dense_gradient(account), _untrained_work(account))
            if found
        ]
        yield from filter(None, (_evaluation(account), *_all_side_work(account)))
        if wastes:  # These are shares of the same passes, so only the largest is told.
            yield max(wastes, key=lambda found: (found.severity == "problem", found.cost_seconds))

    return in_any_account(evidence, judge)
