"""Names the parts of a finished search that hold much: memory, autograd graphs or open files."""

from __future__ import annotations

import gc
import re
from collections import Counter, deque
from collections.abc import Iterator
from time import thread_time
from types import FunctionType, GeneratorType, MethodType, ModuleType, TracebackType
from typing import Any, NamedTuple

from . import references
from .frames import is_user_file
from .reference_search import Search, file_of, is_from_the_job, is_users_class
from .references import members_of, module_of, mro_of, name_of, own_dict

SMALLEST_BYTES = 1 << 20
LONG_GRAPH = 200  # nodes: more than it takes to notice a graph that spans many steps
FEWEST_DESCRIPTORS = 4
FEWEST_NATIVE = 32  # Small tensors and compiled objects may keep far more memory than they show.
NAMED_KEYS = 32  # A dict with more keys is a collection, and its keys are data.
DEEPEST = 24
MOST_CONTENTS = 4000  # objects that are looked at to say what a holder holds
FEWEST_CALLBACKS = 4  # Fewer are not what piles up.
ITEMS = "[...]"
CYCLES, COMPILED = (
    "<cycles>",
    "<compiled code>",
)  # These stand in for the name of a root, where there is none.
_RELEASES = re.compile(r"reset|clear|destroy|purge|empty|close$")
_BOUND = re.compile(r"capacity|max_?(size|items|entries)|(buffer|cache|memory)_size", re.IGNORECASE)


class Group(NamedTuple):
    """The objects at the end of one chain, such as every `records[...].image`."""

    nodes: list[int]
    chain: tuple[str, ...]
    name: str
    owner: str = ""  # the class that has it as an attribute
    capacity: int = 0  # as an object on the chain states it
    files: tuple[str, ...] = ()
    release: str = ""
    keeper: str = ""  # the library's class or module that it is a part of


def _is_cache(value: Any) -> bool:
    return (module_of(type(value)), name_of(type(value))) == ("functools", "_lru_cache_wrapper")


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(value), type):
        return list(members_of(value).items())
    found = list(dict.items(names)) if issubclass(type(names := own_dict(value)), dict) else []
    for base in mro_of(type(value)):
        for name, slot in list(members_of(base).items()) if "__slots__" in members_of(base) else ():
            if name_of(type(slot)) == "member_descriptor":
                try:
                    found.append((name, slot.__get__(value)))
                except AttributeError:
                    continue
    return found


def _releasing_method(owner: Any, attribute: str) -> str:
    """Return a library function that needs no argument, and by its name and code empties the attribute."""
    is_module, is_class = issubclass(type(owner), ModuleType), issubclass(type(owner), type)
    kinds = mro_of(owner if is_class else type(owner))
    if any(module_of(kind) == "collections.abc" and name_of(kind) == "Mapping" for kind in kinds):
        return ""  # Its clear() is about its keys, and need not free what is behind them.
    members = _attributes(owner) if is_module else [pair for kind in kinds for pair in _attributes(kind)]
    unwrapped = ((name, each.__func__ if type(each) is classmethod else each) for name, each in members)
    functions = [(name, each) for name, each in unwrapped if type(each) is FunctionType and type(name) is str]
    # A property may stand between the two, as `calls` does for `_calls`.
    users = {
        name
        for name, each in functions
        if any(attribute == used or attribute.endswith(f"_{used}") for used in each.__code__.co_names)
    }
    for name, function in sorted(functions, key=lambda pair: pair[0] == "close"):
        code = function.__code__
        needs = code.co_argcount - len(function.__defaults__ or ()) - (not is_module)
        empties = name in users or name in ("reset", "clear") or not users.isdisjoint(code.co_names)
        if _RELEASES.match(name) and empties and needs <= 0 and not is_user_file(code.co_filename):
            return name
    return ""


def users_function(value: Any) -> FunctionType | None:
    """Return the function behind one of the user's own functions or bound methods."""
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is not FunctionType or not is_user_file(path := function.__code__.co_filename):
        return None
    if function.__code__.co_name == "<module>":
        return None
    # The methods that dataclasses generate, for any library, have the same file name as `python -c` has.
    return function if path != "<string>" or function.__globals__.get("__name__") == "__main__" else None


