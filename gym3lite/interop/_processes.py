"""The `processes` of a drop-in, for programs that watch or end their workers."""

import math
import time
from contextlib import suppress


class WorkerHandle:
    """The part of `multiprocessing.Process` that applies to a running worker."""

    def __init__(self, pid: int) -> None:
        import psutil  # workers import this module too, and start sooner without it

        self.pid, self._gone = pid, psutil.NoSuchProcess
        self._process = psutil.Process(pid)

    def is_alive(self) -> bool:
        with suppress(self._gone):
            return self._process.is_running() and self._process.status() != "zombie"
        return False

    def terminate(self) -> None:
        with suppress(self._gone):
            self._process.terminate()

    def kill(self) -> None:
        with suppress(self._gone):
            self._process.kill()

    def join(self, timeout: float | None = None) -> None:
        """It does not collect the exit code, which the batch needs for its error."""
        deadline = math.inf if timeout is None else time.perf_counter() + timeout
        while self.is_alive() and time.perf_counter() < deadline:
            time.sleep(0.005)
