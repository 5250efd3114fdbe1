"""Reach the attributes of the env behind each row, through any wrappers."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gymnasium import Space

from gym3lite._engine.layers import find_attribute, layers_of, owner_of
from gym3lite._interrupts import ignoring
from gym3lite._values.aliases import EnvVisitor
from gym3lite._values.arguments import AdapterCall, one_per_row
from gym3lite._values.spaces import identical, space_to_type, type_to_space
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError, SubprocError
from gym3lite.interop._errors import also_original_type
from gym3lite.types import ValType


def apply(env: Env, function: EnvVisitor, rows: Sequence[int]) -> list[Any]:
    """Run a function on the env behind each of these rows, wherever that env lives."""
    chosen = set(rows)
    results = env.call_on_envs([function if row in chosen else None for row in range(env.num)])
    return [results[row] for row in rows]


def has_attribute(env: Env, name: str, rows: Sequence[int]) -> list[bool]:
    return apply(env, partial(_has, name), rows)


def get_attribute(env: Env, name: str, rows: Sequence[int]) -> list[Any]:
    if not all(has_attribute(env, name, rows)):
        raise AttributeError(f"the envs have no attribute {name!r}")
    return apply(env, partial(find_attribute, name=name), rows)


def set_attribute(env: Env, name: str, values: dict[int, object]) -> None:
    setters = {row: partial(_set, name, value) for row, value in values.items()}
    env.call_on_envs([setters.get(row) for row in range(env.num)])


def values_by_row(values: object, num: int) -> dict[int, object]:
    """For gymnasium's `set_attr`, where only a list or a tuple holds one value per env."""
    each = values if isinstance(values, list | tuple) else [values] * num
    return dict(enumerate(one_per_row(each, num, "values")))


def is_value(env: Env, name: str) -> bool:
    """Whether `name` is something to read rather than a method to call."""
    return all(apply(env, partial(_is_value, name), [0]))


def call_method(
    env: Env, name: str, rows: Sequence[int], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Any]:
    """Call a method of these rows, all with the same arguments."""
    try:
        if list(rows) != list(range(env.num)):
            return apply(env, partial(_call, name, args, kwargs), rows)
        spread_args = [[arg] * env.num for arg in args]
        spread_kwargs = {key: [value] * env.num for key, value in kwargs.items()}
        return list(env.callmethod(AdapterCall(name), *spread_args, **spread_kwargs))
    except SubprocError as error:
        raise also_original_type(error) from None


def gym_spaces(env: Env) -> tuple[Space[Any], Space[Any]]:
    """The observation and action space: the first env's, with its class and seed, if it fits."""

    def find(name: str, wanted: ValType) -> Space[Any]:
        with ignoring(Exception):  # it may have none, or one that does not pickle
            (own,) = apply(env, partial(_own_space, name), [0])
            if (
                isinstance(own, Space)
                and _is_special(own)
                and identical(space_to_type(own), wanted)
            ):
                return copy.deepcopy(own)
        return type_to_space(wanted)

    return find("observation_space", env.ob_space), find("action_space", env.ac_space)


def _is_special(space: Space[Any]) -> bool:
    """Whether it has a class or a seed that rebuilding it from its type would lose."""
    inner = getattr(space, "spaces", ())
    parts = inner.values() if isinstance(inner, Mapping) else inner
    is_subclass = not type(space).__module__.startswith("gymnasium.spaces.")
    return is_subclass or vars(space).get("_np_random") is not None or any(map(_is_special, parts))


def is_wrapped(wrapper_class: type, env: object) -> bool:
    return any(isinstance(layer, wrapper_class) for layer in layers_of(env))


def _has(name: str, env: object) -> bool:
    return hasattr(owner_of(env, name), name)


def _set(name: str, value: object, env: object) -> None:
    if isinstance(env, Env) and env.num > 1:
        raise NotSupportedError(f"{type(env).__name__} cannot set {name!r} for each of its rows")
    setattr(owner_of(env, name), name, value)


def _is_value(name: str, env: object) -> bool:
    return _has(name, env) and not callable(find_attribute(env, name))


def _call(name: str, args: Sequence[object], kwargs: Mapping[str, object], env: object) -> object:
    return find_attribute(env, name)(*args, **kwargs)


def _own_space(name: str, env: object) -> object:
    own = getattr(env, name, None)
    return own if isinstance(own, Space) else None  # a game has a method of that name
