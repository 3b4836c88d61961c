"""The boundary between the job and the probe: no fault of ours crosses it."""

from __future__ import annotations

import atexit
import functools
import itertools
import sys
from _thread import get_native_id
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from . import channel, wire
from .inline_hooks import Layer, with_hooks
from .introspect.frames import HOOK_PREFIX, PROBE_FOLDER

Hook = Callable[..., Any]
# Every name of a class or module that the probe has changed, with what it held. A test goes through them all.
patched: dict[tuple[Any, str], Any] = {}
_reported: set[str] = set()


def missing(what: str, why: str) -> None:
    if what not in _reported:
        _reported.add(what)
        channel.emit(wire.Missing, what=what, why=why[:300])


def _came_from_signal_handler(error: BaseException) -> bool:
    """The job's handlers run wherever the main thread happens to be, and what they raise is the job's."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        caller, trace = trace.tb_frame, trace.tb_next
        if not trace.tb_frame.f_code.co_filename.startswith(PROBE_FOLDER):
            for value in trace.tb_frame.f_locals.values():
                if any(item is caller for item in (value if type(value) is tuple else (value,))):
                    return True
    return False


def caught(hook: Hook, error: Exception) -> None:
    """Call this in the `except` clause around a hook."""
    if _came_from_signal_handler(error):
        raise error
    try:
        missing(f"probe ({getattr(hook, '__name__', 'hook')})", f"{type(error).__name__}: {error}")
    except (RecursionError, MemoryError):  # There may be no room for one more call.
        pass
    except Exception as another:  # What broke the hook, such as a mock of the job's, can break this too.
        if _came_from_signal_handler(another):
            raise


def safely(hook: Hook, *args: Any) -> Any:
    try:
        return hook(*args)
    except Exception as error:
        caught(hook, error)
        return None


def wrapped(
    original: Hook,
    before: Hook | None,
    after: Hook | None,
    failed: Hook | None,
    sets_last_argument: bool = False,
) -> Hook:
    """Return a new function that calls the hooks of `around`. The job can tell it from the original."""

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        token: Any = args
        if before:
            try:  # Not through `safely`: this runs several times in every step.
                token = before(args, kwargs)
            except Exception as error:
                token = None
                caught(before, error)
            if sets_last_argument and token and not kwargs:
                args = (*args[:-1], token[-1])
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # Leave this frame out of tracebacks.
            if failed:
                safely(failed, token, error)
            raise
        if after:
            try:
                after(token, result)
            except Exception as error:
                caught(after, error)
        return result

    return watched


class _Builtin:
    """Stands in for a C function: unlike a Python one, it must not become a method when put in a class."""

    def __init__(self, original: Hook, call: Hook) -> None:
        functools.update_wrapper(self, original)
        self._call = call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    def __getattribute__(self, name: str) -> Any:
        is_originals = name in ("__class__", "__self__", "__text_signature__")
        own = super().__getattribute__
        return getattr(own("__wrapped__"), name) if is_originals else own(name)

    def __repr__(self) -> str:
        return repr(vars(self)["__wrapped__"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return vars(self)["__wrapped__"].__reduce_ex__(protocol)


class _Hooks:
    """What a function with hooks inside it calls."""

    error = sys.exc_info

    def __init__(self, before: Hook | None, after: Hook | None, failed: Hook | None) -> None:
        self.before, self.after, self.failed = before, after, failed

    def caught(self, hook: Hook) -> None:
        if isinstance(error := sys.exc_info()[1], Exception):
            caught(hook, error)

    def __reduce__(self) -> tuple[object, ...]:
        """A function that is pickled by value takes hooks that do nothing, and need no unstall to load."""
        idle = dict.fromkeys(("before", "after", "failed"), "".format)
        return type, ("Hooks", (), {**idle, "error": sys.exc_info})


class _Hooked:
    """A function, its own code, and the hooks that are in it."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.bare = function, function.__code__
        self.layers: tuple[Layer, ...] = ()
        self.codes: dict[tuple[Layer, ...], CodeType] = {(): self.bare}

    def use(self, layers: tuple[Layer, ...]) -> None:
        if layers not in self.codes:
            self.codes[layers] = with_hooks(self.function, self.bare, layers)
        self.function.__code__, self.layers = self.codes[layers], layers

    def remove(self, layer: Layer) -> None:
        if self.function.__code__ is self.codes[self.layers]:
            self.use(tuple(each for each in self.layers if each != layer))


hooked: dict[FunctionType, _Hooked] = {}
_numbers = itertools.count()


