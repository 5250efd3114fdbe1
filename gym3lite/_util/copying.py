"""Copy what envs return, so that they cannot change it later."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from enum import Enum
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, TypeVar

import numpy as np

from gym3lite._util.aliases import Info
from gym3lite._util.catching import pass_on_interrupt

_T = TypeVar("_T")

_NUMPY_NUMBERS = {
    np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}
IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), *_NUMPY_NUMBERS})
# An info may refer to a whole world or history. Built-in containers do not count as objects.
MOST_OBJECTS, MOST_DEPTH = 1000, 8


def detach(value: _T) -> _T:
    """Copy the data in `value`, which an env may reuse.

    Other objects are kept: the user may compare them with `is`, and they may hold a whole world.
    """
    if type(value) in IMMUTABLE:
        return value
    plain: Any = value
    if type(plain) is dict and IMMUTABLE.issuperset(map(type, (*plain, *plain.values()))):
        return plain.copy()  # type: ignore[return-value]
    return Copier(is_data).copy(value)


def detach_info(info: Info) -> Info:
    """As a plain dict. It runs at every step, and most infos hold only numbers and arrays."""
    copied = {**info}
    if not IMMUTABLE.issuperset(map(type, copied.values())):
        for key, value in copied.items():
            if type(value) is np.ndarray and not value.dtype.hasobject:
                copied[key] = value.copy()
            elif type(value) not in IMMUTABLE and not isinstance(value, Enum):
                copied[key] = detach(value)
    return copied


def copy_containers(value: _T) -> _T:
    """Like `detach`, but for arrays, dicts, lists, tuples and sets alone."""
    return Copier(lambda _: False).copy(value)


class Copier:
    """Unlike `deepcopy`, it keeps whatever is not worth a copy, or would be harmed by one.

    :param copies: whether to copy an object that is no built-in container
    :param instead: gives what stands for an object that is not copied
    """

    def __init__(
        self, copies: Callable[[Any], bool], instead: Callable[[Any], Any] = lambda one: one
    ) -> None:
        self._copies, self._instead = copies, instead
        self._done: dict[int, tuple[object, object]] = {}  # by id, an original and its copy
        self._objects = self._depth = 0

    def copy(self, value: _T) -> _T:
        try:
            return self._copy(value)  # type: ignore[no-any-return]
        except RecursionError:
            return value

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        if kind is dict or kind is list or (kind is np.ndarray and value.dtype.kind == "O"):
            return self._fill(self._begin(value, value.copy()))
        if kind is tuple or kind is set or kind is frozenset:
            return kind(map(self._copy, value))
        if isinstance(value, np.ndarray | np.void | bytearray):
            return value.copy()
        if kind is MappingProxyType:
            return kind(self._copy(dict(value)))
        if isinstance(value, dict | set) or (
            isinstance(value, list | deque) and self._copies(value)
        ):
            return self._copy_object(value, cost=0)
        if self._objects < MOST_OBJECTS and self._depth < MOST_DEPTH and self._copies(value):
            return self._copy_object(value, cost=1)
        return self._instead(value)

    def _begin(self, value: object, copied: _T) -> _T:
        self._done[id(value)] = value, copied
        return copied

    def _fill(self, copied: Any) -> Any:
        """Replace the items of a shallow copy with copies."""
        if isinstance(copied, dict):
            items = list(copied.items())
            if IMMUTABLE.issuperset(map(type, copied)):
                items = [(key, item) for key, item in items if type(item) not in IMMUTABLE]
            else:
                copied.clear()
            for key, item in items:
                copied[self._copy(key)] = self._copy(item)
        elif isinstance(copied, list | deque) and not IMMUTABLE.issuperset(map(type, copied)):
            items = list(copied)
            copied.clear()
            copied.extend(map(self._copy, items))
        elif isinstance(copied, np.ndarray):
            for index, item in np.ndenumerate(copied):
                copied[index] = self._copy(item)
        return copied

    def _copy_object(self, value: Any, cost: int) -> Any:
        self._objects, self._depth = self._objects + cost, self._depth + cost
        try:
            if is_tensor(value):
                return value.clone()
            if isinstance(value, tuple):
                return type(value)._make(map(self._copy, value))  # type: ignore[attr-defined]
            copied = self._begin(value, copy.copy(value))
            if copied is not value:
                set_attributes(copied, self._fill(attributes_of(copied)))
                self._fill(copied)
            return copied
        except Exception as error:
            pass_on_interrupt(error)
            if isinstance(value, dict):
                return self._fill(self._begin(value, dict(value)))
            return self._begin(value, value)
        finally:
            self._depth -= cost


def is_data(value: object) -> bool:
    """Whether its content is all that tells it from another. If that can change, it has no hash."""
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__
    is_content = is_record or isinstance(value, tuple) or kind.__hash__ is None
    return is_tensor(value) or (is_content and not must_stay_itself(value))


def must_stay_itself(value: object) -> bool:
    """Such as a class, or an env or a file, which a copy could close."""
    return isinstance(value, Enum | type | FunctionType | ModuleType) or any(
        callable(getattr(type(value), name, None)) for name in ("close", "__del__", "__exit__")
    )


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def attributes_of(value: object) -> dict[str, Any]:
    slots = {
        name: member.__get__(value)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
