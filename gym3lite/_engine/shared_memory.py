"""Objects that are meant to be shared between processes, and so must not be copied."""

import mmap
import sys
from typing import Any

import numpy as np

FORK_REMEDY = 'start_method="fork" gives envs the script\'s own objects'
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
    """Whether this array or tensor is in memory that a fork would share with us."""
    if _is_a(value, "torch", "Tensor"):
        is_cpu = value.device.type == "cpu"  # `value.is_cpu` needs torch 1.13
        return bool(is_cpu and str(value.layout) == "torch.strided" and value.is_shared())
    if not isinstance(value, np.ndarray | memoryview):
        return False
    *_, owner = _bases(value)
    return isinstance(owner, mmap.mmap) or hasattr(owner, "_wrapper") or _is_shared_tensor(owner)


def _is_shared_tensor(value: object) -> bool:
    return _is_a(value, "torch", "Tensor") and is_shared(value)


def _bases(value: Any) -> list[Any]:
    """An array or a view, what it is a view of, and so on."""
    chain = [value]
    while isinstance(value, np.ndarray | memoryview):
        value = value.base if isinstance(value, np.ndarray) else value.obj
        chain.append(value)
    return chain


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing the class's module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
