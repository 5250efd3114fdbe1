"""Pickle what the caller sends to its workers."""

import importlib
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from gym3lite._engine import large_arrays, shared_objects
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values.aliases import Array

_T = TypeVar("_T")


class Apart(list[_T]):
    """A list whose items share nothing once it has been pickled: each env gets its own copy.

    :param key: equal for items that would pickle alike, so that it is done once
    """

    def __init__(self, items: Iterable[_T], key: Callable[[_T], Hashable] = id) -> None:
        super().__init__(items)
        self.key = key


class Pickling:
    """Makes pickles that belong together. A large array that several hold is written once.

    :param maps_arrays: whether they are for this machine
    :ivar array_file: to be kept until the last of the pickles has been loaded
    :ivar modules: those that loading the pickles imports, in that order
    """

    def __init__(self, *, maps_arrays: bool = False) -> None:
        self.array_file = large_arrays.ArrayFile() if maps_arrays else None
        self.modules: list[str] = []
        self.copies_shared_memory = False
        # With each array, so that its address cannot go to another.
        self._written: dict[object, tuple[Array, tuple[Any, ...] | None]] = {}

    def dumps(self, value: object) -> bytes:
        with HeldInterrupts():  # pickle and cloudpickle catch any Exception in places
            _Pickler(file := io.BytesIO(), self).dump(value)
        return file.getvalue()

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        """How to rebuild a value, if not in cloudpickle's way."""
        kind = type(value)
        if kind is CodeType:
            return _load_code, (marshal.dumps(value), _lines_without_file(value.co_filename))
        if kind is Apart:
            keys = list(map(value.key, value))
            pickles = {
                key: self.dumps(item) for key, item in dict(zip(keys, value, strict=True)).items()
            }
            return _load_each, ([pickles[key] for key in keys],)
        self.copies_shared_memory |= shared_objects.is_in_shared_memory(value)
        if self.array_file and large_arrays.is_large(value):
            key = (
                kind,
                value.ctypes.data,
                value.shape,
                value.strides,
                value.dtype,
                value.flags.writeable,
            )
            if key not in self._written:
                self._written[key] = value, self.array_file.append(value)
            return self._written[key][1]
        return shared_objects.reduce(value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Asks its Pickling first."""

    def __init__(self, file: io.BytesIO, pickling: Pickling) -> None:
        super().__init__(file)
        self._pickling = pickling

    def reducer_override(self, value: Any) -> Any:
        try:
            reduced = self._pickling.reduce(value) or super().reducer_override(value)
        except NameError:
            if sys.version_info < (3, 14) or not isinstance(value, FunctionType):
                raise
            reduced = super().reducer_override(_annotated_with_text(value))
        if isinstance(value, ModuleType):
            self._pickling.modules.append(value.__name__)
        elif reduced is NotImplemented and isinstance(value, type | FunctionType):  # goes by name
            self._pickling.modules.append(value.__module__)
        return reduced


def dumps(value: object) -> bytes:
    return Pickling().dumps(value)


def _annotated_with_text(function: FunctionType) -> FunctionType:
    """A copy. Python 3.14 evaluates annotations only as cloudpickle reads them, which may fail."""
    annotationlib = importlib.import_module("annotationlib")
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in "name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict":
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    copy.__annotations__ = annotationlib.get_annotations(
        function, format=annotationlib.Format.STRING
    )
    return copy


def _load_each(pickles: list[bytes]) -> list[object]:
    return list(map(pickle.loads, pickles))


def _lines_without_file(filename: str) -> list[str]:
    """A notebook keeps the source of its cells in `linecache`, with no time of change."""
    entry: tuple[Any, ...] = linecache.cache.get(filename, ())
    return list(entry[2]) if len(entry) == 4 and entry[1] is None else []


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    """cloudpickle's own copy of a code object would not name its file."""
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code
