"""Interrupt calls at each of their lines in turn."""

import collections
import concurrent.futures
import linecache
import logging
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import gym3lite

# Ours, and those of the standard library that take a lock in one line and free it in another.
TRACED = (
    *(str(Path(package.__file__).parent) for package in (gym3lite, concurrent.futures, logging)),
    threading.__file__,
)


class AlarmError(Exception):
    pass


def raise_alarm_error(*_):
    raise AlarmError


class LineInterrupter:
    """Sends a signal at the first line where it has not done so yet.

    Random signals rarely hit the narrowest windows. A line counts anew in each call of a series,
    and for each of its first few turns in a loop.
    """

    def __init__(self, number=signal.SIGINT, turns=4):
        self.places, self._number, self._turns = set(), number, turns

    def interrupts(self, calls, series=None):
        """Make the calls, and return whether there was a new place to interrupt them."""
        self._has_sent = False
        try:
            for index, call in enumerate(calls):
                sys.settrace(partial(self._trace, (series, index), collections.Counter()))
                call()
        except (KeyboardInterrupt, AlarmError):
            return True
        finally:
            sys.settrace(None)
        assert not self._has_sent, "the interrupt was swallowed"
        return False

    def _trace(self, index, turns, frame, event, arg):
        code = frame.f_code
        if self._has_sent or not code.co_filename.startswith(TRACED):
            return None
        source = linecache.getline(code.co_filename, frame.f_lineno or 0).strip()
        # Python checks for no signal between a `with` block's last line and its exit.
        if event == "line" and not source.startswith("with "):
            turns[code, frame.f_lineno] += 1
            place = code.co_name, code, frame.f_lineno, index, turns[code, frame.f_lineno]
            if place[-1] <= self._turns and place not in self.places:
                self.places.add(place)
                self._has_sent = True
                signal.raise_signal(self._number)
        return partial(self._trace, index, turns)

    def functions(self):
        return {name for name, *_ in self.places}
