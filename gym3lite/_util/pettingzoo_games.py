"""Recognise PettingZoo's games and wrappers."""

from typing import Any

import gymnasium


def pettingzoo_classes(value: object) -> set[str]:
    """The names of those that it is an instance of. This way PettingZoo need not be imported.

    There are none for a single env that only builds on them, as one controller of a team does.
    """
    bases = type(value).__mro__
    names = {one.__name__ for one in bases if one.__module__.startswith("pettingzoo.")}
    if names and not isinstance(value, gymnasium.Env):
        return names if callable(getattr(value, "observation_space", None)) else set()
    return set()


def inner_game(layer: Any) -> object | None:
    """What a PettingZoo wrapper wraps."""
    if any("wrapper" in name.lower() for name in pettingzoo_classes(layer)):
        own = vars(layer)
        inner: object = own.get("aec_env", own.get("env"))
        return inner
    return None
