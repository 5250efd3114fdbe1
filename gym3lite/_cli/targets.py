"""Find the env that a name on the command line means."""

import importlib
import os
import sys
from contextlib import suppress
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from gym3lite._build.recipes import find_spec
from gym3lite._util.aliases import EnvFn
from gym3lite._util.extras import require
from gym3lite.env import Env
from gym3lite.vectorize import vectorize_gym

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

    def batch(self, num: int, **options: Any) -> Env:
        """It pads, since the agents of a game may be unlike."""
        return vectorize_gym(num, self.env_fn, self.env_kwargs, pad=True, **options)


def find_target(name: str, kwargs: dict[str, object]) -> Target:
    module, _, rest = name.rpartition(":")
    if module == "retro":
        games = require("stable_retro", extra="retro").data.list_games()
        game = next((one for one in (rest, f"{rest}-v0") if one in games), None)
        if game is None:
            raise ValueError(f"Retro has no game {rest!r}; it comes with Airstriker-Genesis-v0")
        return Target(_make_retro, {"game": game, **kwargs})
    if module == "pettingzoo":
        ids = _pettingzoo().parallel_registry
        if not any(rest in (one, one.rpartition("-v")[0]) for one in ids):
            raise ValueError(
                f"PettingZoo has no parallel game {rest!r}; those under mpe/ need mpe2"
            )
        return Target(_make_game, {"game": rest, **kwargs})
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


def _pettingzoo() -> ModuleType:
    with suppress(ImportError):
        importlib.import_module("mpe2")  # which registers its games
    return require("pettingzoo", extra="pettingzoo")


def _make_game(game: str, **kwargs: object) -> object:
    return _pettingzoo().make("parallel", game, **kwargs)
