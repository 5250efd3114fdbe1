"""Find the env that a name on the command line means, and read its `-k KEY=VALUE` arguments."""

import argparse
import ast
import importlib
import inspect
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from enum import Enum, EnumMeta
from operator import attrgetter
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeGuard, get_args, get_origin

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from gym3lite._engine.recipes import find_spec
from gym3lite._engine.sharing import Obstacle, obstacle_to_sharing
from gym3lite._values.aliases import EnvFn
from gym3lite.env import Env
from gym3lite.util import require
from gym3lite.vectorize import vectorize_gym

# As a string, each of these would be true.
_SWITCH_WORDS = {"yes": True, "no": False, "on": True, "off": False}
# A hint in an id: the module that registers such ids, and the extra that installs it.
_FAMILIES = {
    "ALE/": ("ale_py", "atari"),
    "NoFrameskip": ("ale_py", "atari"),
    "Vizdoom": ("vizdoom.gymnasium_wrapper", "vizdoom"),
}
_REGISTRARS = ("ale_py", "minigrid", "shimmy")
_RETROS_ENUMS = "inttype", "obs_type", "use_restricted_actions"  # `state` may also name a file


class Target(NamedTuple):
    """How to build the env.

    :param imports: the modules that a program would import for it
    :param arguments: how that program would name it to `vectorize_gym`
    """

    env_fn: EnvFn
    env_kwargs: dict[str, object]
    imports: Sequence[str] = ()
    arguments: str = ""

    def batch(self, num: int, **options: Any) -> Env:
        """Build a batch of the env. It is padded, since the agents of a game may be unlike."""
        return vectorize_gym(num, self.env_fn, self.env_kwargs, pad=True, **options)

    def code(self, num: int, *options: str) -> str:
        """The code that builds such a batch, for the user to paste."""
        enums = [
            type(value).__module__ for value in self.env_kwargs.values() if isinstance(value, Enum)
        ]
        modules = ", ".join(dict.fromkeys(["gym3lite", *self.imports, *enums]))
        arguments = ", ".join([str(num), self.arguments, *options])
        return f"import {modules}\nenv = gym3lite.vectorize_gym({arguments})"


def obstacle_in(env: Env) -> Obstacle | None:
    """What keeps a batch's first env from sharing a process."""
    obstacle: Obstacle | None = env.call_on_envs([obstacle_to_sharing] * env.num)[0]
    return obstacle


def find_target(name: str, kwargs: dict[str, object]) -> Target:
    module, _, rest = name.rpartition(":")
    if module == "retro":
        return _retro_game(rest, kwargs)
    if module == "pettingzoo":
        return _pettingzoo_game(rest, kwargs)
    if module:
        sys.path.append(os.getcwd())  # as `python -m` has it
        imported = importlib.import_module(module)
        with suppress(AttributeError):  # then it is an id that the module registers
            function = attrgetter(rest)(imported)
            kwargs = _with_bools(_with_enums(kwargs, function), function)
            return Target(function, kwargs, [module], f"{module}.{rest}, {_as_code(kwargs)}")
        if not any(rest in (env_id, env_id.rpartition("-v")[0]) for env_id in gymnasium.registry):
            raise ValueError(
                f"{module} has no function or class {rest!r}, and registers no such id"
            )
    return _gymnasium_id(name, kwargs)


def _retro_game(name: str, kwargs: dict[str, object]) -> Target:
    retro = require("stable_retro", extra="retro")
    kwargs = _with_bools(_with_enums(kwargs, retro.RetroEnv, _RETROS_ENUMS))
    games = retro.data.list_games(kwargs.get("inttype", retro.data.Integrations.DEFAULT))
    game = next((candidate for candidate in (name, f"{name}-v0") if candidate in games), None)
    if game is None:
        raise ValueError(f"Retro has no game {name!r}; it comes with Airstriker-Genesis-v0")
    kwargs = {"game": game, **kwargs}
    arguments = f"stable_retro.make, {_as_code({'render_mode': None, **kwargs})}"
    return Target(_make_retro, kwargs, ["stable_retro"], arguments)


