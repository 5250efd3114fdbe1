"""Copy what envs return, so that they cannot change it later."""

import copy
import dataclasses
import math
import sys
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gym3lite._interrupts import ignoring, pass_on_interrupt
from gym3lite._values.aliases import Info

_T = TypeVar("_T")

_NUMPY_NUMBERS = {
    np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
}
IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), *_NUMPY_NUMBERS})
# An info may refer to a whole world or history. Built-in containers do not count as objects.
_MOST_OBJECTS = 1000
_MOST_DEPTH = 8


def detach(value: _T) -> _T:
    """Copy the data in `value`, which an env may reuse.

    Other objects are kept: the user may compare them with `is`, and they may hold a whole world.
    """
    if type(value) in IMMUTABLE:
        return value
    plain: Any = value
    if type(plain) is dict and IMMUTABLE.issuperset(map(type, (*plain, *plain.values()))):
        return plain.copy()  # type: ignore[return-value]
    return _Copier(_is_data).copy(value)


def detach_info(info: Info) -> Info:
    """Like `detach`, but always a plain dict, and quick for an info of numbers and arrays."""
    copied = {**info}
    if not IMMUTABLE.issuperset(map(type, copied.values())):
        for key, value in copied.items():
            if type(value) is np.ndarray and not value.dtype.hasobject:
                copied[key] = value.copy()
            elif type(value) not in IMMUTABLE and not isinstance(value, Enum):
                copied[key] = detach(value)
    return copied


def copy_containers(value: _T) -> _T:
    """Like `detach`, but copy only arrays, dicts, lists, tuples and sets."""
    return _Copier(lambda _: False).copy(value)


class _Copier:
    """Like `deepcopy`, but it keeps whatever is not worth a copy or would be harmed by one.

    :param should_copy: whether to copy an object that is not a built-in container
    :param substitute: gives what takes the place of an object that is not copied
    """

    def __init__(
        self,
        should_copy: Callable[[Any], bool],
        substitute: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self._should_copy = should_copy
        self._substitute = substitute
        self._memo: dict[int, tuple[object, object]] = {}  # by id, an original and its copy
        self._object_count = self._depth = 0

    def copy(self, value: _T) -> _T:
        try:
            return self._copy(value)  # type: ignore[no-any-return]
        except RecursionError:
            return value

    def _copy(self, value: Any) -> Any:
        value_type = type(value)
        if value_type in IMMUTABLE:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)][1]
        if (
            value_type is dict
            or value_type is list
            or (value_type is np.ndarray and value.dtype.kind == "O")
        ):
            return self._copy_items(self._remember(value, value.copy()))
        if value_type is tuple or value_type is set or value_type is frozenset:
            return value_type(map(self._copy, value))
        if isinstance(value, np.ndarray | np.void | bytearray):
            return value.copy()
        if value_type is MappingProxyType:
            return value_type(self._copy(dict(value)))
        if isinstance(value, dict | set) or (
            isinstance(value, list | deque) and self._should_copy(value)
        ):
            return self._copy_object(value, cost=0)
        if (
            self._object_count < _MOST_OBJECTS
            and self._depth < _MOST_DEPTH
            and self._should_copy(value)
        ):
            return self._copy_object(value, cost=1)
        return self._substitute(value)

    def _remember(self, value: object, copied: _T) -> _T:
        self._memo[id(value)] = value, copied
        return copied

    def _copy_items(self, copied: Any) -> Any:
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
        """:param cost: what it counts towards the limits on objects and depth"""
        self._object_count += cost
        self._depth += cost
        try:
            if _is_tensor(value):
                return value.clone()
            if isinstance(value, tuple):
                return type(value)._make(map(self._copy, value))  # type: ignore[attr-defined]
            copied = self._remember(value, copy.copy(value))
            if copied is not value:
                _set_attributes(copied, self._copy_items(_attributes_of(copied)))
                self._copy_items(copied)
            return copied
        except Exception as error:
            pass_on_interrupt(error)
            if isinstance(value, dict):
                return self._copy_items(self._remember(value, dict(value)))
            return self._remember(value, value)
        finally:
            self._depth -= cost


def _is_data(value: object) -> bool:
    """Whether an object compares by content. A mutable one that does so has no hash."""
    cls = type(value)
    is_record = dataclasses.is_dataclass(cls) and cls.__eq__ is not object.__eq__
    compares_by_content = is_record or isinstance(value, tuple) or cls.__hash__ is None
    return _is_tensor(value) or (compares_by_content and not _must_not_be_copied(value))


