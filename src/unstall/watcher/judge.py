"""Asks the rules about the job, with what its other nodes have said."""

from __future__ import annotations

from .. import rules
from ..evidence.run import Evidence
from ..findings import Finding, Report
from ..rules import ranks
from .peers import Peers

LAST_WORDS_S, LAST_WORDS_AFTER_FAILURE_S = 2, 8


class Judge:
    def __init__(self, evidence: Evidence, peers: Peers | None = None) -> None:
        self._evidence, self._peers = evidence, peers or Peers(None, "", "")
        self._costs: list[Finding] | None = None

    def has_news(self, stall_changed: bool) -> bool:
        """Keeps this node's digest fresh, and says whether a stall should be judged again."""
        evidence = self._evidence
        if not ranks.is_distributed(evidence):
            return stall_changed
        if stall_changed or self._peers.is_due:
            self._peers.tell(rules.digest(evidence, self._costs))
        return (bool(evidence.stall) and self._peers.listen()) or stall_changed

    def hang(self) -> Finding | None:
        return rules.hang(self._evidence, self._peers.nodes)

    def early_warnings(self) -> list[Finding]:
        self._costs = rules.early_costs(self._evidence)
        if ranks.is_distributed(self._evidence):
            self._peers.listen()
        return rules.early_warnings(self._evidence, self._costs, self._peers.nodes)

    def announce_end(self) -> None:
        """Lets the other nodes come to the same verdict before they see this one's ranks vanish."""
        self._peers.wait_until(lambda nodes: all(node.is_over for node in nodes), LAST_WORDS_S)

    def report(self) -> Report:
        evidence = self._evidence
        if evidence.end is not None and ranks.is_distributed(evidence):
            self._peers.tell(rules.digest(evidence, rules.costs(evidence)))
            is_puzzled = evidence.failed and not evidence.end.ended_by_unstall
            limit_s = LAST_WORDS_AFTER_FAILURE_S if is_puzzled else LAST_WORDS_S
            self._peers.wait_until(lambda nodes: all(node.is_over for node in nodes), limit_s)
        return rules.report(evidence, peers=self._peers.nodes)
