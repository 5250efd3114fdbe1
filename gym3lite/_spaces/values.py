"""Check values against their types, and move between trees and flat lists of leaves."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite.types import DictType, Discrete, OpaqueType, TupleType, ValType, _outline

_FEW = 64


class Leaf:
    """One array of a tree. `name` is how error messages refer to it."""

    def __init__(self, leaf_type: Any, name: str) -> None:
        self.type = leaf_type
        self.name = name
        self.dtype = types_np.dtype(leaf_type)
        self.shape: tuple[int, ...] = leaf_type.shape
        self.opaque = isinstance(leaf_type, OpaqueType)
        self._range: tuple[Any, Any] | None = None
        if not self.opaque and isinstance(leaf_type.eltype, Discrete) and leaf_type.size:
            self._range = leaf_type.eltype.low, leaf_type.eltype.high
        self._one_range = self._range and not any(map(np.ndim, self._range))
        self.choices: frozenset[int] = frozenset()  # all its values, if it is one of a few
        if self._range and not self.shape and leaf_type.eltype.n <= _FEW:
            self.choices = frozenset(range(self._range[0], self._range[1] + 1))

    def convert(self, value: Any, bshape: tuple[int, ...]) -> Any:
        """Return `value` in this leaf's dtype, or raise if its shape or its content won't fit."""
        shape = bshape + self.shape
        if self.opaque:
            return self._own_objects(value, bshape)
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == shape:
            return value
        if not shape and type(value) is self.dtype.type:
            return np.array(value)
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
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(self.dtype)
        lost = np.isinf(cast) != np.isinf(array) if self.dtype.kind == "f" else cast != array
        if lost.any():
            raise ValueError(f"{self.name} has {array[lost][0]}, which {self.dtype} cannot hold")
        return cast

    def convert_actions(self, value: Any, bshape: tuple[int, ...]) -> Any:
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

    def _own_objects(self, value: Any, bshape: tuple[int, ...]) -> Any:
        if not bshape:
            return copy.deepcopy(value)
        sized = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
        if not sized or len(value) != bshape[0]:
            raise ValueError(f"{self.name} must be a list or object array of shape {bshape}")
        objects = np.empty(bshape, object)
        for index, one in enumerate(value):
            objects[index] = self._own_objects(one, bshape[1:])
        return objects


class Tree:
    """A ValType with its leaves worked out once."""

    def __init__(self, vt: ValType, name: str) -> None:
        self.type = vt
        self.name = name
        self.is_leaf = not isinstance(vt, DictType | TupleType)
        self._children = {key: Tree(field, f"{name}[{key!r}]") for key, field in fields(vt)}
        all_leaves = all(child.is_leaf for child in self._children.values())
        self._is_flat_dict = isinstance(vt, DictType) and all_leaves
        self.leaves: list[Leaf] = [leaf for one in self._children.values() for leaf in one.leaves]
        if self.is_leaf:
            self.leaves = [Leaf(vt, name)]

    def flatten(self, value: Any, extra_keys: bool = False) -> list[Any]:
        """The parts of `value` that belong to each leaf."""
        if self.is_leaf:
            return [value]
        children = self._children
        if self._is_flat_dict and isinstance(value, dict) and value.keys() == children.keys():
            return [value[key] for key in children]
        if isinstance(self.type, DictType):
            fits = isinstance(value, Mapping) and children.keys() <= value.keys()
            if not fits or (len(value) > len(children) and not extra_keys):
                raise ValueError(f"{self.name} needs keys {list(children)}, got {_outline(value)}")
        else:
            # An env may give an array for a tuple. In a batch its axes would be ambiguous.
            loose = extra_keys and isinstance(value, np.ndarray) and value.ndim
            if not (loose or isinstance(value, tuple | list)) or len(value) != len(children):
                raise ValueError(
                    f"{self.name} must be a tuple of {len(children)}, got {_outline(value)}"
                )
        return [
            part for key, one in children.items() for part in one.flatten(value[key], extra_keys)
        ]

    def unflatten(self, parts: Sequence[Any]) -> Any:
        return parts[0] if self.is_leaf else self._build(iter(parts))

    def _build(self, parts: Iterator[Any]) -> Any:
        if self.is_leaf:
            return next(parts)
        built = {key: child._build(parts) for key, child in self._children.items()}
        return built if isinstance(self.type, DictType) else tuple(built.values())

    def observations(self, value: Any, *bshape: int) -> list[Any]:
        """The checked leaves of what an env returned. They may share memory with it."""
        if self.is_leaf:
            return [self.leaves[0].convert(value, bshape)]
        parts = self.flatten(value, extra_keys=True)
        return [leaf.convert(part, bshape) for leaf, part in zip(self.leaves, parts, strict=True)]

    def actions(self, value: Any, *bshape: int) -> list[Any]:
        """The checked leaves of what a caller passed. They may share memory with it."""
        if self.is_leaf:
            return [self.leaves[0].convert_actions(value, bshape)]
        parts = zip(self.leaves, self.flatten(value), strict=True)
        return [leaf.convert_actions(part, bshape) for leaf, part in parts]

    def take(self, arrays: Sequence[Any], index: Any) -> Any:
        """A tree of `array[index]` for each leaf, sharing nothing with `arrays`."""
        if self.is_leaf and not self.leaves[0].opaque:
            return arrays[0][index].copy()
        return self.unflatten(
            [
                copy.deepcopy(array[index]) if leaf.opaque else array[index].copy()
                for leaf, array in zip(self.leaves, arrays, strict=True)
            ]
        )

    def own(self, value: Any) -> Any:
        """One env's value, checked, as a tree that shares nothing with it."""
        leaf = self.leaves[0] if self.is_leaf else None
        if leaf and leaf.shape:
            return leaf.convert(value, ()).copy()
        return self.take(self.stack([value]), 0)

    def stack(self, values: Sequence[Any]) -> list[Any]:
        """Check one value per row, and return the leaves of the batch that they make."""
        batch = [np.empty((len(values), *leaf.shape), leaf.dtype) for leaf in self.leaves]
        for row, value in enumerate(values):
            for array, leaf, part in zip(batch, self.leaves, self.flatten(value), strict=True):
                array[row] = leaf.convert(part, ())
        return batch


