"""Says what a variable holds and how, and gives the advice that fits that sort of holder."""

from __future__ import annotations

import math
import re

from ...evidence.events import Variable
from ...units import plural, size
from ..model.memory_holders import Holder, is_inside

KEPT_BYTES, MOST_KEPT = 50e6, 1000  # A bound that is advised keeps no more than either.
LARGE_ITEM_BYTES = 10e6  # Items this large are models or datasets, which belong on disk.
WIDEST_ELEMENT_BYTES = 16  # A tensor that keeps more than this for each element is a view of a larger one.
VIEW_SLACK_BYTES = 4096  # for each tensor's own structures
MOST = 1 / 2  # of a holder, for its parts to decide the advice
SHOWN_SHARE = 1 / 3  # of a holder. Contents that take less do not describe it.
KEPT_SHARE = 1 / 8  # of the items that it has reached, at most, is the bound that is advised.
_ARRAYS = ("Tensor", "ndarray", "str", "bytes", "bytearray", "DataFrame", "BytesIO", "StringIO")
REMOVE_HOOK = "Register the hook once, before the loop, or remove it after each use:\nhandle.remove()"
KEEP_NUMBERS = "Keep the number, and not the tensor with its graph:\nvalue.item()  # or value.detach()"
KEEP_OFF_GPU = (
    "Do not store what nothing will use or take out again. Of the rest keep numbers, or copies on the CPU,"
    " and not GPU tensors or their graphs:\n"
    "value.item()  # or value.detach().cpu()"
)


def _contents(held: Variable) -> str:
    inside = held.contents
    if inside is None or inside.size_bytes < SHOWN_SHARE * held.size_bytes:
        return ""
    shape = f" of shape {list(inside.shape)}" if inside.shape else ""
    return (
        f" Of that, {size(inside.size_bytes)} is in {plural(inside.count, f'{inside.type} object')}{shape}."
    )


def _chain(held: Variable) -> str:
    """The name says it all, unless the chain passes through something that has none."""
    if "".join(held.chain) == held.name or not held.chain:
        return ""
    return f" The shortest chain of references to it is {' > '.join(s.lstrip('.') for s in held.chain)}."


def story(holder: Holder) -> str:
    held, amount = holder.variable, size(holder.variable.size_bytes)
    amount = f"{'over' if held.is_partial else 'about'} {amount}"
    if held.kept_by == "cycles":
        state = "is turned off" if holder.look.collector_is_off else "has not got to them yet"
        return (
            f"Objects that only refer to each other hold {amount}. Only Python's garbage collector frees such"
            f" cycles, and in this process it {state}.{_contents(held)}"
        )
    if held.kept_by:
        through = f", through the {held.callback}() that it was given for each" if held.callback else ""
        return (
            f"Objects that no variable leads to hold {amount}, so compiled code keeps"
            f" them{through}.{_contents(held)}"
        )
    if holder.is_graph:
        what = f"holds {held.items:,} items with their autograd graphs"
        if held.container == "Tensor":
            what = "is a tensor whose graph spans every step"
        weight = "" if holder.is_unweighed else f": {amount}"
        return (
            f"{held.name} {what}, and a graph keeps its activations"
            f" alive{weight}.{_contents(held)}{_chain(held)}"
        )
    what = f"{plural(held.items, 'item')} ({amount})" if held.items else amount
    if held.container == "_lru_cache_wrapper":
        what = f"{what} in its lru_cache, which keeps each call's arguments and result"
    return f"{held.name} has grown to {what}.{_contents(held)}{_chain(held)}"


