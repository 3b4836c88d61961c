"""Reports exceptions, with the facts that can only be checked at that moment and from inside."""

from __future__ import annotations

import contextlib
import dis
import errno
import os
import re
import resource
import sys
from _thread import get_native_id
from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from .. import channel, signatures, wire
from ..introspect import failed_batch, holder_search, step_memory, weight_files
from ..introspect.file_state import file_state
from ..introspect.frames import attributes, is_a, line_of, local_variables, nameable, unwind
from ..introspect.objects import (
    Found,
    as_variable,
    explore,
    is_array,
    is_tensor,
    length,
    pick,
    user_functions,
)
from ..introspect.threads import path_in
from ..introspect.weight_files import Damage
from ..patching import after_import, around, safely

MAX_REPORTS = 3  # of each kind in a process: some jobs raise and catch all day
_OF_SHARED_MEMORY = (signatures.SHARED_MEMORY_FULL, signatures.NO_SPACE, signatures.BUS_ERROR)
_LOADERS = re.compile(r"/(torch/(jit/_)?serialization\.py|safetensors/|numpy/lib/_?npyio)")
_reports: Counter[tuple[int, str]] = Counter()
_excuse: tuple[object, dict[str, Any]] = (None, {})  # when the job called exit, and for what
_printed_id = 0  # of the uncaught exception that has been reported
MOST_LAYERS = 3


def _parameters(module: Any, path: str, layer: Found | None) -> Iterator[tuple[str, Any, Found | None]]:
    """Yield them in DDP's order, each with the innermost attribute of a class of the user's that holds it."""
    stored = attributes(module)
    files = tuple(dict.fromkeys(f.__code__.co_filename for f in user_functions(type(module))))
    for name, value in [*stored["_parameters"].items(), *stored["_modules"].items()]:
        holder = Found(f"model.{path}{name}", None, type(module).__name__, files) if files else layer
        if is_a(value, "torch.nn.modules.module", "Module"):
            yield from _parameters(value, f"{path}{name}.", holder)
        elif value is not None and value.requires_grad:
            yield path + name, value, holder


def unused_parameters(message: str, frames: list[FrameType]) -> dict[str, Any] | None:
    """Return the fields of `evidence.events.UnusedParameters`."""
    owners = (local_variables(frame).get("self") for frame in frames)
    ddp = next(
        (o for o in owners if is_a(o, "torch.nn.parallel.distributed", "DistributedDataParallel")), None
    )
    numbers = re.search(r"did not receive grad for rank \d+: ([\d ]+)( ?\.\.\.)?", message)
    if ddp is None or numbers is None:
        return None
    stored, unique = attributes(ddp), dict[int, tuple[str, Found | None]]()
    for name, parameter, layer in _parameters(stored["_modules"]["module"], "", None):
        if name not in stored.get("parameters_to_ignore", ()):
            unique.setdefault(id(parameter), (name, layer))
    every = list(unique.values())
    unused = [every[int(number)] for number in numbers[1].split()]
    layers = list(dict.fromkeys(layer for _, layer in unused if layer))[:MOST_LAYERS]
    return {
        "names": [name for name, _ in unused],
        "total": len(every),
        "is_partial": bool(numbers[2]),
        "layers": [as_variable(layer) for layer in layers],
    }


def _chain(error: BaseException | None) -> list[BaseException]:
    errors: list[BaseException] = []
    while error is not None and len(errors) < 6:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors


def _message(error: BaseException) -> str:
    text = str(error)
    return text if len(text) < 3000 else f"{text[:1000]}\n...\n{text[-2000:]}"


def _descriptors(frames: list[FrameType]) -> dict[str, Any]:
    limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    kinds: Counter[str] = Counter()
    for fd in range(min(limit, 1 << 16)):  # Listing the folder would itself need a descriptor.
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith("/dev/shm/torch_"):
                kinds["tensors"] += 1
            elif target.startswith("/"):
                kinds[f"{os.path.dirname(target)}/*{os.path.splitext(target)[1]}"] += 1
            else:
                kinds[target.partition(":")[0]] += 1
    holders = [variable for variable in holder_search.find(frames) if variable.get("descriptors")]
    commonest = kinds.most_common()[:5]  # Given a count it would import heapq, which takes a descriptor.
    return {"limit": limit, "hard_limit": hard, "kinds": dict(commonest), "keepers": holders}


def _shared_memory(batch: Any, frames: list[FrameType]) -> dict[str, int]:
    collating = [frame for frame in frames if frame.f_code.co_filename.endswith("/collate.py")]
    if batch is None and collating:
        batch = local_variables(collating[-1]).get("batch")
    space = os.statvfs("/dev/shm")
    tensors = [found for found in explore([Found("batch", batch)], seconds=0.05) if is_tensor(found.value)]
    storages = {found.value.untyped_storage()._cdata: found.value.untyped_storage() for found in tensors}
    return {
        "total_bytes": space.f_blocks * space.f_frsize,
        "free_bytes": space.f_bavail * space.f_frsize,
        "batch_bytes": sum(found.value.numel() * found.value.element_size() for found in tensors),
        "storage_bytes": sum(storage.nbytes() for storage in storages.values()),
    }


