"""The script has ended, and a thread or a child keeps Python from exiting."""

from __future__ import annotations

from ...evidence.base import passes_through
from ...evidence.events import ChildStarted
from ...findings import Finding
from ...units import duration
from ..certainty import proven_if_excluded
from ..model import activity, python_waits
from ..model.stall import Stall
from ..model.waits import Wait
from ..phrases import at, blame, locations, who
from ..registry import on_hang


def _keeps_alive(stall: Stall, wait: Wait) -> Wait | None:
    staying = [stall.wait(node) for node in wait.on if node in stall.graph.threads]
    staying = [each for each in staying if each.kind != "serving"] or staying
    return next((each for each in staying if blame(each.stack)), next(iter(staying), None))


@on_hang
def exit_hang(stall: Stall) -> Finding | None:
    for wait in reversed(stall.of_kind("exit")):
        staying = _keeps_alive(stall, wait)
        # A thread that only ticks, or keeps starting its own successor, does no work worth waiting for.
        is_useful = any(
            w.kind == "working" and (w.is_busy or w.call.kind in ("read", "write", "poll", "disk"))
            for w in stall.reach
        )
        certainty = proven_if_excluded(
            **stall.ways_out_excluded(wait),
            queue_that_nobody_reads=staying and not python_waits.hands_out_tasks(staying.thread),
            work_still_to_come=stall.seconds and stall.no_thread_can_wake(wait.process),
        )
        waited_s = stall.seconds_in(wait)
        if staying is None or not (certainty == "proven" or (stall.is_long(waited_s) and not is_useful)):
            continue
        is_thread = staying.process is wait.process
        started = [
            child.site for child in stall.evidence.of(ChildStarted) if child.child == staying.process.pid
        ]
        origin = staying.thread.origin if is_thread else next(iter(started), ())
        kind = "threading.Thread" if is_thread else "multiprocessing.Process"
        is_child = passes_through(wait.stack, "multiprocessing/process.py", "_bootstrap") and stall.waiters(
            wait
        )
        ended = "A child process's work" if is_child else "The script"
        story = (
            f"{ended} has reached its end, and Python has waited {duration(waited_s)} for"
            f" {who(staying.process, staying.thread)}{at(origin, ', started at ')}."
            f" That is {activity.doing(staying)}{at(staying.stack)}."
        )
        return Finding(
            "exit-hang",
            "problem",
            certainty,
            f"{ended} is over, but a {'thread' if is_thread else 'child process'} keeps it from exiting",
            locations(origin, blame(staying.stack)),
            evidence=(story,),
            fixes=(
                "Tell it to stop at the end of the script, and join it.",
                f"If it has nothing to save, let it end with the script:\n{kind}(..., daemon=True)",
            ),
        )
    return None
