"""What tells the rows of a batch apart, and the settable properties that expose it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

from gym3lite import types_np
from gym3lite._values import arguments
from gym3lite._values.aliases import Bools
from gym3lite._values.masks import Side, full_mask, pad_mask, space_of
from gym3lite.types import ValType

_MOST_NAMES_IN_MESSAGE = 3
_T = TypeVar("_T")
_UNSET = object()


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
    """Join the row specs of several batches, numbering their envs consecutively."""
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
    """The mask that marks where each row's own space lies in the `joined` one."""
    parts = []
    for _, run in groupby((space_of(spec, side) for spec in specs), key=id):
        spaces = list(run)
        mask = full_mask(spaces[0], len(spaces), side)
        parts.append(
            mask if spaces[0] is joined else pad_mask(mask, spaces[0], joined, len(spaces), side)
        )
    return types_np.concat(parts)


def checked_names(names: object, num: int) -> list[str]:
    """A name for each row, from one string for all or a list with one for each."""
    checked = arguments.spread(names, num, "row_names")
    for name in checked:
        if not isinstance(name, str):
            raise TypeError(f"row_names must be a string or a list of {num} strings, got {name!r}")
    return list(map(str, checked))


def names_of(env: Any, num: int) -> list[str]:
    """The row names of an env or batch from any library: its own, or its id, or its class name."""
    base = getattr(env, "unwrapped", env)
    for layer in env, base:
        names = getattr(layer, "row_names", None)
        if arguments.is_list(names) and len(names) == num:
            return list(map(str, names))
    spec_id = getattr(getattr(base, "spec", None), "id", None)
    game_name = getattr(base, "gamename", None)  # Retro's envs have this and no spec
    for name in spec_id, game_name:
        if isinstance(name, str):
            return [name] * num
    return [type(base).__name__] * num


def with_names(message: str, names: Sequence[str]) -> str:
    """The message, with the distinct names at the end of its first line."""
    distinct = [name for name in dict.fromkeys(names) if name]
    if len(distinct) > _MOST_NAMES_IN_MESSAGE:
        distinct[_MOST_NAMES_IN_MESSAGE:] = ["..."]
    line, newline, rest = message.partition("\n")
    return f"{line} [{', '.join(distinct)}]{newline}{rest}" if distinct else message


def whole_games(rows: Bools, games: Sequence[slice]) -> Bools:
    """Widen a choice of rows to all the rows that share a game with one of them."""
    widened = rows.copy()
    for game in games:
        widened[game] = rows[game].any()
    return widened


class Settable(Generic[_T]):
    """A property whose value is computed on each read, until one is assigned."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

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
    member = getattr(type(instance), name)
    if isinstance(member, Settable):
        return getattr(instance, f"_assigned_{name}") is not _UNSET
    return not callable(member)  # a method of that name means something else
