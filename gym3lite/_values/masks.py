"""Which entries of a padded batch are real, and which discrete actions.

A mask is a tree of bools shaped like a batch. In a mask of actions, a leaf of choices has one more
axis, whose entry `i` stands for the value `low + i`.
"""

from types import EllipsisType
from typing import Any, Literal, TypeAlias

import numpy as np

from gym3lite._values.aliases import Array, Bools
from gym3lite._values.trees import map_leaves
from gym3lite.types import DictType, Discrete, TensorType, TupleType, ValType

Side: TypeAlias = Literal["ob", "ac"]


class UnknownMaskError(Exception):
    """A wrapper has reshaped a padded batch, so its mask cannot be worked out."""


def mask_of(env: object, side: Side) -> Any:
    return getattr(env, f"{side}_mask")


def space_of(env: object, side: Side) -> ValType:
    space: ValType = getattr(env, f"{side}_space")
    return space


def corner(shape: tuple[int, ...]) -> tuple[slice | EllipsisType, ...]:
    """The index of the part of a padded array that holds a smaller one."""
    return (*map(slice, shape), ...)


def has_choices(leaf: ValType, side: Side = "ac") -> bool:
    """Whether a leaf's mask has an entry for each choice of action.

    That of an integer Box has not: it is a quantity, and its range may be vast.
    """
    if side == "ob" or not isinstance(leaf, TensorType) or not isinstance(leaf.eltype, Discrete):
        return False
    return "Box" not in (leaf.origin or "")


def mask_shape(leaf: ValType, side: Side) -> tuple[int, ...]:
    """The shape of a leaf's mask for one row."""
    return (*leaf.shape, int(np.max(leaf.eltype.n))) if has_choices(leaf, side) else leaf.shape


def full_mask(vt: ValType, num: int, side: Side) -> Any:
    """The mask of `num` rows that have no padding."""

    def full_leaf(leaf: ValType) -> Bools:
        mask = np.ones((num, *mask_shape(leaf, side)), bool)
        if has_choices(leaf, side):
            mask &= np.arange(mask.shape[-1]) < np.asarray(leaf.eltype.n)[..., None]
        return mask

    return map_leaves(full_leaf, [vt])


def is_full(mask: object, vt: ValType, side: Side) -> bool:
    equal: list[bool] = []
    map_leaves(
        lambda full, actual: equal.append(bool(np.all(full == actual))),
        [full_mask(vt, 1, side), mask],
    )
    return all(equal)


def pad_mask(mask: Any, unpadded: ValType | None, joined: ValType, num: int, side: Side) -> Any:
    """Turn a mask for the type `unpadded` into one for the larger type `joined`.

    :param unpadded: None if the env lacks this key altogether
    """
    if isinstance(joined, DictType):
        present = () if unpadded is None else unpadded.keys()
        return {
            key: pad_mask(mask[key], unpadded[key], field, num, side)  # type: ignore[index]
            if key in present
            else pad_mask(None, None, field, num, side)
            for key, field in joined.items()
        }
    if isinstance(joined, TupleType):
        nones = [None] * len(joined)
        fields = zip(nones if unpadded is None else mask, unpadded or nones, joined, strict=True)
        return tuple(pad_mask(*field, num, side) for field in fields)
    padded = np.zeros((num, *mask_shape(joined, side)), bool)
    if unpadded is not None:
        renumbered = _renumber_choices(joined, unpadded, np.asarray(mask, bool), side)
        padded[corner((num, *unpadded.shape))] = renumbered
    return padded


def _renumber_choices(joined: ValType, unpadded: ValType, mask: Bools, side: Side) -> Array:
    """One leaf's mask, with its choices numbered as `joined` numbers them."""
    if mask.shape[1:] != mask_shape(unpadded, side):
        wanted = len(mask), *mask_shape(unpadded, side)
        raise ValueError(f"a leaf of {side}_mask has shape {mask.shape}, expected {wanted}")
    if not has_choices(joined, side):
        return np.asarray(mask.any(-1)) if has_choices(unpadded, side) else mask
    lows = np.broadcast_to(joined.eltype.low, joined.shape)[corner(unpadded.shape)]
    offsets = lows.astype(np.int64) - np.asarray(unpadded.eltype.low, np.int64)
    choices = np.asarray(offsets)[..., None] + np.arange(np.max(joined.eltype.n))
    is_real: Bools = (choices >= 0) & (choices < np.asarray(unpadded.eltype.n)[..., None])
    if not has_choices(unpadded, side):
        return is_real & mask[..., None]
    return is_real & np.take_along_axis(mask, np.where(is_real, choices, 0)[None], -1)


def carry_mask(mask: Any, inner: ValType, outer: ValType, num: int, side: Side) -> Any:
    """The mask above a wrapper. A leaf that keeps its place and its shape keeps its mask."""
    if isinstance(inner, DictType) and isinstance(outer, DictType):
        if outer.keys() <= inner.keys():  # a new key may be made from any padded one
            return {key: carry_mask(mask[key], inner[key], outer[key], num, side) for key in outer}
    elif isinstance(inner, TupleType) and isinstance(outer, TupleType):
        if len(inner) == len(outer):
            return tuple(
                carry_mask(*field, num, side) for field in zip(mask, inner, outer, strict=True)
            )
    elif _is_leaf(inner) and _is_leaf(outer) and mask_shape(inner, side) == mask_shape(outer, side):
        return mask
    if not is_full(mask, inner, side):
        raise UnknownMaskError
    return full_mask(outer, num, side)


def _is_leaf(vt: ValType) -> bool:
    return not isinstance(vt, DictType | TupleType)
