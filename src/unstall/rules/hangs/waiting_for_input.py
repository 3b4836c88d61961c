"""The job waits for a person to type something."""

from __future__ import annotations

import re

from ...evidence.base import passes_through
from ...evidence.events import Error
from ...evidence.run import Evidence
from ...findings import Finding
from ...probe import signatures
from ...units import duration
from ..certainty import proven_if_excluded
from ..model.kernel_waits import asks_a_person
from ..model.stall import Stall
from ..model.wait_graph import Graph
from ..model.waits import Wait
from ..model.what_failed import fatal
from ..pasted.cleaning import Text
from ..phrases import at, blame, error_line, locations, sentence
from ..registry import on_cost, on_failure, on_hang, on_message, problem

_UNANSWERED = "The job asked a question where nobody can answer"
_NO_PROMPTS = (
    "Remove the breakpoint or prompt, or give the answer ahead of time: as an argument,"
    " or for a login as the service's token variable."
)


def _has_terminal(wait: Wait) -> bool:
    return wait.descriptor is not None and wait.descriptor.kind == "terminal"


def _prompt(wait: Wait) -> str:
    return "the debugger" if passes_through(wait.stack, "/pdb.py") else "a prompt"


def _at_terminal(wait: Wait, seconds: float, summary: str) -> Finding:
    story = (
        f"{sentence(_prompt(wait))}{at(wait.stack)} waited {duration(seconds)} for an answer at the terminal."
    )
    # Programs such as ssh and ffmpeg listen to the terminal while they wait for something else.
    certainty = proven_if_excluded(
        wait_for_more_than_keys=asks_a_person(wait.stack) or len(wait.call.fds) == 1
    )
    return Finding(
        "waiting-for-input", "note", certainty, summary, locations(blame(wait.stack)), evidence=(story,)
    )


@on_hang
def waiting_for_input(stall: Stall) -> Finding | None:
    for wait in stall.of_kind("input"):
        if _has_terminal(wait):
            return _at_terminal(wait, stall.seconds, "The job is waiting for you to type something")
        if stall.is_overdue:
            source = wait.descriptor.kind if wait.descriptor else "stream"
            story = (
                f"{sentence(_prompt(wait))} is reading standard input, which is a {source} and"
                " not a terminal."
            )
            return Finding(
                "waiting-for-input",
                "problem",
                "likely",
                "The job is waiting for an answer that nobody can type",
                locations(blame(wait.stack)),
                evidence=(story, stall.story(wait)),
                fixes=(_NO_PROMPTS,),
            )
    return None


@on_cost
def waited_for_a_person(evidence: Evidence) -> Finding | None:
    for look in reversed(evidence.past_stalls):
        graph = Graph(look, look)
        for wait in map(graph.wait, graph.threads):
            if wait.kind == "input" and _has_terminal(wait) and wait.node[0] == wait.node[1] and wait.stack:
                return _at_terminal(wait, look.t - look.since_t, "The job waited for you to type something")
    return None


def _is_from_a_prompt(error: Error) -> bool:
    in_getpass = passes_through(error.stack[:1], "/getpass.py")
    return error.type == "BdbQuit" or in_getpass or bool(signatures.NOBODY_ANSWERED.search(error.printed))


@on_failure
def nobody_could_answer(evidence: Evidence) -> Finding | None:
    for raised, error in fatal(evidence):
        prompted = asks_a_person(error.stack)
        if not raised.stdin_is_terminal and (
            error.type == "BdbQuit" or (error.type == "EOFError" and prompted)
        ):
            certainty = proven_if_excluded(end_of_another_file=_is_from_a_prompt(error))
            story = (
                f"Its standard input is not a terminal and was empty, so it ended with {error_line(error)}."
            )
            return problem("waiting-for-input", certainty, _UNANSWERED, error, story, _NO_PROMPTS)
    return None


@on_message(signatures.NOBODY_ANSWERED)
def _in_text(_text: Text, error: Error, _found: re.Match[str]) -> Finding:
    story = "It read standard input, which was empty, as it is under nohup, a scheduler or a launcher."
    return problem("waiting-for-input", "likely", _UNANSWERED, error, story, _NO_PROMPTS)
