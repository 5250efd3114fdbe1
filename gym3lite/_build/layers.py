"""Find an attribute under any depth of wrappers."""

from typing import Any

import gymnasium

from gym3lite.wrapper import Wrapper


def find_attribute(env: object, name: str) -> Any:
    return getattr(owner_of(env, name), name)


def layers_of(env: object) -> list[object]:
    """`env` and all that it wraps, from the outside in."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper | Wrapper) else [env]


def owner_of(env: object, name: str) -> object:
    """The outermost layer that has the attribute, or else the innermost."""
    layers = layers_of(env)
    return next((layer for layer in layers if hasattr(layer, name)), layers[-1])
