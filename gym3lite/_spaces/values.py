"""Check trees of values against their types, and move between trees and flat lists of leaves."""

import copy
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from gym3lite._spaces.leaves import Leaf
from gym3lite._spaces.type_trees import LeafType
from gym3lite._util.aliases import Array
from gym3lite._util.catching import pass_on_interrupt
from gym3lite._util.copying import IMMUTABLE
from gym3lite._util.trees import Path, Walk, map_leaves
from gym3lite.types import DictType, TupleType, ValType

Rows: TypeAlias = int | np.integer[Any] | slice | EllipsisType | list[int] | Array
_Collector: TypeAlias = Callable[[list[object], object], None]  # appends the leaves of a value
_SEQUENCES = tuple, list


class _UnusualValueError(Exception):
    """A value is not made of dicts and tuples with exactly the keys of its type."""


def _dict_collector(fields: dict[Hashable, _Collector]) -> _Collector:
    keys, items = fields.keys(), list(fields.items())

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
        self.type, self.name = vt, name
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

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Older stored states hold all the attributes that a Tree had then."""
        vars(self).update(vars(Tree(attributes["type"], attributes["name"])))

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

    def own(self, value: object) -> Any:
        """One env's value, checked, as a tree that shares nothing with it."""
        if self.is_leaf and self.leaves[0].shape:
            return self.leaves[0].convert(value, ()).copy()
        return self.take(self.stack([value]), 0)

    def empty(self, size: int) -> list[Array]:
        """The leaves of a batch, to be filled."""
        return [np.empty((size, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def stack(self, values: Sequence[object]) -> list[Array]:
        """Check one value per row, and return the leaves of the batch that they make."""
        batch = self.empty(len(values))
        for row, value in enumerate(values):
            for array, leaf, part in zip(batch, self.leaves, self.flatten(value), strict=True):
                array[row] = leaf.convert(part, ())
        return batch


def _copy_objects(objects: Any) -> Any:
    """One object, or an array of them. Most are strings, which need no copy."""
    if type(objects) is np.ndarray and IMMUTABLE.issuperset(map(type, objects.flat)):
        return objects.copy()
    return objects if type(objects) in IMMUTABLE else copy.deepcopy(objects)


def read_rows(arrays: list[Array], rows: slice | Array) -> list[Array]:
    return [array[rows].copy() for array in arrays]


def write_rows(arrays: list[Array], rows: Rows, values: Sequence[object]) -> None:
    for index, array in enumerate(arrays):
        array[rows] = values[index]


def hold_same_numbers(one: object, other: object) -> bool:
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
        map_leaves(require_equal, [one, other])
    except Exception as error:  # unequal, of another structure, or not even numpy arrays
        pass_on_interrupt(error)
        return False
    return True
