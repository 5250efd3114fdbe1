"""Let an env pass the script's functions and classes to processes of its own.

`multiprocessing` would send their names, but a worker has only copies of them, and no script to
look them up in. Running the script again, as a spawned process does, would need a `__main__` guard.
"""

import gc
import pickle
import sys
import uuid
import weakref
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from gym3lite._engine import pickling
from gym3lite._process import system

_NAMESPACE = "__gym3lite_namespace__"

# A token names an object in all the processes that have it: its forks, and those that got a copy.
_tokens: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()
_objects: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_copies: list[object] = []
_namespaces: dict[str, dict[str, Any]] = {}


def teach_multiprocessing() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def name_objects_before_forks() -> None:
    """A fork then uses its own, with the globals as it has changed them."""
    system.before_fork(lambda: [_token(one) for one in gc.get_objects() if _is_top_level(one)])


def _is_of_script(value: object) -> bool:
    return issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"


def _is_top_level(value: Any) -> bool:
    return _is_of_script(value) and "<" not in value.__qualname__


def _in_own_script(name: str) -> Any:
    return getattr(sys.modules["__main__"], name, None)


def _token(value: object) -> str:
    if value not in _tokens:
        _remember(value, uuid.uuid4().hex)
    return _tokens[value]


def _remember(value: object, token: str) -> None:
    _tokens[value], _objects[token] = token, value


def _reduce(pickler: object, value: Any) -> Any:
    if not _is_of_script(value) or _in_own_script(value.__qualname__) is value:
        return NotImplemented
    if not _is_top_level(value):  # a lambda or a closure, whose cells may have changed
        return pickle.loads, (pickling.dumps(value),)
    namespace = getattr(value, "__globals__", {}).setdefault(_NAMESPACE, uuid.uuid4().hex)
    return _load, (_token(value), value.__qualname__, namespace, pickling.dumps(value))


def _load(token: str, name: str, namespace: str, pickled: bytes) -> Any:
    known = _objects.get(token, _in_own_script(name))
    if _is_of_script(known):
        return known
    teach_multiprocessing()  # a result may be of the script's classes
    _copies.append(value := pickle.loads(pickled))
    _remember(value, token)
    if isinstance(value, FunctionType):  # a Pool's task needs the globals that its initializer set
        value.__globals__.update(_namespaces.setdefault(namespace, value.__globals__))
    return value