def _pettingzoo_game(name: str, kwargs: dict[str, object]) -> Target:
    if not any(
        name in (game_id, game_id.rpartition("-v")[0])
        for game_id in _pettingzoo().parallel_registry
    ):
        raise ValueError(f"PettingZoo has no parallel game {name!r}; those under mpe/ need mpe2")
    kwargs = _with_bools(kwargs)
    module = "pettingzoo"
    make = f"lambda **kwargs: pettingzoo.make('parallel', {name!r}, **kwargs)"
    if (spec := _pettingzoo().spec("parallel", name)).namespace == "mpe":  # unknown to a worker
        module = f"mpe2.{spec.name}_v{spec.version}"
        make = f"{module}.parallel_env"
    arguments = f"{make}, {_as_code(kwargs)}"
    return Target(_make_game, {"game": name, **kwargs}, [module], arguments)


def _gymnasium_id(name: str, kwargs: dict[str, object]) -> Target:
    for hint, (registrar, extra) in _FAMILIES.items():
        if hint in name:
            require(registrar, extra)
    spec = _find_anywhere(name)
    creator = spec.entry_point
    registrars = [module for module, _ in _FAMILIES.values()] + [*_REGISTRARS]
    package = (creator if isinstance(creator, str) else creator.__module__).partition(".")[0]
    imports = [module for module in registrars if module.partition(".")[0] == package]
    if creator and any(isinstance(value, str) for value in kwargs.values()):
        function = load_env_creator(creator) if isinstance(creator, str) else creator
        kwargs = _with_bools(_with_enums(kwargs, function), gymnasium.make, function)
    arguments = f"env_kwargs={_as_code({'id': name, **kwargs})}"
    return Target(gymnasium.make, {"id": spec, **kwargs}, imports, arguments)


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


# Keyword arguments


def parse_keyword(text: str) -> tuple[str, object]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, _Word(value)


class _Word(str):
    """Text that was typed with no quotes, and so may stand for something else."""


def _with_bools(kwargs: dict[str, object], *functions: Callable[..., object]) -> dict[str, object]:
    """Turn a word into a bool, where a parameter's default or annotation shows one."""
    parameters = ChainMap(*map(_parameters, functions))
    converted = dict(kwargs)
    for key, word in kwargs.items():
        if isinstance(word, _Word):
            converted[key] = _read_word(key, word, parameters.get(key))
    return converted


def _read_word(key: str, word: str, parameter: inspect.Parameter | None) -> object:
    types = set()
    if parameter:
        annotation = parameter.annotation
        types = {type(parameter.default), *(get_args(annotation) or [annotation])}
        literals = (one for one in types if get_origin(one) is Literal)
        types |= {type(value) for one in [*literals] for value in get_args(one)}
    switch = _SWITCH_WORDS.get(word.lower())
    if str in types or (switch is None and bool not in types):
        return str(word)
    if switch is None:
        raise ValueError(f"{key} must be true or false, got {word!r}: write '\"{word}\"' for text")
    if bool not in types:
        raise ValueError(f"{key}={word} is ambiguous: write {switch}, or '\"{word}\"' for text")
    return switch


def _with_enums(
    kwargs: dict[str, object], function: Callable[..., object], only_enums: Collection[str] = ()
) -> dict[str, object]:
    """Turn a name into its member, where the parameter's default or annotation shows an enum.

    :param only_enums: the parameters that take nothing else, though no annotation says so
    """
    converted = dict(kwargs)
    for key, parameter in _parameters(function).items():
        allowed = get_args(parameter.annotation) or (parameter.annotation,)
        enum_class = next(filter(_is_enum, [*allowed, type(parameter.default)]), None)
        if enum_class is None or key not in kwargs:
            continue
        value = kwargs[key]
        members = enum_class.__members__
        names = (value, value.upper()) if isinstance(value, str) else ()
        takes_no_text = (
            enum_class in allowed and str not in allowed and not issubclass(enum_class, str)
        )
        if member_name := next((name for name in names if name in members), None):
            converted[key] = members[member_name]
        elif key in only_enums or (names and takes_no_text):
            raise ValueError(f"{key} must be one of {', '.join(members)}, got {value!r}")
    return converted


def _is_enum(annotation: object) -> TypeGuard[type[Enum]]:
    return isinstance(annotation, EnumMeta)


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    for evaluates in True, False:  # an annotation may name what only a type checker imports
        with suppress(Exception):
            return dict(inspect.signature(function, eval_str=evaluates).parameters)
    return {}


def _as_code(kwargs: dict[str, object]) -> str:
    def code(value: object) -> str:
        if isinstance(value, Enum):
            return f"{type(value).__module__}.{type(value).__qualname__}.{value.name}"
        return repr(value)

    return "{" + ", ".join(f"{key!r}: {code(value)}" for key, value in kwargs.items()) + "}"
