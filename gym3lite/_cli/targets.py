"""Find the env that a name on the command line means."""

import importlib
import os
import sys
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from gym3lite._build.recipes import find_spec
from gym3lite._util.aliases import EnvFn
from gym3lite._util.extras import require

# A hint in an id: the module that registers such ids, and the extra that installs it.
_FAMILIES = {
    "ALE/": ("ale_py", "atari"),
    "NoFrameskip": ("ale_py", "atari"),
    "Vizdoom": ("vizdoom.gymnasium_wrapper", "vizdoom"),
}
_REGISTRARS = ("ale_py", "minigrid", "shimmy")


class Target(NamedTuple):
    """How to build the env."""

    env_fn: EnvFn
    env_kwargs: dict[str, object]


def find_target(name: str, kwargs: dict[str, object]) -> Target:
    module, _, rest = name.rpartition(":")
    if module == "retro":
        games = require("stable_retro", extra="retro").data.list_games()
        game = next((one for one in (rest, f"{rest}-v0") if one in games), None)
        if game is None:
            raise ValueError(f"Retro has no game {rest!r}; it comes with Airstriker-Genesis-v0")
        return Target(_make_retro, {"game": game, **kwargs})
    if module:
        sys.path.append(os.getcwd())  # as `python -m` has it
        imported = importlib.import_module(module)
        with suppress(AttributeError):  # then it is an id that the module registers
            return Target(attrgetter(rest)(imported), kwargs)
    for hint, (registrar, extra) in _FAMILIES.items():
        if hint in name:
            require(registrar, extra)
    return Target(gymnasium.make, {"id": _find_anywhere(name), **kwargs})


def _find_anywhere(name: str) -> EnvSpec:
    for registrar in _REGISTRARS:
        with suppress(ValueError):
            return find_spec(name)
        with suppress(Exception):
            importlib.import_module(registrar)
    return find_spec(name)


def _make_retro(game: str, render_mode: str | None = None, **kwargs: object) -> object:
    return require("stable_retro", extra="retro").make(game, render_mode=render_mode, **kwargs)