def _must_not_be_copied(value: object) -> bool:
    """Whether it is a class or the like, or an env or a file that a copy could close."""
    return isinstance(value, Enum | type | FunctionType | ModuleType) or any(
        callable(getattr(type(value), name, None)) for name in ("close", "__del__", "__exit__")
    )


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _attributes_of(value: object) -> dict[str, Any]:
    slots = {
        name: member.__get__(value)
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def _set_attributes(value: object, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)


# Keep a reset from changing the objects in an episode's last info.
#
# `detach` keeps an object of a plain class, so that it is still equal to itself. So its attributes
# are noted before the reset, and only if they have changed does a copy take its place.


class _ObjectRecord(NamedTuple):
    """An object, a copy of its attributes, and the ids of the kept objects among those."""

    original: object
    attributes: dict[str, Any]
    holds: set[int]


def may_hold_objects(info: Info) -> bool:
    """False for most last infos, which hold numbers, arrays and `RecordEpisodeStatistics`' dict."""
    for value in info.values():
        if type(value) is dict:
            is_data = IMMUTABLE.issuperset(map(type, (*value, *value.values())))
        else:
            is_data = type(value) in IMMUTABLE or (
                type(value) is np.ndarray and not value.dtype.hasobject
            )
        if not is_data:
            return True
    return False


class KeptObjects:
    """A snapshot of the custom objects in a detached info, taken before a reset."""

    def __init__(self, info: Info) -> None:
        self._info = info
        self._keys = [key for key, value in info.items() if type(value) not in IMMUTABLE]
        self._records: dict[int, _ObjectRecord] = {}
        level: list[object] = []
        for key in self._keys:
            if type(info[key]) is not np.ndarray or info[key].dtype.hasobject:
                level += _copy_and_list_kept(info[key])[1]
        for _ in range(_MOST_DEPTH):
            if not level:
                break
            level = [inner for outer in level for inner in self._record(outer)]

    def _record(self, value: object) -> list[object]:
        """Record an object's attributes, and return the kept objects that it holds."""
        if id(value) not in self._records and len(self._records) < _MOST_OBJECTS:
            with ignoring(Exception):
                if not _must_not_be_copied(value) and (attributes := _attributes_of(value)):
                    object.__new__(type(value))  # fails if part of its state is native
                    copied, kept = _copy_and_list_kept(attributes, _MOST_OBJECTS)
                    self._records[id(value)] = _ObjectRecord(value, copied, set(map(id, kept)))
                    return kept
        return []

    def undo_changes(self) -> None:
        """In the info, replace each object that has changed, or that holds a changed one."""
        records = self._records
        changed = {key for key, record in records.items() if not _is_unchanged(record)}
        if not changed:
            return
        while holders := {key for key in records if records[key].holds & changed} - changed:
            changed |= holders
        copies = {key: object.__new__(type(records[key].original)) for key in changed}

        def with_copies(value: Any) -> Any:
            return _Copier(_is_data, lambda kept: copies.get(id(kept), kept)).copy(value)

        for key, copied in copies.items():
            _set_attributes(copied, with_copies(records[key].attributes))
        self._info.update({key: with_copies(self._info[key]) for key in self._keys})


def _copy_and_list_kept(value: Any, most: float = math.inf) -> tuple[Any, list[object]]:
    """Detach a value, and list the objects that the copy still shares with it."""
    kept: list[object] = []

    def keep(inner: object) -> object:
        if len(kept) == most:
            raise OverflowError
        kept.append(inner)
        return inner

    return _Copier(_is_data, keep).copy(value), kept


def _is_unchanged(record: _ObjectRecord) -> bool:
    with ignoring(Exception):
        return _is_same(_attributes_of(record.original), record.attributes, set())
    return False


def _is_same(now: Any, before: Any, seen: set[int]) -> bool:
    """:param seen: the ids of the containers being compared, since one may hold itself"""
    if now is before or id(before) in seen:
        return True
    if type(now) is not type(before):
        return False
    if isinstance(now, np.ndarray | np.void) and not now.dtype.hasobject:
        return (now.shape, now.tobytes()) == (before.shape, before.tobytes())
    if _is_tensor(now):
        return bool(now.equal(before))
    if type(now) in IMMUTABLE or (parts := _parts(now)) is None:
        return bool(now == before)
    earlier = _parts(before) or []
    seen = seen | {id(before)}
    pairs = zip(parts, earlier, strict=False)
    return len(parts) == len(earlier) and all(_is_same(*pair, seen) for pair in pairs)


def _parts(value: Any) -> list[object] | None:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(getattr(value, "flat", value))
    return [attributes] if _is_data(value) and (attributes := _attributes_of(value)) else None
