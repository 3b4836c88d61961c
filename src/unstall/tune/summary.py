"""Puts the result of tuning into words, with what the trials did not meet and a whole run may."""

from __future__ import annotations

import os
import shlex
from itertools import pairwise

from ..evidence.events import FileUsed
from ..render import tune
from ..render.terminal import Page
from ..rules import advice
from ..units import plural, size
from . import throughput
from .arguments import fill
from .batch_size import Sizes
from .budget import amount
from .loader_settings import Inputs
from .result import Speed, Tuning, Values, spell
from .trial import Run
from .trial_series import Session, rate

_SAME_SPEED = 1.1  # Short trials cannot tell apart two speeds that are closer than this.
_STEADY_GROWTH_BYTES = 100_000  # a step


def _growth_per_step(run: Run) -> float:
    late = [step.held_bytes for step in run.steps[len(run.steps) // 2 :]]
    rises = [after - before for before, after in pairwise(late)]
    return sum(rises) / len(rises) if len(rises) >= 4 and min(rises) > _STEADY_GROWTH_BYTES else 0


def _not_met(run: Run) -> list[str]:
    if not run.iterations:
        return ["No PyTorch loop was seen, so each trial ran the command to its end."]
    remarks = []
    if not run.steps:
        remarks.append("No backward pass ran, so neither training nor GPU memory was measured.")
    if growth := _growth_per_step(run):
        remarks.append(
            f"Memory was still growing by {size(growth)} a step. If that goes on, no value fits for long:"
            " `unstall run` finds what grows."
        )
    if run.done and run.done.optimizer_idle:
        remarks.append("No optimizer update was seen, and its state may take more memory.")
    if run.done or run.status is None:
        frozen = run.done.frozen_bytes if run.done else 0
        unfreezing = f"unfreezing the {size(frozen)} of frozen weights" if frozen else "later unfreezing"
        varied = " (batch shapes did vary)" if run.done and run.done.shapes_vary else ""
        remarks.append(
            f"Whatever comes after step {run.iterations:,}: validation, saving a checkpoint, {unfreezing},"
            f" or the longest batch{varied}."
        )
    else:
        remarks.append(
            f"The job ended by itself after {plural(run.iterations, 'step')}. A longer one may meet a longer"
            " batch, other validation or later unfreezing."
        )
    return remarks


def files_written(session: Session) -> list[str]:
    used = (event for tried in session.history for event in tried.run.all(FileUsed))
    return list(dict.fromkeys(event.path for event in used if event.wrote))


def _nothing_fits(session: Session, what: str) -> Page:
    budget, last = session.budget, session.history[-1]
    needs, lines = amount(session.result.smallest_needs_bytes or 0), []
    if last.run.ending == "ran":
        lines.append(f"{what} needs {needs}.")
    elif last.run.ram_ran_out:
        lines.append(f"{what} needs more than {amount(last.run.ram_bytes)} of RAM, where it was stopped.")
    else:
        lines += [f"{what} ran out of memory before its need could be measured:", last.run.error_line()]
        return tune.section("NO FIT", lines, "bold red")
    lines.append(f"The budget is {budget.describe()}, less a margin of {budget.margin * 100:g}%.")
    return tune.section("NO FIT", lines, "bold red")


def _speed_of(result: Tuning, values: Values) -> float:
    return next((t.per_second or 0 for t in reversed(result.trials) if t.fits and t.values == values), 0)


def _largest(session: Session, sizes: Sizes) -> Page:
    result, budget = session.result, session.budget
    peak, total = result.peak_bytes or 0, budget.total_bytes
    steps = next(t.steps for t in reversed(result.trials) if t.fits and t.values == result.best)
    length = f"a run of {plural(steps, 'step')}" if steps else "a second run"
    proof = f"Confirmed by {length}" if result.confirmed else "Not confirmed by a longer run"
    lines = [
        spell(result.best),
        f"{proof}: its peak of {amount(peak)} leaves a margin of {amount(total - peak)}"
        f" ({1 - peak / total:.1%}) in {budget.describe()}.",
    ]
    if all(result.best[each.name] == each.high for each in sizes.ranges):
        lines.append("That is the top of the range, so a larger value may fit too.")
        peaks = [trial.peak_bytes for trial in result.trials if trial.fits]
        if len(peaks) > 2 and max(peaks) < 1.02 * min(peaks):
            lines.append("Memory hardly changed with it. Check that the job uses the value.")
    elif any(trial.outcome == "no-steps" for trial in result.trials):
        lines.append("Larger values left the job with no step to take, as when a batch exceeds the data.")
    return tune.section("LARGEST" if result.status == "done" else "SO FAR", lines, "bold green")


def _fastest(result: Tuning) -> list[str]:
    if not result.fastest or len({spell(trial.values) for trial in result.trials if trial.fits}) < 2:
        return []
    top, largest = _speed_of(result, result.fastest), _speed_of(result, result.best)
    line = f"{spell(result.fastest)}, of those tried, at {rate(top)} {result.unit}/s."
    if result.fastest != result.best and largest:
        same = ", which is the same within the noise" if top < _SAME_SPEED * largest else ""
        line += f" The largest runs at {rate(largest)}{same}."
    return [line]


def _accumulate(result: Tuning, sizes: Sizes) -> list[str]:
    plan = result.accumulation
    if plan is None or sizes.batch is None:
        return []
    whose = {"given": "", "default": ", the script's default", "range": ", the top of the range"}
    original = f"{plan.original_batch}{whose[sizes.original_source]}"
    other = [] if sizes.original_source == "given" else ["For another, give --effective-batch."]
    if plan.steps == 1:
        if sizes.original_source == "range":
            return []
        return [" ".join([f"No gradient accumulation is needed for a batch of {original}.", *other])]
    nearly = "" if plan.effective_batch == plan.original_batch else f"{plan.effective_batch}, the nearest to "
    advice = (
        f"{sizes.batch.name}={plan.batch} with {plan.steps} steps of gradient accumulation keeps an effective"
        f" batch of {nearly}{original}."
    )
    kept = "Gradients then stay in memory between steps, so tune again once it is in the script."
    return [" ".join([advice, *other]), kept]


def _frontier(result: Tuning) -> list[str]:
    rows = []
    for values in result.frontier:
        peak = max(trial.peak_bytes for trial in result.trials if trial.fits and trial.values == values)
        speed = _speed_of(result, values)
        rows.append(
            f"{spell(values):26}{amount(peak):>10}" + (f"{rate(speed):>10} {result.unit}/s" * bool(speed))
        )
    return ["\n".join(["Each of these fitted in a short trial:", *rows])] if rows else []


def _closing(session: Session) -> Page:
    result = session.result
    written = [os.path.relpath(path) for path in files_written(session)]
    more = f" and {len(written) - 5} more" if len(written) > 5 else ""
    page = tune.section("NOT SEEN", result.unseen)
    page += tune.section("WROTE", [f"The trials saved {', '.join(written[:5])}{more}."] if written else [])
    if result.status == "interrupted":
        page += tune.section("STOPPED", [f"Interrupted after {plural(len(result.trials), 'trial')}."])
    return page + (tune.failure(result.error) if result.error else [])


def of_sizes(session: Session, sizes: Sizes) -> Page:
    result = session.result
    if result.status == "nothing-fits":
        smallest = spell({each.name: each.low for each in sizes.ranges})
        return _nothing_fits(session, f"Nothing in this range fits: {smallest}") + _closing(session)
    if not result.best:
        return _closing(session)
    page = tune.section("FRONTIER", _frontier(result)) + _largest(session, sizes)
    page += tune.section("FASTEST", _fastest(result)) + tune.section("ACCUMULATE", _accumulate(result, sizes))
    if result.confirmed:
        words = fill(session.command, result.best)
        is_script = words[0].endswith(".py") or words[0] in ("-m", "-c")
        page += tune.command(shlex.join(["python"] * is_script + words))
    return page + _closing(session)


def _measured(speed: Speed, unit: str) -> str:
    spread = f"{rate(speed.lowest)} to {rate(speed.highest)} in {speed.runs} runs"
    return f"{rate(speed.per_second)} {unit}/s ({spread})"


def _edits(inputs: Inputs) -> list[str]:
    best, original, edits = inputs.best, inputs.original, []
    if inputs.loader and best.loader_arguments() != original.loader_arguments():
        site = inputs.loader.site
        where = f"At {os.path.relpath(site[0].file)}:{site[0].line}" if site else "Where the loader is built"
        arguments = best.loader_arguments() if best.num_workers else {"num_workers": 0}
        edits.append(f"{where}:\n{advice.loader_call(inputs.loader, **arguments)}")
        if not best.num_workers:
            unused = (
                advice.setting(inputs.loader, name) for name in ("prefetch_factor", "persistent_workers")
            )
            edits.append(f"Remove {' and '.join(unused)} if they are there.")
        if (best.num_workers, best.persistent_workers) != (original.num_workers, original.persistent_workers):
            edits.append("This changes the random numbers that augmentation draws.")
    if best.torch_threads != original.torch_threads:
        edits.append(f"Before training:\ntorch.set_num_threads({best.torch_threads})")
    if best.remedies:
        edits.append(f"Start the job with:\nunstall run --fix-only {','.join(best.remedies)} ...")
    return edits


def of_inputs(session: Session, inputs: Inputs) -> Page:
    result, page = session.result, Page()
    before, after = result.speed_before, result.speed_after
    if result.status == "nothing-fits":
        page = _nothing_fits(session, "The job as it is")
    elif before and after and result.gain:
        lines = [
            f"{result.gain:.2f} times as fast, with a peak of {amount(result.peak_bytes or 0)}.",
            f"As it is: {_measured(before, result.unit)}",
            f"Tuned:    {_measured(after, result.unit)}",
        ]
        page = tune.section("FASTER", lines, "bold green") + tune.section("WRITE", _edits(inputs))
    elif before:
        lines = ["Keep the job as it is.", f"It runs at {_measured(before, result.unit)}."]
        if after:
            lines.append(f"With {spell(result.fastest)} it ran at {_measured(after, result.unit)}.")
            lines.append(f"That is inside the noise, or under {throughput.SMALLEST_GAIN - 1:.0%}.")
        page = tune.section("NO GAIN", lines)
    elif edits := _edits(inputs):
        page = tune.section("SO FAR", ["These looked faster, but are not confirmed.", *edits])
    return page + tune.section("LEFT OUT", inputs.skipped) + _closing(session)
