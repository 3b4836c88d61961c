"""All the nodes of a job side by side, and how findings speak of their ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from ...evidence.snapshots import Collective, Group
from ...probe.linux import ranges
from ...units import plural
from ..model import collectives
from ..phrases import at, sentence
from .node_summary import Node, Standing, State

MOST_RUNS, MOST_FOLDS = 6, 6


def numbered(numbers: Iterable[int], noun: str = "rank") -> str:
    """As in "ranks 0-5 and 7"."""
    unique = set(numbers)
    runs = ranges(unique)
    parts = [
        str(part)
        for low, high in runs[:MOST_RUNS]
        for part in (range(low, high + 1) if high - low < 2 else [f"{low}-{high}"])
    ]
    if more := sum(high - low + 1 for low, high in runs[MOST_RUNS:]):
        parts.append(f"{more:,} more")
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"{noun}{'s' * (len(unique) > 1)} {listed}"


def named(ranks: Iterable[Standing]) -> str:
    return numbered(each.rank for each in ranks)


def verb(subjects: Sequence[object], one: str, many: str) -> str:
    return one if len(subjects) == 1 else many


def folded(ranks: Iterable[Standing], key: Callable[[Standing], Hashable]) -> list[list[Standing]]:
    """Ranks that agree, the fewest first: it is the odd ones out that matter."""
    folds: dict[Hashable, list[Standing]] = {}
    for each in ranks:
        folds.setdefault(key(each), []).append(each)
    return sorted(folds.values(), key=len)


def stuck_in(rank: Standing) -> tuple[Group, Collective] | None:
    """The flight recorder's entry for what a rank waits in, or failed in."""
    entries = [(group, each) for group in rank.groups for each in group.collectives]
    if rank.state == "waiting" or (rank.state == "gave-up" and rank.uses_nccl):
        return next((entry for entry in entries if not entry[1].done), None)
    last = [(group, group.collectives[-1]) for group in rank.groups if group.collectives]
    here = [entry for entry in last if entry[1].site[:1] == rank.site[:1]]
    return next(iter(here), None) if rank.state in ("stranded", "gave-up") else None


def call_of(rank: Standing) -> str:
    if (entry := stuck_in(rank)) is None:
        return f"{rank.doing}{at(rank.site)}"
    group, call = entry
    members = f" ({numbered(group.ranks)})" if group.members not in ((), ((0, rank.world - 1),)) else ""
    among = "" if group.name == "0" else f" of group {group.name[:8]}{members}"
    return f"{call.op} #{call.seq}{among}{at(call.site or rank.site)}"


class World:
    """The first of `nodes` is the one that is asking."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.is_over = nodes[0].is_over
        # After an elastic restart another node may have taken over the ranks of one that failed.
        self.nodes: list[Node] = []
        self.replaced: list[Node] = []
        taken: set[int] = set()
        for node in sorted(nodes, key=lambda n: (n.is_over and n.exit_code not in (0, 124), -n.attempt)):
            own = {rank.rank for rank in node.ranks}
            is_replaced = node.is_over and bool(own & taken)
            (self.replaced if is_replaced else self.nodes).append(node)
            taken |= set() if is_replaced else own
        self._homes = {id(rank): node for node in nodes for rank in (*node.ranks, *node.restarted_after)}
        self.ranks = sorted((rank for node in self.nodes for rank in node.ranks), key=lambda r: r.rank)
        self.size = Counter(rank.world for rank in self.ranks).most_common(1)[0][0] if self.ranks else 0
        self.unseen = [number for number in range(min(self.size, 1 << 20)) if number not in taken]

    def in_state(self, *states: State) -> list[Standing]:
        return [rank for rank in self.ranks if rank.state in states]

    def home(self, rank: Standing) -> Node:
        return self._homes[id(rank)]

    def where(self, rank: Standing) -> str:
        """Nothing, where the job has one node."""
        node = self.home(rank)
        if len(node.ranks) >= rank.world:
            return ""
        number = f"node {node.number}" if node.number >= 0 else ""
        return (
            f" on {number} ({node.host})"
            if number and node.host
            else f" on {number or node.host or 'its node'}"
        )

    def story(self, ranks: Iterable[Standing]) -> list[str]:
        """A sentence for each set of ranks that are doing the same."""
        folds = folded(ranks, lambda rank: (rank.state, call_of(rank), rank.inside, rank.steps))
        lines = [
            sentence(f"{named(fold)}{self.where(fold[0]) * (len(fold) == 1)} {_predicate(fold)}.")
            for fold in folds[:MOST_FOLDS]
        ]
        rest = [rank for fold in folds[MOST_FOLDS:] for rank in fold]
        return lines + [sentence(f"{named(rest)} {verb(rest, 'is', 'are')} elsewhere.")] * bool(rest)


def _predicate(fold: list[Standing]) -> str:
    rank = fold[0]
    after = rank.inside + (f", after {plural(rank.steps, 'step')}" if rank.steps else "")
    if rank.state == "waiting":
        return f"{verb(fold, 'waits', 'wait')} in {call_of(rank)}{after}"
    if rank.state in ("stranded", "gave-up"):
        how = "timed out" if rank.state == "gave-up" else f"lost {verb(fold, 'its', 'their')} connection"
        return f"{how} in {call_of(rank)}{after}"
    if rank.state in ("idle", "working"):
        return f"{verb(fold, 'is', 'are')} {rank.doing or 'running'}{at(rank.site)}{after}"
    if rank.state == "stopped":
        return f"{verb(fold, 'was', 'were')} then stopped"
    return f"{rank.doing}{at(rank.site)}{after}"


def is_joining(rank: Standing) -> bool:
    return rank.doing == collectives.JOIN