def _library_name(value: Any) -> str:
    """Return what a library calls a module, a class or an object's class. Return "" if it is the user's."""
    if issubclass(type(value), ModuleType):
        return "" if is_user_file(file_of(value)) else str(references.module_names(value).get("__name__", ""))
    kind = value if issubclass(type(value), type) else type(value)
    return "" if is_users_class(kind) or users_function(value) else f"{module_of(kind)}.{name_of(kind)}"


def _line_of(value: Any) -> tuple[str, int, str] | None:
    """Functions, generators and tracebacks know where in the source they come from."""
    if type(value) is TracebackType:
        code, line = value.tb_frame.f_code, value.tb_lineno
    elif type(value) is FunctionType or type(value) is GeneratorType:
        code = value.__code__ if type(value) is FunctionType else value.gi_code
        line = code.co_firstlineno
    else:
        return None
    return (code.co_filename, line, code.co_name) if is_user_file(code.co_filename) else None


class Holders:
    def __init__(self, search: Search) -> None:
        self._search, self._ram = search, search.kept_bytes()
        self._gpu, self._descriptors = search.totals(search.gpu_bytes), search.totals(search.descriptors)
        self._native = search.totals(search.native)
        self._unread = search.totals(dict.fromkeys(search.unread, 1))
        self._graph = search.totals(dict.fromkeys(search.graph_nodes, 1))

    def _bytes(self, at: int) -> float:
        return self._ram[at] + self._gpu.get(at, 0)

    def _is_notable(self, nodes: list[int]) -> bool:
        return (
            sum(map(self._bytes, nodes)) >= SMALLEST_BYTES
            or sum(self._graph.get(at, 0) for at in nodes) >= LONG_GRAPH
            or sum(self._native.get(at, 0) for at in nodes) >= FEWEST_NATIVE
            or sum(self._descriptors.get(at, 0) for at in nodes) >= FEWEST_DESCRIPTORS
        )

    def _steps(self, at: int) -> Iterator[tuple[str, int]]:
        """Yield each child with the words for the reference to it, such as `.cache` or `['loss']`."""
        search = self._search
        value, children = search.objects[at], list(search.children[at])
        reader, names = search.reader(value), dict[int, str]()
        if type(value) is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            names = {id(inner): f".{name}" for name, cell in cells for inner in gc.get_referents(cell)}
            code, defaults = value.__code__, value.__defaults__ or ()
            given = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
            names.update((id(default), f".{name}") for name, default in given)
            hidden = {id(value.__closure__), id(value.__defaults__), *map(id, value.__closure__ or ())}
        else:
            hidden = set()
            if reader.base is dict and dict.__len__(value) <= NAMED_KEYS:
                keyed = ((key, item) for key, item in list(dict.items(value)) if type(key) is str)
                names = {id(item): f"[{key!r}]" for key, item in keyed if len(key) < 30}
        if children and reader.referents is not None:
            names.update((id(item), f".{key}") for key, item in _attributes(value) if type(key) is str)
            hidden.add(id(own_dict(value)))
        has_items = references.length_of(value, reader)
        for child in children:
            inner = search.objects[child]
            if id(inner) in hidden:
                children += search.children[child]
            else:
                unnamed = (
                    ITEMS if has_items else ".base" if reader.role == "array" else f"<{name_of(type(inner))}>"
                )
                yield names.get(id(inner), unnamed), child

    def _group(self, nodes: list[int], step: str, parent: Group | None) -> Group:
        """A class or a module starts a new name, as that is how its user would write it."""
        value = self._search.objects[nodes[0]]
        role, chain = self._search.reader(value).role, (*(parent.chain if parent else ()), step)
        if role == "class" and len(nodes) == 1 and step not in (CYCLES, COMPILED):
            name = name_of(value) if is_users_class(value) else f"{module_of(value)}.{name_of(value)}"
            return Group(nodes, chain, name)
        if parent is None:
            return Group(nodes, chain, step)
        above = self._search.objects[parent.nodes[0]]
        if step.startswith("<") or step in ("._modules", ".__wrapped__"):
            return parent._replace(nodes=nodes, chain=chain, keeper=_library_name(above))
        if parent.chain[-1] == "._modules" and step != ITEMS:
            step = f".{step[2:-2]}"
        if not step.startswith("."):
            return parent._replace(nodes=nodes, chain=chain, name=parent.name + step)
        stated = (
            size
            for key, size in _attributes(above)
            if type(key) is str and type(size) is int and _BOUND.search(key)
        )
        owner = name_of(above if issubclass(type(above), type) else type(above))
        method = _releasing_method(above, step[1:])
        release = f"{parent.name}.{method}" if method and ITEMS not in parent.name else parent.release
        own_file = file_of(above) or file_of(references.home_of(type(above)))
        files = (own_file, *parent.files) if is_user_file(own_file) else parent.files
        capacity = max(stated, default=0)
        return Group(nodes, chain, parent.name + step, owner, capacity, files, release, _library_name(above))

    def _inner_groups(self, group: Group) -> list[Group]:
        search = self._search
        value = search.objects[group.nodes[0]]
        if (
            group.name in (CYCLES, COMPILED)
            or len(group.chain) >= DEEPEST
            or _is_cache(value)
            or search.reader(value).role in ("tensor", "graph")
        ):
            return []
        by_step: dict[str, list[int]] = {}
        for at in group.nodes:
            for step, child in self._steps(at):
                by_step.setdefault(step, []).append(child)
        # In a linked list the same step comes again and again, and the head is the holder.
        return [
            self._group(sorted(nodes, key=self._bytes, reverse=True), step, group)
            for step, nodes in by_step.items()
            if self._is_notable(nodes) and not self._repeats(group.nodes[0], nodes[0], step, group)
        ]

    def _repeats(self, at: int, child: int, step: str, group: Group) -> bool:
        objects = self._search.objects
        return step.startswith((".", "<")) and (
            step == group.chain[-1] or (type(objects[at]) is type(objects[child]) and step in group.chain)
        )

    def groups(self, seconds: float) -> list[Group]:
        """Return the chains that lead to much, leaving out those that only lead on to a single other."""
        deadline, roots = thread_time() + seconds, dict[str, list[int]]()
        for at, name in self._search.root_names.items():
            roots.setdefault(name, []).append(at)
        notable = ((name, nodes) for name, nodes in roots.items() if self._is_notable(nodes))
        pending = deque(self._group(nodes, name, None) for name, nodes in notable)
        found = []
        while pending:
            group, inner = pending.popleft(), []
            try:
                inner = self._inner_groups(group) if thread_time() < deadline else []
            except Exception as error:  # Another thread changed it.
                if is_from_the_job(error):
                    raise
            pending += inner
            is_collection = self._search.reader(self._search.objects[group.nodes[0]]).role == "container"
            if is_collection or self.size(group) > 1.1 * max(map(self.size, inner), default=0):
                found.append(group)
        return found

    def size(self, group: Group) -> float:
        return sum(map(self._bytes, group.nodes))

    def descriptors(self, group: Group) -> float:
        return sum(self._descriptors.get(at, 0) for at in group.nodes)

    def _items(self, at: int) -> tuple[float, int]:
        """Return how many items an object has, and the most that it can have where it says so itself."""
        value = self._search.objects[at]
        reader = self._search.reader(value)
        if _is_cache(value):
            info = type(value).cache_info(value)
            return info.currsize, info.maxsize or 0
        if reader.role == "tensor" and at in self._graph:
            return self._graph[at], 0
        total = references.length_of(value, reader)
        if reader.base is deque:
            return total, members_of(deque)["maxlen"].__get__(value) or 0
        if reader.base is list and total > references.WHOLE and list.__getitem__(value, -1) is None:
            filled = references.items_of(value, list, total, references.SAMPLED)  # It is a ring of slots.
            return total * sum(item is not None for item in filled) / len(filled), total
        return total, 0

    def _contents(self, group: Group) -> dict[str, Any]:
        """Say which sort of object takes the most room in it, and what of the user's making is on the way."""
        search, least = self._search, self.size(group) / MOST_CONTENTS
        sizes, counts = Counter[Any](), Counter[Any]()
        lines, classes = dict[tuple[str, int, str], None](), dict[str, None]()
        pending, callbacks = list(group.nodes), Counter[str]()
        for at in pending:
            value = search.objects[at]
            reader = search.reader(value)
            try:
                sort = name_of(type(value)), references.shape_of(value, reader)
            except RuntimeError as error:  # A nested tensor has no one shape.
                if is_from_the_job(error):
                    raise
                sort = name_of(type(value)), ()
            sizes[sort] += round(search.own_bytes[at] + search.gpu_bytes.get(at, 0))
            counts[sort] += search.weights[at]  # type: ignore[assignment]
            if (function := users_function(value)) and self._bytes(at) >= least:
                callbacks[function.__code__.co_name] += round(search.weights[at])
            is_made_by_name = not reader.role or name_of(type(value)) == "Parameter"
            if line := _line_of(value):
                lines[line] = None
            elif "_forward_cls" in members_of(type(value)) or (  # an autograd.Function's ctx
                is_made_by_name and module_of(type(value)) != "builtins" and len(classes) < 4
            ):
                classes[name_of(type(value))] = None
            if len(pending) < MOST_CONTENTS:
                pending += [child for child in search.children[at] if self._bytes(child) >= least]
        ((kind, shape), most), *_ = sizes.most_common()  # Given a count it would import heapq.
        alike = [(kind, shape)]
        if most < sizes.total() / 3:  # Their shapes differ.
            alike, shape = [sort for sort in sizes if sort[0] == kind], ()
        scale = self.size(group) / max(1, sizes.total())
        count, size = (round(sum(measure[sort] for sort in alike) * scale) for measure in (counts, sizes))
        contents = {"type": kind, "shape": shape, "count": count, "size_bytes": size}
        return {
            "callback": next((name for name, n in callbacks.most_common() if n >= FEWEST_CALLBACKS), ""),
            "contents": {**contents, "shapes_differ": len(alike) > 1},
            "sites": [{"file": file, "line": n, "function": name} for file, n, name in list(lines)[:2]],
            "calls": list(classes),
        }

    def describe(self, group: Group, files: tuple[str, ...]) -> dict[str, Any]:
        """Return a group in the shape of `evidence.events.Variable`."""
        search, first = self._search, group.nodes[0]
        counted = [(search.weights[at], *self._items(at)) for at in group.nodes]
        items = round(sum(weight * count for weight, count, _ in counted))
        copies = round(sum(weight for weight, _, _ in counted))
        kept_by = group.name if group.name in (CYCLES, COMPILED) else ""
        if kept_by:
            items, copies = copies, 1
        stated = group.capacity if group.capacity * copies >= items > 0 else 0
        is_tensor = search.reader(search.objects[first]).role == "tensor"
        graph = sum(self._graph.get(at, 0) for at in group.nodes)
        heaviest = max(search.children[first], key=self._bytes, default=None)
        return {
            "name": group.name,
            "kept_by": kept_by.strip("<>"),
            "chain": group.chain,
            "addresses": [id(search.objects[first])] if copies == 1 and not kept_by else [],
            "owner": group.owner,
            "files": tuple(dict.fromkeys((*group.files, *files))),
            "container": "Tensor" if is_tensor else name_of(type(search.objects[first])),
            "copies": copies,
            "items": items,
            "item_type": "" if heaviest is None or is_tensor else name_of(type(search.objects[heaviest])),
            "capacity": 0 if kept_by else (counted[0][2] or stated) * copies,
            "size_bytes": round(self.size(group)),
            "gpu_bytes": round(sum(self._gpu.get(at, 0) for at in group.nodes)),
            "has_graph": graph >= LONG_GRAPH if is_tensor else graph > 0,
            "graph_bytes": round(self._graph_bytes(group)) if references.can_weigh_graphs() else 0,
            "release": group.release,
            "keeper": group.keeper,
            "descriptors": round(self.descriptors(group)),
            "is_partial": any(at in self._unread for at in group.nodes),
            **self._contents(group),
        }

    def _graph_bytes(self, group: Group) -> float:
        """Return how much of a group would go if its tensors were detached."""
        total, pending, nodes = 0.0, list(group.nodes), self._search.graph_nodes
        for at in pending:
            if at in nodes:
                total += self._bytes(at)
            elif at in self._graph:
                pending += self._search.children[at]
        return total
