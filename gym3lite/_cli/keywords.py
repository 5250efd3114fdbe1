"""The arguments for an env, as given by `-k KEY=VALUE`."""

import argparse
import ast
import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum, EnumMeta
from typing import TypeGuard, get_args

# As a string, "false" would be true.
_CONSTANTS = {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}


def parse_keyword(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, ast.literal_eval(_CONSTANTS.get(value, value))
    except (ValueError, SyntaxError):
        return key, value


def with_enums(
    kwargs: dict[str, object], function: Callable[..., object], only_enums: Collection[str] = ()
) -> dict[str, object]:
    """Turn a name into its member, where the parameter's default or annotation shows an enum.

    :param only_enums: those that take nothing else, though no annotation says so
    """
    converted = dict(kwargs)
    for key, parameter in _parameters(function).items():
        allowed = get_args(parameter.annotation) or (parameter.annotation,)
        kind = next(filter(_is_enum, [*allowed, type(parameter.default)]), None)
        if kind is None or key not in kwargs:
            continue
        value, members = kwargs[key], kind.__members__
        names = (value, value.upper()) if isinstance(value, str) else ()
        takes_no_text = kind in allowed and str not in allowed and not issubclass(kind, str)
        if found := next((name for name in names if name in members), None):
            converted[key] = members[found]
        elif key in only_enums or (names and takes_no_text):
            raise ValueError(f"{key} must be one of {', '.join(members)}, got {value!r}")
    return converted


def _is_enum(kind: object) -> TypeGuard[type[Enum]]:
    return isinstance(kind, EnumMeta)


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
