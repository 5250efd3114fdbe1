"""Copy and pickle what envs return, quickly."""

import copy
from typing import Any, TypeVar

import numpy as np

from gym3lite._util.aliases import Array

_T = TypeVar("_T")

IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), np.float32, np.float64, np.int64})


def reduce_array(array: Array) -> str | tuple[Any, ...]:
    """For a pickler: a small array in a form that is several times quicker than numpy's own."""
    if (
        array.nbytes > 4096
        or not array.flags.c_contiguous
        or array.dtype.isbuiltin != 1
        or array.dtype.kind not in "biuf"
    ):
        return array.__reduce_ex__(5 if array.flags.writeable else 4)  # 5 would keep it read-only
    return np.ndarray, (array.shape, array.dtype.char, bytearray(array.tobytes()))


def detach(value: _T) -> _T:
    """Copy the arrays and containers in `value`, which an env may reuse. Other objects are kept."""
    try:
        return _detach(value)  # type: ignore[no-any-return]
    except RecursionError:
        return copy.deepcopy(value)


def _detach(value: Any) -> Any:
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if isinstance(value, dict):
        copied = value.copy()
        for key, item in value.items():
            if type(item) not in IMMUTABLE:
                copied[key] = _detach(item)
        return copied
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    return kind(map(_detach, value)) if kind is list or kind is tuple else value
