"""Handles, and how they pass for descriptors.

The rest of the engine knows what it gives to another process by one number, its descriptor. Here
one thing may take several handles, so that number holds them all. Windows uses 32 bits of each.
"""

import _winapi
import contextlib
import os
from collections.abc import Iterable

from typing_extensions import Self

_BITS = 32


def as_descriptor(handles: Iterable[int]) -> int:
    return sum(handle << _BITS * index for index, handle in enumerate(handles))


def handles_in(descriptor: int) -> list[int]:
    return [(descriptor >> shift) % 2**_BITS for shift in range(0, descriptor.bit_length(), _BITS)]


def inherited_handles(descriptor: int) -> list[int]:
    """Those that were passed to this process. An env's children must not get them."""
    for handle in (handles := handles_in(descriptor)):
        os.set_handle_inheritable(handle, False)
    return handles


def close_descriptor(descriptor: int) -> None:
    for handle in handles_in(descriptor):
        _winapi.CloseHandle(handle)


def duplicate(handle: int, process: int | None = None) -> int:
    """A handle of our own to the same thing, given one that is ours or that of `process`."""
    own = _winapi.GetCurrentProcess()
    inherit, options = False, _winapi.DUPLICATE_SAME_ACCESS
    return _winapi.DuplicateHandle(process or own, handle, own, 0, inherit, options)


class Handles:
    """Holds handles as a file object holds its descriptor. Only `close` closes them.

    A closed handle's number is soon reused, so using one raises ValueError.
    """

    def __init__(self, *handles: int) -> None:
        self._handles = handles

    @property
    def handles(self) -> tuple[int, ...]:
        if not self._handles:
            raise ValueError("I/O operation on closed file")
        return self._handles

    @property
    def handle(self) -> int:
        return self.handles[0]

    @property
    def closed(self) -> bool:
        return not self._handles

    def fileno(self) -> int:
        return as_descriptor(self.handles)

    def close(self) -> None:
        handles, self._handles = self._handles, ()
        for handle in handles:
            _winapi.CloseHandle(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def open_process(pid: int, access: int) -> Handles:
    """:raises OSError: if there is no such process"""
    inherit = False
    return Handles(_winapi.OpenProcess(access, inherit, pid))


def is_signalled(handle: int) -> bool:
    """For a process: whether it has ended."""
    return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0


def wait_for_any(handles: list[int], seconds: float) -> bool:
    """Return whether one of at most 63 was signalled in time. Ctrl-C ends the wait too."""
    with contextlib.suppress(InterruptedError):  # its handler did not raise
        for_all, milliseconds = False, round(seconds * 1000)
        found = _winapi.WaitForMultipleObjects(handles, for_all, milliseconds)
        return found != _winapi.WAIT_TIMEOUT
    return False
