"""What tells the rows of a batch apart."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from gym3lite import types_np
from gym3lite._values import arguments
from gym3lite._values.aliases import Bools
from gym3lite._values.masks import Side, full_mask, pad_mask, space_of
from gym3lite.types import ValType

_MOST_NAMES_SHOWN = 3


class RowSpec(NamedTuple):
    """What is in one row of a batch.

    :param name: its task, for errors and recordings
    :param ob_space, ac_space: its own, before any padding
    :param env_index: counts the batch's envs. The rows of one multi-agent game have the same.
    :param agent: its id in that game, or None outside games
    """

    name: str
    ob_space: ValType
    ac_space: ValType
    env_index: int
    agent: Hashable = None


def join_specs(parts: Iterable[Sequence[RowSpec]]) -> list[RowSpec]:
    """The rows of several batches, with their envs counted through."""
    joined: list[RowSpec] = []
    for specs in parts:
        start = joined[-1].env_index + 1 if joined else 0
        joined += [spec._replace(env_index=start + spec.env_index) for spec in specs]
    return joined


def renamed(specs: Sequence[RowSpec], names: Iterable[str]) -> list[RowSpec]:
    return [spec._replace(name=name) for spec, name in zip(specs, names, strict=True)]


def games_in(specs: Sequence[RowSpec]) -> list[slice]:
    """The rows of each multi-agent game. They reset together, and some may be idle for a while."""
    games: dict[int, slice] = {}
    for row, spec in enumerate(specs):
        if spec.agent is not None:
            start = games[spec.env_index].start if spec.env_index in games else row
            games[spec.env_index] = slice(start, row + 1)
    return list(games.values())


def mask_for(specs: Sequence[RowSpec], joined: ValType, side: Side) -> Any:
    """Where each row's own space lies in the `joined` one."""
    parts = []
    for _, run in groupby((space_of(spec, side) for spec in specs), key=id):
        spaces = list(run)
        mask = full_mask(spaces[0], len(spaces), side)
        parts.append(
            mask if spaces[0] is joined else pad_mask(mask, spaces[0], joined, len(spaces), side)
        )
    return types_np.concat(parts)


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


def whole_games(rows: Bools, games: Sequence[slice]) -> Bools:
    """These rows, and all that share a game with one."""
    widened = rows.copy()
    for own in games:
        widened[own] = rows[own].any()
    return widened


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
