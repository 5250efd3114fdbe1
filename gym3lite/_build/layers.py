"""Find an attribute under any depth of wrappers."""

from typing import Any

import gymnasium

from gym3lite.wrapper import Wrapper


def find_attribute(env: Any, name: str) -> Any:
    return getattr(owner_of(env, name), name)


def layers_of(env: Any) -> list[Any]:
    inner = isinstance(env, gymnasium.Wrapper | Wrapper)
    return [env, *layers_of(env.env)] if inner else [env]


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute, or else the innermost."""
    layers = layers_of(env)
    return next((layer for layer in layers if hasattr(layer, name)), layers[-1])