def read_rows(arrays: list[Any], rows: slice) -> list[Any]:
    return [array[rows].copy() for array in arrays]


def write_rows(arrays: list[Any], rows: Any, values: list[Any]) -> None:
    for index, array in enumerate(arrays):
        array[rows] = values[index]


def fields(vt: ValType) -> list[tuple[Any, ValType]]:
    if isinstance(vt, DictType):
        return list(vt.items())
    return list(enumerate(vt)) if isinstance(vt, TupleType) else []


def map_type(change: Callable[[Any], ValType], vt: ValType) -> ValType:
    """The type with each leaf changed."""
    if isinstance(vt, DictType):
        return DictType({key: map_type(change, field) for key, field in vt.items()})
    if isinstance(vt, TupleType):
        return TupleType(*(map_type(change, field) for field in vt))
    return change(vt)


def _as_numbers(value: Any, wanted: np.dtype[Any]) -> Any:
    if hasattr(value, "detach"):  # a torch tensor; numpy takes neither gradients nor bfloat16
        value = value.detach()
        value = value.float() if "bfloat" in str(value.dtype) else value
    array = np.asarray(value)
    if array.dtype.kind == "O":
        array = np.asarray(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it holds {array.dtype} values")
    rounded = wanted.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple)
    if rounded and np.isfinite(array).all() and (abs(array) > 2**53).any():  # by numpy, just now
        exact = np.array(value, object)
        return exact.astype(wanted) if (exact % 1 == 0).all() else array
    return array