def _items_to_keep(held: Variable) -> int:
    """Return a round number that is well below what the holder has reached."""
    fitting = max(
        1,
        min(MOST_KEPT, KEPT_SHARE * held.items, KEPT_BYTES * held.items / max(1, held.size_bytes))
        / held.copies,
    )
    unit = 10 ** int(math.log10(fitting))
    return int(fitting // unit * unit)


def _keeps_views(holder: Holder, inner: list[Variable]) -> bool:
    held, inside = holder.variable, holder.variable.contents
    if any(each.chain[-1] == ".base" and each.size_bytes > MOST * held.size_bytes for each in inner):
        return True
    if inside is None or inside.type != "Tensor" or inside.size_bytes < MOST * held.size_bytes:
        return False
    if inside.shapes_differ:
        return False
    return inside.size_bytes > inside.count * (
        VIEW_SLACK_BYTES + WIDEST_ELEMENT_BYTES * math.prod(inside.shape)
    )


def _for_callback(held: Variable) -> str:
    fix = "A callback keeps its object, and all that it refers to, for as long as it is registered."
    registered = (re.search(r"atexit\.register\(([\w.]+)", site.text) for site in held.sites)
    if found := next(filter(None, registered), None):
        return f"{fix} Take it back once you are done with the object:\natexit.unregister({found[1]})"
    return f"{fix} Register one for all, or take each back once you are done with it."


def _for_backlog(held: Variable) -> str:
    lead, keep = (
        "Work is queued faster than it is done. Make the loop wait once a few are pending",
        _items_to_keep(held),
    )
    if held.name.endswith(("_work_queue", "_pending_work_items")):
        return (
            f"{lead}:\npending.append({held.name.rpartition('.')[0]}.submit(...))\n"
            f"if len(pending) > {keep}:\n    pending.pop(0).result()"
        )
    return f"{lead}:\nQueue(maxsize={keep})"


def _for_library(held: Variable) -> str:
    """The user cannot swap a container that is inside a library, only change how the library is used."""
    if held.keeper.startswith("itertools._tee"):
        return f"tee keeps every item until all of its copies have passed it. Drop this one:\ndel {held.name}"
    if held.keeper == "itertools.cycle":
        return (
            "It stores every item for another pass. Go through the data again instead:\n"
            "(batch for _ in itertools.count() for batch in loader)"
        )
    if held.keeper.startswith("torch.optim.") and held.name.endswith(".state"):
        return (
            "An optimizer keeps the state of every parameter that it has had. When you replace one, drop"
            f" that:\ndel {held.name}[old_parameter]"
        )
    if held.name == "threading._active":
        return "A thread keeps its arguments until it ends. Let each one end, or reuse a few:\nthread.join()"
    if "Gcf.figs" in held.name:
        return "pyplot keeps every figure until it is closed. Once each is saved:\nplt.close()"
    if held.release:
        return (
            "The library keeps them until it is told not to. When you are done with them, call:\n"
            f"{held.release}()"
        )
    return (
        f"{held.keeper or 'A library'} keeps what it is given. Give it only numbers or text, such as"
        " value.item() or str(value), or have it let go of the old entries now and then."
    )


def _is_in_a_library(held: Variable) -> bool:
    """Objects such as a SimpleNamespace are a library's, but the user's own lines fill their attributes."""
    if held.keeper and not held.chain[-1].startswith("<"):
        name = re.findall(r"\.(\w+)", held.name)[-1:]
        return not any(re.search(rf"\.{each}\b", site.text) for each in name for site in held.sites)
    return bool(held.keeper or held.release) or "()." in held.name


def _for_ownerless(holder: Holder, in_worker: bool) -> str:
    if holder.variable.kept_by != "cycles" or any("ctx." in site.text for site in holder.variable.sites):
        if holder.variable.callback:
            return _for_callback(holder.variable)
        return (
            "If an autograd.Function stores a tensor on ctx, or a hook refers to its own tensor, it outlives"
            " its step. Save it this way, and remove each hook after use:\nctx.save_for_backward(tensor)"
        )
    if not holder.look.collector_is_off:
        return (
            "Break the cycle (weakref.ref does), or collect after each large object is dropped:\ngc.collect()"
        )
    if in_worker:
        return (
            "Workers inherit the setting, and gc.collect() in the main process does nothing for them. Leave"
            " the collector on, or turn it on in each worker:\nworker_init_fn=lambda _: gc.enable()"
        )
    return "Leave the collector on, or call gc.collect() every few steps:\ngc.enable()"


def _for_collection(held: Variable) -> str:
    keep, target = _items_to_keep(held), held.name
    if held.owner == "function":  # It is a default argument, or a variable of a closure.
        target = target.rpartition(".")[2]
    if (
        held.owner
        and held.sites
        and re.search(rf"\bself\.{re.escape(target.rpartition('.')[2])}", held.sites[0].text)
    ):
        target = f"self.{target.rpartition('.')[2]}"
    lead = "If all are needed, write them to disk. Otherwise keep a running total, or only the latest entries"
    if held.size_bytes > LARGE_ITEM_BYTES * held.items:
        lead = "Save each to disk and keep its path, or keep only the best or the latest"
    if "[...]" in target:
        return f"{lead}. About {keep:,} in each would do."
    if "dict" in held.container.lower():
        return f"{lead}:\nwhile len({target}) > {keep}:\n    del {target}[next(iter({target}))]"
    if held.container == "list":  # A deque could not be sliced, or given to torch.cat.
        return f"{lead}:\ndel {target}[:-{keep}]  # after each addition"
    if held.container == "deque":
        return f"{lead}:\n{target} = collections.deque(maxlen={keep})"
    return f"{lead}."


def advice(holder: Holder, on_gpu: bool = False, in_worker: bool = False) -> str:
    held = holder.variable
    inner = [each for each in holder.look.variables if is_inside(each, held)]
    if held.kept_by:
        return _for_ownerless(holder, in_worker)
    if held.name.endswith("_hooks"):
        return REMOVE_HOOK
    if held.container == "_lru_cache_wrapper":
        bound = f"@functools.lru_cache(maxsize={_items_to_keep(held)})"
        if held.owner and held.owner != "module":
            return (
                "On a method it keeps every self alive. Store the result on the object, as"
                f" functools.cached_property does, or bound the cache:\n{bound}"
            )
        return f"Bound the cache:\n{bound}"
    if any("<traceback>" in each.chain or ".__traceback__" in each.chain for each in inner):
        return (
            "An exception keeps every variable of the calls that it passed through. Keep its text:\n"
            "repr(error)"
        )
    if holder.is_graph and held.container == "Tensor":
        return "Update it only from values without their graph:\nvalue.detach()  # or value.item()"
    if holder.is_graph:
        return KEEP_OFF_GPU if on_gpu else KEEP_NUMBERS
    if held.container.endswith("Queue") or held.keeper.endswith(("Queue", "PoolExecutor")):
        return _for_backlog(held)
    if _is_in_a_library(held):
        return _for_callback(held) if held.callback else _for_library(held)
    if _keeps_views(holder, inner):
        return (
            "A slice keeps all of what it was cut from. Keep a copy:\npart.clone()  # or part.copy() in NumPy"
        )
    if on_gpu and not (held.contents and held.contents.type == "Parameter"):
        return KEEP_OFF_GPU
    if held.container == held.owner and not held.items:
        fix = f"Each {held.owner} refers to the one before it, and so keeps them all. Cut the link"
        return f"{fix}:\n{held.name} = None"
    if held.container in _ARRAYS or not held.items:
        return "Keep only what you need of each step, such as a running total, or write the rest to disk."
    return _for_collection(held)
