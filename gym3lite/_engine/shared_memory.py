"""Objects that are meant to be shared between processes, and so must not be copied."""

import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np

from gym3lite._values.aliases import Array

_ONLY_INHERITED = frozenset(
    f"multiprocessing.{name}"
    for name in ("connection", "heap", "pool", "queues", "sharedctypes", "synchronize")
)


def reduce_multiprocessing(value: Any) -> tuple[Any, ...] | None:
    """Let a manager's proxy through, and refuse the objects that only a fork can inherit.

    A Connection, for one, would arrive as the number of some other file.
    """
    cls = type(value)
    if cls.__module__ in _ONLY_INHERITED and not isinstance(value, BaseException):
        raise TypeError(
            f"a multiprocessing {cls.__name__} cannot be sent to a worker. Use one from a "
            'multiprocessing.Manager(), or let env_fn hold it and pass start_method="fork"'
        )
    if _is_a(value, "multiprocessing.managers", "BaseProxy"):
        rebuild, (function, token, serializer, options) = value.__reduce__()
        authkey = bytes(value._authkey)  # noqa: SLF001
        return rebuild, (function, token, serializer, {**options, "authkey": authkey})
    return None


def is_shared(value: Any) -> bool:
    """Whether this array, view or tensor is in memory that some process can write for all."""
    if is_tensor(value):
        is_cpu = value.device.type == "cpu"  # `value.is_cpu` needs torch 1.13
        return bool(is_cpu and str(value.layout) == "torch.strided" and value.is_shared())
    if not issubclass(type(value), np.ndarray | memoryview):
        return False
    if (memmap := _memmap_under(value)) is not None:
        return memmap.mode in ("r+", "w+")
    owner = _bases(value)[-1]
    if isinstance(owner, mmap.mmap):
        with memoryview(owner) as view:
            return not view.readonly
    return hasattr(owner, "_wrapper") or (is_tensor(owner) and is_shared(owner))  # of a RawArray


def is_tensor(value: object) -> bool:
    return _is_a(value, "torch", "Tensor")


def place_in_file(array: object) -> tuple[object, ...] | None:
    """The file, its part that is mapped, and the array's layout there, if it can be opened."""
    if type(array) is not np.ndarray and type(array) is not np.memmap:
        return None
    memmap = _memmap_under(array)
    if memmap is None or memmap.mode == "c" or not Path(memmap.filename or "").is_file():
        return None
    mapping = str(memmap.filename), memmap.mode == "r", memmap.offset, memmap.nbytes
    return mapping, array.ctypes.data - memmap.ctypes.data, array.strides


def reduce_memmap(value: Any) -> tuple[Any, ...] | None:
    if place := place_in_file(value):
        return _reopen, (*place, type(value), value.shape, value.dtype, value.flags.writeable)
    return None


def _reopen(
    mapping: tuple[str, bool, int, int],
    offset: int,
    strides: tuple[int, ...],
    cls: type[Array],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    is_writeable: bool,  # noqa: FBT001
) -> Array:
    path, is_read_only, start, length = mapping
    whole = np.memmap(path, np.uint8, "r" if is_read_only else "r+", start, length)
    array = np.ndarray.__new__(cls, shape, dtype, whole, offset, strides)
    if cls is np.memmap:  # so that it knows its file, and `flush` works
        vars(array).update(vars(whole))
    array.setflags(write=is_writeable)
    return array


def _memmap_under(value: object) -> "np.memmap[Any, Any] | None":
    """The array that opened the file. A copy of a memmap has that class too, but no file."""
    *views, owner = _bases(value)
    if isinstance(owner, mmap.mmap) and views and isinstance(views[-1], np.memmap):
        return views[-1]
    return None


def _bases(value: Any) -> list[Any]:
    """An array or a view, what it is a view of, and so on."""
    chain = [value]
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
        chain.append(value)
    return chain


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the class's module."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
