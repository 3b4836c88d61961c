"""One round of looking at a job, however the job was started."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from .. import rules
from ..evidence.run import Evidence
from ..findings import Finding, Report
from ..rules import ending_gate, ranks
from ..rules.ranks.node_summary import Node
from .deeper_checks import Suspicions
from .earlier_runs import earlier_writes
from .gpu import GpuWatch
from .interrupts import Interrupts
from .live_messages import Voice
from .observer import MANY_PROCESSES, Observer
from .other_nodes import Peers
from .stack_sampling import Profiler
from .stalls import Cures, Stalls

FASTEST_TICK_S, SLOWEST_TICK_S = 0.15, 1.0
SLOWEST_CROWDED_TICK_S = 3  # for a job of many processes that is getting on
YOUNG_LOOP_S = 14  # A short run needs close ticks, whatever they cost.
TICKS_SHARE_OF_A_CORE = 0.0025
DIAGNOSE_EVERY_S, DIAGNOSE_AT_LEAST_EVERY_S = 2, 300
LAST_WORDS_S, LAST_WORDS_AFTER_FAILURE_S = 2, 8


def _are_over(nodes: list[Node]) -> bool:
    return all(node.is_over for node in nodes)


class Judge:
    """Asks the rules about the job, with what its other nodes have said."""

    def __init__(self, evidence: Evidence, peers: Peers | None = None) -> None:
        self._evidence, self._peers = evidence, peers or Peers(None, "", "")
        self._costs: list[Finding] | None = None
        self._told: Node | None = None  # the digest that was made for the other nodes in this round

    def has_news(self, stall_changed: bool) -> bool:
        """Begins a round: keeps this node's digest fresh, and says whether a stall should be judged again."""
        evidence, peers = self._evidence, self._peers
        self._told = None
        if not (peers.has_folder and ranks.is_distributed(evidence)):
            return stall_changed
        if stall_changed or peers.is_due:
            self._told = rules.digest(evidence, self._costs)
            peers.tell(self._told)
        return (bool(evidence.stall) and peers.listen()) or stall_changed

    def hang(self) -> Finding | None:
        evidence = self._evidence
        if len(evidence.stall) < 2 or not ranks.is_distributed(evidence):
            return rules.hang(evidence)
        return rules.hang(evidence, self._nodes())

    def _nodes(self) -> list[Node]:
        return [self._told or rules.digest(self._evidence, None), *self._peers.nodes]

    def objection_to_ending(self, hang: Finding) -> ending_gate.Objection | None:
        nodes = self._nodes() if ranks.is_distributed(self._evidence) else []
        return ending_gate.objection(self._evidence, hang, nodes)

    def early_warnings(self) -> list[Finding]:
        evidence = self._evidence
        self._costs = rules.early_costs(evidence)
        if self._costs is None or not ranks.is_distributed(evidence):
            return rules.early_warnings(evidence, self._costs)
        self._peers.listen()
        nodes = [rules.digest(evidence, self._costs), *self._peers.nodes]
        return rules.early_warnings(evidence, self._costs, nodes)

    def announce_end(self) -> None:
        """Lets the other nodes come to the same verdict before they see this one's ranks vanish."""
        self._peers.wait_until(_are_over, LAST_WORDS_S)

    def report(self) -> Report:
        evidence = self._evidence
        if not ranks.is_distributed(evidence):
            return rules.report(evidence)
        own = rules.digest(evidence, rules.costs(evidence))
        if evidence.end is not None:
            self._peers.tell(own)
            is_puzzled = evidence.failed and not evidence.end.ended_by_unstall
            self._peers.wait_until(_are_over, LAST_WORDS_AFTER_FAILURE_S if is_puzzled else LAST_WORDS_S)
        return rules.report(evidence, self._peers.remarks, [own, *self._peers.nodes])


