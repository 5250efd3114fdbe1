"""Make and rearrange trees of numpy arrays."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from gym3lite._values.aliases import Array
from gym3lite._values.masks import has_choices, mask_shape
from gym3lite._values.trees import Path, Walk, map_leaves
from gym3lite.types import Discrete, OpaqueType, TensorType, ValType

__all__ = ["concat", "dtype", "sample", "split", "stack", "zeros"]

_IN_GYM3_ORDER = Walk(visit_sorted=True)  # so that a seed draws the same values as there


def concat(xs: Sequence[Any], axis: int = 0) -> Any:
    """Concatenate the matching leaves of the trees `xs`."""
    return map_leaves(lambda *leaves: np.concatenate(leaves, axis), xs)


def stack(xs: Sequence[Any], axis: int = 0) -> Any:
    """Stack the matching leaves of the trees `xs` on a new axis."""
    return map_leaves(lambda *leaves: np.stack(leaves, axis), xs)


def split(x: Any, sections: Sequence[int]) -> list[Any]:
    """Cut every leaf of `x` into one tree per section. `sections` holds the index of each end."""
    return [map_leaves(itemgetter(slice(*span)), [x]) for span in pairwise([0, *sections])]


def dtype(tt: ValType) -> np.dtype[Any]:
    """The dtype of a leaf type."""
    if isinstance(tt, OpaqueType):
        return np.dtype(object)
    if not isinstance(tt, TensorType):
        raise TypeError(f"only a TensorType or an OpaqueType has a dtype, got {tt!r}")
    return np.dtype(tt.eltype.dtype_name)


def zeros(vt: ValType, bshape: tuple[int, ...]) -> Any:
    """A tree of zeros (None for opaque leaves) with `bshape` before each leaf's shape."""

    def leaf_zeros(leaf: ValType) -> Array:
        make = np.empty if isinstance(leaf, OpaqueType) else np.zeros
        return make((*bshape, *leaf.shape), dtype(leaf))

    return map_leaves(leaf_zeros, [vt])


def sample(
    vt: ValType,
    bshape: tuple[int, ...],
    rng: np.random.RandomState | np.random.Generator | None = None,
    *,
    mask: Any = None,
) -> Any:
    """A tree of random values inside the bounds, with `bshape` before each leaf's shape.

    Bounded elements are uniform and unbounded ones normal. `rng` defaults to numpy's global one.
    With an Env's `ac_mask`, each row draws evenly among its real choices, and its padding is zero.
    """
    source: Any = np.random if rng is None else rng
    integers: Callable[..., Array] = (
        source.integers if isinstance(source, np.random.Generator) else source.randint
    )

    def sample_leaf(path: Path, leaf: ValType) -> Array:
        leaf_dtype = dtype(leaf)
        shape = (*bshape, *leaf.shape)
        if isinstance(leaf, OpaqueType):
            return _sample_objects(leaf.space, shape, seed=int(integers(2**31 - 1)))
        low, high = leaf.eltype.low, leaf.eltype.high
        if not isinstance(leaf.eltype, Discrete):
            return _sample_reals(source, shape, low, high, leaf_dtype)
        if np.ndim(low) == np.ndim(high) == 0:
            return integers(low, high + 1, shape, leaf_dtype)
        generator = np.random.default_rng(integers(2**31 - 1))  # RandomState has no `endpoint`
        return generator.integers(low, high, shape, leaf_dtype, endpoint=True)

    def sample_within(path: Path, leaf: ValType, leaf_mask: object) -> Array:
        name = Walk("mask").name_of(path)
        is_real = _broadcast_mask(np.asarray(leaf_mask), bshape, mask_shape(leaf, "ac"), name)
        if isinstance(leaf, OpaqueType):
            return sample_leaf(path, leaf)
        low, high = leaf.eltype.low, leaf.eltype.high
        if has_choices(leaf):  # with no real choice, this gives the first
            values = low + np.where(is_real, source.random(is_real.shape), -1).argmax(-1)
        else:
            values = np.where(
                is_real, sample_leaf(path, leaf), np.clip(np.zeros((), dtype(leaf)), low, high)
            )
        return np.asarray(values, dtype(leaf))

    if mask is None:
        return _IN_GYM3_ORDER.map(sample_leaf, [vt])
    return Walk("mask", visit_sorted=True).map(sample_within, [vt, mask])


def _broadcast_mask(
    mask: Array, bshape: tuple[int, ...], shape: tuple[int, ...], name: str
) -> Array:
    """Check a mask, and add any leading axes of `bshape` that it lacks, such as time."""
    if mask.dtype != bool:
        raise TypeError(f"{name} must hold bools, got {mask.dtype}")
    wanted = (*bshape, *shape)
    if mask.shape not in [wanted[start:] for start in range(len(bshape) + 1)]:
        raise ValueError(f"{name} has shape {mask.shape}, expected {wanted}")
    return np.broadcast_to(mask, wanted)


def _sample_objects(space: Any, shape: tuple[int, ...], seed: int) -> Array:
    space = copy.deepcopy(space)  # the env may draw from the original's generator
    space.seed(seed)
    values = np.empty(shape, object)
    for index in np.ndindex(shape):
        values[index] = space.sample()
    return values


def _sample_reals(
    source: np.random.Generator,
    shape: tuple[int, ...],
    low: Array,
    high: Array,
    leaf_dtype: np.dtype[np.generic],
) -> Array:
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    values = source.standard_normal(shape)
    with np.errstate(invalid="ignore", over="ignore"):
        if has_low.any() or has_high.any():
            fraction = source.random(shape)
            values = np.select(
                [has_low & has_high, has_low, has_high],
                [low * (1 - fraction) + high * fraction, low + abs(values), high - abs(values)],
                values,
            )
        return np.asarray(np.clip(values, low, high), leaf_dtype)
