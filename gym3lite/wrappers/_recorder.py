"""What the two recorders share."""

from typing import Any

from gym3lite._interrupts import HeldInterrupts
from gym3lite.wrappers.step_watcher import StepWatcher


class Recorder(StepWatcher):
    """A watcher that sees each step at once, and has something to finish when it closes."""

    def _finish(self) -> None:
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        super().act(ac)
        self._catch_up()  # the last step counts even if the program never calls again

    def close(self) -> None:
        with HeldInterrupts():
            try:
                self._finish()
            finally:
                super().close()
