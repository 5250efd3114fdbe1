"""Set up a worker's warning filters, `copyreg` reducers, torch's dtype and debugger."""

import builtins
import contextlib
import copyreg
import inspect
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce, wraps
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from gym3lite._engine import pickling
from gym3lite._engine.import_hooks import when_imported
from gym3lite._interrupts import ignoring
from gym3lite._process import system

# Warning filters

_Filter: TypeAlias = tuple[str, Any, Any, Any, int]  # action, message, category, module, line


def describe_warning_filters() -> list[_Filter]:
    """Categories go by name, so that a filter for a warning of torch's does not import torch."""
    return [
        (action, message, [_category_name(kind) for kind in _categories(category)], module, line)
        for action, message, category, module, line in _filters()
    ]


def apply_warning_filters(described: list[_Filter]) -> None:
    filters = [
        (action, message, _category_named(*name), module, line)
        for action, message, names, module, line in described
        for name in names
    ]
    _set_filters(filters)


@contextlib.contextmanager
def without_warning_errors() -> Iterator[None]:
    """Filters that are added meanwhile are kept, but those that were there keep their order."""
    before = list(_filters())
    lenient = [("ignore", *entry[1:]) if entry[0] == "error" else entry for entry in before]
    _set_filters(lenient)
    try:
        yield
    finally:
        added = [entry for entry in _filters() if entry not in lenient]
        known = set(map(_filter_key, before))
        _set_filters([*(entry for entry in added if _filter_key(entry) not in known), *before])


def _filters() -> list[_Filter]:
    """The filters in force."""
    # With Python 3.14's context-aware warnings, `catch_warnings` keeps a list with no public name.
    in_force: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)
    return in_force()  # type: ignore[no-any-return]


def _filter_key(entry: _Filter) -> object:
    action, message, category, module, line = entry
    return action, message, tuple(map(_category_name, _categories(category))), module, line


def _set_filters(filters: list[_Filter]) -> None:
    if filters != _filters():
        warnings.resetwarnings()  # which also makes Python forget the warnings that it has shown
        _filters().extend(filters)


def _categories(category: type | tuple[type, ...]) -> tuple[type, ...]:
    return category if isinstance(category, tuple) else (category,)


def _category_name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


def _category_named(module: str, name: str) -> type:
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)  # type: ignore[no-any-return]
    return _MatchesByName(name, (Warning,), {"__module__": module})


class _MatchesByName(type):
    """The type of a category that stands in for one whose module may never be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _category_name(cls) in map(_category_name, other.__mro__)


# The reducers that the script has registered with `copyreg.pickle`
#
# Neither a class nor its reducer is imported for this: most are of libraries that no env uses.


def _full_name(value: object) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', type(value))}"


# Built-in classes that their modules do not have under their own names.
_SAMPLES: tuple[object, ...] = threading.Lock(), {}.keys(), {}.values(), {}.items()
_HIDDEN_CLASSES = {
    _full_name(kind): kind
    for kind in (*vars(types).values(), *map(type, _SAMPLES))
    if isinstance(kind, type)
}


class Reducers(NamedTuple):
    """The script's reducers, each pickled.

    :param importable: the reducer's name and pickle, by the module and the name of its class
    :param local: the pickles of the class and the reducer, for classes that cannot be imported
    """

    importable: dict[str, dict[str, tuple[str, bytes]]]
    local: list[tuple[bytes, bytes]]


def describe_reducers() -> Reducers:
    reducers = Reducers({}, [])
    for kind, reducer in list(copyreg.dispatch_table.items()):
        with ignoring(Exception):
            pickled = pickling.dumps(reducer)
            if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
                reducers.local.append((pickling.dumps(kind), pickled))
            else:
                by_name = reducers.importable.setdefault(kind.__module__, {})
                by_name[kind.__qualname__] = _full_name(reducer), pickled
    return reducers


def apply_reducers(reducers: Reducers) -> None:
    for module, by_name in reducers.importable.items():
        when_imported(module, partial(_register_by_name, by_name))
    for kind, reducer in reducers.local:
        with ignoring(Exception):  # then no env can have this class either
            _register(pickle.loads(kind), reducer)


def _register_by_name(reducers: dict[str, tuple[str, bytes]], module: ModuleType) -> None:
    for name, (reducer_name, reducer) in reducers.items():
        with contextlib.suppress(AttributeError):
            hidden = _HIDDEN_CLASSES.get(f"{module.__name__}.{name}")
            kind: Any = hidden or reduce(getattr, name.split("."), module)
            registered = copyreg.dispatch_table.get(kind)
            if _full_name(registered) != reducer_name:  # else its module has registered it
                _register(kind, reducer)


def _register(kind: Any, pickled: bytes) -> None:
    load: Callable[[], Any] = cache(partial(pickle.loads, pickled))
    copyreg.dispatch_table[kind] = lambda value: load()(value)


# torch's default dtype


def describe_torch_dtype() -> str | None:
    get_dtype = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    return get_dtype and str(get_dtype()).removeprefix("torch.")


def apply_torch_dtype(name: str | None) -> None:
    if name:
        when_imported("torch", lambda torch: torch.set_default_dtype(getattr(torch, name)))


# The debugger. A worker has no terminal, so a prompt could only quit or hang.

_REMEDY = (
    "a worker has no terminal for a debugger's prompt. To debug an env, run it in your own process "
    "with vectorize_gym(..., use_subproc=False)"
)


def refuse_prompts() -> None:
    """A debugger that talks through a socket or another terminal still works."""
    when_imported("pdb", _guard)


def _guard(pdb: ModuleType) -> None:
    set_trace = pdb.Pdb.set_trace
    interaction = pdb.Pdb.interaction

    @wraps(set_trace)
    def guarded_set_trace(debugger: Any, frame: FrameType | None = None, **options: Any) -> None:
        _require_input(debugger)
        if frame is None and (own_frame := inspect.currentframe()):
            frame = own_frame.f_back
            del own_frame  # a frame that holds itself would wait for the garbage collector
        set_trace(debugger, frame, **options)

    @wraps(interaction)
    def guarded_interaction(debugger: Any, *args: Any, **kwargs: Any) -> None:
        _require_input(debugger)
        interaction(debugger, *args, **kwargs)

    pdb.Pdb.set_trace = guarded_set_trace
    pdb.Pdb.interaction = guarded_interaction


def _require_input(debugger: Any) -> None:
    if debugger.stdin is sys.__stdin__ or system.is_callers_terminal(debugger.stdin):
        raise RuntimeError(_REMEDY)
