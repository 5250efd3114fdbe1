"""Import by name: a function for a configuration file, or an optional dependency."""

import importlib
from operator import attrgetter
from types import ModuleType
from typing import Any

__all__ = ["call_func"]


def call_func(fn_path: str, **kwargs: object) -> Any:
    """Import the function named "package.module:function" and call it with `kwargs`."""
    if not isinstance(fn_path, str):
        raise TypeError(f"fn_path must be a string, got {fn_path!r}")
    module, _, name = fn_path.partition(":")
    if not module or not name:
        raise ValueError(f"fn_path must look like 'module:function', got {fn_path!r}")
    return attrgetter(name)(importlib.import_module(module))(**kwargs)


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} is needed here ({error}): install gym3lite[{extra}]", name=error.name
        ) from error
