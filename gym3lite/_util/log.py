"""The "gym3lite" logger. An interrupt inside `logging` could leave one of its locks taken."""

import logging

from gym3lite._util.interrupts import HeldInterrupts

_logger = logging.getLogger("gym3lite")


def info(text: str, *args: object) -> None:
    with HeldInterrupts():
        _logger.info(text, *args, stacklevel=2)


def warning(text: str, *args: object) -> None:
    with HeldInterrupts():
        _logger.warning(text, *args, stacklevel=2)
