"""Log records and warnings. An interrupt inside `logging` could leave one of its locks taken."""

import inspect
import logging
import warnings

from gym3lite._interrupts import HeldInterrupts

_logger = logging.getLogger("gym3lite")


def info(text: str, *args: object) -> None:
    with HeldInterrupts():
        _logger.info(text, *args, stacklevel=2)


def warning(text: str, *args: object, error: Exception | None = None) -> None:
    with HeldInterrupts():
        _logger.warning(text, *args, exc_info=error, stacklevel=2)


def warn(text: str) -> None:
    """Issue a warning that points at the user's line, however deep our own calls are."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("gym3lite."):
        frame = frame.f_back
        level += 1
    warnings.warn(text, stacklevel=level)
