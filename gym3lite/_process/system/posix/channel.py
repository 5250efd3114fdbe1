"""The socket between the caller and a supervisor."""

import array
import contextlib
import json
import os
import select
import socket
from collections.abc import Sequence
from typing import Any

_MOST_DESCRIPTORS = 8


class Channel:
    """Carries lines of JSON, and with them open files."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(None)
        self._socket.set_inheritable(False)
        self._unread = b""

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        one, other = socket.socketpair()
        return cls(one.detach()), cls(other.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """If the other end is gone, `receive` says so."""
        files = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        line = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(ConnectionError):
            flags = getattr(socket, "MSG_NOSIGNAL", 0)
            self._socket.sendmsg([line], files if descriptors else [], flags)

    def receive(self, seconds: float) -> tuple[Any, list[int]] | None:
        """The next message and its descriptors, or None if none came in time.

        :raises EOFError: if the other end is gone
        """
        poll, descriptors = select.poll(), []
        poll.register(self._socket, select.POLLIN)
        while b"\n" not in self._unread:
            if not self._unread and not poll.poll(seconds * 1000):
                return None
            try:
                content, more, _, _ = socket.recv_fds(self._socket, 4096, _MOST_DESCRIPTORS)
            except ConnectionError:
                raise EOFError from None
            if not content:
                raise EOFError
            self._unread += content
            descriptors += more
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line), descriptors

    def close(self) -> None:
        self._socket.close()