def _files_on_failing_line(error: BaseException) -> list[Any]:
    """pickle is compiled and leaves no frame, and its caller may have other files open."""
    frame, number = unwind(error.__traceback__)[0]
    spans = [range(start, end) for start, end, line in frame.f_code.co_lines() if line == number]
    used = [s.argval for s in dis.get_instructions(frame.f_code) if any(s.offset in span for span in spans)]
    # These are the line's names and strings. From Python 3.13 on, one instruction may load two names.
    words = [w for each in used for w in (each if type(each) is tuple else (each,)) if type(w) is str]
    values = [value for name, value in nameable(frame) if set(name.split(".")) <= set(words)]
    if "open" in words:  # Such a file has no name, and is closed by now.
        return [*values, *words]
    return [value for value in values if type(value).__name__ == "BufferedReader"]


def _damaged(error: BaseException, frames: list[FrameType]) -> dict[str, Any] | None:
    loading = [frame for frame in frames if _LOADERS.search(frame.f_code.co_filename)]
    values = [value for frame in loading for value in local_variables(frame).values()]
    if "safetensors" in type(error).__module__ and not loading:
        values = [value for _, value in nameable(frames[0])] + list(frames[0].f_code.co_consts)
    elif not loading and (
        type(error).__name__ == "UnpicklingError" or signatures.PICKLE_CUT_SHORT.search(str(error))
    ):
        values, loading = _files_on_failing_line(error), frames[:1]
    names = [value.name if type(value).__name__ == "BufferedReader" else value for value in values]
    for path in filter(os.path.isfile, dict.fromkeys(map(path_in, names))):
        damage = weight_files.what_is_wrong(path)
        if damage is None and signatures.PICKLE_CUT_SHORT.search(str(error)):
            if isinstance(error, EOFError) and weight_files.ends_like_a_whole_pickle(path):
                continue  # The job has read on past the end of a sound file.
            damage = Damage("cut-short", "a pickle that is cut short")
        elif damage is None and signatures.ARCHIVE_DAMAGED.search(str(error)):
            damage = Damage("other", "a zip archive that is damaged inside")
        if damage and (loading or path.endswith(".safetensors")):
            return {
                "path": path,
                "size_bytes": os.path.getsize(path),
                "really": damage.really,
                "code": damage.code,
            }
    return None


def _wrapped(frames: list[FrameType]) -> dict[str, str] | None:
    variables = local_variables(frames[0]) if frames[0].f_code.co_name == "__getattr__" else {}
    wrapper, name = variables.get("self"), variables.get("name", "")
    parallel = ("data_parallel", "DataParallel"), ("distributed", "DistributedDataParallel")
    if any(is_a(wrapper, f"torch.nn.parallel.{module}", kind) for module, kind in parallel):
        inner = attributes(wrapper)["_modules"]["module"]
        if name in dir(inner):
            return {"wrapper": type(wrapper).__name__, "inner": type(inner).__name__, "attribute": name}
    return None


