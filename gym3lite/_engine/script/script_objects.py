"""Let an env pass the script's functions and classes to processes of its own.

`multiprocessing` would send their names, but a worker has only copies of them, and no script to
look them up in. Running the script again, as a spawned process does, would need a `__main__` guard.
"""

import gc
import pickle
import uuid
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

from gym3lite._engine import pickling


class _Key(NamedTuple):
    """Names an object in the worker that has it, and so in that worker's forks."""

    worker: str
    address: int
    name: str
    namespace: int  # of a function's globals


_own_name = uuid.uuid4().hex
_objects: dict[_Key, Any] = {}
_keys: dict[int, _Key] = {}  # of the copies that were made here, which go back as the originals
_namespaces: dict[tuple[str, int], dict[str, Any]] = {}


def teach_multiprocessing() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: object, value: Any) -> Any:
    if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
        return NotImplemented
    if "<" in value.__qualname__:  # a lambda or a closure, which may be new each time
        return _load, (None, pickling.dumps(value))
    namespace = id(getattr(value, "__globals__", None))
    key = _keys.get(id(value)) or _Key(_own_name, id(value), value.__qualname__, namespace)
    return _load, (key, pickling.dumps(value))


def _load(key: _Key | None, pickled: bytes) -> Any:
    teach_multiprocessing()  # a result may be of the script's classes
    if key is None:
        return pickle.loads(pickled)
    if key not in _objects:
        _objects[key] = _original(key) or _copy(key, pickled)
    return _objects[key]


def _original(key: _Key) -> Any:
    candidates = gc.get_objects() if key.worker == _own_name else []
    found = next((one for one in candidates if id(one) == key.address), None)
    return (
        found if isinstance(found, type | FunctionType) and found.__qualname__ == key.name else None
    )


def _copy(key: _Key, pickled: bytes) -> Any:
    value = pickle.loads(pickled)
    _keys[id(value)] = key
    if isinstance(value, FunctionType):  # a Pool's task needs the globals that its initializer set
        first = _namespaces.setdefault((key.worker, key.namespace), value.__globals__)
        value.__globals__.update(first)
    return value
