"""Puts each sampled stack of a loop down to a phase of training.

Libraries' frames settle most stacks. The user's own lines are told by where their results go. What leads to
a backward pass is `data` until it meets the model, and `forward` from there on. What does not lead there is
`evaluation` if it runs the model, and otherwise `other`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from ...evidence.base import Frame, Stack
from ...evidence.data_flow import DataFlow, Role, Statement
from .compiling import is_compiling
from .known_frames import ENVIRONMENT_METHODS, STEP_HOOKS, Mark, is_import, mark_of, marks_of

Phase = Literal["data", "forward", "backward", "optimizer", "evaluation", "saving", "other"]
PHASES: tuple[Phase, ...] = ("data", "forward", "backward", "optimizer", "evaluation", "saving", "other")
Detail = Literal[
    "loader",  # data: from a DataLoader or its like
    "environment",  # data: from a simulator
    "own",  # data: from the user's function, generator or queue
    "aside",  # other: work that is known not to lead to a backward pass
    "kernels",  # other: work beside the model that consists of queueing small kernels
    "once",  # other: importing or compiling
    "",
]
TORN_SHARE = 0.1  # Of a costly line's samples, fewer than this were read while the stack changed.
COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
Place = tuple[str, int]  # a file, and the first line of a statement


class Purpose(NamedTuple):
    phase: Phase
    detail: Detail = ""
    site: Frame | None = None  # the call at which this work leaves the rest of the loop


_SETTLED: dict[Mark, tuple[Phase, Detail]] = {
    "loader": ("data", "loader"),
    "saving": ("saving", ""),
    "evaluation": ("evaluation", ""),
    "backward": ("backward", ""),
}


def _one_for_each_line(statements: Iterable[Statement]) -> list[Statement]:
    """A sample shows only a line, so statements that share one are taken together."""
    merged: dict[int, Statement] = {}
    for each in statements:
        other = merged.get(each.line, Statement(each.line, each.end))
        merged[each.line] = Statement(
            each.line,
            max(each.end, other.end),
            (*other.uses, *each.uses),
            (*other.roles, *each.roles),
            (*other.inputs, *each.inputs),
        )
    return list(merged.values())


class Phases:
    """Learns what each of the user's statements does from all of a loop's stacks, and then judges each."""

    def __init__(self, flows: Iterable[DataFlow], samples: Mapping[Stack, int], trains: bool) -> None:
        self._trains = trains
        self._at: dict[Place, Place] = {}
        self._statements: dict[Place, Statement] = {}
        self._scopes: dict[Place, list[Place]] = {}
        for flow in flows:
            statements = _one_for_each_line(flow.statements)
            scope = [(flow.file, statement.line) for statement in statements]
            for place, statement in zip(scope, statements, strict=True):
                self._statements[place], self._scopes[place] = statement, scope
                self._at |= {(flow.file, n): place for n in range(statement.line, statement.end + 1)}
        self._seen: defaultdict[Place, set[Mark]] = defaultdict(set)  # what ran inside each statement
        self._rare: set[tuple[Place, Mark]] = set()  # what ran there too seldom to be the statement's work
        self._sources: dict[frozenset[Place], set[Place]] = {}
        self._learn(samples)
        self._has_episodes = any("environment" in marks for marks in self._seen.values())

    def _place(self, frame: Frame) -> Place:
        return self._at.get((frame.file, frame.line), (frame.file, frame.line))

    def _has(self, place: Place, role: Role) -> bool:
        return place in self._statements and role in self._statements[place].roles

    def _learn(self, samples: Mapping[Stack, int]) -> None:
        """Note what ran inside each statement, apart from what a stack that changed as it was read shows.

        Such a stack has the inner frames of one statement under the line of a later one. So a mark that is
        rare in a statement is believed only if no neighbour has it more often.
        """
        totals: Counter[Place] = Counter()
        counts: Counter[tuple[Place, Mark]] = Counter()
        for stack, count in samples.items():
            for place, marks in self._marks_inside(stack).items():
                totals[place] += count
                counts.update(dict.fromkeys(((place, mark) for mark in marks), count))
        for (place, mark), count in counts.items():
            is_rare = count < TORN_SHARE * totals[place]
            if is_rare:
                self._rare.add((place, mark))
            if not (is_rare and any(counts[other, mark] > count for other in self._scopes.get(place, ()))):
                self._seen[place].add(mark)

    def _marks_inside(self, stack: Stack) -> dict[Place, set[Mark]]:
        found: dict[Place, set[Mark]] = {}
        inside: set[Mark] = set()
        for frame in stack:
            mark = mark_of(frame)
            if frame.user:
                place = self._place(frame)
                found[place] = found.get(place, set()) | inside
                # A lambda or a comprehension runs none of the statements around it.
                scope = () if frame.function in ("<lambda>", *COMPREHENSIONS) else self._scopes.get(place, ())
                if any(self._has(other, "backward") for other in scope):
                    inside.add("backward")
                if frame.function in ENVIRONMENT_METHODS and not inside & {"model", "backward", "optimizer"}:
                    inside.add("environment")
            elif mark in ("metric", "loader"):  # Metrics and transforms are modules too, but are no model.
                inside.discard("model")
            if mark == "model" and inside & {"metric", "optimizer"}:  # torch.compile also wraps zero_grad.
                continue
            inside.add(mark)
        return found

    def _runs_model(self, place: Place) -> bool:
        return "model" in self._seen[place]

    def _is_model(self, place: Place) -> bool:
        return self._runs_model(place) or self._has(place, "weights")

    def _drives(self, place: Place) -> bool:
        """Tell whether the loop's real work, as opposed to a part of a step, is inside a statement."""
        return "backward" in self._seen[place] or self._has(place, "backward")

    def _upstream(self, ends: Iterable[Place], stops: Callable[[Place], bool] | None = None) -> set[Place]:
        """Return the statements whose results reach any of `ends`, and those themselves."""
        key = frozenset(ends)
        if stops is None and key in self._sources:
            return self._sources[key]
        found, pending = set(key), list(key)
        while pending:
            file, line = pending.pop()
            statement = self._statements.get((file, line))
            for source in {(file, used) for used in (statement.uses if statement else ())} - found:
                if stops is None or not stops(source):
                    found.add(source)
                    pending.append(source)
        if stops is None:
            self._sources[key] = found
        return found

    def _leads_to(self, place: Place, is_end: Callable[[Place], bool]) -> bool:
        return place in self._upstream(filter(is_end, self._scopes[place]))

    def _is_data(self, place: Place) -> bool:
        """Tell whether a statement that leads to the loss prepares the model's input without using it."""
        if self._has(place, "iterates") or "queue" in self._seen[place]:
            return not self._is_model(place)

        def ends_the_graph(source: Place) -> bool:
            return self._has(source, "no-grad") or "environment" in self._seen[source]

        def takes_input(end: Place) -> bool:
            return self._is_model(end) or (self._drives(end) and not self._has(end, "backward"))

        sources = self._upstream([place], ends_the_graph)
        return not any(map(self._is_model, sources)) and self._leads_to(place, takes_input)

    def _feeds(self, frame: Frame, is_outermost: bool) -> bool | None:
        """Tell whether a statement's result is trained on, or return None if that cannot be known."""
        place = self._place(frame)
        if place not in self._scopes:
            return None
        scope = self._scopes[place]
        if any(map(self._drives, scope)):
            return self._leads_to(place, self._drives)
        if not self._trains and any(map(self._runs_model, scope)):
            return self._leads_to(place, self._runs_model)
        if not any(self._has(other, "returns") for other in scope):
            return None
        # A function that returns the model's result is called for that. An agent also keeps what it did.
        results = self._upstream(other for other in scope if self._has(other, "returns"))
        is_for_result = any(map(self._runs_model, results)) and not self._has_episodes
        counts_stores = not is_for_result and not (is_outermost and frame.function in STEP_HOOKS)
        return self._leads_to(
            place, lambda end: self._has(end, "returns") or (counts_stores and self._has(end, "stores"))
        )

    def _input_maker(self, frame: Frame, inside: Stack) -> Frame | None:
        """Return the frame of a function that makes a batch in the very statement that trains on it."""
        place = self._place(frame)
        if not (frame.user and inside and place in self._statements):
            return None
        if frame.function == "<lambda>":  # It is only written in this statement, and is called elsewhere.
            return None
        if inside[-1].function not in self._statements[place].inputs or not self._leads_to(
            place, self._drives
        ):
            return None
        return None if any(map(self._runs_model, self._upstream([place]) - {place})) else inside[-1]

    def _aside(self, frame: Frame, inside: Stack) -> Purpose:
        """Judge a statement whose result is not trained on."""
        place, marks = self._place(frame), marks_of(inside)
        if self._runs_model(place) and "environment" in self._seen[place] and not self._has(place, "no-grad"):
            return Purpose("forward", "", frame)  # This may be a rollout that fills a buffer out of sight.
        is_functional = self._has(place, "weights") and self._has(place, "no-grad")
        is_stray = (place, "model") in self._rare and not self._has(place, "weights")
        if (self._runs_model(place) and not is_stray) or (is_functional and not self._has(place, "updates")):
            return Purpose("evaluation" if self._trains else "forward", "", frame)
        if place in self._scopes and self._leads_to(place, lambda end: self._has(end, "updates")):
            return Purpose("optimizer", "", frame)
        return Purpose("other", "" if "ranks" in marks else "aside", frame)

    def _of_own_lines(self, stack: Stack) -> Purpose | None:
        """Follow the user's calls inwards, until one of them shows what the work is for."""
        site, purpose = None, None
        for depth in reversed(range(len(stack))):
            frame, inside = stack[depth], stack[:depth]
            place = self._place(frame)
            if mark_of(frame) == "model" and not any(f.function in STEP_HOOKS for f in inside):
                return purpose
            if purpose is None and (maker := self._input_maker(frame, inside)):
                return Purpose("data", "environment" if "environment" in marks_of(inside) else "own", maker)
            if not frame.user or self._drives(place):
                continue
            if frame.function in STEP_HOOKS:
                purpose = Purpose("forward", "", frame)
            feeds = self._feeds(frame, is_outermost=site is None)
            site = site or frame
            if feeds is False or mark_of(frame) == "callback":
                return self._aside(frame, inside)
            if "environment" in self._seen[place] and not self._is_model(place):
                return Purpose("data", "environment", frame)
            if self._has(place, "updates") and self._has(place, "no-grad") and not self._runs_model(place):
                return Purpose("optimizer", "", frame)
            if feeds and self._is_data(place):
                return Purpose("data", "own", frame)
            if feeds or self._runs_model(place):
                purpose = Purpose("forward", "", site)
        return purpose

    def of(self, stack: Stack) -> Purpose:
        marks = [mark_of(frame) for frame in stack]
        own = [frame for frame in stack if frame.user]
        site = next((f for f in reversed(own) if not self._drives(self._place(f))), own[0] if own else None)
        if is_import(stack) or is_compiling(stack):
            return Purpose("other", "once", site)
        for mark, (phase, detail) in _SETTLED.items():
            if mark in marks:
                return Purpose(phase, detail, site)
        if "optimizer" in marks:  # Lightning and L-BFGS run the whole step inside the optimizer's.
            inside = stack[: marks.index("optimizer")]
            is_step = any(f.function in ("closure", *STEP_HOOKS) or mark_of(f) == "model" for f in inside)
            if not is_step and "callback" not in marks_of(inside):
                return Purpose("optimizer", "", site)
        purpose = self._of_own_lines(stack)
        if purpose and purpose.phase != "forward":
            return purpose
        if "environment" in marks:
            return Purpose("data", "environment", site)
        if "metric" in marks or ("callback" in marks and "model" not in marks):
            return purpose or Purpose("other", "aside", site)
        return purpose or Purpose("forward" if "model" in marks else "other", "", site)
