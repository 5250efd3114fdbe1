"""Types that describe observations and actions. They hold any gymnasium space without loss."""

import math
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np

__all__ = [
    "DictType",
    "Discrete",
    "OpaqueType",
    "Real",
    "ScalarType",
    "TensorType",
    "TupleType",
    "ValType",
    "discrete_scalar",
    "multimap",
]

_MAX_DEPTH = 32


class ScalarType:
    """The element type of a tensor. `low` and `high` are inclusive: numbers, or one per element."""

    dtype_name: str
    low: Any
    high: Any

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def _same_bounds(self, other: "ScalarType") -> bool:
        return np.array_equal(self.low, other.low) and np.array_equal(self.high, other.high)


class Real(ScalarType):
    """A floating-point element.

    A Real made without bounds equals every Real of its dtype, as in gym3, which had no bounds.
    """

    def __init__(self, dtype_name: str = "float32", *, low: Any = None, high: Any = None) -> None:
        self.dtype_name = _dtype_name(dtype_name, "f", "Real needs a floating-point dtype")
        self._has_bounds = low is not None or high is not None
        self.low = _collapse(np.array(-np.inf if low is None else low, self.dtype_name))
        self.high = _collapse(np.array(np.inf if high is None else high, self.dtype_name))
        if not np.all(self.low <= self.high):
            raise ValueError(f"low must not exceed high, got low={low}, high={high}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Real) or self.dtype_name != other.dtype_name:
            return False
        return not (self._has_bounds and other._has_bounds) or self._same_bounds(other)

    def __str__(self) -> str:
        return "R"


class Discrete(ScalarType):
    """An integer element in [start, start + n). Either may be an array, one per element."""

    def __init__(self, n: Any, dtype_name: str = "int64", *, start: Any = 0) -> None:
        self.dtype_name = _dtype_name(dtype_name, "iub", "Discrete needs an integer or bool dtype")
        counts, starts = _exact_integers(n, "n"), _exact_integers(start, "start")
        if np.any(counts < 1):
            raise ValueError(f"n must be at least 1, got {n}")
        last = starts + counts - 1
        limits = None if self.dtype_name == "bool" else np.iinfo(self.dtype_name)
        least, most = (limits.min, limits.max) if limits else (0, 1)
        if np.any(starts < least) or np.any(last > most):
            raise ValueError(f"{n} values from {start} do not fit in {self.dtype_name}")
        self.n: Any = _narrow(counts, "int64" if np.all(counts < 2**63) else "object")
        self.start = self.low = _narrow(starts, self.dtype_name)
        self.high = _narrow(last, self.dtype_name)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Discrete)
            and self.dtype_name == other.dtype_name
            and self._same_bounds(other)
        )

    def __str__(self) -> str:
        text = f"D{np.asarray(self.n).tolist()}" if np.size(self.n) < 9 else "D[...]"
        return f"{text}+{self.start}" if np.any(self.start) else text


class ValType:
    """The type of one env's observation or action."""

    _depth = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def __str__(self) -> str:
        return "?"


class TensorType(ValType):
    """An array of fixed shape. `origin` notes the kind of gymnasium space that it came from."""

    def __init__(
        self, eltype: ScalarType, shape: tuple[int, ...], *, origin: str | None = None
    ) -> None:
        if not isinstance(eltype, Real | Discrete):
            raise TypeError(f"eltype must be a Real or a Discrete, got {eltype!r}")
        if not isinstance(shape, tuple):
            raise TypeError(f"shape must be a tuple, got {shape!r}")
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise ValueError(f"shape must hold whole numbers of at least 0, got {shape}")
        for bound in eltype.low, eltype.high:
            if np.shape(bound) not in ((), shape):
                raise ValueError(f"bounds of shape {np.shape(bound)} do not match shape {shape}")
        self.eltype = eltype
        self.shape = tuple(map(int, shape))
        self.origin = origin

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorType)
            and self.shape == other.shape
            and self.eltype == other.eltype
        )

    def __str__(self) -> str:
        return f"{self.eltype}[{','.join(map(str, self.shape))}]"


class OpaqueType(ValType):
    """A leaf with no fixed shape, such as text or a graph. It is batched as an object array."""

    shape = ()

    def __init__(self, space: Any) -> None:
        self.space = space

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OpaqueType):
            return False
        kind: Any = type(self.space)
        if kind.__eq__ is object.__eq__:  # such a space would differ from its own copy
            return kind is type(other.space)
        return bool(self.space == other.space)

    def __str__(self) -> str:
        return f"Opaque({self.space})"


