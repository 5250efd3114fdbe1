"""Write a large array once, for any number of envs on this machine to map copy-on-write."""

import mmap
import weakref
from typing import Any

import numpy as np

from gym3lite._interrupts import ignoring
from gym3lite._process import system
from gym3lite._values.aliases import Array

_LARGE_BYTES = 1 << 20


def is_large(value: object) -> bool:
    if type(value) is np.ndarray or type(value) is np.memmap:
        return value.nbytes >= _LARGE_BYTES and not value.dtype.hasobject
    return False


class ArrayFile:
    """Workers can map from it for as long as this object lives. Their mappings outlive that."""

    def __init__(self) -> None:
        self._file: system.File | None = None
        self._address: system.FileAddress | None = None
        self._size = 0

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
        content, offset = array.ravel(order).view(np.uint8), self._size
        system.write_at(file, offset, content.data)
        self._size += -(-array.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        layout = {"shape": array.shape, "dtype": array.dtype, "order": order}
        # As with pickle, only a contiguous array stays read-only.
        flags = {"write": array.flags.writeable or not array.flags.forc or type(array) is np.memmap}
        return offset, array.nbytes, type(array), layout, flags


def _map(
    address: system.FileAddress,
    offset: int,
    length: int,
    kind: type[Array],
    layout: dict[str, Any],
    flags: dict[str, bool],
) -> Array:
    array: Array = np.ndarray(buffer=system.map_privately(address, offset, length), **layout)
    array.setflags(**flags)
    return array if kind is np.ndarray else array.view(kind)
