"""Pickle what the caller sends to its workers.

Large arrays go through a file that workers map, and what cannot work in a worker is refused.
"""

import importlib
import io
import linecache
import marshal
import math
import mmap
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar, TypeVar

import cloudpickle
import numpy as np

from gym3lite._engine import classes, shared_memory
from gym3lite._engine.inheritance import Inheritance
from gym3lite._interrupts import HeldInterrupts, ignoring, pass_on_interrupt
from gym3lite._process import system
from gym3lite._values.aliases import Array

_T = TypeVar("_T")
_LARGE_BYTES = 1 << 20
CACHED_FUNCTION = type(cache(int))


def dumps(value: object) -> bytes:
    return Pickling().dumps(value)


def dumps_reply(value: object) -> bytes:
    return _ReplyPickling(inheritance=Inheritance.from_caller).dumps(value)


def dumps_class(cls: type) -> bytes:
    """For the caller: by its name, if that leads to it."""
    try:
        return pickle.dumps(cls)
    except Exception:
        return dumps_reply(cls)


class SeparateCopies(list[_T]):
    """A list whose items share nothing once it has been pickled: each env gets its own copy.

    :param key: equal for items that would pickle alike, so that it is done once
    """

    def __init__(self, items: Iterable[_T], key: Callable[[_T], Hashable] = id) -> None:
        super().__init__(items)
        self.key = key


class Pickling:
    """Makes pickles that belong together. A large array that several hold is written once.

    :param maps_arrays: whether they are for this machine, so that large arrays can go in a file
    :param inheritance: what the other side has, because one side is a fork of the other
    :ivar array_file: to be kept until the last of the pickles has been loaded
    :ivar modules: the modules that loading the pickles imports, in that order
    """

    PURPOSE: ClassVar[classes.Purpose] = "other"

    def __init__(
        self, *, maps_arrays: bool = False, inheritance: Inheritance | None = None
    ) -> None:
        self._inheritance = inheritance
        self.array_file = _ArrayFile() if maps_arrays else None
        self.modules: list[str] = []
        # Each entry keeps its array alive, so that no other array can get the same address.
        self._written: dict[object, tuple[Array, tuple[Any, ...] | None]] = {}

    def dumps(self, value: object, refusal: str = "") -> bytes:
        return self.dumps_each([value], refusal)[0]

    def dumps_each(self, values: Iterable[object], refusal: str = "") -> list[bytes]:
        """Pickle each value, safely from interrupts.

        :param refusal: if given, a failure becomes a TypeError whose message starts with this
        """
        try:
            with HeldInterrupts():  # pickle and cloudpickle catch any Exception in places
                return [self._dump(value) for value in values]
        except Exception as error:
            if not refusal:
                raise
            pass_on_interrupt(error)
            raise TypeError(f"{refusal}: {error}") from error

    def new_file(self) -> io.BytesIO:
        return io.BytesIO()

    def _dump(self, value: object) -> bytes:
        file = self.new_file()
        _Pickler(file, self).dump(value)
        return file.getvalue()

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """How to rebuild a value, if not in cloudpickle's way."""
        if self._inheritance and (reference := self._inheritance.reduce(value)):
            return reference
        cls = type(value)
        if cls is CodeType:
            return _load_code, (marshal.dumps(value), _lines_without_file(value.co_filename))
        if cls is SeparateCopies:
            keys = list(map(value.key, value))
            distinct = dict(zip(keys, value, strict=True))
            pickles = {key: self._dump(item) for key, item in distinct.items()}
            return _load_each, ([pickles[key] for key in keys],)
        if cls is CACHED_FUNCTION and not (self._inheritance or _can_be_imported(value)):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if cls is cached_property:  # before Python 3.12 it holds a lock
            return cls, (value.func,), {"attrname": value.attrname}
        if self.array_file and _is_large(value):
            geometry = value.shape, value.strides, value.dtype
            key = cls, value.ctypes.data, geometry, value.flags.writeable
            if key not in self._written:
                self._written[key] = value, self.array_file.append(value)
            return self._written[key][1]
        return shared_memory.reduce_multiprocessing(value)


