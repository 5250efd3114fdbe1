"""Tell whether two processes have equal values, without sending them.

Equal pickles would be too strict: they depend on the hash seed and on which strings are shared,
and many values have none.
"""

import copyreg
import hashlib
import io
import marshal
import math
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gym3lite._engine import generators, shared_memory
from gym3lite._interrupts import ignoring, pass_on_interrupt
from gym3lite._snapshots.pickling import module_of, rebuilds_itself

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MANY_OBJECTS = 5000
_CHUNK = 256  # items of a long collection, which `marshal` may take at once


class TooLargeError(Exception):
    """A value is over the limit that was set for it."""


class _TooManyObjectsError(TooLargeError):
    """Python would take long to go through them."""


def fingerprint(
    value: object, looks_into: Callable[[type], bool] | None = None, most_bytes: float = math.inf
) -> bytes:
    """:param looks_into: if false for a class, its objects count as those that have no pickle"""
    try:
        return Fingerprinter(looks_into, most_bytes, _MANY_OBJECTS).of(value)
    except _TooManyObjectsError:
        pass
    if looks_into is None:
        with ignoring(Exception):  # this is far quicker, though it may see a change that is none
            return _digest_of_pickle(value, most_bytes)
    return Fingerprinter(looks_into, most_bytes).of(value)


def _digest_of_pickle(value: object, most_bytes: float) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    size = 0

    def write(content: Any) -> None:
        nonlocal size
        size += memoryview(content).nbytes
        if size > most_bytes:
            raise TooLargeError
        digest.update(content)

    pickle.dump(value, SimpleNamespace(write=write), protocol=5)
    return digest.digest()


def attributes_of(variables: dict[Any, Any]) -> dict[Any, Any]:
    """Without the generator that gymnasium gives an env or a space at its first unseeded draw."""
    if "_np_random" not in variables:
        return variables
    others = dict(variables)
    generator = others.pop("_np_random")
    return others if generator is None or generators.has_no_seed(generator) else variables


class Fingerprinter:
    """Sees into objects as pickle does. Of what has no pickle it sees little but the class."""

    def __init__(
        self,
        looks_into: Callable[[type], bool] | None = None,
        most_bytes: float = math.inf,
        most_objects: float = math.inf,
    ) -> None:
        self._looks_into = looks_into
        self._bytes_left = most_bytes
        self._most_objects = most_objects
        self._seen: dict[int, tuple[object, bytes]] = {}  # keeping each value keeps its id unique

    def of(self, value: Any) -> bytes:
        if type(value) in _SCALARS:
            return self._digest(marshal.dumps(value, 2))  # later versions note what is shared
        if id(value) not in self._seen:
            if len(self._seen) > self._most_objects:
                raise _TooManyObjectsError
            self._seen[id(value)] = value, b"a cycle"
            try:
                parts = self._parts(value)
            except TooLargeError:
                raise
            except Exception as error:
                pass_on_interrupt(error)
                parts = self._parts_of_opaque(value)
            self._seen[id(value)] = value, self._digest(b"".join([_name(type(value)), *parts]))
        return self._seen[id(value)][1]

    def _parts_of_opaque(self, value: object) -> list[bytes]:
        return self._each(_outside_of(value))

    def _count(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise TooLargeError

    def _digest(self, content: bytes) -> bytes:
        self._count(len(content))
        return hashlib.blake2b(content, digest_size=16).digest()

    def _each(self, values: Iterable[object]) -> list[bytes]:
        return list(map(self.of, values))

    def _parts(self, value: Any) -> list[bytes]:
        cls = type(value)
        if cls is list or cls is tuple:
            return self._items(value)
        if cls is dict:
            value = attributes_of(value)
            return [*self._items(value.keys()), *self._items(value.values())]
        if cls is set or cls is frozenset:
            return sorted(self._each(value))
        if issubclass(cls, type):
            return [_name(value)]
        if issubclass(cls, ModuleType):
            return self._each([vars(value)["__name__"]])
        if cls is FunctionType:
            return self._each(_parts_of_function(value))
        if issubclass(cls, np.ndarray) and cls.__module__ == "numpy" and not value.dtype.hasobject:
            return self._array(value)
        if generators.has_no_seed(value):  # each process has its own stream, and that is as meant
            return []
        if self._looks_into and not self._looks_into(cls):
            return self._each(_outside_of(value))
        return self._each(_parts_of_object(value))

    def _items(self, items: Any) -> list[bytes]:
        if len(items) < _CHUNK:
            return self._each(items)
        parts = []
        remaining = iter(items)
        while chunk := list(islice(remaining, _CHUNK)):
            try:
                parts.append(self._digest(marshal.dumps(chunk, 2)))
            except ValueError:
                parts += self._each(chunk)
        return parts

    def _array(self, array: Any) -> list[bytes]:
        if not (content := shared_memory.place_in_file(array)):
            self._count(array.nbytes)
            content = (zlib.crc32(np.ravel(array).view(np.uint8).data),)
        return self._each([str(array.dtype), array.shape, content])


def _name(cls: type) -> bytes:
    return f"{module_of(cls)}.{cls.__qualname__}".encode()


def _parts_of_function(function: FunctionType) -> list[object]:
    code = function.__code__
    place = PurePath(code.co_filename).name, code.co_firstlineno, code.co_name
    if "__wrapped__" in vars(function):  # a decorator's closure is its cache, and the like
        return [place, vars(function)["__wrapped__"]]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [place, function.__defaults__, function.__kwdefaults__, cells]


def _parts_of_object(value: Any) -> Iterable[object]:
    if rebuilds_itself(value):
        return [vars(value)]
    if shared_memory.is_tensor(value):  # its pickle holds an address
        as_bytes = value.detach().cpu().reshape(-1).contiguous().view(sys.modules["torch"].uint8)
        return [as_bytes.numpy(), str(value.dtype), tuple(value.shape), value.requires_grad]
    if type(value).__module__.startswith("torch.jit") and hasattr(value, "state_dict"):
        return [dict(value.state_dict()), value.training, getattr(value, "code", None)]
    if type(value).__name__ == "b2World":
        return list(value.gravity)
    if type(value).__name__ == "ALEInterface":
        return [value.getFrameNumber(), value.getFloat("repeat_action_probability")]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _outside_of(value: Any) -> list[object]:
    """What is known to matter in the objects that we cannot see into."""
    package = str(type(value).__module__).partition(".")[0]
    try:
        if issubclass(type(value), io.IOBase):
            return [name] if isinstance(name := value.name, str) else []
        if package == "multiprocessing":
            return [bytes(memoryview(value.get_obj()))]
        return [bytes(memoryview(value))] if "_wrapper" in vars(value) else []  # a RawValue
    except (AttributeError, TypeError, ValueError):
        return []
