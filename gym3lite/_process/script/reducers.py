"""Give a worker the reducers that the script has registered with `copyreg.pickle`.

Neither a class nor its reducer is imported for this: most are of libraries that no env uses.
"""

import contextlib
import copyreg
import pickle
import threading
import types
from collections.abc import Callable
from functools import cache, partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

from gym3lite._engine import pickling
from gym3lite._engine.import_hooks import when_imported
from gym3lite._interrupts import ignoring


def _name(value: object) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', type(value))}"


# Built-in classes that their modules do not have under their own names.
_SAMPLES: tuple[object, ...] = threading.Lock(), {}.keys(), {}.values(), {}.items()
_HIDDEN_CLASSES = {
    _name(kind): kind
    for kind in (*vars(types).values(), *map(type, _SAMPLES))
    if isinstance(kind, type)
}


class Reducers(NamedTuple):
    """Each reducer is pickled.

    :param importable: by module and by name, each with the reducer's own name
    :param local: with their classes, pickled too, which are the script's own
    """

    importable: dict[str, dict[str, tuple[str, bytes]]]
    local: list[tuple[bytes, bytes]]


def describe() -> Reducers:
    reducers = Reducers({}, [])
    for kind, reducer in list(copyreg.dispatch_table.items()):
        with ignoring(Exception):
            pickled = pickling.dumps(reducer)
            if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
                reducers.local.append((pickling.dumps(kind), pickled))
            else:
                by_name = reducers.importable.setdefault(kind.__module__, {})
                by_name[kind.__qualname__] = _name(reducer), pickled
    return reducers


def apply(reducers: Reducers) -> None:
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
            if _name(copyreg.dispatch_table.get(kind)) != reducer_name:  # else its module has
                _register(kind, reducer)


def _register(kind: Any, pickled: bytes) -> None:
    load: Callable[[], Any] = cache(partial(pickle.loads, pickled))
    copyreg.dispatch_table[kind] = lambda value: load()(value)
