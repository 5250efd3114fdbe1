"""Catch errors, but never an interrupt.

Ctrl-C's exception passes any `except Exception`. That of the user's own time-out does not, so we
could swallow it or blame it on something else. What a library might catch needs HeldInterrupts.
"""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType

from gym3lite._util import signals


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal handler raised this."""
    handlers = [getattr(signals.handler_of(one), "__code__", None) for one in signals.handled()]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        inner.f_code in handlers or _was_given(inner, outer) for outer, inner in pairwise(frames)
    )


def _was_given(callee: FrameType, caller: FrameType) -> bool:
    """A handler of any kind gets the frame that it has interrupted."""
    names, more, _, values = inspect.getargvalues(callee)
    rest = values.get(more or "")
    given = [*map(values.get, names), *(rest if type(rest) is tuple else ())]
    return any(one is caller for one in given)


def pass_on_interrupt(error: BaseException) -> None:
    if is_interrupt(error):
        raise error


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but for interrupts."""
    try:
        yield
    except kinds as error:
        if is_interrupt(error):
            raise
