"""Properties that a subclass may also treat as plain attributes."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_UNSET = object()


class Settable(Generic[_T]):
    """A property whose value is computed on each read, until one is assigned."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_assigned_{name}"
        setattr(owner, self._attribute, _UNSET)

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        assigned: _T = getattr(instance, self._attribute)
        return self._compute(instance) if assigned is _UNSET else assigned

    def __set__(self, instance: object, value: _T) -> None:
        setattr(instance, self._attribute, value)

    def __delete__(self, instance: object) -> None:
        delattr(instance, self._attribute)


def is_customised(instance: object, name: str) -> bool:
    """Whether this Settable has been assigned to, or a subclass has put something in its place."""
    found = getattr(type(instance), name)
    if isinstance(found, Settable):
        return getattr(instance, f"_assigned_{name}") is not _UNSET
    return not callable(found)  # a method of that name means something else
