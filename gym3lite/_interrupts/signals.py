"""Find and swap Python's signal handlers, quickly and without disturbing native ones."""

import ctypes
import importlib
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import TypeAlias

Handler: TypeAlias = Callable[[int, FrameType | None], object]

try:  # the same functions without their conversions to enums, which cost more than a cheap step
    _signal = importlib.import_module("_signal")
except ImportError:
    _signal = signal

SIGINT = int(signal.SIGINT)
SIGTERM = int(signal.SIGTERM)
# Each timer's signal, and the timer.
TIMERS: dict[int, int] = {}
if sys.platform != "win32":
    TIMERS[int(signal.SIGALRM)] = signal.ITIMER_REAL
    TIMERS[int(signal.SIGVTALRM)] = signal.ITIMER_VIRTUAL
handler_of: Callable[[int], Handler] = _signal.getsignal

# A profiler's handler does not raise, and must see where the program is.
_NUMBERS = sorted(map(int, signal.valid_signals() - {getattr(signal, "SIGPROF", 0)}))

_sigaction = None if sys.platform == "win32" else ctypes.PyDLL(None).sigaction
_action = ctypes.create_string_buffer(256)  # room for any system's `struct sigaction`
_pythons_action = b""  # what `signal.signal` installs, as `_current_action` gives it


def handled() -> list[int]:
    """The signals that have a handler written in Python."""
    return list(compress(_NUMBERS, map(callable, map(handler_of, _NUMBERS))))


def swap_handler(number: int, handler: Handler) -> None:
    """Like `signal.signal`, but keep what a native library or `siginterrupt` has set."""
    global _pythons_action
    if _sigaction is None or _current_action(number) == _pythons_action:
        _signal.signal(number, handler)
    else:
        native = _action.raw
        try:
            _signal.signal(number, handler)
            _pythons_action = _current_action(number)
        finally:
            _sigaction(number, native, None)


def _current_action(number: int) -> bytes:
    """The native handler's address and flags, at the offsets of Linux and macOS.

    The other bytes of a `struct sigaction` are arbitrary, so they are left out.
    """
    _sigaction(number, None, _action)  # type: ignore[misc]
    action = _action.raw
    return action[:16] + action[136:140]


def running_timers(numbers: list[int]) -> list[int]:
    """The signals among `numbers` whose timer is running."""
    return [
        number for number in numbers if number in TIMERS and _signal.getitimer(TIMERS[number])[0]
    ]


def send_to_main_thread(number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # which also ends a blocking call there
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)
