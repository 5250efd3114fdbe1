"""A worker's own signals and its end."""

import ctypes
import faulthandler
import io
import os
import signal
import sys
import threading
from types import FrameType

from gym3lite._process.system.common import Worker, flush_streams, last_acts
from gym3lite._process.system.posix.descendants import find_descendants, kill_descendants

_PR_SET_PDEATHSIG = 1


class WorkerLifetime:
    """Handles a worker's signals, and makes sure that what it starts does not outlive it.

    :param supervisor: its parent. When that dies, the worker is terminated.
    :param stack_file: gets the Python stack on a crash, and when the caller asks for it
    """

    def __init__(self, worker: Worker, supervisor: int, stack_file: io.FileIO) -> None:
        self._worker, self._pid, self._supervisor = worker, os.getpid(), supervisor
        self.was_terminated = False
        last_acts.append(self._end_descendants)
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.register(signal.SIGURG, stack_file)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # children get the default back
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # let a background group use the terminal
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # reading it fails, and does not stop us
        signal.signal(signal.SIGTERM, self._on_terminate)
        self._restore_sigterm_in_forks()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))

    def _restore_sigterm_in_forks(self) -> None:
        """With our handler, a fork could miss an early SIGTERM, and hang a Pool that ends it."""
        masks: dict[int, set[int | signal.Signals]] = {}

        def block() -> None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            masks[threading.get_ident()] = mask

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(threading.get_ident(), ()))

        def restore() -> None:
            if signal.getsignal(signal.SIGTERM) == self._on_terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            unblock()

        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)

    def is_orphaned(self) -> bool:
        return os.getppid() != self._supervisor

    def is_in_fork(self) -> bool:
        """Whether this is a process that an env forked, which inherits the worker's handlers."""
        return os.getpid() != self._pid

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        if self.is_in_fork():  # one that native code made
            _die_by(number)
        self.was_terminated = True
        self._worker.on_terminate()

    def _end_descendants(self) -> None:
        if self.is_in_fork():
            return
        self._worker.on_exit()
        flush_streams()
        if self.is_orphaned() or not self._worker.was_closed_by_caller():
            kill_descendants(find_descendants([self._pid])[self._pid])
            if self.is_orphaned():  # else the supervisor ends the group
                os.killpg(0, signal.SIGKILL)
            if self.was_terminated:
                _die_by(signal.SIGTERM)


def _die_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
