"""The last resort against orphans, for when neither the caller nor the supervisor is left."""

import contextlib
import fcntl
import io
import os
import signal

from gym3lite._process.system.posix.files import PipeWatcher, inherited_file, open_pipe


def open_lifeline() -> tuple[io.FileIO, io.FileIO]:
    """The supervisor's end, and the caller's."""
    return open_pipe()


class Lifeline:
    """A pipe that is never written to. On Linux, the kernel kills the process groups that are tied
    to it when its last writer is gone. It needs no help from them, so they may be stuck.

    The caller has a writer, and gives the supervisor the reader.
    """

    def __init__(self, descriptor: int) -> None:
        self._reader = inherited_file(descriptor, "r", owned=True)
        self._writer: io.FileIO | None = None
        # One signal goes with each time that the pipe was opened. None is closed before the end,
        # because before Linux 5.5 that would send them all.
        self._ties: dict[int, io.FileIO] = {}

    def tie_own_group(self) -> None:
        _kill_on_hang_up(self._reader, os.getpid())

    def is_cut(self) -> bool:
        return PipeWatcher([self._reader]).hung_up()

    def hold(self) -> None:
        """Untie our own group, and keep all others alive for as long as we live."""
        _kill_on_hang_up(self._reader, 0)
        self._writer = self._reopen(os.O_WRONLY, "w")

    def open_tie(self, key: int) -> int | None:
        """A descriptor that a new child must keep open, if the platform has this."""
        if key not in self._ties and self._writer and (tie := self._reopen(os.O_RDONLY, "r")):
            self._ties[key] = tie
        return self._ties[key].fileno() if key in self._ties else None

    def tie(self, key: int, group: int) -> None:
        if key in self._ties:
            _kill_on_hang_up(self._ties[key], group)

    def keep_only(self, key: int) -> None:
        """In a fork of the supervisor."""
        if key in self._ties:
            os.dup(self._ties[key].fileno())
        for file in self._reader, self._writer, *self._ties.values():
            if file:
                file.close()

    def _reopen(self, flags: int, mode: str) -> io.FileIO | None:
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{self._reader.fileno()}"
            return io.FileIO(os.open(path, flags | os.O_NONBLOCK), mode)
        return None


def _kill_on_hang_up(reader: io.FileIO, group: int) -> None:
    """Given 0, nothing is killed."""
    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reader, fcntl.F_SETOWN, -group)
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_NONBLOCK | (os.O_ASYNC if group else 0))
