"""The forms of `hot-spot` that are waste inside the forward and backward passes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...evidence.base import passes_through
from ...evidence.events import LoaderSeen
from ...evidence.ranks import Rank
from ...evidence.training import DenseGradient, PaddingSeen
from ...findings import Finding
from ...units import duration
from ..model.chores import chore_of, only_waits
from ..model.known_frames import marks_of
from ..model.time_account import Account, Estimate, Spent, all_to_judge, grouped
from ..phrases import blame, library_part, locations, package
from .loop_costs import (
    HABIT,
    gain,
    how_much,
    loop_name,
    places,
    severity_of,
    top_lines,
    where_it_goes,
)

LOPSIDED, LOPSIDED_WITH_RANKS = 10, 5  # times the forward pass. Convolutions on a CPU can reach half of that.
MOSTLY_PADDING = 1 / 2  # With less, grouping by length could not even double the pace.
GROUPED_LENGTH = 1.2  # times the mean: the longest in a batch of sequences of like length
UNEVEN_PADDING = 0.8  # Below this, padding that only evens out each batch's sequences is what everybody pays.
FEW_ROWS = 0.05  # of a table, for a sparse gradient to be much cheaper than a dense one
BACKWARD_FOR_FORWARD = 2  # A layer's backward pass takes about this many times as long as its forward pass.
# A loop's header or a write to one item, with no matrix product. No layer, frozen or not, spends its time so.
_ITEM_BY_ITEM = re.compile(r"(?!.*@)\s*((for|while) |[\w.]+\[[^:]*\]\s*[-+*/]?=(?!=))")
_SPARSE_OPTIMIZERS = ("SGD", "Adagrad", "")
WHOLE_TENSORS = "If it loops over items in Python, compute on whole tensors or arrays in one call."
_SLICES = (
    "Look in the forward pass for a loop that indexes, or writes into, one large tensor. Each turn's gradient"
    " is as large as all of it. Split it once:\nfor part in tensor.unbind(1):"
)
_EXCHANGE_LESS = (
    "Give each exchange more work, with a larger batch. If you accumulate gradients, skip it in all but the"
    " last part:\nwith model.no_sync():"
)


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
                    f"{WHOLE_TENSORS} Work out once, before the loop, whatever is the same in every step.",
                ),
                cost_seconds=round(cost.seconds, 2),
            )
    return None


def _is_plain_python(entry: Spent) -> bool:
    """Tell whether a sample is in another library than torch, or in code of the user's that is no layer."""
    library = library_part(entry.stack)
    is_layer = "model" in marks_of(entry.stack) and not _ITEM_BY_ITEM.match(entry.stack[0].text)
    is_in_model = "torch" in map(package, library) if library else is_layer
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
        "torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_id)"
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
    if any(passes_through(entry.stack, "/nn/utils/clip_grad.py") for entry in account.entries):
        fix = "Leave the table out of gradient clipping, which fails on sparse gradients. Then give it one"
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


def _passes(account: Account) -> tuple[list[Spent], list[Spent]]:
    """Return all that may be the forward pass, and the backward pass."""
    own = [entry for entry in account.entries if entry.phase != "optimizer" and entry.detail != "loader"]
    return [e for e in own if e.phase != "backward"], [e for e in own if e.phase == "backward"]


def _is_lopsided(account: Account, factor: float) -> bool:
    forward, backward = map(account.cost, _passes(account))
    return backward.seconds > factor * (forward.seconds + forward.error_s) > 0


def _lopsided_backward(account: Account) -> Finding | None:
    """On a GPU the two passes' times are not known apart. A rank that only waits for another is no case."""
    has_ranks = bool(account.evidence.of(Rank))
    judged = all_to_judge(account.evidence) if has_ranks else [account]
    if account.gpu or not all(
        _is_lopsided(a, LOPSIDED_WITH_RANKS if has_ranks else LOPSIDED) for a in judged
    ):
        return None
    rest, backward = _passes(account)
    forward, whole = account.cost(rest), account.cost(backward)
    cost = Estimate(whole.seconds - BACKWARD_FOR_FORWARD * forward.seconds, forward.error_s)
    if any(chore_of(entry.stack) for entry in backward) or not (severity := severity_of(account, cost)):
        return None
    return Finding(
        "hot-spot",
        "note" if has_ranks else severity,  # Every job of several ranks has to exchange its gradients.
        "likely",
        f"The backward pass takes {whole.seconds / forward.seconds:.0f} times as long as the forward pass",
        locations(*(blame(stack)[:1] for part in (rest, backward) for _, stack in top_lines(part)[:1])),
        evidence=(
            f"It took {how_much(account, whole)}, where about twice the forward pass is usual."
            + " That includes exchanging gradients with the other ranks." * has_ranks,
        ),
        fixes=(_EXCHANGE_LESS if has_ranks else _SLICES,),
        cost_seconds=round(cost.seconds, 2),
    )


def largest_waste(account: Account) -> Finding | None:
    """These are shares of the same passes, so only one is told. The last says least about its cause."""
    found = filter(None, (_padding(account), _dense_gradient(account), _untrained_work(account)))
    largest = max(found, key=lambda each: (each.severity == "problem", each.cost_seconds), default=None)
    return largest or _lopsided_backward(account)
