"""Ranks and nodes that wait to begin, for others that do not come."""

from __future__ import annotations

import re

from ...evidence.events import Error
from ...evidence.ranks import JOINING
from ...findings import Finding
from ...probe import signatures
from ...units import duration, plural
from ..certainty import proven_if_excluded
from ..pasted.cleaning import Text
from ..phrases import locations, sentence
from ..registry import on_message, problem
from .node_summary import Standing
from .world import World, folded, is_joining, named, numbered, verb

_REACHABLE = (
    "Start the job on every node, with the same address and port, and check that each can reach it. A node"
    " that was watched with another --out, or not at all, cannot be seen from here."
)


_OUT_OF_SIGHT = (
    "Some that were not seen may have joined. With one --out folder for all nodes, unstall says which."
)


def _disagreements(ranks: list[Standing]) -> list[str]:
    found = []
    if len(folds := folded(ranks, lambda rank: rank.world)) > 1:
        found.append(
            "They disagree on the world size: "
            + "; ".join(f"{named(f)}, {f[0].world}" for f in folds[:4])
            + "."
        )
    # One machine has many names, so only the ports are compared.
    if len(folds := folded([r for r in ranks if r.address], lambda r: r.address.rpartition(":")[2])) > 1:
        found.append(
            "They look for each other in different places: "
            + "; ".join(f"{named(f)} at {f[0].address}" for f in folds[:4])
            + "."
        )
    if twice := [fold[0].rank for fold in folded(ranks, lambda rank: rank.rank) if len(fold) > 1]:
        found.append(f"More than one process calls itself {numbered(twice)}.")
    return found


def may_yet_join(world: World) -> bool:
    """Return whether the ranks wait to begin while a process that could be the missing one is starting.

    Under some launchers a process says which rank it is only once it has imported everything.
    """
    is_starting = any(node.may_be_starting and not node.is_over for node in world.nodes)
    all_wait = all(rank.state == "waiting" and is_joining(rank) for rank in world.ranks)
    return bool(world.unseen) and is_starting and all_wait


def ranks_missing(world: World) -> Finding | None:
    held = [rank for rank in world.in_state("waiting", "gave-up") if is_joining(rank)]
    if not held:
        return None
    absent = [rank for rank in world.ranks if rank.stage < JOINING]
    wrong = _disagreements([rank for rank in world.ranks if rank.stage >= JOINING])
    gave_up = any(rank.state == "gave-up" for rank in held)
    is_certain = any(rank.state == "finished" for rank in absent) or (bool(wrong) and not absent)
    is_late = all(rank.is_overdue for rank in held) and all(rank.state != "working" for rank in absent)
    if not (gave_up or is_certain or is_late):
        return None
    # A node that hears from no other cannot tell which of several others is missing.
    is_alone = len(world.nodes) == 1 and len(world.unseen) > len(world.ranks)
    missing = sorted([*(() if is_alone else world.unseen), *(rank.rank for rank in absent)])
    story = [*world.story(held), *wrong, *world.story(absent)]
    fixes = ["Give every rank the same world size, address and port, and a rank number of its own."] * bool(
        wrong
    )
    fixes += ["Have every rank call init_process_group(), before any branch or early exit."] * bool(absent)
    if world.unseen:
        story.append(f"The world size is {world.size}, and no process was seen for {numbered(world.unseen)}.")
        story += [_OUT_OF_SIGHT] * is_alone
        fixes += ["Make the world size the number of processes that are started.", _REACHABLE]
    elif not (wrong or absent):
        story.append(
            f"Every rank is there{f', looking for the others at {held[0].address}' * bool(held[0].address)}."
        )
        fixes.append(
            "Check that every node can reach that address. With several networks, name one:\n"
            "export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0"
        )
    return Finding(
        "rendezvous-stuck",
        "problem",
        proven_if_excluded(late_rank_or_network=is_certain),
        sentence(f"{numbered(missing)} {verb(missing, 'has', 'have')} not joined the job")
        if missing
        else f"Not all {world.size:,} ranks have joined the job"
        if is_alone
        else "The ranks cannot find each other",
        locations(*(rank.site for rank in absent[:2]), held[0].site),
        variables=("WORLD_SIZE",) * bool(world.unseen) + ("MASTER_ADDR", "MASTER_PORT") * (not absent),
        evidence=tuple(story),
        fixes=tuple(fixes),
        ranks=tuple(missing),
    )


def nodes_missing(world: World) -> Finding | None:
    here = [(node, node.meeting) for node in world.nodes if node.meeting]
    if not any(meeting.is_overdue or meeting.gave_up for _, meeting in here):
        return None
    wanted, address = max(meeting.nodes for _, meeting in here), here[0][1].address
    numbers = [node.number for node, _ in here if node.number >= 0]
    missing = [number for number in range(min(wanted, 1 << 20)) if number not in numbers]
    is_alone = len(world.nodes) == 1 and wanted > 2
    if is_alone:
        summary = f"Not all {wanted:,} nodes have joined the job"
    elif len(numbers) == len(here) and missing:
        summary = sentence(f"{numbered(missing, 'node')} {verb(missing, 'has', 'have')} not joined the job")
    elif len(here) < wanted:
        summary = f"{plural(wanted - len(here), 'node has', 'nodes have')} not joined the job"
    else:
        summary = "The nodes cannot find each other"
    hosts = ", ".join(sorted({node.host for node, _ in here if node.host})[:8])
    story = [
        f"torchrun has waited {duration(max(meeting.seconds for _, meeting in here))} for"
        f" {plural(wanted, 'node')}"
        f"{f' to meet at {address}' * bool(address)}. {plural(len(here), 'was', 'were')}"
        f" seen{f', on {hosts}' * bool(hosts)}."
    ]
    story += [_OUT_OF_SIGHT] * is_alone
    if len(set(numbers)) < len(numbers):
        story.append("More than one has the same --node-rank.")
    if len(addresses := sorted({meeting.address for _, meeting in here})) > 1:
        story.append(f"They were given different addresses: {', '.join(addresses[:4])}.")
    story += [f"It gave up with {meeting.gave_up}" for _, meeting in here if meeting.gave_up][:1]
    fixes = (_REACHABLE, "If fewer machines are meant, lower --nnodes.")
    return Finding("rendezvous-stuck", "problem", "likely", summary, evidence=tuple(story), fixes=fixes)


@on_message(signatures.NEVER_JOINED)
def _in_text(_text: Text, error: Error, found: re.Match[str]) -> Finding:
    story = f"This process gave up waiting for the others to begin: {found[0]}"
    fix = (
        "Start as many processes as the world size says, on every node, with the same address and port, and"
        " check that each node can reach that address."
    )
    return problem("rendezvous-stuck", "likely", "Not all ranks joined the job", error, story, fix)
