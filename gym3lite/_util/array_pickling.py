"""Pickle small arrays quickly."""

from typing import Any

import numpy as np

from gym3lite._util.aliases import Array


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
