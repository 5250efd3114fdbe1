"""The caller's warning filters, in a worker."""

import builtins
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

_Filter: TypeAlias = tuple[str, Any, Any, Any, int]  # action, message, category, module, line


def describe() -> list[_Filter]:
    """With categories by name: to load torch's, for one, each worker would have to import torch."""
    return [
        (action, message, [_name(kind) for kind in _each(category)], module, line)
        for action, message, category, module, line in _filters()
    ]


def apply(described: list[_Filter]) -> None:
    filters = [
        (action, message, _category(*name), module, line)
        for action, message, names, module, line in described
        for name in names
    ]
    _replace(filters)


@contextlib.contextmanager
def without_errors() -> Iterator[None]:
    """Filters that are added meanwhile are kept, but those that were there keep their order."""
    before = list(_filters())
    lenient = [("ignore", *one[1:]) if one[0] == "error" else one for one in before]
    _replace(lenient)
    try:
        yield
    finally:
        added = [one for one in _filters() if one not in lenient]
        known = set(map(_identity, before))
        _replace([*(one for one in added if _identity(one) not in known), *before])


def _filters() -> list[_Filter]:
    """With Python 3.14's context-aware warnings, `catch_warnings` keeps a list of its own."""
    in_force: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)
    return in_force()  # type: ignore[no-any-return]


def _identity(entry: _Filter) -> object:
    action, message, category, module, line = entry
    return action, message, tuple(map(_name, _each(category))), module, line


def _replace(filters: list[_Filter]) -> None:
    if filters != _filters():
        warnings.resetwarnings()  # which also makes Python forget the warnings that it has shown
        _filters().extend(filters)


def _each(category: type | tuple[type, ...]) -> tuple[type, ...]:
    return category if isinstance(category, tuple) else (category,)


def _name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


def _category(module: str, name: str) -> type:
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)  # type: ignore[no-any-return]
    return _MatchesByName(name, (Warning,), {"__module__": module})


class _MatchesByName(type):
    """The type of a category that stands in for one whose module may never be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _name(cls) in map(_name, other.__mro__)
