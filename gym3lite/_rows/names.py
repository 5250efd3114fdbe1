"""Name rows, and show the names in messages."""

from collections.abc import Sequence
from typing import Any

from gym3lite._util import arguments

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
