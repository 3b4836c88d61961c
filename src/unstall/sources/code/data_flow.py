"""Works out which statements of a function feed which, so that a line can be told by what it is for.

A variable is known by its name and at most one attribute, as in `agent.buffer`. Calls are followed only into
functions of the same file.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...evidence.data_flow import Role, Statement

Function = ast.FunctionDef | ast.AsyncFunctionDef
Writers = dict[str, frozenset[int]]  # for each variable, the lines that may have given it its value

MOST_STATEMENTS = 2000  # A longer function is generated code, and would hold the watcher up.
_BLOCKS = ("body", "handlers", "cases", "orelse", "finalbody")
_BACKWARD_CALLS = ("backward", "manual_backward", "grad")
_CHANGE_NO_VALUE = ("eval", "train", "zero_grad", "to", "cuda", "cpu")
_CHANGE_FIRST_ARGUMENT = ("shuffle", "copyto")
_CONTAINER_METHODS = frozenset(dir(list) + dir(dict) + dir(set))
_PARAMETER_METHODS = ("parameters", "named_parameters", "requires_grad_")


@dataclass
class _Effects:
    reads: set[str] = field(default_factory=set)
    replaces: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    roles: set[Role] = field(default_factory=set)


def _variable(node: ast.AST) -> str:
    attributes = []
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred)):
        if isinstance(node, ast.Attribute):
            attributes.append(node.attr)
        node = node.value
    return ".".join([node.id, *attributes[-1:]]) if isinstance(node, ast.Name) else ""


def _root(variable: str) -> str:
    return variable.partition(".")[0]


def _holder(variable: str) -> str:
    """Return what would be a model or a parameter: `net` of `net.head`, but `self.net` whole."""
    return variable if _root(variable) == "self" else _root(variable)


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else node
    return getattr(function, "attr", "") or getattr(function, "id", "")


def _blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    if isinstance(statement, (Function, ast.ClassDef)):
        return []
    return [block for name in _BLOCKS if (block := getattr(statement, name, None))]


def _statements(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        for inner in _blocks(statement):
            yield from _statements(inner)


def _header(statement: ast.AST) -> list[ast.AST]:
    """Return a statement's own nodes, without those of the statements inside it."""
    if isinstance(statement, (Function, ast.ClassDef)):
        return []
    nested = (ast.stmt, ast.ExceptHandler, ast.match_case)
    parts = (child for child in ast.iter_child_nodes(statement) if not isinstance(child, nested))
    return [node for part in parts for node in ast.walk(part)]


def _turns_gradients_off(nodes: Sequence[ast.AST]) -> bool:
    return any(_called(node) in ("no_grad", "inference_mode") for node in nodes)


def _is_generator(function: Function) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(function))


def _makes_weights(node: ast.AST) -> bool:
    if isinstance(node, ast.keyword):
        return node.arg == "requires_grad"
    if not isinstance(node, ast.Call):
        return False
    is_layer = _called(node)[:1].isupper() and "nn." in ast.unparse(node.func)
    return is_layer or _called(node) in ("Parameter", "requires_grad_")