def _pickles(value: Any) -> bool:
    import pickle

    class Checker(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            sendable = is_tensor(item) or type(item).__module__.startswith("multiprocessing")
            bulky = (is_array(item) and not length(item)) or length(item) > 1000
            return 0 if sendable or bulky else None

    try:
        with open(os.devnull, "wb") as nowhere:
            Checker(nowhere).dump(pick(value, 100) if length(value) > 1000 else value)
    except Exception:
        return False
    return True


def _unpicklable(frames: list[FrameType]) -> dict[str, Any] | None:
    """The job has already failed, so pickling its objects once more can do it no harm."""
    variables = [local_variables(frame) for frame in frames]
    loaders = (v.get("loader") for v in variables)
    loader: Any = next((each for each in loaders if "collate_fn" in attributes(each)), None)
    if loader is not None:
        roots = [Found(name, getattr(loader, name)) for name in ("dataset", "collate_fn", "worker_init_fn")]
    else:
        process = attributes(next(v["process_obj"] for v in variables if "process_obj" in v))
        roots = [Found(name.lstrip("_"), process.get(name)) for name in ("_target", "_args", "_kwargs")]
    culprit = None
    for found in explore(roots, seconds=2):
        within = culprit is None or found.name.startswith((f"{culprit.name}.", f"{culprit.name}["))
        if within and not _pickles(found.value):
            culprit = found
            if not (found.name == "dataset" or length(found.value) or attributes(found.value)):
                break
            if type(found.value).__module__.partition(".")[0] in ("h5py", "zipfile", "numpy", "_io", "lmdb"):
                break
    while culprit and type(culprit.value) is partial and not _pickles(culprit.value.func):
        culprit = culprit._replace(value=culprit.value.func)
    return culprit and as_variable(culprit, item_type=str(getattr(culprit.value, "__qualname__", "")))


def _facts(error: BaseException, where: str, batch: Any) -> dict[str, Any]:
    frames = [frame for frame, _ in unwind(error.__traceback__)]
    text, number = f"{type(error).__name__}: {error}", error.errno if isinstance(error, OSError) else 0
    files = {frame.f_code.co_filename.rpartition("/")[2] for frame in frames}
    facts = {}
    if number == errno.EMFILE or signatures.OUT_OF_FILES.search(text):
        facts["descriptors"] = safely(_descriptors, frames)
    elif any(each.search(text) for each in _OF_SHARED_MEMORY):
        facts["shared_memory"] = safely(_shared_memory, batch, frames)
    elif isinstance(error, MemoryError) or signatures.is_about_memory(text):
        facts["keepers"] = safely(holder_search.find, frames)
        facts["step_memory"] = safely(step_memory.measure, frames)
    elif isinstance(error, AttributeError) and frames and "reduction.py" not in files:
        facts["wrapped"] = safely(_wrapped, frames)
    elif (
        where == "main"
        and "reduction.py" in files
        and files & {"popen_spawn_posix.py", "popen_forkserver.py"}
    ):
        facts["unpicklable"] = safely(_unpicklable, frames)
    elif signatures.UNUSED_PARAMETERS.search(text):
        facts["unused_parameters"] = safely(unused_parameters, text, frames)
    elif frames and frames[0].f_code.co_filename.endswith("/_utils/collate.py"):
        facts["batch"] = safely(failed_batch.describe, frames)
    elif frames:
        facts["damaged"] = safely(_damaged, error, frames)
    was_writing = bool(signatures.NO_SPACE.search(text) or signatures.WRITE_FAILED.search(text))
    if was_writing or facts.get("damaged") or signatures.UNREADABLE_FILE.search(text):
        facts["file"] = safely(file_state, error, frames, was_writing, where in ("main", "process"))
    return {name: fact for name, fact in facts.items() if fact}


def start_over() -> None:
    _reports.clear()


def describe(error: BaseException) -> list[dict[str, Any]]:
    """An exception and its causes, in the shape of `evidence.events.Error`."""
    return [
        {
            "type": type(cause).__name__,
            "message": _message(cause),
            "stack": [line_of(*entry) for entry in unwind(cause.__traceback__)],
            "errno": cause.errno if isinstance(cause, OSError) and type(cause.errno) is int else 0,
        }
        for cause in _chain(error)
    ]


def _fields(error: BaseException, where: str, batch: Any = None) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for cause in _chain(error):
        facts = {**_facts(cause, where, batch), **facts}
    sample = channel.slot[channel.SAMPLE] - 1
    return dict(where=where, errors=describe(error), sample=sample, stdin_is_terminal=os.isatty(0), **facts)


def report(error: BaseException, where: str, batch: Any = None, **details: Any) -> None:
    _reports[os.getpid(), where] += 1
    if _reports[os.getpid(), where] <= MAX_REPORTS:
        channel.emit(wire.Raised, **_fields(error, where, batch), **details)


def _exit_called(status: object) -> None:
    """Hydra, like many scripts, catches the exception, prints it and exits. The exit may yet be caught."""
    global _excuse
    error = sys.exc_info()[1]
    is_failure = status is not None and not (isinstance(status, int) and status == 0)
    if is_failure and isinstance(error, Exception) and get_native_id() == os.getpid():
        _excuse = (os.getpid(), channel.slot[channel.BEATS]), _fields(error, "main")


def about_to_print(_hook: object, _type: object, error: object, _trace: object) -> None:
    """By the time of exit the job's children have closed their files, and a launcher may have ended it."""
    global _printed_id
    if isinstance(error, Exception):
        _printed_id = id(error)
        report(error, "main")


def report_uncaught() -> None:
    """At exit. This sees the exception even where the job has set an excepthook of its own."""
    error, (moment, fields) = getattr(sys, "last_value", None), _excuse
    if isinstance(error, Exception):
        if id(error) != _printed_id:
            report(error, "main")
    elif moment == (os.getpid(), channel.slot[channel.BEATS]):
        channel.emit(wire.Raised, **fields)


def install() -> None:
    around(sys, "exit", lambda args, _: _exit_called(args[0] if args else None))
    after_import(  # exit() and quit()
        "_sitebuiltins",
        lambda site: around(
            site.Quitter, "__call__", lambda args, _: _exit_called(args[1] if args[1:] else None)
        ),
    )
