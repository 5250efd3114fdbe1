"""The pipes between the caller and a supervisor."""

import _winapi
import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

from gym3lite._process.system.windows.handles import (
    as_descriptor,
    duplicate,
    handles_in,
    inherited_handles,
    open_process,
)
from gym3lite._process.system.windows.pipes import Pipe, PipeWatcher, open_pipe


class Channel(Pipe):
    """Carries lines of JSON, and with them open files. It can be watched as the pipe that it reads.

    The receiver copies the files' handles, so the sender must keep them until it has an answer.
    """

    def __init__(self, descriptor: int) -> None:
        pipe, event, *outgoing = inherited_handles(descriptor)
        super().__init__(pipe, event)
        self._outgoing = Pipe(*outgoing)
        self._unread = b""

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        (one_in, other_out), (other_in, one_out) = open_pipe(), open_pipe()
        return (
            cls(as_descriptor(one_in.handles + one_out.handles)),
            cls(as_descriptor(other_in.handles + other_out.handles)),
        )

    def fileno(self) -> int:
        return as_descriptor(self.handles + self._outgoing.handles)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """If the other end is gone, `receive` says so."""
        with contextlib.suppress(BrokenPipeError):
            self._outgoing.write(json.dumps([message, os.getpid(), descriptors]).encode() + b"\n")

    def receive(self, seconds: float) -> tuple[Any, list[int]] | None:
        """The next message and its descriptors, or None if none came in time.

        :raises EOFError: if the other end is gone
        """
        while b"\n" not in self._unread:
            if self.bytes_waiting() == 0 and not PipeWatcher([self]).wait(seconds):
                return None
            if not (content := self.read()):
                raise EOFError
            self._unread += content
        line, _, self._unread = self._unread.partition(b"\n")
        message, sender, descriptors = json.loads(line)
        return message, self._copy(sender, descriptors) if descriptors else []

    def _copy(self, sender: int, descriptors: list[int]) -> list[int]:
        with contextlib.suppress(OSError), open_process(sender, _winapi.PROCESS_DUP_HANDLE) as it:
            if self.bytes_waiting() is not None:  # else a stranger may have got the sender's id
                return [
                    as_descriptor(duplicate(handle, it.handle) for handle in handles_in(one))
                    for one in descriptors
                ]
        raise EOFError

    def close(self) -> None:
        self._outgoing.close()
        super().close()
