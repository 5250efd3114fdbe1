"""Pickle small arrays quickly."""

import math
from typing import Any

import numpy as np

from gym3lite._util.aliases import Array

# C's long has 4 bytes on Windows and 8 elsewhere, so its letter does not say enough.
_C_LONGS = {code: np.dtype(code).str for code in "lL"}


def reduce_array(array: Array) -> str | tuple[Any, ...]:
    """For a pickler: a small array in a form that is several times quicker than numpy's own."""
    if (
        array.nbytes > 4096
        or not array.flags.c_contiguous
        or array.dtype.isbuiltin != 1
        or array.dtype.kind not in "biuf"
    ):
        return array.__reduce_ex__(5 if array.flags.writeable else 4)  # 5 would keep it read-only
    code = array.dtype.char
    return np.ndarray, (array.shape, _C_LONGS.get(code, code), bytearray(array.tobytes()))


def array_of_any_platform(shape: tuple[int, ...], code: str, content: bytearray) -> Array:
    """For an array that release 0.1 has named by C's long: its size tells how wide that was."""
    if code in _C_LONGS and content:
        code = f"{np.dtype(code).kind}{len(content) // math.prod(shape)}"
    return np.ndarray(shape, code, content)
