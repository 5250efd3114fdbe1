"""Put off Ctrl-C over a stretch of code that must not stop halfway."""

import importlib
import threading
import time
from collections.abc import Callable
from types import FrameType

try:  # the same functions without their conversions to enums, which cost more than a cheap step
    _signal = importlib.import_module("_signal")
except ImportError:
    _signal = importlib.import_module("signal")

_INSIST_SECONDS = 1.0


class HeldInterrupts:
    """Delivers SIGINT on exit. A second one, a second later, gets through: the code may be hung."""

    _active: "HeldInterrupts | None" = None

    @classmethod
    def is_pending(cls) -> bool:
        """Whether a Ctrl-C is being held for this thread."""
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and cls._active is not None and cls._active.held_since is not None

    def __enter__(self) -> None:
        self._handler: Callable[[int, FrameType | None], object] | None = None
        self.held_since: float | None = None
        if HeldInterrupts._active or threading.current_thread() is not threading.main_thread():
            return
        handler = _signal.getsignal(_signal.SIGINT)
        if callable(handler):
            self._handler = handler
            _signal.signal(_signal.SIGINT, self._hold)
            HeldInterrupts._active = self

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self.held_since is None:
            self.held_since = time.monotonic()
        elif self._handler and time.monotonic() - self.held_since > _INSIST_SECONDS:
            self.held_since = None
            self._handler(number, frame)

    def __exit__(self, *exc_info: object) -> None:
        if self._handler is not None:
            HeldInterrupts._active = None
            _signal.signal(_signal.SIGINT, self._handler)
            if self.held_since is not None:
                self._handler(_signal.SIGINT, None)
