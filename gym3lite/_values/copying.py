"""Copy what envs return, so that they cannot change it later."""

import copy
import sys
from collections import OrderedDict, deque
from contextlib import suppress
from enum import Enum
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeVar

import numpy as np

from gym3lite._interrupts import pass_on_interrupt
from gym3lite._values.aliases import Info

_T = TypeVar("_T")

_NUMPY_NUMBERS = {
    np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}
IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), *_NUMPY_NUMBERS})
_CODE = type, FunctionType, MethodType, BuiltinFunctionType, ModuleType


def detach(value: _T) -> _T:
    """A deep copy, but for what has an identity: code, enums, envs, and files and the like."""
    if type(value) in IMMUTABLE:
        return value
    plain: Any = value
    if type(plain) is dict and IMMUTABLE.issuperset(map(type, (*plain, *plain.values()))):
        return plain.copy()  # type: ignore[return-value]
    return _Copier(copies_objects=True).copy(value)


def detach_info(info: Info) -> Info:
    """Like `detach`, but always a plain dict, and quick for an info of numbers and arrays."""
    copied = {**info}
    if not IMMUTABLE.issuperset(map(type, copied.values())):
        for key, value in copied.items():
            if (type(value) is np.ndarray and not value.dtype.hasobject) or (
                type(value) is dict and IMMUTABLE.issuperset(map(type, (*value, *value.values())))
            ):
                copied[key] = value.copy()
            elif type(value) not in IMMUTABLE and not isinstance(value, Enum):
                return detach({**info})  # as a whole, since two entries may hold one object
    return copied


def copy_containers(value: _T) -> _T:
    """Like `detach`, but copy only arrays, dicts, lists, tuples and sets."""
    return _Copier(copies_objects=False).copy(value)


class _Copier:
    """Unlike `deepcopy`, it keeps what it cannot copy, and takes any depth.

    Each value first gets a shallow copy, and later that copy gets copies of its parts.
    """

    def __init__(self, *, copies_objects: bool) -> None:
        self._copies_objects = copies_objects
        self._copies: dict[int, tuple[object, Any]] = {}  # by id, an original and its copy
        self._unfilled: list[Any] = []
        self._hashed: list[tuple[Any, list[Any]]] = []  # filled last, since hashes may change

    def copy(self, value: _T) -> _T:
        copied: _T = self._copy_of(value)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        for container, entries in self._hashed:
            # By its base's methods, since a subclass may be read-only.
            base: Any = next(cls for cls in (OrderedDict, dict, set) if isinstance(container, cls))
            base.clear(container)
            for entry in entries:
                (set.add if base is set else base.__setitem__)(container, *entry)
        return copied

    def _copy_of(self, value: Any) -> Any:
        if type(value) in IMMUTABLE:
            return value
        if id(value) not in self._copies:
            try:
                copied = self._shallow_copy(value)
            except Exception as error:  # such as a lock
                pass_on_interrupt(error)
                copied = self._to_fill(dict(value)) if isinstance(value, dict) else value
            self._copies[id(value)] = value, copied
        return self._copies[id(value)][1]

    def _shallow_copy(self, value: Any) -> Any:
        cls = type(value)
        if cls is dict or cls is list or (cls is np.ndarray and value.dtype.kind == "O"):
            return self._to_fill(value.copy())
        if isinstance(value, np.ndarray | np.void):
            return copy.deepcopy(value) if value.dtype.hasobject else value.copy()
        if cls is memoryview:
            return np.array(value).data
        if isinstance(value, bytearray):
            return value.copy()
        if cls is MappingProxyType:
            return cls(self._copy_of(dict(value)))
        if cls is frozenset:
            return cls(map(self._copy_of, value))
        if not (self._copies_objects or cls is tuple or isinstance(value, dict | set)):
            return value
        if _has_identity(value):
            return value
        if isinstance(value, tuple):
            return self._copy_tuple(value)
        if _is_tensor(value):
            return value.clone()
        if not (isinstance(value, dict | set | list | deque) or _is_all_attributes(value)):
            return copy.deepcopy(value)
        try:
            copied = copy.copy(value)
        except RecursionError:  # its __getattr__ needs an attribute that an empty object lacks
            copied = object.__new__(cls)
        if copied is value:  # a singleton
            return value
        if hasattr(value, "__dict__") and vars(value) is not value:
            if vars(copied) is vars(value):  # its __setstate__ took the original's
                copied.__dict__ = {}
            vars(copied).update(vars(value) | vars(copied))  # its __getstate__ may leave some out
        if isinstance(value, BaseException):
            copied.args = self._copy_of(value.args)
        return self._to_fill(copied)

    def _to_fill(self, copied: _T) -> _T:
        self._unfilled.append(copied)
        return copied

    def _copy_tuple(self, outermost: tuple[object, ...]) -> object:
        """A tuple cannot be filled later, so the innermost go first."""
        tuples = [outermost]
        seen = {id(outermost)}
        for outer in tuples:  # the list grows as we go
            for item in outer:
                if isinstance(item, tuple) and not (id(item) in seen or id(item) in self._copies):
                    seen.add(id(item))
                    tuples.append(item)
        for inner in reversed(tuples[1:]):
            self._copy_of(inner)
        copied = tuple.__new__(type(outermost), map(self._copy_of, outermost))
        if attributes := getattr(outermost, "__dict__", None):
            vars(copied).update(attributes)
            self._to_fill(copied)
        return copied

    def _fill(self, copied: Any) -> None:
        copy_of = self._copy_of
        if isinstance(copied, np.ndarray):
            for index, item in np.ndenumerate(copied):
                copied[index] = copy_of(item)
            return
        if type(copied) not in (dict, list):
            attributes = getattr(copied, "__dict__", {})
            if attributes is not copied:
                attributes.update({name: copy_of(value) for name, value in attributes.items()})
            for slot in _slots_of(type(copied)):
                with suppress(AttributeError):  # it is not set
                    slot.__set__(copied, copy_of(slot.__get__(copied)))
        if isinstance(copied, dict) and IMMUTABLE.issuperset(map(type, copied)):
            for key, item in list(copied.items()):
                if type(item) not in IMMUTABLE:
                    dict.__setitem__(copied, key, copy_of(item))
        elif isinstance(copied, dict):
            entries = [(copy_of(key), copy_of(item)) for key, item in copied.items()]
            self._hashed.append((copied, entries))
        elif isinstance(copied, set):
            self._hashed.append((copied, [(copy_of(item),) for item in copied]))
        elif isinstance(copied, list | deque) and not IMMUTABLE.issuperset(map(type, copied)):
            base: Any = list if isinstance(copied, list) else deque  # a subclass may be read-only
            items = list(map(copy_of, copied))
            base.clear(copied)
            base.extend(copied, items)


def _has_identity(value: object) -> bool:
    cls = type(value)
    is_env = all(callable(getattr(cls, name, None)) for name in ("step", "reset", "close"))
    return (
        is_env
        or any(base.__name__ == "EzPickle" for base in cls.__mro__)  # a copy would be a new one
        or cls is object
        or isinstance(value, (Enum, *_CODE))
        or hasattr(cls, "__del__")  # the end of a copy would close the original
    )


def _is_all_attributes(value: object) -> bool:
    cls = type(value)
    return not hasattr(cls, "__deepcopy__") and bool(hasattr(value, "__dict__") or _slots_of(cls))


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _slots_of(cls: type) -> list[MemberDescriptorType]:
    return [
        member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, MemberDescriptorType)
    ]