class CallPickling(Pickling):
    """Pickles the arguments of a call to envs that are running."""

    PURPOSE = "call"


class _ReplyPickling(Pickling):
    """Pickles for the caller, which has the originals of its classes."""

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, type):
            return classes.reduce_to_original(value) or super().reduce(value)
        return super().reduce(value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, with the reductions of a Pickling. It notes the modules needed."""

    def __init__(self, file: io.BytesIO, pickling: Pickling) -> None:
        super().__init__(file)
        self._pickling = pickling

    def reducer_override(self, value: Any) -> Any:
        if known := self._pickling.reduce(value):
            return known
        try:
            reduced = super().reducer_override(value)
        except NameError:
            if sys.version_info < (3, 14) or not isinstance(value, FunctionType):
                raise
            reduced = super().reducer_override(_annotated_with_text(value))
        if isinstance(value, ModuleType):
            self._pickling.modules.append(value.__name__)
        elif reduced is NotImplemented and isinstance(value, type | FunctionType):  # goes by name
            self._pickling.modules.append(value.__module__)
        elif isinstance(value, type):
            return classes.reduce_to_copy(value, reduced, self._pickling.PURPOSE)
        return reduced


def _annotated_with_text(function: FunctionType) -> FunctionType:
    """A copy of a function, with its annotations as strings.

    Python 3.14 evaluates annotations only when cloudpickle reads them, which may fail.
    """
    annotationlib = importlib.import_module("annotationlib")
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in "name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict":
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    copy.__annotations__ = annotationlib.get_annotations(
        function, format=annotationlib.Format.STRING
    )
    return copy


def _can_be_imported(function: Any) -> bool:
    return function.__module__ != "__main__" and "<" not in function.__qualname__


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _load_each(pickles: list[bytes]) -> list[object]:
    return list(map(pickle.loads, pickles))


def _lines_without_file(filename: str) -> list[str]:
    """A notebook keeps the source of its cells in `linecache`, with no time of change."""
    entry: tuple[Any, ...] = linecache.cache.get(filename, ())
    return list(entry[2]) if len(entry) == 4 and entry[1] is None else []


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    """Rebuild a code object. cloudpickle's own copy would not name its file."""
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code


# Large arrays


def _is_large(value: object) -> bool:
    if type(value) is np.ndarray or type(value) is np.memmap:
        return value.nbytes >= _LARGE_BYTES and not value.dtype.hasobject
    return False


class _ArrayFile:
    """A file of arrays that workers can map while this object lives. Mappings outlive it."""

    def __init__(self) -> None:
        self._file: system.File | None = None
        self._address: system.FileAddress | None = None
        self.size = 0

    def append(self, array: Array) -> tuple[Any, ...] | None:
        """Return how pickle can rebuild the array, or None if it has to go in the pickle."""
        with ignoring(OSError):  # no descriptor is free
            if self._file is None:
                self._file = system.anonymous_file()
                weakref.finalize(self, self._file.close).atexit = False
                self._address = system.address_of(self._file)
            if self._address:
                return _map, (self._address, *self._write(self._file, array))
        return None

    def _write(self, file: system.File, array: Array) -> tuple[Any, ...]:
        order: Any = "F" if array.flags.fnc else "C"
        content = array.ravel(order).view(np.uint8)
        offset = self.size
        system.write_at(file, offset, content.data)
        pages = math.ceil(array.nbytes / mmap.ALLOCATIONGRANULARITY)
        self.size += pages * mmap.ALLOCATIONGRANULARITY
        layout = {"shape": array.shape, "dtype": array.dtype, "order": order}
        # As with pickle, only a contiguous array stays read-only.
        flags = {"write": array.flags.writeable or not array.flags.forc or type(array) is np.memmap}
        return offset, array.nbytes, type(array), layout, flags


def _map(
    address: system.FileAddress,
    offset: int,
    length: int,
    array_class: type[Array],
    layout: dict[str, Any],
    flags: dict[str, bool],
) -> Array:
    array: Array = np.ndarray(buffer=system.map_privately(address, offset, length), **layout)
    array.setflags(**flags)
    return array if array_class is np.ndarray else array.view(array_class)
