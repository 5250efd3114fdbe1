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


# Keep a reset from changing the objects in an episode's last info.
#
# `detach` keeps an object of a plain class, so that it is still equal to itself. So its attributes
# are noted before the reset, and only if they have changed does a copy take its place.


class _Noted(NamedTuple):
    """An object, a copy of its attributes, and the ids of the kept objects among those."""

    original: object
    attributes: dict[str, Any]
    holds: set[int]


class KeptObjects:
    """Those that a detached info leads to, as they are now."""

    def __init__(self, info: Info) -> None:
        self._info = info
        self._keys = [key for key, one in info.items() if type(one) not in IMMUTABLE]
        self._noted: dict[int, _Noted] = {}
        found: list[object] = []
        for key in self._keys:
            if type(info[key]) is not np.ndarray or info[key].dtype.hasobject:
                found += _copy_and_list_kept(info[key])[1]
        for _ in range(MOST_DEPTH if found else 0):
            found = [inner for one in found for inner in self._note(one)]

    def _note(self, value: object) -> list[object]:
        """Return the kept objects that it holds."""
        if id(value) not in self._noted and len(self._noted) < MOST_OBJECTS:
            with ignoring(Exception):
                if not must_stay_itself(value) and (attributes := attributes_of(value)):
                    object.__new__(type(value))  # fails if part of its state is native
                    copied, kept = _copy_and_list_kept(attributes, MOST_OBJECTS)
                    self._noted[id(value)] = _Noted(value, copied, set(map(id, kept)))
                    return kept
        return []

    def undo_changes(self) -> None:
        """In the info, replace each object that has changed, or leads to one that has."""
        noted = self._noted
        changed = {key for key, one in noted.items() if not _is_unchanged(one)}
        if not changed:
            return
        while more := {key for key, one in noted.items() if one.holds & changed} - changed:
            changed |= more
        copies = {key: object.__new__(type(noted[key].original)) for key in changed}

        def with_copies(value: Any) -> Any:
            return Copier(is_data, lambda one: copies.get(id(one), one)).copy(value)

        for key, copied in copies.items():
            set_attributes(copied, with_copies(noted[key].attributes))
        self._info.update({key: with_copies(self._info[key]) for key in self._keys})


def _copy_and_list_kept(value: Any, most: float = math.inf) -> tuple[Any, list[object]]:
    kept: list[object] = []

    def keep(one: object) -> object:
        if len(kept) == most:
            raise OverflowError
        kept.append(one)
        return one

    return Copier(is_data, keep).copy(value), kept


def _is_unchanged(noted: _Noted) -> bool:
    with ignoring(Exception):
        return _is_same(attributes_of(noted.original), noted.attributes, set())
    return False


def _is_same(now: Any, before: Any, seen: set[int]) -> bool:
    """:param seen: the ids of those being compared, since a container may hold itself"""
    if now is before or id(before) in seen:
        return True
    if type(now) is not type(before):
        return False
    if isinstance(now, np.ndarray | np.void) and not now.dtype.hasobject:
        return (now.shape, now.tobytes()) == (before.shape, before.tobytes())
    if is_tensor(now):
        return bool(now.equal(before))
    if type(now) in IMMUTABLE or (parts := _parts(now)) is None:
        return bool(now == before)
    earlier, seen = _parts(before) or [], seen | {id(before)}
    pairs = zip(parts, earlier, strict=False)
    return len(parts) == len(earlier) and all(_is_same(*pair, seen) for pair in pairs)


def _parts(value: Any) -> list[object] | None:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(getattr(value, "flat", value))
    return [attributes] if is_data(value) and (attributes := attributes_of(value)) else None
