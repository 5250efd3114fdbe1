import gc
import signal
import weakref

import pytest
from helpers import posix

from gym3lite._interrupts import pass_on_interrupt


class AlarmError(Exception):
    pass


def ring(number, frame):
    raise AlarmError


def be_interrupted():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except Exception as error:
        pass_on_interrupt(error)


@posix
def test_an_interrupt_that_is_passed_on_is_freed_at_once(request):
    """Its traceback may hold views of a batch's shared memory."""
    previous = signal.signal(signal.SIGUSR1, ring)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous))
    gc.disable()
    request.addfinalizer(gc.enable)
    try:
        be_interrupted()
    except AlarmError as error:
        interrupt = weakref.ref(error)
    else:
        pytest.fail("it was swallowed")
    assert interrupt() is None
