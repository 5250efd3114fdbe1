"""Give a worker the reducers that the script has registered with `copyreg.pickle`.

Neither a class nor its reducer is imported for this: most are of libraries that no env uses.
"""

import contextlib
import copyreg
import pickle
from collections.abc import Callable
from functools import cache, partial, reduce
from types import ModuleType
from typing import Any, NamedTuple

from gym3lite._engine import pickling
from gym3lite._util.catching import ignoring
from gym3lite._util.import_hooks import when_imported


class Reducers(NamedTuple):
    """Each reducer is pickled.

    :param importable: by module and by name
    :param local: with their classes, pickled too, which are the script's own
    """

    importable: dict[str, dict[str, bytes]]
    local: list[tuple[bytes, bytes]]


def describe() -> Reducers:
    reducers = Reducers({}, [])
    for kind, reducer in list(copyreg.dispatch_table.items()):
        with ignoring(Exception):
            pickled = pickling.dumps(reducer)
            if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
                reducers.local.append((pickling.dumps(kind), pickled))
            else:
                reducers.importable.setdefault(kind.__module__, {})[kind.__qualname__] = pickled
    return reducers


def apply(reducers: Reducers) -> None:
    for module, by_name in reducers.importable.items():
        when_imported(module, partial(_register_by_name, by_name))
    for kind, reducer in reducers.local:
        with ignoring(Exception):  # then no env can have this class either
            _register(pickle.loads(kind), reducer)


def _register_by_name(reducers: dict[str, bytes], module: ModuleType) -> None:
    for name, reducer in reducers.items():
        with contextlib.suppress(AttributeError):
            _register(reduce(getattr, name.split("."), module), reducer)


def _register(kind: Any, pickled: bytes) -> None:
    load: Callable[[], Any] = cache(partial(pickle.loads, pickled))
    copyreg.dispatch_table.setdefault(kind, lambda value: load()(value))