def _put_inside(function: FunctionType, hooks: _Hooks, sets_last_argument: bool) -> Callable[[], None]:
    known = hooked.get(function)
    if known is None or function.__code__ is not known.codes[known.layers]:
        known = _Hooked(function)
    name = f"{HOOK_PREFIX}hooks{next(_numbers)}"
    layer = Layer(name, bool(hooks.before), bool(hooks.after), bool(hooks.failed), sets_last_argument)
    function.__globals__[name] = hooks
    known.use((*known.layers, layer))
    hooked[function] = known
    return functools.partial(known.remove, layer)


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Put another object under a name, for what hooks cannot do. Prefer `around`, and private names."""
    original = vars(owner).get(name)
    if isinstance(owner, (type, ModuleType)):
        patched.setdefault((owner, name), original)
    if isinstance(owner, ModuleType):  # Pickle finds a function by the module that defined it.
        for home in (
            sys.modules.get(getattr(original, "__module__", "")),
            getattr(original, "__self__", None),
        ):
            if isinstance(home, ModuleType) and vars(home).get(name) is original:
                setattr(home, name, replacement)
    setattr(owner, name, replacement)


def around(
    owner: Any,
    name: str,
    before: Hook | None = None,
    after: Hook | None = None,
    failed: Hook | None = None,
    *,
    sets_last_argument: bool = False,
) -> Callable[[], None]:
    """Call `before(args, kwargs)`, and pass its result to `after(it, result)` or `failed(it, error)`.

    With no `before`, they are passed `args`. With `sets_last_argument`, the last item of that result takes
    the place of the function's last argument. Calling what is returned takes the hooks off again.
    """
    original, stored = getattr(owner, name), vars(owner).get(name)
    is_static = type(stored) is staticmethod
    if type(original) is FunctionType and stored is not None and isinstance(owner, (type, ModuleType)):
        try:
            undo = _put_inside(original, _Hooks(before, after, failed), sets_last_argument)
            patched.setdefault((owner, name), stored)
            return undo
        except (OSError, LookupError, SyntaxError, ValueError, StopIteration) as error:
            if _came_from_signal_handler(error):  # Otherwise its source cannot be used, so it is wrapped.
                raise
    replacement: Any = wrapped(original, before, after, failed, sets_last_argument)
    if isinstance(original, BuiltinFunctionType):
        replacement = _Builtin(original, replacement)
    replace(owner, name, staticmethod(replacement) if is_static else replacement)
    return lambda: replace(owner, name, stored) if getattr(owner, name) is replacement else None


_audited: dict[str, Hook] = {}


def on_audit(event: str, hook: Hook) -> bool:
    """Call `hook` with the arguments of one of Python's audit events. Return False if it has one already."""

    def listen(
        name: str, args: tuple[Any, ...], hooks: dict[str, Hook] = _audited, run: Hook = safely
    ) -> None:
        if name in hooks:  # Every `id()` comes this way, also after Python has emptied this module.
            try:  # noqa: SIM105 - there may be no room for one more call
                run(hooks[name], *args)
            except RecursionError:
                pass

    if not _audited:
        sys.addaudithook(listen)
        atexit.register(_audited.clear)
    return event not in _audited and _audited.setdefault(event, hook) is hook


class _ImportWatch:
    """Runs hooks after the import of chosen modules, and keeps our own thread from importing any library."""

    def __init__(self) -> None:
        self.after: dict[str, list[Hook]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        is_library = package not in sys.stdlib_module_names and package != __name__.partition(".")[0]
        if is_library and get_native_id() == channel.slot[channel.AGENT_TID]:
            # torch loads parts of itself when they are first asked about. Beside an import by one of the
            # job's threads, that can hand it a module that is half made.
            raise ModuleNotFoundError(f"unstall's thread does not import {name}", name=name)
        if name not in self.after or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "__dict__") and not isinstance(spec.loader, type):
            safely(self._follow, spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        def loaded(args: tuple[ModuleType], _result: None) -> None:
            vars(loader).pop("exec_module", None)
            for hook in self.after.pop(args[0].__name__, ()):
                safely(hook, args[0])

        run = wrapped(loader.exec_module, None, loaded, None)
        # Warnings pass over frames of the import system, which they know by these words in a file's name.
        run.__code__ = run.__code__.replace(co_filename=f"{PROBE_FOLDER}<importlib._bootstrap>")
        loader.exec_module = run


_imports = _ImportWatch()


def after_import(name: str, hook: Hook) -> None:
    if name in sys.modules:
        safely(hook, sys.modules[name])
    else:
        if _imports not in sys.meta_path:
            sys.meta_path.insert(0, _imports)
        _imports.after.setdefault(name, []).append(hook)
