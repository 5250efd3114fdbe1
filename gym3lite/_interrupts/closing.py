"""Close everything, and only then raise what went wrong."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from gym3lite._interrupts import log, pass_on_interrupt

CLOSE_TIMEOUT = 30.0  # the default, in seconds


def is_exception_on_its_way() -> bool:
    """Whether we are in a `finally`, an `except` or an `__exit__`, or exiting by an exception."""
    has_crashed = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
    return has_crashed or sys.exc_info()[1] is not None


def close_all(closers: Iterable[Callable[[], object]]) -> None:
    errors: list[Exception] = []

    def call(close: Callable[[], object]) -> None:
        try:
            close()
        except Exception as error:
            pass_on_interrupt(error)
            errors.append(error)

    with ExitStack() as closing:  # reaches each, even after an interrupt
        for close in reversed(list(closers)):
            closing.callback(call, close)
    raise_first(errors)


def raise_first(errors: Sequence[Exception]) -> None:
    """The others are logged. So is the first, if it would hide an exception."""
    if not errors or is_exception_on_its_way():
        log_all(errors)
    else:
        log_all(errors[1:])
        raise errors[0]


def log_all(errors: Iterable[Exception]) -> None:
    for error in errors:
        log.warning("%s", error, error=error if error.__traceback__ else None)
