"""Import optional dependencies when they are first needed."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{module} is needed here ({error}): install gym3lite[{extra}]", name=error.name
        ) from error