class Lookout:
    """`on_stall` hears of each change in a stall, with the hang if it is one, before the user is told.

    It returns whether the user should be told.
    """

    def __init__(
        self,
        observer: Observer,
        voice: Voice,
        wait_for_end: Callable[[float], bool],
        fixes: Sequence[str] = (),
        on_stall: Callable[[Finding | None], bool] = lambda _hang: True,
        judge: Judge | None = None,
        stop_requests: Callable[[], int] = lambda: 0,
        on_warnings: Callable[[list[Finding]], None] = lambda _warnings: None,
    ) -> None:
        self._on_warnings = on_warnings
        self._observer, self._voice, self._on_stall = observer, voice, on_stall
        self._gpu, self._cures = GpuWatch(observer, voice), Cures(observer, tuple(fixes))
        self._interrupts = Interrupts(observer, stop_requests)
        self._stalls = Stalls(observer, wait_for_end, self._gpu.devices, self._interrupts)
        self._profiler = Profiler(observer)
        self._suspicions = Suspicions(observer)
        self._judge = judge or Judge(observer.evidence)
        self._diagnosed_t = 0.0
        self._warned_of: set[str] = set()
        self.pause_s = FASTEST_TICK_S  # until the next round

    def safely(self, step: Callable[[], object]) -> None:
        """Whatever goes wrong in the watcher, the job goes on and its exit status is passed on."""
        try:
            step()
        except Exception as error:
            self._observer.missing(
                f"part of the evidence ({step.__qualname__})", f"unstall failed with {error!r}"
            )

    def _check_for_hang(self) -> None:
        if not self._judge.has_news(self._stalls.look()):
            return
        evidence = self._observer.evidence
        hang = self._judge.hang()
        if self._interrupts.overrule(hang):
            return
        if hang is not None:
            self._observer.archive.keep_stall()
        if hang is not None and self._cures.rescue(hang):
            self._interrupts.forget()
            return
        if self._on_stall(hang):
            self._voice.on_stall(evidence, hang)

    def _is_settled(self) -> bool:
        evidence = self._observer.evidence
        loops = map(evidence.progress, evidence.trainers[:1])
        return not evidence.stall and any(loop.last_t - loop.began_t > YOUNG_LOOP_S for loop in loops)

    def _pace(self, cost_s: float) -> None:
        age = self._observer.now()
        slowest_s = min(SLOWEST_TICK_S, age / 40)
        if self._is_settled():
            is_crowded = len(self._observer.tick.samples) > MANY_PROCESSES
            slowest_s = SLOWEST_CROWDED_TICK_S if is_crowded else SLOWEST_TICK_S
        wanted_s = max(min(SLOWEST_TICK_S, age / 100), cost_s / TICKS_SHARE_OF_A_CORE)
        self.pause_s = max(FASTEST_TICK_S, min(slowest_s, wanted_s))

    def _warn_early(self) -> None:
        t, evidence = self._observer.now(), self._observer.evidence
        rest_s = min(t / 3 if self._is_settled() else t / 6, DIAGNOSE_AT_LEAST_EVERY_S)
        if t - self._diagnosed_t > max(DIAGNOSE_EVERY_S, rest_s) and not evidence.stall:
            self._diagnosed_t = t
            warnings = self._judge.early_warnings()
            if kinds := {warning.kind for warning in warnings} - self._warned_of:
                self._profiler.catch_up()
                warnings = self._judge.early_warnings()
                self._warned_of |= kinds & {warning.kind for warning in warnings}
            self._voice.warn(warnings)
            self._on_warnings(warnings)

    def look(self) -> None:
        began = time.thread_time()
        for step in (
            self._observer.observe,
            self._profiler.look,
            self._suspicions.look,
            self._gpu.look,
            self._check_for_hang,
            self._warn_early,
        ):
            self.safely(step)
        self.safely(lambda: self._pace(time.thread_time() - began))

    def _close(self) -> None:
        self._interrupts.finish()
        self._observer.observe(last=True)
        self._profiler.finish()
        self._gpu.finish()
        for write in earlier_writes(self._observer.evidence):
            self._observer.add(write)

    def finish(self) -> None:
        self.safely(self._close)
