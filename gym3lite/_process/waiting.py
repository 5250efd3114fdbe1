"""Wait for a limited time."""

import time
from collections.abc import Callable

_USUAL_GAP_SECONDS = 0.1


def wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while condition() and time.perf_counter() < deadline:
        time.sleep(0.001)


class Stopwatch:
    """For a time limit that a pause of the whole job, as by a scheduler, must not use up.

    Nothing tells us of a pause but a long gap between two looks. So a gap counts for at most a
    tenth of the limit, and one who looks only now and then still gets to the end.
    """

    def __init__(self) -> None:
        self._seconds, self._last_look = 0.0, time.perf_counter()

    def exceeds(self, limit: float) -> bool:
        last_look, self._last_look = self._last_look, time.perf_counter()
        self._seconds += min(self._last_look - last_look, max(_USUAL_GAP_SECONDS, limit / 10))
        return self._seconds > limit
