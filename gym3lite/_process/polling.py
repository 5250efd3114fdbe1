"""Decide whether a wait is worth polling for.

A poll that succeeds saves a wake-up. But polling yields the core to any other task, and a busy one
keeps it for a whole time slice, when a sleeper would have been woken at once. So the poller adds up
the time saved and the time lost, and stops polling for a while whenever the losses are larger.
"""

import math
from collections.abc import Callable
from time import perf_counter

from gym3lite._process.system import yield_core

POLL_SECONDS = 0.001
_WAKE_UP_SECONDS = 20e-6
_TIME_SLICE = 0.004
_MOST_SAVINGS = 5 * _TIME_SLICE
_REST_PER_SECOND_LOST = 100
_MOST_SKIPPED_WAITS = 64


class Poller:
    """Polls for one process, while that pays.

    :ivar rests_until: the `perf_counter` time before which it does not
    """

    def __init__(self, *, enabled: bool) -> None:
        self._seconds_saved = 2 * _TIME_SLICE
        self.rests_until = -math.inf if enabled else math.inf
        self._waits_to_skip = 0
        self._long_waits = 0

    def count_step(self, seconds_lost: float) -> None:
        """Count a polled wait for all workers, less the time that their own work explains."""
        if seconds_lost > POLL_SECONDS:
            self._count_loss(seconds_lost)
        else:
            self._seconds_saved += _WAKE_UP_SECONDS

    def poll(self, ready: Callable[[], bool]) -> bool:
        """Return whether `ready()` became true in time. If not, the caller should sleep."""
        if ready():
            return True
        started = now = perf_counter()
        if self._waits_to_skip:
            self._waits_to_skip -= 1
            return False
        if now < self.rests_until:
            return False
        while now < started + POLL_SECONDS:
            yield_core()
            before = now
            now = perf_counter()
            if ready():
                if now - before > POLL_SECONDS:
                    self._count_loss(now - before)
                else:
                    self._seconds_saved += _WAKE_UP_SECONDS
                    self._long_waits = 0
                return True
        # The waits are simply long, so polling through them only burns a core.
        self._waits_to_skip = min(2**self._long_waits // 4, _MOST_SKIPPED_WAITS)
        self._long_waits = min(self._long_waits + 1, 10)
        return False

    def _count_loss(self, seconds: float) -> None:
        """Another task kept the core for this long, though what we polled for was ready."""
        lost = min(seconds, _TIME_SLICE)
        self._seconds_saved = min(self._seconds_saved, _MOST_SAVINGS) - lost
        if self._seconds_saved < 0:
            self._seconds_saved = 0.0
            self.rests_until = perf_counter() + _REST_PER_SECOND_LOST * lost
