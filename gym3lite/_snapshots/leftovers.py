"""What an env's own `get_state` leaves out. Many cover a pose, and not the step count.

Data that has changed since its env was built, in the saved env or in the restored one, is state.
The rest may tell one env from another, as a port or a folder does, so each env keeps its own.
"""

import dataclasses
import hashlib
import math
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from gym3lite._interrupts import ignoring
from gym3lite._values.aliases import Array, Info
from gym3lite._values.copying import IMMUTABLE
from gym3lite.errors import NotSupportedError

_Path = tuple[str, ...]
_LARGEST_AS_BUILT = 1 << 20  # in bytes. More is taken for a data set, and left to the env.


class Leftovers:
    """Make it when the env has just been built.

    :param skipped: attributes that are no state
    """

    def __init__(self, layer: object, skipped: Collection[str]) -> None:
        self._layer = layer
        self._skipped = skipped
        self._as_built = {
            path: _digest(holder[path[-1]], _LARGEST_AS_BUILT)
            for path, holder in self._holders().items()
        }

    def _holders(self) -> dict[_Path, dict[str, object]]:
        """By its path, the dict of each attribute of the env and of its helper objects."""
        holders = {}
        owners: list[tuple[_Path, object]] = [((), self._layer)]
        seen = {id(self._layer)}
        for path, owner in owners:  # the list grows as we go
            for name, value in getattr(owner, "__dict__", {}).items():
                if name not in self._skipped:
                    holders[(*path, name)] = vars(owner)
                    if id(value) not in seen and self._is_helper(value):
                        seen.add(id(value))
                        owners.append(((*path, name), value))
        return holders

    def _is_helper(self, value: object) -> bool:
        """Whether it is of the env's own package, and neither an env nor data."""
        ours, its = (type(one).__module__.partition(".")[0] for one in (self._layer, value))
        return ours == its and not hasattr(type(value), "step") and _digest(value) is None

    def save(self) -> Info:
        saved: Info = {"changed": {}, "unchanged": {}, "others": []}
        for path, holder in self._holders().items():
            as_built = self._as_built.get(path, b"")
            digest = None if as_built is None else _digest(holder[path[-1]])
            if digest is None:
                saved["others"].append(path)
            else:
                saved["unchanged" if digest == as_built else "changed"][path] = holder[path[-1]]
        return saved

    def drop_newer(self, saved: Info) -> None:
        """Delete the data that was first set after the save."""
        known = {*saved["changed"], *saved["unchanged"], *saved["others"], *self._as_built}
        for path, holder in self._holders().items():
            if path not in known and len(path) == 1 and _digest(holder[path[-1]]):
                del holder[path[-1]]

    def restore(self, saved: Info) -> None:
        """Only what differs is set, since the env's `set_state` may have kept a shared array."""
        holders = self._holders()
        values = {path: holder[path[-1]] for path, holder in holders.items()}
        unopened = [path for path in saved["others"] if values.get(path) is None]
        by_owner = {path[:-1]: holder for path, holder in holders.items()}
        by_owner[()] = getattr(self._layer, "__dict__", {})
        for path, value in (saved["unchanged"] | saved["changed"]).items():
            digest = _digest(values[path]) if path in values else b""
            is_own = path in saved["unchanged"] and digest == self._as_built.get(path)
            if is_own or digest in (None, _digest(value)) or path[:-1] not in by_owner:
                continue
            if value is True and unopened:
                raise NotSupportedError(
                    f"{type(self._layer).__name__}.set_state() restores neither "
                    f"`{'.'.join(path)}` nor `{'.'.join(unopened[0])}`, which it may stand for. "
                    "If both are no state, declare the two methods to be complete with "
                    "gym3lite.register_snapshot()"
                )
            by_owner[path[:-1]][path[-1]] = value


def _digest(value: object, most_bytes: float = math.inf) -> bytes | None:
    """Bytes that are equal for equal data. None for what is no data, or is too large."""
    digest = hashlib.blake2b()
    with ignoring(TypeError, RecursionError, NotImplementedError):
        for part in _parts(value):
            most_bytes -= part.nbytes if isinstance(part, np.ndarray) else len(part)
            if most_bytes < 0:
                return None
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else part)
        return digest.digest()
    return None


def _parts(value: Any) -> Iterator[bytes | Array]:
    """:raises TypeError: for any other object, since that may be a handle"""
    if type(value) in IMMUTABLE or isinstance(value, Enum):
        yield repr(value).encode()
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode()
        yield value
    else:
        yield f"{type(value).__name__}(".encode()
        for item in _items(value):
            yield from _parts(item)
            yield b","
        yield b")"


def _items(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
