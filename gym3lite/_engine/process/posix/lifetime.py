"""A worker's own signals and its end."""

import atexit
import contextlib
import faulthandler
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from types import FrameType

from gym3lite._engine import protocol
from gym3lite._engine.process import descendants


class WorkerLifetime:
    """Handles a worker's signals, and makes sure that its process group does not outlive it.

    :param caller_pipe: closes when the caller dies. Nothing is ever written to it.
    :param stack_file: gets the Python stack on a crash, and when the caller asks for it
    :param was_asked_to_close: if so, a living caller ends what the worker leaves behind
    """

    def __init__(
        self,
        caller: int,
        caller_pipe: io.FileIO,
        stack_file: io.FileIO,
        was_asked_to_close: Callable[[], bool],
    ) -> None:
        self._pid, self._caller = os.getpid(), caller
        self._was_asked_to_close = was_asked_to_close
        self._terminated = False
        self._watchdog = _start_watchdog(caller_pipe)
        atexit.register(self._end_group)  # registered first, so it runs last
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.register(signal.SIGURG, stack_file)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # children get the default back
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # let a background group use the terminal
        signal.signal(signal.SIGTERM, self._on_terminate)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._restore_sigterm_in_forks()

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

    def caller_is_gone(self) -> bool:
        return os.getppid() != self._caller

    def is_in_fork(self) -> bool:
        """Whether this is a process that an env forked, which inherits the worker's handlers."""
        return os.getpid() != self._pid

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        if self.is_in_fork():  # one that native code made
            _die_by(number)
        if not self._terminated:
            self._terminated = True
            raise protocol.Terminated

    def _end_group(self) -> None:
        if self.is_in_fork():
            return
        terminated, self._terminated = self._terminated, True
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
        if self.caller_is_gone() or not self._was_asked_to_close():
            descendants.kill(descendants.find([self._pid])[self._pid])
            if terminated and not self.caller_is_gone():
                _die_by(signal.SIGTERM)
            os.killpg(0, signal.SIGKILL)


def _start_watchdog(caller_pipe: io.FileIO) -> subprocess.Popen[bytes] | None:
    """Start a shell that ends our process group soon after the caller is gone.

    A thread could not do this while native code holds the GIL.
    """
    script = (
        f"trap '' INT TERM HUP; read _; sleep {protocol.TERMINATE_AFTER}; kill -s TERM 0; "
        f"sleep {protocol.KILL_AFTER - protocol.TERMINATE_AFTER}; kill -s KILL 0"
    )
    try:
        return subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=caller_pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
        )
    except FileNotFoundError:  # an image with no shell
        return None


def _die_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
