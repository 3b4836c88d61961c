"""Every epoch pays to start the loader's workers again."""

from __future__ import annotations

from typing import NamedTuple

from ...evidence.base import user_frames
from ...evidence.events import LoaderSeen
from ...evidence.run import Evidence
from ...findings import Finding
from ...units import duration, plural
from .. import advice
from ..certainty import proven_if_excluded
from ..model import time_account, timeline
from ..model.loading import loading_place, restart_s, shares_of_loading
from ..model.time_account import Estimate
from ..phrases import at, locations
from ..registry import on_cost
from .loop_costs import NAMED_SHARE, gain, severity_of


class _Restarts(NamedTuple):
    loader: LoaderSeen
    epochs: int
    each_s: float

    @property
    def saving_s(self) -> float:
        """The first start has to be paid in any case."""
        return self.each_s * (self.epochs - 1)

    @property
    def story(self) -> str:
        return (
            f"The loader{at(self.loader.site)} starts {plural(self.loader.workers, 'new worker')} for each of"
            f" {self.epochs:,} epochs, and the loop waits {duration(self.each_s)} for them each time:"
            f" {duration(self.saving_s)} that could be saved."
        )


@on_cost
def worker_restart(evidence: Evidence) -> Finding | None:
    account = time_account.of_whole_loop(evidence)
    if account is None:
        return None
    pid = account.pid
    restarts = [
        _Restarts(loader, used.epochs, restart_s(evidence, loader, used) / used.epochs)
        for loader, used in timeline.loaders_of(evidence, pid)
        if used.epochs > 1 and len(timeline.workers_of(evidence, pid, loader.loader)) > loader.workers
    ]
    waits = [entry for entry in account.entries if entry.detail == "loader"]
    cost = Estimate(account.cost_of_time(sum(each.saving_s for each in restarts), waits))
    if (severity := severity_of(account, cost)) is None:
        return None
    restarts.sort(key=lambda each: -each.saving_s)
    named = [restarts[0], *(each for each in restarts[1:] if each.saving_s > NAMED_SHARE * cost.seconds)]
    loader = named[0].loader
    workers = timeline.workers_of(evidence, pid, loader.loader)
    first_s = sum(evidence.progress(worker).first_fetch_s for worker in workers) / len(workers)
    lines = shares_of_loading((entry.stack, entry.seconds) for entry in waits)
    hot = [stack for _, stack in lines[:1] if first_s > named[0].each_s / 2 and user_frames(stack)]
    return Finding(
        "worker-restart",
        severity,
        proven_if_excluded(slow_batches=any(evidence.progress(worker).fetches > 1 for worker in workers)),
        "Every epoch pays to start its workers again",
        locations(*(each.loader.site for each in named), *map(user_frames, hot), loader.loop),
        evidence=(
            *(each.story for each in named),
            *(
                f"A new worker's first batch takes {duration(first_s)}, most of all in {loading_place(s)}."
                for s in hot
            ),
            f"With workers that stay, {gain(account, cost)}.",
        ),
        fixes=(advice.keep_workers(loader),),
        cost_seconds=round(cost.seconds, 2),
    )