def _stored(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Return the targets that outlast the statement, which those of a comprehension do not."""
    private = {id(n) for node in nodes if isinstance(node, ast.comprehension) for n in ast.walk(node.target)}
    return (n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store) and id(n) not in private)


def _assigned(statement: ast.Assign) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Pair each target with its own value, also in `net, best = Net(), 0`."""
    value = statement.value
    for target in statement.targets:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            yield from zip(target.elts, value.elts, strict=True)
        else:
            yield target, value


def _weights(tree: ast.AST) -> set[str]:
    """Return the names that a file uses for models and parameters."""
    names: set[str] = set()
    loops = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in (*_PARAMETER_METHODS, "grad"):
            names.add(_holder(_variable(node.value)))
        elif isinstance(node, ast.Assign):
            for target, value in _assigned(node):
                if any(map(_makes_weights, ast.walk(value))):
                    names.update(_holder(_variable(each)) for each in _stored(list(ast.walk(target))))
        elif isinstance(node, ast.For):
            loops.append(node)
    names -= {"", "torch"}
    for loop in loops:
        if any(_holder(_variable(node)) in names for node in ast.walk(loop.iter)):
            is_data = isinstance(loop.iter, ast.Call) and _called(loop.iter) not in (
                "zip",
                *_PARAMETER_METHODS,
            )
            names.update(() if is_data else map(_variable, _stored(list(ast.walk(loop.target)))))
    return names


class FileFlow:
    """The flow of values in one source file."""

    def __init__(self, tree: ast.AST) -> None:
        self._tree, self._weights = tree, _weights(tree)
        self._functions: defaultdict[str, list[Function]] = defaultdict(list)
        self._attributes: set[str] = set()  # that the file assigns to, and which so are no methods
        self._modules = {"torch"}  # A call of `np.save` changes nothing that a later `np.stack` reads.
        for node in ast.walk(tree):
            if isinstance(node, Function):
                self._functions[node.name].append(node)
            elif isinstance(node, ast.Import):
                self._modules.update(alias.asname or _root(alias.name) for alias in node.names)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._attributes.add(node.attr)
        self._summaries: dict[Function, _Effects] = {}
        self._known: dict[ast.AST, _Effects] = {}
        self._untrained: dict[ast.AST, set[str]] = {}  # what a return statement reads only for other ends

    def _summary(self, function: Function) -> _Effects:
        """Return what a function does to its caller's variables, in the function's own names."""
        if function not in self._summaries:
            summary = self._summaries[function] = _Effects()  # Stored first, in case it calls itself.
            statements = list(_statements(function.body))
            effects = [self._effects(statement) for statement in statements]
            shared = {n for s in statements if isinstance(s, (ast.Global, ast.Nonlocal)) for n in s.names}
            local = {name for each in effects for name in each.replaces} - shared
            for each in effects:
                summary.reads |= {name for name in each.reads if _root(name) not in local}
                summary.changes |= {n for n in each.changes | each.replaces if _root(n) not in local}
                summary.roles |= each.roles & {"backward", "weights", "updates"}
        return self._summaries[function]

    def _follow(self, call: ast.Call, function: Function, effects: _Effects) -> None:
        names = [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]
        given = list(call.args)
        if isinstance(call.func, ast.Attribute) and names[:1] == ["self"]:
            given.insert(0, call.func.value)
        passed = dict.fromkeys(names, "") | dict(zip(names, map(_variable, given), strict=False))
        passed |= {keyword.arg: _variable(keyword.value) for keyword in call.keywords if keyword.arg}

        def renamed(variable: str) -> str:
            root, dot, attribute = variable.partition(".")
            outer = passed.get(root, root)
            return outer if "." in outer or not outer else f"{outer}{dot}{attribute}"

        summary = self._summary(function)
        effects.reads |= set(map(renamed, summary.reads))
        effects.changes |= set(map(renamed, summary.changes))
        effects.roles |= summary.roles

    def _add_call(self, call: ast.Call, statement: ast.AST, effects: _Effects) -> None:
        name = _called(call)
        receiver = _variable(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        known = self._functions.get(name, [])
        if receiver == "self" and name in self._attributes and not known:  # such as `self.model(x)`
            receiver = f"self.{name}"
        for function in known:
            self._follow(call, function, effects)
            if call is getattr(statement, "value", None) and _turns_gradients_off(function.decorator_list):
                effects.roles.add("no-grad")
        if not known or name in _CONTAINER_METHODS:
            effects.reads.add(receiver)
            value = statement.value if isinstance(statement, ast.Expr) else None
            is_for_effect = call is (value.elt if isinstance(value, ast.ListComp) else value)
            is_in_place = _root(receiver) in self._modules and name.endswith("_")
            if is_for_effect and call.args and (is_in_place or name in _CHANGE_FIRST_ARGUMENT):
                receiver = _variable(call.args[0])
            is_container = "." in receiver and name in _CONTAINER_METHODS  # as in `config.rows.append(row)`
            is_library = _root(receiver) in self._modules and not is_container
            if is_for_effect and name not in _CHANGE_NO_VALUE and not is_library:
                effects.changes.add(receiver)
                if name.endswith("_") and _holder(receiver) in self._weights:
                    effects.roles.add("updates")
        if name in _BACKWARD_CALLS:
            effects.roles.add("backward")
        if name == "next":
            effects.roles.add("iterates")
        if _holder(_variable(call.func)) in self._weights:
            effects.roles.add("weights")

    def _effects(self, statement: ast.AST) -> _Effects:
        if statement in self._known:
            return self._known[statement]
        effects, nodes = _Effects(), _header(statement)
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            if isinstance(node, ast.Call):
                self._add_call(node, statement, effects)
            elif isinstance(node, (ast.Name, ast.Attribute)) and id(node) not in inner:
                if isinstance(node.ctx, ast.Load):
                    effects.reads.add(_variable(node))
                    if ast.unparse(node) in self._weights:
                        effects.roles.add("weights")
            elif isinstance(node, (ast.Yield, ast.YieldFrom)):
                effects.roles.add("returns")
        for target in _stored(nodes):
            is_whole = isinstance(target, ast.Name) and not isinstance(statement, ast.AugAssign)
            if variable := _variable(target):
                (effects.replaces if is_whole else effects.changes).add(variable)
                if _holder(variable) in self._weights and not isinstance(statement, ast.For):
                    effects.roles.add("updates")
        if isinstance(statement, ast.Return) and statement.value:
            effects.roles.add("returns")
        if isinstance(statement, (ast.For, ast.AsyncFor)):
            effects.roles.add("iterates")
        effects.reads.discard("")
        effects.changes.discard("")
        self._known[statement] = effects
        return effects

    def _run(self, block: Sequence[ast.stmt], writers: Writers, uses: dict[ast.stmt, set[int]]) -> Writers:
        """Note which lines each statement reads from, and return who wrote each variable after the block."""
        for statement in block:
            effects = self._effects(statement)
            reads = effects.reads - self._untrained.get(statement, set())
            roots = set(map(_root, reads))
            for name, lines in writers.items():
                if name in reads or name in roots or _root(name) in reads:
                    uses[statement] |= lines
            own = frozenset([getattr(statement, "lineno", 0)])  # A `case` has no line of its own.
            writers = {name: lines for name, lines in writers.items() if _root(name) not in effects.replaces}
            writers |= dict.fromkeys(effects.replaces, own)
            writers |= {name: writers.get(name, own) | own for name in effects.changes}
            writers = self._run_inside(statement, writers, uses)
        return writers

    def _run_inside(self, statement: ast.stmt, writers: Writers, uses: dict[ast.stmt, set[int]]) -> Writers:
        if isinstance(statement, (ast.With, ast.AsyncWith)):
            return self._run(statement.body, writers, uses)
        is_loop = isinstance(statement, (ast.For, ast.AsyncFor, ast.While))
        for _ in range(2 if is_loop else 1):  # The second round carries values from one turn to the next.
            before, writers = writers, dict(writers)
            for block in _blocks(statement):
                for name, lines in self._run(block, before, uses).items():
                    writers[name] = writers.get(name, lines) | lines
            if isinstance(statement, (ast.For, ast.AsyncFor)):
                own = frozenset([statement.lineno])
                writers |= dict.fromkeys(self._effects(statement).replaces, own)
        return writers

    def _trained_on(self, statements: Sequence[ast.stmt]) -> set[str]:
        """Return the variables that may reach a backward pass among some statements, in any order."""
        effects = [self._effects(statement) for statement in statements]
        found: set[str] = set()
        while fresh := {
            name
            for each in effects
            if "backward" in each.roles or found & set(map(_root, each.replaces | each.changes))
            for name in map(_root, each.reads)
            if name not in found
        }:
            found |= fresh
        return found

    def _trained_results(self, function: Function) -> set[int] | None:
        """Return which parts of a function's tuple its callers train on, if all of them show that."""
        bodies = [
            getattr(self._tree, "body", []),
            *(f.body for named in self._functions.values() for f in named),
        ]
        places: set[int] = set()
        for statements in (list(_statements(body)) for body in bodies):
            for each in (s for s in statements if isinstance(s, ast.Assign)):
                if _called(each.value) == function.name and isinstance(each.targets[0], ast.Tuple):
                    trained = self._trained_on(statements[:MOST_STATEMENTS])
                    places |= {
                        n for n, to in enumerate(each.targets[0].elts) if _root(_variable(to)) in trained
                    }
        return places or None

    def _note_untrained(self, function: Function, statements: Sequence[ast.stmt]) -> None:
        """Note what is only returned beside the loss, as in `return loss, accuracy`."""
        for statement in (s for s in statements if isinstance(s, ast.Return)):
            value, kept = statement.value, []
            if isinstance(value, ast.Tuple) and (places := self._trained_results(function)):
                kept = [part for n, part in enumerate(value.elts) if n in places]
            elif isinstance(value, ast.Dict) and function.name == "training_step":  # Lightning's protocol
                pairs = zip(value.keys, value.values, strict=True)
                kept = [part for key, part in pairs if getattr(key, "value", "loss") == "loss"]
            if kept:
                needed = {name for part in kept for name in self._effects(ast.Expr(part)).reads}
                self._untrained[statement] = self._effects(statement).reads - needed

    def _inputs(self, statement: ast.stmt) -> tuple[str, ...]:
        """Return the file's functions that a statement calls for the arguments of a model or of a step."""

        def trains(node: ast.expr) -> bool:
            return bool(self._effects(ast.Expr(node)).roles & {"weights", "backward"})

        calls = [node for node in _header(statement) if isinstance(node, ast.Call)]
        takers = [call for call in calls if call.args and trains(ast.Call(call.func, [], []))]
        given = [part for call in takers for part in call.args if not trains(part)]
        given += [statement.iter] if isinstance(statement, ast.For) and not trains(statement.iter) else []
        names = {_called(node) for part in given for node in ast.walk(part) if isinstance(node, ast.Call)}
        if "next" in names:
            names |= {name for name, named in self._functions.items() if any(map(_is_generator, named))}
        return tuple(sorted(names & set(self._functions)))

    def scope_at(self, line: int) -> tuple[Statement, ...]:
        """Return the statements of the function that holds a line, or else of the file's top level."""
        functions = (function for named in self._functions.values() for function in named)
        around = [f for f in functions if f.body[0].lineno <= line <= (f.end_lineno or 0)]
        function = max(around, key=lambda each: each.lineno, default=None)
        body = function.body if function else getattr(self._tree, "body", [])
        statements = list(_statements(body))
        if len(statements) > MOST_STATEMENTS:
            return ()
        uses: defaultdict[ast.stmt, set[int]] = defaultdict(set)
        if function:
            self._note_untrained(function, statements)
        self._run(body, {}, uses)
        no_grad = set(statements if function and _turns_gradients_off(function.decorator_list) else ())
        for statement in statements:
            if isinstance(statement, ast.With) and _turns_gradients_off(_header(statement)):
                no_grad.update(_statements(statement.body))
        outer = self._summary(function).changes if function else set()
        described = []
        for statement in statements:
            if nodes := _header(statement):
                effects = self._effects(statement)
                roles = set(effects.roles)
                if statement in no_grad:
                    roles.add("no-grad")
                if outer & (effects.changes | effects.replaces):
                    roles.add("stores")
                end = max(getattr(node, "end_lineno", 0) for node in nodes)
                first = getattr(statement, "lineno", 0) or min(getattr(n, "lineno", end) for n in nodes)
                used, inputs = tuple(sorted(uses[statement])), self._inputs(statement)
                described.append(Statement(first, end, used, tuple(sorted(roles)), inputs))
        return tuple(described)
