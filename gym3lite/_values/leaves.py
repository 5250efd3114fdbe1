"""Check values against their types, and move between trees and flat lists of leaves."""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import itemgetter
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gym3lite import types_np
from gym3lite._interrupts import pass_on_interrupt
from gym3lite._values.aliases import Array
from gym3lite._values.copying import IMMUTABLE
from gym3lite._values.spaces import LeafType
from gym3lite._values.trees import Path, Walk, map_leaves
from gym3lite.types import DictType, Discrete, OpaqueType, Real, TensorType, TupleType, ValType

Rows: TypeAlias = int | np.integer[Any] | slice | EllipsisType | list[int] | Array
_Collector: TypeAlias = Callable[[list[object], object], None]  # appends the leaves of a value
_SEQUENCES = tuple, list
_FEW = 64  # up to this many choices or rows, a set checks actions faster than numpy


class Leaf:
    """One array of a tree. `name` is how error messages refer to it."""

    def __init__(self, leaf_type: LeafType, name: str) -> None:
        self.type = leaf_type
        self.name = name
        self.dtype = types_np.dtype(leaf_type)
        self.shape: tuple[int, ...] = leaf_type.shape
        self.opaque = isinstance(leaf_type, OpaqueType)
        self.is_int = not self.shape and self.dtype == np.int64
        # A value of one of these types always fits, and so needs no check.
        self.scalar_types: frozenset[type] = frozenset()
        if not self.shape and not self.opaque:
            python_types = {float} if self.dtype == np.float64 else set()
            self.scalar_types = frozenset({self.dtype.type, *python_types})
        self._range: tuple[Any, Any] | None = None
        if not self.opaque and isinstance(leaf_type.eltype, Discrete) and leaf_type.size:
            self._range = leaf_type.eltype.low, leaf_type.eltype.high
        self._has_scalar_range = self._range and not any(map(np.ndim, self._range))
        self.choices: frozenset[int] = frozenset()  # all its values, if it is a scalar with few
        if self._range and not self.shape and leaf_type.eltype.n <= _FEW:
            self.choices = frozenset(range(self._range[0], self._range[1] + 1))

    def convert(self, value: object, bshape: tuple[int, ...]) -> Array:
        """Return `value` in this leaf's dtype, or raise if its shape or its content won't fit.

        With no `bshape`, an opaque leaf gives a copy of the object itself, in place of an array.
        """
        shape = bshape + self.shape
        if self.opaque:
            return self._convert_objects(value, bshape)  # type: ignore[no-any-return]
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == shape:
            return value
        if not shape and type(value) in self.scalar_types:
            return np.array(value)
        if not shape and type(value) is int and self.is_int and abs(value) < 2**63:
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
        if array.dtype.kind == self.dtype.kind == "f":  # usual for observations, so it is quick
            with suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
                return array.astype(self.dtype)
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
        lost = np.isinf(cast) != np.isinf(array) if self.dtype.kind == "f" else cast != array
        if lost.any():
            raise ValueError(f"{self.name} has {array[lost][0]}, which {self.dtype} cannot hold")
        return cast

    def convert_actions(self, value: object, bshape: tuple[int, ...]) -> Array:
        """Like `convert`, but also refuse discrete values that are out of range."""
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
            self._has_scalar_range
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

    def _convert_objects(self, value: Any, bshape: tuple[int, ...]) -> Any:
        if not bshape:
            return value if type(value) in IMMUTABLE else copy.deepcopy(value)
        is_sequence = isinstance(value, list | tuple) or (
            isinstance(value, np.ndarray) and value.ndim
        )
        if not is_sequence or len(value) != bshape[0]:
            raise ValueError(f"{self.name} must be a list or object array of shape {bshape}")
        objects = np.empty(bshape, object)
        for index, item in enumerate(value):
            objects[index] = self._convert_objects(item, bshape[1:])
        return objects


def without_gradient(value: Any) -> Any:
    if hasattr(value, "detach"):  # a torch tensor; numpy takes neither gradients nor bfloat16
        value = value.detach()
        value = value.float() if "bfloat" in str(value.dtype) else value
    return value


def _as_numbers(value: Any, wanted: np.dtype[np.generic]) -> Array:
    array = np.asarray(without_gradient(value))
    if array.dtype.kind == "O":
        array = np.asarray(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError(f"it holds {array.dtype} values")
    # np.asarray rounds ints above 2**53 when a list also holds floats.
    may_be_rounded = (
        wanted.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple)
    )
    if may_be_rounded and np.isfinite(array).all() and (abs(array) > 2**53).any():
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


def as_float32(rewards: ArrayLike) -> NDArray[np.float32]:
    """A copy of an Env's rewards. None may become infinite."""
    array = np.asarray(rewards)
    if array.dtype == np.float32:
        return array.copy()
    return Leaf(TensorType(Real(), array.shape), "the reward").convert(array, ()).copy()


# Between trees and flat lists of leaves


class _UnusualValueError(Exception):
    """A value is not made of dicts and tuples with exactly the keys of its type."""


def _dict_collector(fields: dict[Hashable, _Collector]) -> _Collector:
    keys = fields.keys()
    items = list(fields.items())

    def collect(parts: list[object], value: object) -> None:
        if not isinstance(value, dict) or value.keys() != keys:
            raise _UnusualValueError
        for key, collect_field in items:
            collect_field(parts, value[key])

    return collect


def _tuple_collector(fields: list[_Collector]) -> _Collector:
    items = list(enumerate(fields))

    def collect(parts: list[object], value: object) -> None:
        if not isinstance(value, _SEQUENCES) or len(value) != len(items):
            raise _UnusualValueError
        for index, collect_field in items:
            collect_field(parts, value[index])

    return collect


