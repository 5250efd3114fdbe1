"""The bounds of an element type, each one number or an array with a number per element."""

from typing import Any, Protocol

import numpy as np

from gym3lite._values.aliases import Array


class Bounded(Protocol):
    """An element type."""

    low: Any
    high: Any


def are_equal(first: Bounded, second: Bounded) -> bool:
    return np.array_equal(first.low, second.low) and np.array_equal(first.high, second.high)


def collapse(array: Array) -> Any:
    """Replace an array of equal numbers with that number, so that image bounds stay small."""
    if array.size == 0:
        return 1  # valid as a count, a start and either bound
    return array.item(0) if (array == array.flat[0]).all() else array


def exact_integers(value: object, name: str) -> Any:
    """Convert to Python ints: the count of a 64-bit range overflows any numpy integer."""
    array = np.asarray(value)
    if array.dtype.kind not in "iubO" and not np.all(array == np.floor(array)):
        raise ValueError(f"{name} must be whole, got {value}")
    return np.frompyfunc(int, 1, 1)(collapse(array))


def narrow(integers: object, dtype_name: str) -> Any:
    """Exact integers as an array of this dtype, or as one Python int if all are equal."""
    collapsed = collapse(np.asarray(integers, object))
    return collapsed.astype(dtype_name) if isinstance(collapsed, np.ndarray) else collapsed
