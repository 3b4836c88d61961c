"""The loop waits for its data, from a loader, an environment or its own code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...evidence.base import Stack, passes_through, user_frames
from ...evidence.events import LoaderSeen, LoaderUsed
from ...evidence.ranks import Rank
from ...evidence.run import Evidence
from ...evidence.training import StreamSeen
from ...findings import Finding, Severity
from ...units import duration, plural
from .. import advice
from ..certainty import proven_if_excluded
from ..model import timeline
from ..model.chores import makes_up_data, only_waits
from ..model.known_frames import marks_of
from ..model.loading import loading_place, restart_s, shares_of_loading
from ..model.memory_series import rising_floor, series_of
from ..model.time_account import Account, Estimate, Spent, grouped
from ..phrases import blame, locations, package
from ..registry import on_cost
from . import loading_advice
from .loading_advice import Pipeline
from .loop_costs import (
    HABIT,
    NAMED_SHARE,
    gain,
    has_exact_samples,
    how_much,
    in_any_account,
    places,
    severity_of,
    top_lines,
    where_it_goes,
)
from .loop_overhead import told_collections_s

SUMMARY = "Training is waiting for data"
NEVER_REST = 0.75  # Workers that load for this share of the time set the loop's pace.
MOSTLY_IDLE = 1 / 3  # Workers that load for less than this share of the loop's wait are not its cause.
USUAL_SIMULATION = 1 / 2  # An environment is part of the task, so up to this share of the loop is accepted.
KEPT_WAITING = 1 / 20  # of the loop. One that waits less has workers that keep up, whatever they take.
FAST_GROWTH = 30e6  # bytes a second. On a virtual machine, first writes to it take a twentieth of the time.
RIVAL = 0.4  # of the costliest line. One that costs this much may be what the fix is fitted to.
_FEWER_LARGER = "Send fewer, larger batches, each as a few tensors and not many Python objects."
_BATCH_TRANSFORMS = (
    "Make batch_tfms cheaper, or move the work to item_tfms, which the workers run. More workers alone"
    " would not help."
)
_AHEAD = (
    "Make the batches in workers while the model computes. Put the code in a Dataset, and use:\n"
    "DataLoader(dataset, batch_size=None, num_workers=2)"
)
Diagnosis = tuple[str, list[Stack], list[str]]  # a cause, the stacks that show it, and fixes


class _Loading:
    """A loader that the loop waits for, and what its batches cost the processes that make them."""

    def __init__(self, account: Account, loader: LoaderSeen, totals: LoaderUsed) -> None:
        self.account, self.loader, self.totals, evidence = account, loader, totals, account.evidence
        self.workers = set(timeline.workers_of(evidence, account.pid, loader.loader))
        self.used = used = timeline.usage(evidence, account.from_t, account.to_t)
        pids = self.workers or {account.pid}
        loops = [evidence.progress(pid) for pid in pids]
        cpu_s, queued_s = (sum(each[pid] for pid in pids) for each in (used.main_cpu_s, used.main_queued_s))
        self.batches = max(1, sum(loop.fetches for loop in loops))
        self.batch_s = sum(loop.fetch_s for loop in loops) / self.batches
        self.batch_cpu_s = min(self.batch_s, sum(loop.fetch_cpu_s for loop in loops) / self.batches)
        ready_s = self.batch_cpu_s * (1 + queued_s / cpu_s if cpu_s else 1)
        self.blocked_s = max(0, self.batch_s - ready_s)  # for a disk or a server, and not for a core
        loop = evidence.progress(account.pid)
        self.taken = account.steps * loop.batches / max(1, loop.iterations)  # batches, within the account

    @property
    def busy_s(self) -> float:
        """How long each worker was loading."""
        return self.batch_s * self.taken / max(1, self.loader.workers)

    def has_growing_workers(self) -> bool:
        """The kernel must find and clear each new page, so a worker that leaks fast also loads slowly."""
        series = series_of(self.account.evidence)
        rises = (rising_floor(series.get(worker, [])) for worker in self.workers)
        return any(rise and rise.per_second > FAST_GROWTH for rise in rises)

    def crowded_out_s(self) -> float:
        """Return what the loop lost by queueing for cores behind its own workers, outside its waits."""
        account, used, pid = self.account, self.used, self.account.pid
        loading_s = sum(used.cpu_s[worker] for worker in self.workers)
        if not (loading_s and used.cpu_s[pid]) or self.busy_s < NEVER_REST * account.seconds:
            return 0
        rivals_s = used.cpu_s.total() - used.cpu_s[pid] + used.others_core_s
        scale, waited_s = account.seconds / used.seconds, account.change(lambda reading: reading.wait_s)
        lost_s = min(
            used.main_queued_s[pid] * scale, account.seconds - waited_s - used.main_cpu_s[pid] * scale
        )
        return max(0, lost_s) * loading_s / rivals_s

    def pipeline(self, waited_s: float, cost: Estimate) -> Pipeline:
        account, used, evidence = self.account, self.used, self.account.evidence
        machine, taken = evidence.start.machine, max(1, self.taken)
        ranks = len({rank.pid for rank in evidence.of(Rank)} & set(evidence.trainers)) or 1
        cores = min(len(machine.cores), machine.cpu_quota_cores or len(machine.cores))
        own_cpu_s = used.cpu_s[account.pid] * account.seconds / used.seconds / taken if used.seconds else 0
        step_cpu_s = max(0, own_cpu_s - (0 if self.workers else self.batch_cpu_s))
        queued = min(1, used.main_queued_s[account.pid] / used.seconds) if used.seconds else 0
        step_s = max(0, account.seconds - waited_s) / taken * (1 - queued)
        return Pipeline(
            self.batch_cpu_s + self.blocked_s,
            self.batch_cpu_s,
            step_s,
            step_cpu_s,
            max(1, cores / ranks),
            account.seconds / max(account.seconds - cost.seconds, 1e-9),
        )

    def _handing_over(self, entries: Sequence[Spent]) -> Diagnosis:
        own = shares_of_loading((entry.stack, entry.seconds) for entry in entries if not entry.is_elsewhere)
        if own:
            place = loading_place(own[0][1])
            cause = f"The workers are mostly idle: the time goes into choosing the samples, in {place}."
            return cause, [own[0][1]], ["Work the sampler's order out once for each epoch."]
        in_main = f"Load in the main process:\n{advice.loader_call(self.loader, num_workers=0)}"
        return (
            "The workers are mostly idle: the time goes into handing batches over.",
            [],
            [_FEWER_LARGER, in_main],
        )

    def diagnosis(self, entries: Sequence[Spent], waited_s: float, cost: Estimate) -> Diagnosis:
        loader, evidence = self.loader, self.account.evidence
        lines = shares_of_loading((entry.stack, entry.seconds) for entry in entries)
        finishing_s = self.totals.finishing_s / max(1, self.totals.batches)
        if finishing_s * self.taken > waited_s / 2:
            stacks = [stack for _, stack in lines if not passes_through(stack, "/fetch.py")][:1]
            where = "".join(f", most of all in {loading_place(stack)}" for stack in stacks)
            cause = (
                f"Each batch then takes {duration(finishing_s)} in the batch transforms, which run in the"
                f" main process{where}."
            )
            return cause, stacks, [_BATCH_TRANSFORMS]
        if loader.workers and self.busy_s < MOSTLY_IDLE * waited_s:
            return self._handing_over(entries)
        lines = [(share, stack) for share, stack in lines[:3] if share > NAMED_SHARE]
        blocked, pipeline = self.blocked_s / max(self.batch_s, 1e-9), self.pipeline(waited_s, cost)
        is_cpu = blocked <= 1 / 2
        nature = (
            f"is CPU work ({1 - blocked:.0%})" if is_cpu else f"is mostly waiting for I/O ({blocked:.0%})"
        )
        where = f"in the main process ({advice.setting(loader, 'num_workers')}=0)"
        if loader.workers:
            where = f"in {plural(loader.workers, 'worker')}"
        cause = f"Loading a batch takes {duration(self.batch_s)} {where}, and {nature}."
        cause += "".join(f" {share:.0%} of it is in {loading_place(stack)}." for share, stack in lines[:2])
        stream = next(
            (s for s in evidence.of(StreamSeen) if (s.pid, s.loader) == (loader.pid, loader.loader)), None
        )
        fix = loading_advice.fitting_fix([s for share, s in lines if share > RIVAL * lines[0][0]], is_cpu)
        is_row_by_row = loading_advice.is_row_by_row(loader, pipeline, [stack for _, stack in lines])
        if fix == loading_advice.ONCE and not stream and is_row_by_row:
            fix = loading_advice.WHOLE_BATCHES.format(size=loader.batch_size)
        workers = loading_advice.more_workers(evidence, loader, pipeline, stream)
        if workers is None:
            cause += " More workers would gain less than a tenth."
        return cause, [stack for _, stack in lines], [fix, workers] if workers else [fix]


def _restarting_s(account: Account) -> float:
    """Return the part of an account's waits that went into starting workers, which is `worker-restart`'s."""
    evidence, loop = account.evidence, account.evidence.progress(account.pid)
    total_s = 0.0
    for loader, totals in timeline.loaders_of(evidence, account.pid):
        before = loader.t < account.from_t  # Then its first start is not in the account.
        total_s += restart_s(evidence, loader, totals) * (1 - before / max(1, totals.epochs))
    return (
        total_s * min(1, account.seconds / max(1e-9, loop.last_t - loop.first_step_t))
        if account.name
        else total_s
    )


def _cost(account: Account, entries: Sequence[Spent]) -> Estimate:
    """Return what a source costs, without the collections in it that are a finding of their own."""
    whole = account.cost(entries)
    own_s = account.cost(entry for entry in entries if "queue" not in marks_of(entry.stack)).seconds
    return Estimate(whole.seconds - min(own_s, told_collections_s(account)), whole.error_s)


def _from_loader(account: Account, entries: list[Spent]) -> Finding | None:
    whole, loaders = _cost(account, entries), timeline.loaders_of(account.evidence, account.pid)
    waited_s = whole.seconds - account.cost_of_time(_restarting_s(account), entries)
    loading = _Loading(account, *loaders[0]) if loaders else None
    is_behind = waited_s > KEPT_WAITING * account.seconds
    crowded_s = account.cost_of_time(loading.crowded_out_s()) if loading and is_behind else 0
    cost = Estimate(waited_s + crowded_s, whole.error_s)
    if (severity := severity_of(account, cost, bool(loading and loading.workers))) is None:
        return None
    if loading is None:
        return _from_own_code(account, entries)
    cause, stacks, fixes = loading.diagnosis(entries, whole.seconds, cost)
    story = f"The loop waited for data for {how_much(account, Estimate(waited_s, whole.error_s))}"
    if crowded_s > waited_s / 10:
        story += f", and lost {duration(crowded_s)} more because the workers had the cores"
    if waited_s < account.seconds / 2 and loading.has_growing_workers():
        severity = "note"
        cause += " The workers' memory also grows fast, which slows them: mend that first."
    return Finding(
        "input-bound",
        severity,
        proven_if_excluded(one_long_stall=account.occasions(entries) >= HABIT),
        SUMMARY,
        locations(*map(user_frames, stacks), loading.loader.site, loading.loader.loop),
        evidence=(f"{story}. If loading were free, {gain(account, cost)}.", cause),
        fixes=tuple(fixes),
        cost_seconds=round(cost.seconds, 2),
    )


def _is_cpu_work(account: Account, cost: Estimate) -> bool:
    used = timeline.usage(account.evidence, account.from_t, account.to_t)
    blocked_s = used.seconds - used.main_cpu_s[account.pid] - used.main_queued_s[account.pid]
    others = (entry for entry in account.entries if entry.phase != "data")
    slept_s = sum(entry.seconds for entry in others if entry.stack and only_waits(entry.stack[0].text))
    return blocked_s - slept_s < cost.seconds / 2


def _makers_compute(account: Account, cost: Estimate) -> bool:
    """Tell whether what the loop waits for is CPU work, in whichever thread or process."""
    used = timeline.usage(account.evidence, account.from_t, account.to_t)
    return sum(used.cpu_s.values()) > account.seconds - cost.seconds / 2


def _more_processes(account: Account, stack: Stack, cost: Estimate, has_processes: bool) -> tuple[str, ...]:
    """Return advice to step environments side by side, unless they compute and no core is free for that."""
    used = timeline.usage(account.evidence, account.from_t, account.to_t)
    if _makers_compute(account, cost) and timeline.free_cores(account.evidence, used) < NEVER_REST:
        return ()
    if has_processes:
        return ("Run more environments, each in its own process. That also makes each rollout larger.",)
    code = "gymnasium.vector.AsyncVectorEnv([make_env] * count)"
    if any(package(frame) == "stable_baselines3" for frame in stack):
        code = "make_vec_env(..., vec_env_cls=SubprocVecEnv)"
    return (f"Step several environments side by side, each in its own process:\n{code}",)


def _own_fixes(account: Account, entries: Sequence[Spent], cost: Estimate, stack: Stack) -> tuple[str, ...]:
    is_waiting = entries[0].is_elsewhere or "queue" in marks_of(entries[0].stack)
    if entries[0].detail == "environment":
        return "Make the environment's step cheaper.", *_more_processes(account, stack, cost, is_waiting)
    if is_waiting and not _makers_compute(account, cost):
        return (
            "What makes the batches mostly waits, as for a disk or a server. Run more of it at once, in more"
            " threads:\nThreadPoolExecutor(max_workers=16)",
        )
    if is_waiting:
        return (
            "Make the code that fills the queue cheaper, or run more producers, each in its own process.",
        )
    return loading_advice.fitting_fix([stack], _is_cpu_work(account, cost)), _AHEAD


def _from_own_code(account: Account, entries: list[Spent]) -> Finding | None:
    cost, lines = _cost(account, entries), top_lines(entries)
    severity: Severity | None = severity_of(account, cost, "queue" in marks_of(entries[0].stack))
    if severity is None or not lines or account.occasions(entries) < HABIT:
        return None
    is_simulated = entries[0].detail == "environment"
    if is_simulated and cost.seconds - cost.error_s < USUAL_SIMULATION * account.seconds:
        severity = "note"
    fixes = _own_fixes(account, entries, cost, lines[0][1])
    if lines[0][0] > 1 / 2 and makes_up_data(blame(lines[0][1])[0].text):
        if severity == "note":
            return None
        severity, fixes = "note", ("Make these numbers once, before the loop, if it can reuse them.",)
    source = "Stepping its environments" if is_simulated else "Getting its batches"
    elsewhere = " Another thread or process runs that." if entries[0].is_elsewhere else ""
    return Finding(
        "input-bound",
        severity,
        proven_if_excluded(biased_samples=has_exact_samples(account.evidence)),
        "Training is waiting for its environments" if is_simulated else SUMMARY,
        places(entries),
        evidence=(
            f"{source} took the loop {how_much(account, cost)},"
            f" {duration(cost.seconds / max(1, account.steps))} a step. If that were free,"
            f" {gain(account, cost)}.",
            where_it_goes(lines) + elsewhere,
        ),
        fixes=fixes,
        cost_seconds=round(cost.seconds, 2),
    )


def _judge(account: Account) -> Iterator[Finding]:
    """Each source is judged by itself: the loaders, the environments, and each of the loop's functions."""

    def source_of(entry: Spent) -> tuple[object, ...]:
        site = entry.site if entry.detail == "own" else None
        return entry.detail, site and (site.file, site.function)

    for _, entries in grouped((entry for entry in account.entries if entry.phase == "data"), source_of):
        if found := (_from_loader if entries[0].detail == "loader" else _from_own_code)(account, entries):
            yield found


@on_cost
def input_bound(evidence: Evidence) -> list[Finding]:
    return in_any_account(evidence, _judge)
