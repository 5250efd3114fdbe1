"""What an env's own `get_state` leaves out. Many cover a pose, and not the step count.

Data that has changed since the env was built is state. The rest may tell one env from another, as
a port or a folder does, so each env keeps its own.
"""

import copy
import dataclasses
import hashlib
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from gym3lite._interrupts import ignoring
from gym3lite._values.aliases import Array
from gym3lite._values.copying import IMMUTABLE

_LARGEST_AS_BUILT = 1 << 20  # in bytes. More is taken for a data set, and left to the env.


class Leftovers:
    """Make it when the env has just been built."""

    def __init__(self, attributes: Mapping[str, object]) -> None:
        digests = {name: _digest(value, _LARGEST_AS_BUILT) for name, value in attributes.items()}
        self._ignored = {name for name, digest in digests.items() if digest is None}
        self._digests = {name: digest for name, digest in digests.items() if digest is not None}
        self._as_built = copy.deepcopy({name: attributes[name] for name in self._digests})

    def changed(self, attributes: Mapping[str, object]) -> tuple[dict[str, object], list[str]]:
        """The data that has changed, and the names of the data that has not."""
        digests = {name: _digest(attributes[name]) for name in attributes.keys() - self._ignored}
        unchanged = [name for name, digest in self._digests.items() if digests.get(name) == digest]
        changed = {
            name: value
            for name, value in attributes.items()
            if digests.get(name) not in (None, self._digests.get(name))
        }
        return changed, unchanged

    def restore(
        self, attributes: dict[str, object], changed: dict[str, object], unchanged: list[str]
    ) -> None:
        """Only what differs is set, since the env's `set_state` may have kept a shared array."""
        for name in self._digests.keys() & unchanged:
            if _digest(attributes.get(name)) not in (None, self._digests[name]):
                attributes[name] = copy.deepcopy(self._as_built[name])
        for name, value in changed.items():
            if name not in attributes or _digest(attributes[name]) not in (None, _digest(value)):
                attributes[name] = value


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