_COLLECTORS = Walk(make_dict=_dict_collector, make_tuple=_tuple_collector)
_BUILDERS = Walk(
    make_dict=lambda fields: lambda parts: {key: build(parts) for key, build in fields.items()},
    make_tuple=lambda fields: lambda parts: tuple([build(parts) for build in fields]),
)


class Tree:
    """A ValType with its leaves worked out once. `name` is how error messages refer to it."""

    def __init__(self, vt: ValType, name: str) -> None:
        self.type = vt
        self.name = name
        self.is_leaf = not isinstance(vt, DictType | TupleType)
        self.leaves: list[Leaf] = []

        def add_leaf(path: Path, leaf_type: LeafType) -> Callable[[Sequence[object]], object]:
            self.leaves.append(Leaf(leaf_type, Walk(name).name_of(path)))
            return itemgetter(len(self.leaves) - 1)

        # Walking at every step would be slow, so one walk makes a function for each direction.
        self.unflatten: Callable[[Sequence[object]], Any] = _BUILDERS.map(add_leaf, [vt])
        self._collect: _Collector = _COLLECTORS.map(lambda path, leaf: list.append, [vt])

    def __reduce__(self) -> tuple[object, ...]:
        return Tree, (self.type, self.name)

    def flatten(self, value: object, *, lenient: bool = False) -> list[Any]:
        """The parts of `value` that belong to each leaf. For `lenient`, see Walk."""
        parts: list[object] = []
        try:
            self._collect(parts, value)
        except _UnusualValueError:  # the walk either accepts it, or names what is wrong
            parts.clear()
            walk = Walk(self.name, lenient=lenient)
            walk.map(lambda path, leaf, part: parts.append(part), [self.type, value])
        return parts

    def observations(self, value: object, *bshape: int) -> list[Array]:
        """The checked leaves of what an env returned. They may share memory with it."""
        if self.is_leaf:
            return [self.leaves[0].convert(value, bshape)]
        parts = self.flatten(value, lenient=True)
        return [leaf.convert(part, bshape) for leaf, part in zip(self.leaves, parts)]  # noqa: B905

    def actions(self, value: object, *bshape: int) -> list[Array]:
        """The checked leaves of what a caller passed. They may share memory with it."""
        if self.is_leaf:
            return [self.leaves[0].convert_actions(value, bshape)]
        parts = zip(self.leaves, self.flatten(value), strict=True)
        return [leaf.convert_actions(part, bshape) for leaf, part in parts]

    def take(self, arrays: Sequence[Array], rows: Rows) -> Any:
        """A tree of `array[rows]` for each leaf, sharing nothing with `arrays`."""
        if self.is_leaf and not self.leaves[0].opaque:
            return arrays[0][rows].copy()
        return self.unflatten(
            [
                _copy_objects(array[rows]) if leaf.opaque else array[rows].copy()
                for leaf, array in zip(self.leaves, arrays, strict=True)
            ]
        )

    def take_each(self, arrays: Sequence[Array], rows: list[int]) -> list[Any]:
        """`take` for each of these rows."""
        if not self.is_leaf or self.leaves[0].opaque:
            return [self.take(arrays, row) for row in rows]
        array = arrays[0]
        if array.ndim == 1:  # a scalar is a copy already
            return [array[row] for row in rows]
        return [array[row].copy() for row in rows]

    def own(self, value: object) -> Any:
        """Check one env's value, and return a copy that shares nothing with it."""
        if self.is_leaf and self.leaves[0].shape:
            return self.leaves[0].convert(value, ()).copy()
        return self.take(self.stack([value]), 0)

    def empty(self, size: int) -> list[Array]:
        """Uninitialised leaves for a batch of `size` rows."""
        return [np.empty((size, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def stack(self, values: Sequence[object]) -> list[Array]:
        """Check one value per row, and return the leaves of the batch that they make."""
        batch = self.empty(len(values))
        for row, value in enumerate(values):
            for array, leaf, part in zip(batch, self.leaves, self.flatten(value), strict=True):
                array[row] = leaf.convert(part, ())
        return batch


def _copy_objects(objects: Any) -> Any:
    """Copy one object, or an array of them. Most are strings, which need no copy."""
    if type(objects) is np.ndarray and IMMUTABLE.issuperset(map(type, objects.flat)):
        return objects.copy()
    return objects if type(objects) in IMMUTABLE else copy.deepcopy(objects)


def read_rows(arrays: list[Array], rows: slice | Array) -> list[Array]:
    return [array[rows].copy() for array in arrays]


def write_rows(arrays: list[Array], rows: Rows, values: Sequence[object]) -> None:
    for index, array in enumerate(arrays):
        array[rows] = values[index]


def hold_same_numbers(tree: object, other_tree: object) -> bool:
    """Whether two trees are equal, but for opaque leaves, which may not compare at all."""

    def require_equal(leaf: object, other_leaf: object) -> None:
        # Not `np.array_equal`, which catches any Exception, and so an interrupt too.
        left, right = np.asarray(leaf), np.asarray(other_leaf)
        if left.dtype == object:
            return
        if left.shape != right.shape or not np.all(
            (left == right) | (left != left) & (right != right)
        ):
            raise ValueError

    try:
        map_leaves(require_equal, [tree, other_tree])
    except Exception as error:  # unequal, of another structure, or not even numpy arrays
        pass_on_interrupt(error)
        return False
    return True
