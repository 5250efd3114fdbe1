"""Wait briefly for something that gives no sign."""

import time
from collections.abc import Callable


def wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.001)
