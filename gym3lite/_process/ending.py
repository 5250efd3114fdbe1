"""End a worker: give each of its envs time to close, and leave nothing that it started.

The caller does this. If the caller is gone, the supervisor does.
"""

import math
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TYPE_CHECKING

from gym3lite._engine import protocol
from gym3lite._process import control, system
from gym3lite._process.control import CUT_OFF, ENVS_CLOSED, EXITING, SERVING, STAGE

if TYPE_CHECKING:
    from psutil import Process

EXIT_SECONDS = 0.3  # for a process to react, before we stop waiting
_KILL_DELAY = 1.0  # for a worker to reach its next stage after a SIGTERM


class WorkerProcess:
    """A worker, as the caller or the supervisor sees it.

    :param has_vanished: whether it is gone, for when no supervisor is left to record that
    """

    def __init__(
        self, pid: int, cells: memoryview, has_vanished: Callable[[], bool] = lambda: False
    ) -> None:
        self.pid = pid
        self.cells = cells
        self._has_vanished = has_vanished
        self.descendants: list[Process] = []  # as of the last search
        self.was_killed = False

    def exit_code(self) -> int | None:
        """None while it runs, and minus the signal's number if one killed it."""
        recorded = self.cells[control.EXIT_CODE]
        return recorded - control.EXITED if recorded else None

    def is_running(self) -> bool:
        """Check this before sending a signal: the id of an ended process may be reused."""
        return bool(self.pid) and self.exit_code() is None and not self._has_vanished()

    def wait(self, seconds: float) -> None:
        system.wait_while(self.is_running, seconds)

    def terminate(self, stage: int) -> None:
        """End this stage, even if the caller handles SIGTERM."""
        if self.is_running():
            self.cells[CUT_OFF] = stage
            system.terminate(self.pid)

    def kill(self) -> None:
        """End it, its group, and the descendants that have been noted."""
        if self.is_running():
            self.was_killed = True
            system.kill_group(self.pid)
            system.kill(self.pid)  # an env may have moved it to another group
        system.kill_descendants(self.descendants)


def note_descendants(workers: Iterable[WorkerProcess]) -> None:
    """Call before these workers end: afterwards, nothing ties their descendants to them."""
    running = {worker.pid: worker for worker in workers if worker.is_running()}
    for pid, found in system.find_descendants(running).items():
        running[pid].descendants += found


class Ending:
    """Watches a worker that has been asked to close, stage by stage.

    A stage that takes too long is ended by SIGTERM, and the worker goes on to the next. If it does
    not, it is killed.

    :param call_timeout: for the call that it is in, if that gets more than STUCK_AFTER
    :param is_lost: it has failed, and the error or the restart must not wait long for its threads
    :ivar cut_off: each stage that timed out, with the seconds that it had
    """

    def __init__(
        self,
        worker: WorkerProcess,
        close_timeout: float,
        call_timeout: float = 0,
        *,
        is_lost: bool = False,
    ) -> None:
        # An interpreter with torch takes long to exit, however quickly its envs close.
        self._exit_timeout = max(0 if is_lost else close_timeout, protocol.STUCK_AFTER)
        self.worker = worker
        self._close_timeout = close_timeout
        self._call_timeout = call_timeout
        self.is_lost = is_lost
        self.cut_off: dict[int, float] = {}
        self._last_deadline = math.inf
        self._enter(worker.cells[STAGE])

    def _enter(self, stage: int) -> None:
        self._stage = stage
        self._terminated = False
        if stage == SERVING:
            self._allowed = max(self._call_timeout, protocol.STUCK_AFTER)
        elif stage in (ENVS_CLOSED, EXITING):
            self._allowed = self._exit_timeout
        else:
            self._allowed = self._close_timeout
        self._stopwatch = system.Stopwatch()

    def hurry(self) -> None:
        self._call_timeout = 0
        if self._stage == SERVING:
            self._allowed = min(self._allowed, EXIT_SECONDS)
        self._last_deadline = perf_counter() + EXIT_SECONDS + _KILL_DELAY

    def advance(self) -> bool:
        """Return whether the worker is still closing. Kill it if its time is up."""
        worker = self.worker
        if not worker.is_running():
            return False
        if worker.cells[STAGE] != self._stage:
            self._enter(worker.cells[STAGE])
        is_late = self._stopwatch.exceeds(_KILL_DELAY if self._terminated else self._allowed)
        if perf_counter() > self._last_deadline or (is_late and self._terminated):
            note_descendants([worker])
            worker.kill()
            return False
        if is_late:
            self.interrupt()
        return True

    def interrupt(self) -> None:
        """End the present stage now."""
        worker = self.worker
        if self._stage != SERVING or self._call_timeout:
            self.cut_off[self._stage] = self._allowed
        note_descendants([worker])
        worker.terminate(self._stage)
        self._terminated = True
        self._stopwatch = system.Stopwatch()
