"""Look under any depth of wrappers."""

import math
from typing import Any

import gymnasium

from gym3lite._values.kinds import inner_game
from gym3lite.wrapper import Wrapper


def find_attribute(env: object, name: str) -> Any:
    return getattr(owner_of(env, name), name)


def layers_of(env: object) -> list[Any]:
    """`env` and all that it wraps, from the outside in."""
    inner = env.env if isinstance(env, gymnasium.Wrapper | Wrapper) else inner_game(env)
    return [env] if inner is None else [env, *layers_of(inner)]


def owner_of(env: object, name: str) -> object:
    """The outermost layer that has the attribute, or else the innermost."""
    layers = layers_of(env)
    return next((layer for layer in layers if hasattr(layer, name)), layers[-1])


def reward_shape(env: object) -> tuple[int, ...]:
    """The shape of the `reward_space`, unless a wrapper above it may scalarise rewards."""
    for layer in layers_of(env):
        if hasattr(layer, "reward_space"):
            shape = tuple(getattr(layer.reward_space, "shape", None) or ())
            return shape if math.prod(shape) > 1 else ()
        if not _keeps_reward_shape(type(layer)):
            break
    return ()


def _keeps_reward_shape(cls: type) -> bool:
    if cls.__module__.startswith(("gymnasium.", "mo_gymnasium.")):
        return cls.__name__ not in ("LinearReward", "TransformReward")
    plain_bases = gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper
    return any(getattr(cls, "step", None) is base.step for base in plain_bases)
