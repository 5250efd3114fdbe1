"""Work out the one type that describes a batch of members."""

from collections.abc import Hashable, Mapping
from typing import cast

import numpy as np

from gym3lite._values.leaves import Tree
from gym3lite._values.masks import corner
from gym3lite._values.spaces import LeafType, bounded_type, identical, map_type
from gym3lite.types import DictType, OpaqueType, Real, TensorType, TupleType, ValType


class UnlikeSpacesError(ValueError):
    """The members of a batch have spaces that cannot be joined."""


def join_types(members: Mapping[str, ValType], name: str, *, pad: bool = False) -> ValType:
    """Join the types of labelled members, or raise an error that names the member and the leaf.

    `name` starts with "ob" or "ac". Without `pad`, only real-valued bounds may differ.
    """
    (first_label, first), *others = members.items()
    for label, other in others:
        if not _can_join(first, other, name, pad=pad):
            paddable = _can_join(first, other, name, pad=True)
            hint = "; pad=True joins these" if paddable else ""
            raise UnlikeSpacesError(
                f"cannot join {name}: {label} has {_describe(other)}, "
                f"but {first_label} has {_describe(first)}{hint}"
            )
    if not others or isinstance(first, OpaqueType):
        return first
    if isinstance(first, TensorType):
        return _join_tensors(cast(Mapping[str, TensorType], members), name)
    by_key: dict[Hashable, dict[str, ValType]] = {}
    for label, member in members.items():
        for key, field in member.items() if isinstance(member, DictType) else enumerate(member):
            by_key.setdefault(key, {})[label] = field
    joined = {}
    for key, owners in by_key.items():
        joined[key] = join_types(owners, f"{name}[{key!r}]", pad=pad)
        if len(owners) < len(members) and name.startswith("ob"):
            joined[key] = map_type(_with_zeros, joined[key])
    return DictType(joined) if isinstance(first, DictType) else TupleType(*joined.values())


def join_rew_shapes(members: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    (first_label, first), *others = members.items()
    for label, other in others:
        if other != first:
            raise ValueError(
                f"cannot join rewards: {label} has shape {other}, but {first_label} has {first}"
            )
    return first


def _can_join(first: ValType, other: ValType, name: str, *, pad: bool) -> bool:
    if type(first) is not type(other):
        return False
    if isinstance(first, DictType):
        return pad or first.keys() == other.keys()
    if isinstance(first, TupleType):
        return len(first) == len(other)
    if isinstance(first, OpaqueType) and isinstance(other, OpaqueType):
        return type(first.space) is type(other.space) if pad else first == other
    if pad:
        same_kind = type(first.eltype) is type(other.eltype)
        return first.ndim == other.ndim and (same_kind or name.startswith("ob"))
    if isinstance(first.eltype, Real):
        return (first.shape, first.eltype.dtype_name) == (other.shape, other.eltype.dtype_name)
    return first == other


def _describe(vt: ValType) -> str:
    return f"{vt} ({vt.eltype.dtype_name})" if isinstance(vt, TensorType) else str(vt)


def _join_tensors(members: Mapping[str, TensorType], name: str) -> ValType:
    tensors = list(members.values())
    shape = tuple(map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))
    dtype = np.result_type(*{tensor.eltype.dtype_name for tensor in tensors})
    if all(identical(tensor, tensors[0]) for tensor in tensors):
        return tensors[0]
    for label, tensor in members.items():
        largest = (
            max(-int(np.min(tensor.eltype.low)), np.max(tensor.eltype.high))
            if tensor.eltype.dtype_name[0] in "iu"
            else 0
        )
        if dtype.kind == "f" and largest > 2**53:
            raise ValueError(f"cannot join {name}: {dtype} cannot hold the values of {label}")
    lows, highs = np.zeros((2, len(tensors), *shape), dtype)
    for row, tensor in enumerate(tensors):
        lows[(row, *corner(tensor.shape))] = tensor.eltype.low
        highs[(row, *corner(tensor.shape))] = tensor.eltype.high
    origins = {tensor.origin for tensor in tensors}
    origin = origins.pop() if len(origins) == 1 else None
    return bounded_type(lows.min(0), highs.max(0), dtype, shape, origin)


def _with_zeros(vt: LeafType) -> ValType:
    """The type widened to hold the zeros of the members that lack it."""
    if isinstance(vt, OpaqueType):
        return vt
    low, high = np.minimum(vt.eltype.low, 0), np.maximum(vt.eltype.high, 0)
    return bounded_type(low, high, np.dtype(vt.eltype.dtype_name), vt.shape, vt.origin)


def check_fits(new: ValType, batch: ValType, name: str, *, pad: bool) -> list[str]:
    """Raise unless a batch's arrays can hold a new env. List the reals whose bounds are wider."""
    joined = Tree(join_types({"the batch": batch, "the new env": new}, name, pad=pad), name)
    leaves = {leaf.name: leaf.type for leaf in Tree(batch, name).leaves}
    wider = []
    for leaf in joined.leaves:
        has = leaves.get(leaf.name)
        if has is not None and (leaf.opaque or identical(has, leaf.type)):
            continue
        if has is None or not _can_join(has, leaf.type, name, pad=False):
            raise UnlikeSpacesError(
                f"{leaf.name} would have to be {_describe(leaf.type)}, but the batch has "
                f"{'no such key' if has is None else _describe(has)}. Its spaces stay fixed, so "
                "build it with one env of each kind"
            )
        wider.append(leaf.name)
    return wider
