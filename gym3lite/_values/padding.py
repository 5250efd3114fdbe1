"""Join unlike spaces into those of one batch, and move values between the two."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import Space

from gym3lite import types_np
from gym3lite._values import bounds
from gym3lite._values.aliases import Array
from gym3lite._values.leaves import Leaf, Tree
from gym3lite._values.masks import corner
from gym3lite._values.spaces import LeafType, bounded_type, identical, map_type, space_to_type
from gym3lite.types import DictType, Discrete, OpaqueType, Real, TensorType, TupleType, ValType


class UnlikeSpacesError(ValueError):
    """The members of a batch have spaces that cannot be joined."""


def join_types(members: Mapping[str, ValType], name: str, *, pad: bool = False) -> ValType:
    """Join the types of labelled members, or raise an error that names the member and the leaf.

    `name` starts with "ob" or "ac". Without `pad`, only real observations' bounds may differ.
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


class Padding(NamedTuple):
    """A checked `pad` argument.

    :param spaces: under "ob" and "ac", if they were given
    """

    is_on: bool = False
    spaces: Mapping[str, ValType] = {}

    @classmethod
    def of(cls, pad: object) -> "Padding":
        if isinstance(pad, tuple | list) and len(pad) == 2:
            given = [space_to_type(one) if isinstance(one, Space) else one for one in pad]
            if all(isinstance(one, ValType) for one in given):
                return cls(is_on=True, spaces=dict(zip(("ob", "ac"), given, strict=True)))
        elif isinstance(pad, int | np.bool_ | None) and pad in (None, 0, 1):
            return cls(bool(pad))
        raise TypeError(f"pad must be True, False or (ob_space, ac_space), got {pad!r}")

    def join(self, members: Mapping[str, ValType], side: str) -> ValType:
        if not self.spaces:
            return join_types(members, side, pad=self.is_on)
        for label, member in members.items():
            try:
                check_fits(member, self.spaces[side], side, pad=True, label=label)
            except UnlikeSpacesError as error:
                raise UnlikeSpacesError(
                    f"{label} does not fit the spaces in pad: {error}"
                ) from None
        return self.spaces[side]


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
        same_eltype = type(first.eltype) is type(other.eltype)
        return first.ndim == other.ndim and (same_eltype or name.startswith("ob"))
    if isinstance(first.eltype, Real):
        if (first.shape, first.eltype.dtype_name) != (other.shape, other.eltype.dtype_name):
            return False
        return name.startswith("ob") or bounds.are_equal(first.eltype, other.eltype)
    return first == other


def _describe(vt: ValType) -> str:
    if not isinstance(vt, TensorType):
        return str(vt)
    limits = f", from {vt.eltype.low} to {vt.eltype.high}" if isinstance(vt.eltype, Real) else ""
    return f"{vt} ({vt.eltype.dtype_name}{limits})"


def _join_tensors(members: Mapping[str, TensorType], name: str) -> ValType:
    tensors = list(members.values())
    shape = tuple(map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))
    dtype = np.result_type(*{tensor.eltype.dtype_name for tensor in tensors})
    if all(identical(tensor, tensors[0]) for tensor in tensors):
        return tensors[0]
    for label, tensor in members.items():
        largest = 0
        if tensor.eltype.dtype_name[0] in "iu":
            largest = max(-int(np.min(tensor.eltype.low)), np.max(tensor.eltype.high))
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
    """Widen a type to include zero, which fills it for the members that lack its key."""
    if isinstance(vt, OpaqueType):
        return vt
    low, high = np.minimum(vt.eltype.low, 0), np.maximum(vt.eltype.high, 0)
    return bounded_type(low, high, np.dtype(vt.eltype.dtype_name), vt.shape, vt.origin)


def check_fits(
    new: ValType, batch: ValType, name: str, *, pad: bool, label: str = "the new env"
) -> None:
    """Raise unless a batch's space covers all of a new env's values."""
    joined = Tree(join_types({"the batch": batch, label: new}, name, pad=pad), name)
    leaves = {leaf.name: leaf.type for leaf in Tree(batch, name).leaves}
    for leaf in joined.leaves:
        current = leaves.get(leaf.name)
        if current is None or (not leaf.opaque and needs_padding(current, leaf.type, "ac")):
            in_batch = "no such key" if current is None else _describe(current)
            raise UnlikeSpacesError(
                f"{leaf.name} would have to be {_describe(leaf.type)}, but the batch has "
                f"{in_batch}. Its spaces stay fixed, so build it with one env of each kind, "
                "or give pad larger spaces"
            )


def needs_padding(unpadded: ValType, joined: ValType, side: str) -> bool:
    """Whether the two types differ. The bounds of real observations do not count."""
    try:
        join_types({"own": unpadded, "joined": joined}, side)
    except UnlikeSpacesError:
        return True
    return False


# Moving values