class DictType(ValType):
    """Named fields, in order. Pass a mapping for keys that are not strings."""

    def __init__(self, mapping: Mapping[Any, ValType] | None = None, /, **fields: ValType) -> None:
        self._fields: dict[Any, ValType] = {**(mapping or {}), **fields}
        self._depth = _depth_above(list(self._fields.values()))

    def keys(self) -> KeysView[Any]:
        return self._fields.keys()

    def values(self) -> ValuesView[ValType]:
        return self._fields.values()

    def items(self) -> ItemsView[Any, ValType]:
        return self._fields.items()

    def __getitem__(self, key: Any) -> ValType:
        return self._fields[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DictType) and self._fields == other._fields

    def __str__(self) -> str:
        return f"Dict({', '.join(f'{key}={field}' for key, field in self.items())})"


class TupleType(ValType):
    """Fields by position. Its values are tuples."""

    def __init__(self, *fields: ValType) -> None:
        self._fields = fields
        self._depth = _depth_above(list(fields))

    def __getitem__(self, index: int) -> ValType:
        return self._fields[index]

    def __iter__(self) -> Iterator[ValType]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TupleType) and self._fields == other._fields

    def __str__(self) -> str:
        return f"Tuple({', '.join(map(str, self))})"


def discrete_scalar(n: int) -> TensorType:
    """The type of one choice among `n`."""
    return TensorType(Discrete(n), ())


def multimap(f: Callable[..., Any], *trees: Any) -> Any:
    """Call `f` on the matching leaves of `trees`, and return a tree of the results.

    Dicts, plain tuples, DictTypes and TupleTypes are branches. Dict keys come out sorted.
    """
    return _map(f, trees, sort=True)


def _map(f: Callable[..., Any], trees: Any, sort: bool = False) -> Any:
    """`multimap`, by default in the first tree's key order. Leaves are always visited sorted."""
    if len(trees) == 0:
        raise ValueError("need at least one tree")
    first = trees[0]
    if isinstance(first, dict | DictType):
        for tree in trees:
            if not isinstance(tree, Mapping | DictType) or tree.keys() != first.keys():
                raise ValueError(f"expected a dict with keys {list(first)}, got {_outline(tree)}")
        keys = sorted(first, key=str)
        results = {key: _map(f, [tree[key] for tree in trees], sort) for key in keys}
        return results if sort else {key: results[key] for key in first}
    if type(first) is tuple or isinstance(first, TupleType):
        for tree in trees:
            if not isinstance(tree, tuple | list | TupleType) or len(tree) != len(first):
                raise ValueError(f"expected a tuple of {len(first)}, got {_outline(tree)}")
        return tuple(_map(f, fields, sort) for fields in zip(*trees, strict=True))
    return f(*trees)


def _bounded(
    low: Any, high: Any, dtype: np.dtype[Any], shape: tuple[int, ...], origin: str | None
) -> TensorType:
    """The tensor type with these inclusive bounds."""
    if dtype.kind == "f":
        return TensorType(Real(dtype.name, low=low, high=high), shape, origin=origin)
    start = _exact_integers(low, "low")
    counts = _exact_integers(high, "high") - start + 1
    return TensorType(Discrete(counts, dtype.name, start=start), shape, origin=origin)


def _outline(value: Any) -> str:
    if isinstance(value, Mapping | DictType):
        return f"keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return type(value).__name__


def _check_depth(depth: int) -> int:
    if depth > _MAX_DEPTH:
        raise ValueError(f"the space is nested too deeply: the limit is {_MAX_DEPTH} levels")
    return depth


def _depth_above(fields: list[ValType]) -> int:
    for field in fields:
        if not isinstance(field, ValType):
            raise TypeError(f"a field must be a ValType, got {field!r}")
    return _check_depth(1 + max((field._depth for field in fields), default=0))


def _dtype_name(name: str, kinds: str, complaint: str) -> str:
    dtype = np.dtype(name)
    if dtype.kind not in kinds:
        raise ValueError(f"{complaint}, got {name}")
    return dtype.name


def _collapse(array: Any) -> Any:
    """One number in place of an array that repeats it, so that image bounds stay small."""
    if array.size == 0:
        return 1  # valid as a count, a start and either bound
    return array.item(0) if (array == array.flat[0]).all() else array


def _exact_integers(value: Any, name: str) -> Any:
    """Python ints, because the count of a full 64-bit range overflows every numpy integer."""
    array = np.asarray(value)
    if array.dtype.kind not in "iubO" and not np.all(array == np.floor(array)):
        raise ValueError(f"{name} must be whole, got {value}")
    return np.frompyfunc(int, 1, 1)(_collapse(array))


def _narrow(integers: Any, dtype_name: str) -> Any:
    integers = _collapse(np.asarray(integers, object))
    return integers.astype(dtype_name) if isinstance(integers, np.ndarray) else integers
