"""Decide whether a wait is worth polling for."""

import os
from collections.abc import Callable
from time import monotonic

_POLL_SECONDS = 0.001
_LONGEST_REST = 64


class Poller:
    """Polls briefly, giving way to any other task, and rests from it while that does not pay."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._rest = 0  # waits left in which to block at once
        self._misses = 0

    def poll(self, latest: Callable[[], int], wanted: int) -> bool:
        """Return whether `latest()` reached `wanted` in time."""
        if self._rest or not self._enabled:
            self._rest = max(0, self._rest - 1)
            return False
        give_way = os.sched_yield
        deadline = monotonic() + _POLL_SECONDS
        while True:
            give_way()
            if latest() >= wanted:
                self._misses = 0
                return True
            if monotonic() > deadline:
                self._rest = min(2**self._misses // 4, _LONGEST_REST)
                self._misses = min(self._misses + 1, 10)
                return False
