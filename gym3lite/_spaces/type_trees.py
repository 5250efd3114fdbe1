"""Make, change and compare types."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gym3lite._util import bounds
from gym3lite._util.trees import Walk, map_leaves
from gym3lite.types import DictType, Discrete, OpaqueType, Real, TensorType, TupleType, ValType

LeafType: TypeAlias = TensorType | OpaqueType

_KEEPING_TYPES = Walk(make_dict=DictType, make_tuple=lambda fields: TupleType(*fields))


def bounded_type(
    low: ArrayLike, high: ArrayLike, dtype: DTypeLike, shape: tuple[int, ...], origin: str | None
) -> TensorType:
    """The tensor type with these inclusive bounds."""
    name = np.dtype(dtype).name
    if np.dtype(dtype).kind == "f":
        return TensorType(Real(name, low=low, high=high), shape, origin=origin)
    start = bounds.exact_integers(low, "low")
    counts = bounds.exact_integers(high, "high") - start + 1
    return TensorType(Discrete(counts, name, start=start), shape, origin=origin)


def map_type(change: Callable[[LeafType], ValType], vt: ValType) -> ValType:
    """The type with each leaf changed."""
    changed: ValType = _KEEPING_TYPES.map(lambda path, leaf: change(leaf), [vt])
    return changed


def identical(one: ValType, other: ValType) -> bool:
    """Equal, and with equal bounds even where one side has none."""
    if one != other:
        return False
    pairs: list[tuple[LeafType, LeafType]] = []
    map_leaves(lambda own, theirs: pairs.append((own, theirs)), [one, other])
    return all(
        isinstance(own, OpaqueType) or bounds.are_equal(own.eltype, theirs.eltype)
        for own, theirs in pairs
    )
