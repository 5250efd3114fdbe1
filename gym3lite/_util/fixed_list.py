"""A list that refuses to change."""

from collections.abc import Iterable
from typing import NoReturn, TypeVar

_T = TypeVar("_T")


class FixedList(list[_T]):
    """For a public attribute that must stay a list, where a change would have no effect."""

    def __init__(self, items: Iterable[_T], complaint: str) -> None:
        super().__init__(items)
        self._complaint = complaint

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self._complaint)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse
    append = clear = extend = insert = pop = remove = reverse = sort = refuse

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is the user's to change."""
        return list, (list(self),)
