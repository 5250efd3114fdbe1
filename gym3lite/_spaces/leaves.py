"""Check one array against its type."""

import copy
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite._spaces.type_trees import LeafType
from gym3lite._util.aliases import Array
from gym3lite._util.copying import IMMUTABLE
from gym3lite.types import Discrete, OpaqueType

_FEW = 64


class Leaf:
    """One array of a tree. `name` is how error messages refer to it."""

    def __init__(self, leaf_type: LeafType, name: str) -> None:
        self.type = leaf_type
        self.name = name
        self.dtype = types_np.dtype(leaf_type)
        self.shape: tuple[int, ...] = leaf_type.shape
        self.opaque = isinstance(leaf_type, OpaqueType)
        # A value of one of these types always fits, and so needs no check.
        self.scalar_types: frozenset[type] = frozenset()
        if not self.shape and not self.opaque:
            pythons = {float} if self.dtype == np.float64 else set()
            self.scalar_types = frozenset({self.dtype.type, *pythons})
        self._range: tuple[Any, Any] | None = None
        if not self.opaque and isinstance(leaf_type.eltype, Discrete) and leaf_type.size:
            self._range = leaf_type.eltype.low, leaf_type.eltype.high
        self._one_range = self._range and not any(map(np.ndim, self._range))
        self.choices: frozenset[int] = frozenset()  # all its values, if it is one of a few
        if self._range and not self.shape and leaf_type.eltype.n <= _FEW:
            self.choices = frozenset(range(self._range[0], self._range[1] + 1))

    def convert(self, value: object, bshape: tuple[int, ...]) -> Array:
        """Return `value` in this leaf's dtype, or raise if its shape or its content won't fit.

        With no `bshape`, an opaque leaf gives a copy of the object itself, in place of an array.
        """
        shape = bshape + self.shape
        if self.opaque:
            return self._own_objects(value, bshape)  # type: ignore[no-any-return]
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == shape:
            return value
        if not shape and type(value) in self.scalar_types:
            return np.array(value)
        if not shape and type(value) is int and self.dtype == np.int64 and abs(value) < 2**63:
            return np.array(value, np.int64)
        try:
            array = _as_numbers(value, self.dtype)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ValueError(f"{self.name} is not an array of {self.dtype}: {error}") from None
        if array.shape != shape:
            if bshape[:1] == array.shape == (0,):  # an empty list is a batch of no rows
                return np.empty(shape, self.dtype)
            raise ValueError(f"{self.name} has shape {array.shape}, expected {shape}")
        if np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype, copy=False)
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
        lost = np.isinf(cast) != np.isinf(array) if self.dtype.kind == "f" else cast != array
        if lost.any():
            raise ValueError(f"{self.name} has {array[lost][0]}, which {self.dtype} cannot hold")
        return cast

    def convert_actions(self, value: object, bshape: tuple[int, ...]) -> Array:
        """`convert`, and refuse discrete values that are out of range."""
        if (
            self.choices
            and type(value) is np.ndarray
            and value.dtype is self.dtype
            and value.shape == bshape
            and len(bshape) == 1
            and bshape[0] <= _FEW
            and self.choices.issuperset(value.tolist())  # cheaper than any numpy reduction
        ):
            return value
        if bshape == (1,) and self._is_unbatched(value):
            value = [value] if self.opaque else self.convert(value, ())[None]
        array = self.convert(value, bshape)
        if self._range is None or not array.size:
            return array
        low, high = self._range
        # On small arrays argmin and argmax are several times quicker than min and max.
        if (
            self._one_range
            and low <= array.item(array.argmin())
            and array.item(array.argmax()) <= high
        ):
            return array
        outside = (array < low) | (array > high)
        if outside.any():
            index = tuple(np.argwhere(outside)[0].tolist())
            least, most = (np.broadcast_to(bound, array.shape)[index] for bound in self._range)
            raise ValueError(
                f"{self.name} has {array[index]} at {list(index)}, outside {least} to {most}"
            )
        return array

    def _is_unbatched(self, value: Any) -> bool:
        """Whether this is one row's value, which a batch of one takes as it is."""
        if self.opaque:
            return not isinstance(value, list | tuple | np.ndarray)
        try:
            return bool(tuple(np.shape(value)) == self.shape)
        except (TypeError, ValueError, RuntimeError):  # `convert` will say what is wrong
            return False

    def _own_objects(self, value: Any, bshape: tuple[int, ...]) -> Any:
        if not bshape:
            return value if type(value) in IMMUTABLE else copy.deepcopy(value)
        sized = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
        if not sized or len(value) != bshape[0]:
            raise ValueError(f"{self.name} must be a list or object array of shape {bshape}")
        objects = np.empty(bshape, object)
        for index, one in enumerate(value):
            objects[index] = self._own_objects(one, bshape[1:])
        return objects


def _as_numbers(value: Any, wanted: np.dtype[np.generic]) -> Array:
    if hasattr(value, "detach"):  # a torch tensor; numpy takes neither gradients nor bfloat16
        value = value.detach()
        value = value.float() if "bfloat" in str(value.dtype) else value
    array = np.asarray(value)
    if array.dtype.kind == "O":
        array = np.asarray(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it holds {array.dtype} values")
    # np.asarray rounds ints above 2**53 when a list also holds floats.
    rounded = wanted.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple)
    if rounded and np.isfinite(array).all() and (abs(array) > 2**53).any():
        exact = np.array(value, object)
        return exact.astype(wanted) if (exact % 1 == 0).all() else array
    return array


def as_reward(value: object) -> float:
    if isinstance(value, float | int):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"the reward must be one number, got {value!r}")
    return float(array.item())
