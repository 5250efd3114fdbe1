"""Types that describe observations and actions. They hold any gymnasium space without loss."""

import math
from collections.abc import Callable, Collection, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from gym3lite._values import bounds
from gym3lite._values.trees import DictLike, TupleLike, Walk, check_depth, map_leaves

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

_SORTED = Walk(
    visit_sorted=True,
    make_dict=lambda fields: {key: fields[key] for key in sorted(fields, key=str)},
)


class ScalarType:
    """The element type of a tensor. `low` and `high` are inclusive: numbers, or one per element."""

    dtype_name: str
    low: Any
    high: Any
    n: Any  # only a Discrete has this and `start`
    start: Any

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"


class Real(ScalarType):
    """A floating-point element.

    A Real made without bounds equals every Real of its dtype, as in gym3, which had no bounds.
    """

    def __init__(
        self,
        dtype_name: str = "float32",
        *,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        self.dtype_name = _dtype_name(dtype_name, "f", "Real needs a floating-point dtype")
        self._has_bounds = low is not None or high is not None
        self.low = bounds.collapse(np.array(-np.inf if low is None else low, self.dtype_name))
        self.high = bounds.collapse(np.array(np.inf if high is None else high, self.dtype_name))
        if not np.all(self.low <= self.high):
            raise ValueError(f"low must not exceed high, got low={low!s}, high={high!s}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Real) or self.dtype_name != other.dtype_name:
            return False
        return not (self._has_bounds and other._has_bounds) or bounds.are_equal(self, other)

    def __str__(self) -> str:
        return "R"


class Discrete(ScalarType):
    """An integer element in [start, start + n). Either may be an array, one per element."""

    def __init__(self, n: ArrayLike, dtype_name: str = "int64", *, start: ArrayLike = 0) -> None:
        self.dtype_name = _dtype_name(dtype_name, "iub", "Discrete needs an integer or bool dtype")
        counts = bounds.exact_integers(n, "n")
        starts = bounds.exact_integers(start, "start")
        if np.any(counts < 1):
            raise ValueError(f"n must be at least 1, got {n!s}")
        highs = starts + counts - 1
        limits = None if self.dtype_name == "bool" else np.iinfo(self.dtype_name)
        least, most = (limits.min, limits.max) if limits else (0, 1)
        if np.any(starts < least) or np.any(highs > most):
            raise ValueError(f"{n!s} values from {start!s} do not fit in {self.dtype_name}")
        self.n = bounds.narrow(counts, "int64" if np.all(counts < 2**63) else "object")
        self.start = self.low = bounds.narrow(starts, self.dtype_name)
        self.high = bounds.narrow(highs, self.dtype_name)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Discrete)
            and self.dtype_name == other.dtype_name
            and bounds.are_equal(self, other)
        )

    def __str__(self) -> str:
        text = f"D{np.asarray(self.n).tolist()}" if np.size(self.n) < 9 else "D[...]"
        return f"{text}+{self.start}" if np.any(self.start) else text


class ValType:
    """The type of one env's observation or action.

    Which kind an env has is known only when it runs. So, for type checkers, this class declares
    what any of its kinds has.
    """

    eltype: ScalarType
    shape: tuple[int, ...]
    _depth = 0

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        def keys(self) -> KeysView[Any]: ...
        def values(self) -> ValuesView["ValType"]: ...
        def items(self) -> ItemsView[Any, "ValType"]: ...
        def __getitem__(self, key: Any) -> "ValType": ...
        def __iter__(self) -> Iterator[Any]: ...
        def __len__(self) -> int: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def __str__(self) -> str:
        return "?"

    @staticmethod
    def _depth_above(fields: Collection["ValType"]) -> int:
        for field in fields:
            if not isinstance(field, ValType):
                raise TypeError(f"a field must be a ValType, got {field!r}")
        return check_depth(1 + max((field._depth for field in fields), default=0))  # noqa: SLF001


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
        space_class: Any = type(self.space)
        if space_class.__eq__ is object.__eq__:  # such a space would differ from its own copy
            return space_class is type(other.space)
        return bool(self.space == other.space)

    def __str__(self) -> str:
        return f"Opaque({self.space})"


class DictType(ValType, DictLike):
    """Named fields, in order. Pass a mapping for keys that are not strings."""

    def __init__(self, mapping: Mapping[Any, ValType] | None = None, /, **fields: ValType) -> None:
        self._fields: dict[Any, ValType] = {**(mapping or {}), **fields}
        self._depth = self._depth_above(self._fields.values())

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


class TupleType(ValType, TupleLike):
    """Fields by position. Its values are tuples."""

    def __init__(self, *fields: ValType) -> None:
        self._fields = fields
        self._depth = self._depth_above(fields)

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
    return map_leaves(f, trees, _SORTED)


def _dtype_name(name: str, dtype_kinds: str, message: str) -> str:
    dtype = np.dtype(name)
    if dtype.kind not in dtype_kinds:
        raise ValueError(f"{message}, got {name}")
    return dtype.name
