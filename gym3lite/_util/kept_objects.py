"""Keep a reset from changing the objects in an episode's last info.

`detach` keeps an object of a plain class, so that it is still equal to itself. So its attributes
are noted before the reset, and only if they have changed does a copy take its place.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gym3lite._util import copying
from gym3lite._util.aliases import Info
from gym3lite._util.catching import ignoring
from gym3lite._util.copying import IMMUTABLE, Copier, attributes_of, is_data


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
        for _ in range(copying.MOST_DEPTH if found else 0):
            found = [inner for one in found for inner in self._note(one)]

    def _note(self, value: object) -> list[object]:
        """Return the kept objects that it holds."""
        if id(value) not in self._noted and len(self._noted) < copying.MOST_OBJECTS:
            with ignoring(Exception):
                if not copying.must_stay_itself(value) and (attributes := attributes_of(value)):
                    object.__new__(type(value))  # fails if part of its state is native
                    copied, kept = _copy_and_list_kept(attributes, copying.MOST_OBJECTS)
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
            copying.set_attributes(copied, with_copies(noted[key].attributes))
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
    if copying.is_tensor(now):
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
