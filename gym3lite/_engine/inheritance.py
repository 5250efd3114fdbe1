"""What a worker that is a fork of the caller already has. A message names it by its id."""

import pickle
import sys
import uuid
import weakref
from types import FunctionType, MethodType
from typing import Any, ClassVar

from gym3lite._snapshots.pickling import all_classes

_by_key: "weakref.WeakValueDictionary[str, Inheritance]" = weakref.WeakValueDictionary()


class Inheritance:
    """Every class, the script's functions, and what is added before the fork.

    It keeps them alive, so that no other object can get one of their ids.

    :cvar from_caller: that of this process, if it is a forked worker
    """

    from_caller: "ClassVar[Inheritance | None]" = None

    def __init__(self) -> None:
        self._key = uuid.uuid4().hex
        self._objects: dict[int, object] = {id(cls): cls for cls in all_classes()[1:]}
        for value in list(vars(sys.modules["__main__"]).values()):
            if type(value) is FunctionType:
                self._objects[id(value)] = value
        _by_key[self._key] = self

    def add(self, value: object) -> bytes:
        """Return a pickle that loads, in a fork, as the value itself."""
        self._objects[id(value)] = value
        return pickle.dumps(_Reference(self._key, id(value)))

    def reduce(self, value: object) -> tuple[Any, ...] | None:
        if type(value) is MethodType and _is_plain_method(value):
            return getattr, (value.__self__, value.__name__)  # cloudpickle would copy its function
        return (_find, (self._key, id(value))) if id(value) in self._objects else None

    def __getitem__(self, address: int) -> object:
        return self._objects[address]


class _Reference:
    """Pickles as an inherited object."""

    def __init__(self, key: str, address: int) -> None:
        self._arguments = key, address

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, self._arguments


def _is_plain_method(method: MethodType) -> bool:
    name = getattr(method, "__name__", "")
    return getattr(method.__self__, name, None) == method


def _find(key: str, address: int) -> object:
    return _by_key[key][address]