class RowPadding:
    """Moves one row's values between an env's own type and the larger type of its batch."""

    def __init__(self, unpadded: ValType, joined: ValType, name: str) -> None:
        self._unpadded = Tree(unpadded, name)
        self._joined = Tree(joined, name)
        places = {leaf.name: place for place, leaf in enumerate(self._joined.leaves)}
        self._places = [places[leaf.name] for leaf in self._unpadded.leaves]
        self._corners = [corner(leaf.shape) for leaf in self._unpadded.leaves]
        self._clips = [
            _narrower_bounds(leaf, self._joined.leaves[place])
            for leaf, place in zip(self._unpadded.leaves, self._places, strict=True)
        ]

    def padder(self) -> Callable[[object], object]:
        """A function that checks an observation and pads it, into arrays that it reuses."""
        unpadded = self._unpadded
        joined = self._joined
        arrays = joined.flatten(types_np.zeros(joined.type, ()))
        parts: list[Any] = [
            None if leaf.opaque else array
            for leaf, array in zip(joined.leaves, arrays, strict=True)
        ]
        targets = [
            (place, None if leaf.opaque else arrays[place][index])
            for leaf, place, index in zip(unpadded.leaves, self._places, self._corners, strict=True)
        ]

        def pad(ob: object) -> object:
            for (place, target), part in zip(targets, unpadded.observations(ob)):  # noqa: B905
                if target is None:
                    parts[place] = part
                else:
                    target[...] = part
            return joined.unflatten(parts)

        return pad

    def pad_batch(self, ob: object) -> object:
        size = len(self._unpadded.flatten(ob, lenient=True)[0])
        padded = self._joined.flatten(types_np.zeros(self._joined.type, (size,)))
        for place, part in zip(self._places, self._unpadded.observations(ob, size), strict=True):
            padded[place][corner(part.shape)] = part
        return self._joined.unflatten(padded)

    def cut_batch(self, ac: object) -> object:
        parts = self._joined.flatten(ac)
        pairs = zip(self._unpadded.leaves, self._places, strict=True)
        return self._clipped([_cut_leaf_batch(leaf, parts[place]) for leaf, place in pairs])

    def _clipped(self, parts: list[Any]) -> object:
        for index, limits in enumerate(self._clips):
            if limits:
                parts[index] = parts[index].clip(*limits)
        return self._unpadded.unflatten(parts)

    def pad_anew(self, ob: object) -> object:
        """Pad one observation into new arrays."""
        return self._joined.own(self.padder()(ob))

    def unpad(self, ob: object) -> object:
        parts = self._joined.flatten(ob)
        return self._unpadded.own(
            self._unpadded.unflatten(
                [
                    parts[place] if leaf.opaque else np.asarray(parts[place])[index]
                    for leaf, place, index in zip(
                        self._unpadded.leaves, self._places, self._corners, strict=True
                    )
                ]
            )
        )

    def cut(self, action: object) -> object:
        """Cut one action in the batch's space down to the env's own space."""
        parts = [action] if self._joined.is_leaf else self._joined.flatten(action)
        return self._clipped(
            [
                _cut_leaf(leaf, parts[place], index)
                for leaf, place, index in zip(self._unpadded.leaves, self._places, self._corners)  # noqa: B905
            ]
        )


def _narrower_bounds(own: Leaf, joined: Leaf) -> tuple[Array, Array] | None:
    """A real leaf's bounds where the batch's are wider. Elsewhere, actions pass as they are."""
    if own.opaque or not isinstance(own.type.eltype, Real):
        return None
    low, high = own.type.eltype.low, own.type.eltype.high
    joined_low, joined_high = (
        np.broadcast_to(bound, joined.shape)[corner(own.shape)]
        for bound in (joined.type.eltype.low, joined.type.eltype.high)
    )
    low = np.where(low > joined_low, low, -np.inf).astype(own.dtype)
    high = np.where(high < joined_high, high, np.inf).astype(own.dtype)
    return (low, high) if np.isfinite([low, high]).any() else None


def _cut_leaf_batch(leaf: Leaf, actions: Array) -> Array:
    """Cut padded actions down to `leaf`. A choice that it lacks becomes its first."""
    actions = actions[corner((len(actions), *leaf.shape))]
    if not leaf.opaque and isinstance(leaf.type.eltype, Discrete):
        low, high = leaf.type.eltype.low, leaf.type.eltype.high
        actions = np.where((low <= actions) & (actions <= high), actions, low)
    return leaf.convert(actions, (len(actions),))


def _cut_leaf(leaf: Leaf, action: Any, index: object) -> object:
    """Cut one action. This avoids `_cut_leaf_batch`, which takes as long as a cheap step."""
    if leaf.opaque:
        return action
    if leaf.choices:
        return leaf.dtype.type(action if action in leaf.choices else leaf.type.eltype.low)
    if leaf.dtype.kind == "f" and action.dtype == leaf.dtype and leaf.shape:
        return action[index].copy()
    return _cut_leaf_batch(leaf, np.asarray(action)[None])[0].copy()
