"""Pickle attributes so that they come back as they were, in any process and on any numpy.

The names of the functions in _LOADERS are part of the state format.
"""

import bisect
import io
import math
import pickle
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from gym3lite._snapshots import bullet, legacy, own_objects
from gym3lite._values.aliases import Array

_HEAP_TYPE = 1 << 9
_C_LONG = re.compile(rb"\x8c\x01[lL]")  # as a string in a pickle
# C's long has 4 bytes on Windows and 8 elsewhere, so its letter does not say enough.
_C_LONGS = {code: np.dtype(code).str for code in "lL"}
_known_classes: dict[tuple[str, str], type] = {}


class NativeMemory:
    """A simulator's arrays. Its own views of them, such as `data.body(1).xpos`, name no base."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        self._arrays = {array.ctypes.data: array for array in arrays}
        self._addresses = sorted(self._arrays)

    def base_of(self, view: Array) -> Array | None:
        if self._addresses and view.base is not None:
            address = view.ctypes.data
            start = self._addresses[bisect.bisect(self._addresses, address) - 1]
            if 0 <= address - start < self._arrays[start].nbytes:
                return self._arrays[start]
        return None


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Names the env's layers in place of saving them, and keeps views as views."""

    def __init__(self, file: io.BytesIO, names: dict[int, object], native: NativeMemory) -> None:
        super().__init__(file, protocol=5)
        self._names = names
        self._native = native
        self.holds_code = False
        self._has_bullet = "pybullet" in sys.modules

    def reducer_override(self, value: object) -> object:
        if id(value) in self._names:  # not by `persistent_id`, which would be called for every int
            return _layer, (self._names[id(value)],)
        if isinstance(value, np.ndarray | memoryview) and (reduced := self._reduce_array(value)):
            return reduced
        if type(value) is np.random.Generator and (reduced := _reduce_generator(value)):
            return reduced
        if isinstance(value, type) and own_objects.is_ours(value):
            if value.__name__ not in own_objects.OWN_CLASSES:
                raise TypeError(f"a {value.__name__} cannot be part of a state")
            return _own_class, (value.__name__,)
        if _has_our_base(type(value)) and (reduced := _reduce_own(value)):
            return reduced
        if isinstance(value, type) and _is_local(value):
            _known_classes[module_of(value), value.__name__] = value
            return _local_class, (module_of(value), value.__name__)
        if self._has_bullet and bullet.is_handle(value):
            raise TypeError(bullet.REASON)
        if rebuilds_itself(value):
            raise TypeError(f"pickle would silently build a new {type(value).__name__}")
        self.holds_code = self.holds_code or type(value) is CodeType
        return super().reducer_override(value)

    def _reduce_array(self, value: Array | memoryview) -> str | tuple[object, ...] | None:
        if isinstance(value, memoryview):  # cloudpickle would make bytes of it
            whole = value.obj
            part = np.asarray(value)
            if getattr(whole, "__array_interface__", None) == part.__array_interface__:
                return memoryview, (whole,)
            is_native = self._native.base_of(part) is not None
        elif type(value) is np.ndarray:
            native = self._native.base_of(value)
            view = _reduce_view(value, value.base if native is None else native)
            return view or reduce_array(value)
        else:
            is_native = self._native.base_of(value) is not None
        if is_native:
            raise TypeError("only a plain numpy array can stay a view of the simulator's memory")
        return None


class Unpickler(pickle.Unpickler):
    """Puts the layers of the env being restored where a state names them.

    :param is_legacy: the state is of format version 1 or 2
    """

    def __init__(
        self, file: io.BytesIO, shared: dict[object, object], *, is_legacy: bool = False
    ) -> None:
        super().__init__(file)
        self._is_legacy = is_legacy
        self._shared = shared
        self._may_name_c_long = sys.platform == "win32" and _C_LONG.search(file.getvalue())

    def load(self) -> Any:
        loaded = super().load()
        if self._is_legacy:
            memo: Any = self.memo
            legacy.upgrade_objects(memo.copy().values())
        return loaded

    def _find_ours(self, name: str) -> object:
        """One of our classes or functions, wherever it was at the save. None if it is unknown."""
        if name == "_layer":
            return self._shared.__getitem__
        if self._is_legacy and (old_class := legacy.find_class(name)):
            return old_class
        if name in own_objects.OWN_CLASSES:
            return own_objects.find_class(name)
        package = sys.modules["gym3lite"]
        return getattr(package, name) if name in package.__all__ else _LOADERS.get(name)

    def find_class(self, module: str, name: str) -> object:
        if module.startswith("gym3lite.") and (ours := self._find_ours(name)):
            return ours
        if module == "numpy._core.numeric" and np.__version__.startswith("1."):
            module = "numpy.core.numeric"  # numpy 2 names it for every large array
        resolved = super().find_class(module, name)
        if self._may_name_c_long and resolved is np.ndarray:
            return array_of_any_platform
        if self._may_name_c_long and name == "_reconstruct" and module.startswith("numpy"):
            return partial(_reconstruct, resolved)
        return resolved


# Saving


def module_of(cls: type) -> str:
    """The script has another name in a process that has imported it."""
    return "__main__" if cls.__module__ == "__mp_main__" else cls.__module__


