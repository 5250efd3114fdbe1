"""The arguments for an env, as given by `-k KEY=VALUE`."""

import argparse
import ast
import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum


def parse_keyword(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:  # the string "false" would be true
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return key, value


def with_enums(
    kwargs: dict[str, object], function: Callable[..., object], only_enums: Collection[str] = ()
) -> dict[str, object]:
    """Turn a name into its member, where the parameter's default or annotation shows an enum.

    :param only_enums: those that take no other string, though no annotation says so
    """
    converted = dict(kwargs)
    for key, parameter in _parameters(function).items():
        name = kwargs.get(key)
        kinds = parameter.annotation, type(parameter.default)
        kind = next((one for one in kinds if isinstance(one, type) and issubclass(one, Enum)), None)
        if kind and isinstance(name, str):
            members = kind.__members__
            if found := next((one for one in (name, name.upper()) if one in members), None):
                converted[key] = members[found]
            elif key in only_enums or (kind is parameter.annotation and not issubclass(kind, str)):
                raise ValueError(f"{key} must be one of {', '.join(members)}, got {name!r}")
    return converted


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    for evaluates in True, False:  # an annotation may name what only a type checker imports
        with suppress(Exception):
            return dict(inspect.signature(function, eval_str=evaluates).parameters)
    return {}


def as_code(kwargs: dict[str, object]) -> str:
    def code(value: object) -> str:
        if isinstance(value, Enum):
            return f"{type(value).__module__}.{type(value).__qualname__}.{value.name}"
        return repr(value)

    return "{" + ", ".join(f"{key!r}: {code(value)}" for key, value in kwargs.items()) + "}"
