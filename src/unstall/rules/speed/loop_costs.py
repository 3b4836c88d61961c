"""What the speed rules share: how a cost in the time account is judged, placed and told."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise

from ...evidence.base import Stack
from ...evidence.events import Missing
from ...evidence.run import Evidence
from ...evidence.samples import EXACT_SAMPLES
from ...findings import Finding, Location, Severity
from ...units import duration
from ..model import time_account, timeline
from ..model.time_account import Account, Estimate, Spent, grouped, line_of
from ..model.time_summary import library_call
from ..model.timeline import contention
from ..phrases import blame, locations
from ..severity import severity_of_time

NAMED_SHARE = 0.15  # A line with less of a cost than this is not named beside the costliest.
MOST_NAMED = 3
HABIT = 3  # Work that is done on fewer occasions is an event in the run, and no part of the loop's pace.
MOST_GAIN = 20  # times; what is left of a loop beyond that is too small to be measured


def _problems_s(found: Iterable[Finding]) -> float:
    return sum(finding.cost_seconds or 0 for finding in found if finding.severity == "problem")


def in_any_account(evidence: Evidence, judge: Callable[[Account], Iterable[Finding]]) -> list[Finding]:
    """Return what `judge` finds in a whole loop, or in just those of its trainings that have the problem."""
    notes: list[Finding] = []
    for _, (whole, *trainings) in groupby(time_account.all_to_judge(evidence), lambda account: account.pid):
        found = list(judge(whole))
        slow = [training for training in trainings if _problems_s(judge(training))]
        if slow and (len(slow) < len(trainings) or not _problems_s(found)):
            apart = list(judge(time_account.together(slow)))
            if _problems_s(apart) > time_account.MOST * _problems_s(found):
                return apart
        if _problems_s(found):
            return found
        notes = notes or found
    return notes


def denied_share(account: Account) -> float:
    """Return the share of the loop's time in which its thread queued for a core that other programs had."""
    used = timeline.usage(account.evidence, account.from_t, account.to_t)
    return (
        min(1, min(used.main_queued_s[account.pid], used.taken_core_s) / used.seconds) if used.seconds else 0
    )


def severity_of(account: Account, cost: Estimate, is_elsewhere: bool = False) -> Severity | None:
    """Judge a cost as it would be on a machine that the job had to itself.

    A busy machine stretches all of the loop's own work alike. What it does to other processes that the loop
    waits for, which is work `elsewhere`, may fall wholly on that wait.
    """
    if severity_of_time(cost.seconds, account.seconds) is None:
        return None
    if is_elsewhere:
        used = timeline.usage(account.evidence, account.from_t, account.to_t)
        lost_s = contention(account.evidence, used).lost_s
        return severity_of_time(cost.seconds - lost_s, account.seconds - lost_s, cost.error_s)
    had = 1 - denied_share(account)
    return severity_of_time(cost.seconds * had, account.seconds * had, cost.error_s * had)


def option_in_command(evidence: Evidence, name: str, holds: Callable[[int], bool]) -> tuple[str, int] | None:
    """Return the option of the job's command whose name fits a pattern, as it is written, and its number."""
    words = evidence.start.command
    for word, following in pairwise([*words, ""]):
        option, equals, value = word.partition("=")
        value = value if equals else following
        if re.fullmatch(name, option) and re.fullmatch(r"\d{1,9}", value) and holds(int(value)):
            return option + (equals or " "), int(value)
    return None


def has_exact_samples(evidence: Evidence) -> bool:
    return not any(gap.what == EXACT_SAMPLES for gap in evidence.of(Missing))


def top_lines(entries: Sequence[Spent]) -> list[tuple[float, Stack]]:
    """Return the lines that hold most of some entries' cost, each as its share and its costliest stack."""
    total_s = sum(entry.cost_s for entry in entries)
    groups = [own for line, own in grouped(entries, lambda entry: entry.line) if line and total_s]
    shares = [(sum(entry.cost_s for entry in own) / total_s, own[0].stack) for own in groups[:MOST_NAMED]]
    return [*shares[:1], *(each for each in shares[1:] if each[0] >= NAMED_SHARE)]


def place_of(stack: Stack) -> str:
    """Name the user's line in a stack, with its function and the library function under it."""
    line, inside = line_of(stack) or stack[0], library_call(stack)
    function = "" if line.function.startswith("<") else f"{line.function}() at "
    return f"{function}{line.place}" + (f", inside {inside}" if inside else "")


def loop_name(account: Account) -> str:
    return account.name or "the loop"


def how_much(account: Account, cost: Estimate) -> str:
    """Say what part of the loop a cost is, with its error where sampling leaves one."""
    points = round(100 * cost.error_s / account.seconds)
    share = f"{cost.seconds / account.seconds:.0%}" + (f" +-{points}" if points else "")
    return f"{duration(cost.seconds)} of {duration(account.seconds)} ({share})"


def gain(account: Account, cost: Estimate) -> str:
    """Say how much faster the loop would be without a cost."""
    rest_s = account.seconds - cost.seconds
    if rest_s * MOST_GAIN < account.seconds:
        return f"{loop_name(account)} could be over {MOST_GAIN} times as fast"
    return f"{loop_name(account)} would be at most {account.seconds / rest_s:.1f} times as fast"


def where_it_goes(lines: Sequence[tuple[float, Stack]]) -> str:
    return " ".join(f"{share:.0%} of it is in {place_of(stack)}." for share, stack in lines[:2])


def places(entries: Sequence[Spent]) -> tuple[Location, ...]:
    """Return the costliest lines of some work, and then the calls that lead to them from the loop."""
    stacks, site = [blame(stack) for _, stack in top_lines(entries)], entries[0].site
    return locations(*(stack[:1] for stack in stacks[:2]), (site,) if site else (), *stacks[:1])
