"""Objects that a fork would share with the caller, and that pickling would copy or break."""

import mmap
import sys
from typing import Any

import numpy as np

_ONLY_INHERITED = frozenset(
    f"multiprocessing.{name}"
    for name in ("connection", "heap", "pool", "queues", "sharedctypes", "synchronize")
)
_REMEDY = (
    "use the Queue, Lock, Event or Value of a multiprocessing.Manager(), or pass a SharedMemory "
    "block and make the array in the env"
)
COPY_WARNING = (
    "env_fn or env_kwargs holds an array or a tensor in shared memory, but each env gets a copy, "
    f"and sees no later change. To share it, {_REMEDY}"
)


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Refuse what cannot work. A Connection would else arrive as the number of another file."""
    kind = type(value)
    if kind.__module__ in _ONLY_INHERITED and not isinstance(value, BaseException):
        raise TypeError(f"a multiprocessing {kind.__name__} cannot reach a worker: {_REMEDY}")
    if _is_a(value, "multiprocessing.managers", "BaseProxy"):
        rebuild, (function, token, serializer, options) = value.__reduce__()
        authkey = bytes(value._authkey)  # noqa: SLF001
        return rebuild, (function, token, serializer, {**options, "authkey": authkey})
    return None


def is_in_shared_memory(value: Any) -> bool:
    if _is_a(value, "torch", "Tensor"):
        is_cpu = value.device.type == "cpu"  # `value.is_cpu` needs torch 1.13
        return bool(is_cpu and str(value.layout) == "torch.strided" and value.is_shared())
    if type(value) is not np.ndarray or not value.flags.writeable:
        return False
    while isinstance(value, np.ndarray | memoryview) and not isinstance(value, np.memmap):
        value = value.base if isinstance(value, np.ndarray) else value.obj
    return isinstance(value, mmap.mmap) or hasattr(value, "_wrapper")  # of a RawArray


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
