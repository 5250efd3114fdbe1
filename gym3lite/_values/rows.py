"""What tells the rows of a batch apart."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from gym3lite._values import arguments
from gym3lite._values.aliases import Bools, Info

_MOST_NAMES_SHOWN = 3


def checked_names(names: object, num: int) -> list[str]:
    """One string for all rows, or a list with one for each."""
    checked = arguments.spread(names, num, "row_names")
    for name in checked:
        if not isinstance(name, str):
            raise TypeError(f"row_names must be a string or a list of {num} strings, got {name!r}")
    return list(map(str, checked))


def names_of(env: Any, num: int) -> list[str]:
    """Those of an env or a batch from any library: its own, or else its id or its class's name."""
    base = getattr(env, "unwrapped", env)
    for layer in env, base:
        own = getattr(layer, "row_names", None)
        if arguments.is_list(own) and len(own) == num:
            return list(map(str, own))
    # Retro's envs have a game and no spec.
    ids = getattr(getattr(base, "spec", None), "id", None), getattr(base, "gamename", None)
    return [next((one for one in ids if isinstance(one, str)), type(base).__name__)] * num


def with_names(message: str, names: Sequence[str]) -> str:
    """The message, with the distinct names at the end of its first line."""
    distinct = [name for name in dict.fromkeys(names) if name]
    if len(distinct) > _MOST_NAMES_SHOWN:
        distinct[_MOST_NAMES_SHOWN:] = ["..."]
    line, newline, rest = message.partition("\n")
    return f"{line} [{', '.join(distinct)}]{newline}{rest}" if distinct else message


def is_idle(infos: Sequence[Info], games: Sequence[slice]) -> Bools:
    """Which rows show no live agent. Any other env's "alive" is its own business."""
    idle = np.zeros(len(infos), bool)
    for rows in games:
        idle[rows] = [not info.get("alive", True) for info in infos[rows]]
    return idle


def idle_rows(env: Any) -> Bools:
    """Those of an Env. They change only at a step that shows `first`, or ends an episode."""
    games = env._rows_of_games()  # noqa: SLF001
    return is_idle(env.get_info(), games) if games else np.zeros(env.num, bool)


def whole_games(rows: Bools, games: Sequence[slice]) -> Bools:
    """These rows, and all that share a game with one."""
    widened = rows.copy()
    for own in games:
        widened[own] = rows[own].any()
    return widened


def shifted_games(games: Sequence[slice], offset: int) -> list[slice]:
    return [slice(rows.start + offset, rows.stop + offset) for rows in games]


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
