"""The one walk over trees. Dicts and tuples, of values or of types, are their branches."""

from collections.abc import Callable, Hashable, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

Path: TypeAlias = tuple[Hashable, ...]

MAX_DEPTH = 32


class DictLike:
    """The base of DictType, which makes the walk treat it as a dict."""

    if TYPE_CHECKING:

        def keys(self) -> KeysView[Any]: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __len__(self) -> int: ...


class TupleLike:
    """The base of TupleType, which makes the walk treat it as a tuple."""

    if TYPE_CHECKING:

        def __len__(self) -> int: ...


_DICTS = dict, DictLike


@dataclass(frozen=True)
class Walk:
    """Visits the matching leaves of trees. The first tree decides what is a branch.

    :param name: what error messages call the root
    :param visit_sorted: visit keys in sorted order. The result has that of the first tree.
    :param lenient: the other trees may have more keys, and arrays in place of tuples
    """

    name: str = "a tree"
    visit_sorted: bool = False
    lenient: bool = False
    make_dict: Callable[[dict[Hashable, Any]], object] | None = None
    make_tuple: Callable[[list[Any]], object] = tuple

    def map(self, visit: Callable[..., object], trees: Sequence[Any], path: Path = ()) -> Any:
        """The tree of `visit(path, *leaves)`."""
        first = trees[0]
        if isinstance(first, _DICTS):
            for other in trees[1:]:
                self._check_keys(list(first), other, path)
            results = {
                key: self.map(visit, [tree[key] for tree in trees], (*path, key))
                for key in (sorted(first, key=str) if self.visit_sorted else first)
            }
            if self.visit_sorted:
                results = {key: results[key] for key in first}
            return self.make_dict(results) if self.make_dict else results
        if type(first) is tuple or isinstance(first, TupleLike):
            for other in trees[1:]:
                self._check_length(len(first), other, path)
            columns = enumerate(zip(*trees, strict=True))
            return self.make_tuple(
                [self.map(visit, branches, (*path, key)) for key, branches in columns]
            )
        return visit(path, *trees)

    def name_of(self, path: Path) -> str:
        return self.name + "".join(f"[{key!r}]" for key in path)

    def _check_keys(self, keys: list[Hashable], other: Any, path: Path) -> None:
        has_all = isinstance(other, Mapping | DictLike) and other.keys() >= set(keys)
        if not has_all or (len(other) > len(keys) and not self.lenient):
            raise ValueError(f"{self.name_of(path)} needs keys {keys}, got {_outline(other)}")

    def _check_length(self, length: int, other: Any, path: Path) -> None:
        # An env may give an array for a tuple. In a batch its axes would be ambiguous.
        is_array = self.lenient and isinstance(other, np.ndarray) and other.ndim
        if not (is_array or isinstance(other, tuple | list | TupleLike)) or len(other) != length:
            raise ValueError(
                f"{self.name_of(path)} must be a tuple of {length}, got {_outline(other)}"
            )


_PLAIN = Walk()


def map_leaves(function: Callable[..., object], trees: Sequence[Any], walk: Walk = _PLAIN) -> Any:
    """The tree of `function(*leaves)`."""
    if len(trees) == 0:
        raise ValueError("need at least one tree")
    return walk.map(lambda path, *leaves: function(*leaves), trees)


def check_depth(depth: int) -> int:
    if depth > MAX_DEPTH:
        raise ValueError(f"the space is nested too deeply: the limit is {MAX_DEPTH} levels")
    return depth


def _outline(value: Any) -> str:
    if isinstance(value, Mapping | DictLike):
        return f"keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return type(value).__name__
