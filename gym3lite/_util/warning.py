"""Warn at the user's own line, by whichever path the call came."""

import inspect
import warnings


def warn(text: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("gym3lite."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)
