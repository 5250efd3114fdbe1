"""Decide whether a wait is worth polling for.

A poll that succeeds saves a wake-up. But polling gives way to any other task, and one that never
gives way in turn keeps the core for a whole time slice, when a sleeper would have been woken at
once. So the poller keeps an account of both, and blocks for a while whenever it is in the red.
"""

import os
from collections.abc import Callable
from time import monotonic

POLL_SECONDS = 0.001
WAKE_UP_SECONDS = 20e-6
_TIME_SLICE = 0.004
_LARGEST_BALANCE = 5 * _TIME_SLICE
_REST_PER_SECOND_LOST = 100
_LONGEST_PAUSE = 64


class Poller:
    def __init__(self, enabled: bool) -> None:
        self.balance = 2 * _TIME_SLICE
        self.resting = not enabled
        self._rest_until = 0.0 if enabled else float("inf")
        self._waits_to_skip = self._timeouts = 0

    def poll(self, ready: Callable[[], bool]) -> bool:
        """Return whether `ready()` became true in time."""
        if ready():
            return True
        started = now = monotonic()
        self.resting = now < self._rest_until or self._waits_to_skip > 0
        if self.resting:
            self._waits_to_skip -= self._waits_to_skip > 0
            return False
        while now < started + POLL_SECONDS:
            os.sched_yield()
            before, now = now, monotonic()
            if ready():
                if now - before > POLL_SECONDS:
                    self.stalled(now - before)
                else:
                    self.balance += WAKE_UP_SECONDS
                    self._timeouts = 0
                return True
        # The waits are simply long, so polling through them only burns a core.
        self._waits_to_skip = min(2**self._timeouts // 4, _LONGEST_PAUSE)
        self._timeouts = min(self._timeouts + 1, 10)
        return False

    def stalled(self, seconds: float) -> None:
        lost = min(seconds, _TIME_SLICE)
        self.balance = min(self.balance, _LARGEST_BALANCE) - lost
        if self.balance < 0:
            self.balance, self.resting = 0.0, True
            self._rest_until = monotonic() + _REST_PER_SECOND_LOST * lost