def rebuilds_itself(value: object) -> bool:
    """Whether pickle would call the constructor again, and so lose the object's state."""
    return any(base.__name__ == "EzPickle" for base in type(value).__mro__)


def _has_our_base(cls: type) -> bool:
    return cls.__flags__ & _HEAP_TYPE != 0 and any(map(own_objects.is_ours, cls.__mro__))


def _reduce_own(value: object) -> tuple[object, ...] | None:
    """Reduce one of our objects as pickle would, but with stable names for its attributes."""
    reduced: Any = value.__reduce_ex__(5)
    function, arguments, *rest = reduced
    if not rest or type(rest[0]) is not dict or any(rest[1:]):
        return None
    fields = own_objects.to_fields(type(value), rest[0])
    return function, arguments, fields, None, None, _own_attributes


def _is_local(cls: type) -> bool:
    """Whether cloudpickle would save the class's code instead of its name."""
    if cls.__module__ == "builtins" or not cls.__flags__ & _HEAP_TYPE:
        return False
    by_name: object = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        by_name = getattr(by_name, part, None)
    return by_name is not cls or module_of(cls) == "__main__"


def _reduce_view(array: Array, base: object) -> tuple[object, ...] | None:
    """Pickle alone would turn a view into a copy that no longer follows its base."""
    if type(base) is not np.ndarray or not array.size:
        return None
    if base.dtype.hasobject or not base.flags.forc:
        raise TypeError("it is a view of an array that cannot be shared again")
    if not base.flags.writeable:
        return None
    offset = array.ctypes.data - base.ctypes.data
    return _view, (base, offset, array.shape, array.strides, array.dtype)


def _reduce_generator(generator: np.random.Generator) -> tuple[object, ...] | None:
    """numpy 1 cannot read the generators that numpy 2 pickles."""
    bits = generator.bit_generator
    is_standard = type(bits) is getattr(np.random, type(bits).__name__, None)
    if is_standard and isinstance(bits.seed_seq, np.random.SeedSequence):
        return _generator, (bits.state, bits.seed_seq.state)
    return None


def reduce_array(array: Array) -> str | tuple[Any, ...]:
    """Reduce an array for a pickler. For a small one, this is much quicker than numpy."""
    if (
        array.nbytes > 4096
        or not array.flags.c_contiguous
        or array.dtype.isbuiltin != 1
        or array.dtype.kind not in "biuf"
    ):
        return array.__reduce_ex__(5 if array.flags.writeable else 4)  # 5 would keep it read-only
    code = array.dtype.char
    return np.ndarray, (array.shape, _C_LONGS.get(code, code), bytearray(array.tobytes()))


# Loading


def _layer(name: object) -> NoReturn:
    """Stands for a layer of the env that the state is restored into."""
    raise pickle.UnpicklingError(f"layer {name} can be loaded only by set_state()")


def _view(
    base: Array,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[np.generic],
) -> Array:
    return np.ndarray(shape, dtype, base, offset, strides)


def _generator(state: dict[str, Any], seeds: dict[str, Any]) -> np.random.Generator:
    bits = getattr(np.random, state["bit_generator"])(np.random.SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)


def _own_class(name: str) -> type:
    return own_objects.find_class(name)


def _own_attributes(value: object, fields: own_objects.Fields) -> None:
    attributes = own_objects.from_fields(type(value), fields)
    getattr(value, "__setstate__", vars(value).update)(attributes)


def _local_class(module: str, name: str) -> type:
    """The live class. A copy from the state would not be the one that the env's code uses."""
    if module.startswith("gym3lite."):
        return own_objects.find_class(name)
    cls = getattr(sys.modules.get(module), name, None)
    if isinstance(cls, type):
        return cls
    if (module, name) not in _known_classes:
        _known_classes[module, name] = _search_classes(module, name)
    return _known_classes[module, name]


def all_classes() -> list[type]:
    """Those of this process, with `object` first."""
    classes: list[type] = [object]
    seen = {id(object)}
    for cls in classes:  # the list grows as we go
        subclasses: list[type] = type.__subclasses__(cls)
        classes += [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, subclasses))
    return classes


def _search_classes(module: str, name: str) -> type:
    matches = [cls for cls in all_classes() if cls.__name__ == name and module_of(cls) == module]
    if len(matches) != 1:
        raise ValueError(f"the state needs one class {module}.{name}, and here are {len(matches)}")
    return matches[0]


def array_of_any_platform(shape: tuple[int, ...], code: str, content: bytearray) -> Array:
    """Load an array that release 0.1 saved as C longs. Its size gives their width."""
    if code in _C_LONGS and content:
        code = f"{np.dtype(code).kind}{len(content) // math.prod(shape)}"
    return np.ndarray(shape, code, content)


def _reconstruct(original: Callable[..., Array], cls: object, *arguments: object) -> Array:
    """numpy's own pickles need the class that `find_class` has replaced."""
    return original(np.ndarray if cls is array_of_any_platform else cls, *arguments)


_LOADERS = {
    function.__name__: function
    for function in (_generator, _local_class, _own_attributes, _own_class, _view)
}
