"""Make and compare types, and translate the spaces of gymnasium, gym, gym3 and dm_env."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from gym3lite._values import bounds
from gym3lite._values.trees import Walk, check_depth, map_leaves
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


def identical(first: ValType, second: ValType) -> bool:
    """Whether two types are equal and have equal bounds, even where one declares none."""
    if first != second:
        return False
    pairs: list[tuple[LeafType, LeafType]] = []
    map_leaves(lambda leaf, other_leaf: pairs.append((leaf, other_leaf)), [first, second])
    return all(
        isinstance(leaf, OpaqueType) or bounds.are_equal(leaf.eltype, other_leaf.eltype)
        for leaf, other_leaf in pairs
    )


def space_to_type(space: object) -> ValType:
    """The type that holds the values of a gymnasium or gym space."""
    return _space_to_type(space, depth=1)


def _space_to_type(space: Any, depth: int) -> ValType:
    # By name, so that old gym's classes count too without importing gym.
    class_names = {
        base.__name__
        for base in type(space).__mro__
        if base.__module__.startswith(("gym.spaces", "gymnasium.spaces"))
    }
    if "Dict" in class_names:
        field_depth = check_depth(depth) + 1
        return DictType(
            {key: _space_to_type(field, field_depth) for key, field in space.spaces.items()}
        )
    if "Tuple" in class_names:
        field_depth = check_depth(depth) + 1
        return TupleType(*(_space_to_type(field, field_depth) for field in space.spaces))
    if "Box" in class_names:
        # An integer Box stores infinite bounds as the limits of its dtype.
        unbounded = space.dtype.kind == "i" and not getattr(space, "is_bounded", lambda: False)()
        origin = "unbounded Box" if unbounded else "Box"
        return bounded_type(space.low, space.high, space.dtype, tuple(space.shape), origin)
    if "MultiBinary" in class_names:
        origin = "MultiBinary" if np.ndim(space.n) == 0 else "shaped MultiBinary"
        return TensorType(Discrete(2, space.dtype.name), tuple(space.shape), origin=origin)
    for origin, count in ("Discrete", "n"), ("MultiDiscrete", "nvec"):
        if origin in class_names:
            start = getattr(space, "start", 0)
            eltype = Discrete(getattr(space, count), space.dtype.name, start=start)
            return TensorType(eltype, tuple(space.shape), origin=origin)
    if not class_names:
        raise TypeError(f"expected a gymnasium or gym space, got {space!r}")
    return OpaqueType(space)


def type_to_space(vt: ValType) -> spaces.Space[Any]:
    """The gymnasium space of a type. It equals the space that the type came from, if any."""
    if isinstance(vt, DictType):
        return spaces.Dict([(key, type_to_space(field)) for key, field in vt.items()])
    if isinstance(vt, TupleType):
        return spaces.Tuple([type_to_space(field) for field in vt])
    if isinstance(vt, OpaqueType):
        return vt.space  # type: ignore[no-any-return]
    if not isinstance(vt, TensorType):
        raise TypeError(f"expected a ValType, such as an Env's ob_space, got {vt!r}")
    eltype = vt.eltype
    dtype = np.dtype(vt.eltype.dtype_name)
    low, high = (np.full(vt.shape, bound, dtype) for bound in (eltype.low, eltype.high))
    origin = vt.origin or "Box"
    if origin.endswith("MultiBinary"):
        return spaces.MultiBinary(vt.shape[0] if origin == "MultiBinary" else vt.shape)
    if origin == "MultiDiscrete":
        return spaces.MultiDiscrete(np.full(vt.shape, eltype.n), dtype, start=low)
    if is_discrete_space(vt):
        try:
            return spaces.Discrete(eltype.n, start=eltype.start, dtype=dtype)
        except (TypeError, OverflowError):  # no `dtype` before gymnasium 1.2, or `n` exceeds it
            return spaces.Discrete(eltype.n, start=eltype.start)
    box = spaces.Box(low, high, vt.shape, dtype.type)
    if origin == "unbounded Box":
        box.bounded_below, box.bounded_above = low > np.iinfo(dtype).min, high < np.iinfo(dtype).max
    return box


def is_discrete_space(vt: ValType) -> bool:
    """Whether gymnasium knows this type as `Discrete`."""
    if not isinstance(vt, TensorType) or vt.shape or not isinstance(vt.eltype, Discrete):
        return False
    if vt.origin not in (None, "Discrete"):
        return False
    return vt.eltype.dtype_name != "bool" and bool(vt.eltype.n < 2**63)


def spec_to_type(spec: Any, depth: int = 1) -> ValType:
    """The type of a dm_env spec."""
    if isinstance(spec, Mapping):
        field_depth = check_depth(depth) + 1
        return DictType({key: spec_to_type(field, field_depth) for key, field in spec.items()})
    if isinstance(spec, tuple | list):
        field_depth = check_depth(depth) + 1
        return TupleType(*(spec_to_type(field, field_depth) for field in spec))
    dtype = np.dtype(spec.dtype)
    shape = tuple(spec.shape)
    if hasattr(spec, "num_values"):
        return TensorType(Discrete(spec.num_values, dtype.name), ())
    if dtype.kind not in "biuf":
        raise TypeError(f"{spec!r} is not a numeric spec")
    widest: tuple[float, float] = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        widest = np.iinfo(dtype).min, np.iinfo(dtype).max
    low = np.broadcast_to(getattr(spec, "minimum", widest[0]), shape)
    high = np.broadcast_to(getattr(spec, "maximum", widest[1]), shape)
    return bounded_type(low, high, dtype, shape, "Box")


def gym3_to_type(vt: Any) -> ValType:
    if hasattr(vt, "items"):
        return DictType({key: gym3_to_type(field) for key, field in vt.items()})
    eltype = vt.eltype
    if hasattr(eltype, "n"):
        return TensorType(Discrete(eltype.n, eltype.dtype_name), vt.shape)
    return TensorType(Real(eltype.dtype_name), vt.shape)
