"""Pipes that never block, and the wait for them.

Windows cannot wait for a pipe to have data, so each comes with an event that its writer sets. One
wait takes at most 64 handles, so pipes that are watched together share their event.
"""

import _winapi
from collections.abc import Iterable
from time import perf_counter

from gym3lite._process.system.windows import kernel32
from gym3lite._process.system.windows.handles import (
    Handles,
    duplicate,
    inherited_handles,
    wait_for_any,
)

_CAPACITY = 1 << 16


class Pipe(Handles):
    """One end, with the few methods of `io.FileIO` that the engine uses.

    :ivar group: the same object in the readers that share an event
    """

    def __init__(self, pipe: int, event: int, group: object = None) -> None:
        super().__init__(pipe, event)
        self.group = group or object()

    @property
    def event(self) -> int:
        return self.handles[1]

    def write(self, content: bytes) -> None:
        """What does not fit is dropped."""
        _winapi.WriteFile(self.handle, content)
        kernel32.SetEvent(self.event)

    def bytes_waiting(self) -> int | None:
        """None if there are none, and the writer is gone."""
        try:
            return _winapi.PeekNamedPipe(self.handle)[0]  # type: ignore[return-value]
        except BrokenPipeError:
            return None

    def read(self, most: int = _CAPACITY) -> bytes:
        waiting = self.bytes_waiting()
        return _winapi.ReadFile(self.handle, min(waiting, most))[0] if waiting else b""

    def readinto(self, buffer: memoryview) -> int:
        content = self.read(buffer.nbytes)
        buffer.cast("B")[: len(content)] = content
        return len(content)

    def close(self) -> None:
        """This wakes the reader. If its writer is killed, it learns that after its sleep."""
        handles, self._handles = self._handles, ()
        if handles:
            pipe, event = handles
            _winapi.CloseHandle(pipe)
            kernel32.SetEvent(event)
            _winapi.CloseHandle(event)


def open_pipe(watched_with: Pipe | None = None) -> tuple[Pipe, Pipe]:
    """The end to read from, and the end to write to."""
    reader, writer = _winapi.CreatePipe(None, _CAPACITY)
    _winapi.SetNamedPipeHandleState(writer, kernel32.PIPE_NOWAIT, None, None)
    event = duplicate(watched_with.event) if watched_with else new_event()
    return Pipe(reader, event, watched_with and watched_with.group), Pipe(writer, duplicate(event))


def new_event(name: str | None = None) -> int:
    """It stays set until it has ended one wait."""
    is_manual = is_set = False
    return kernel32.CreateEvent(None, is_manual, is_set, name)  # type: ignore[no-any-return]


def inherited_pipe(descriptor: int, mode: str) -> Pipe:
    return Pipe(*inherited_handles(descriptor))


class PipeWatcher:
    """Sleeps until one of some pipes can be read."""

    def __init__(self, pipes: Iterable[Pipe]) -> None:
        self._pipes = list(pipes)

    def wait(self, seconds: float) -> list[Pipe]:
        """The pipes that have data or have lost their writer, as soon as one is written to."""
        deadline = perf_counter() + seconds
        while True:
            events = {pipe.group: pipe.event for pipe in self._open_pipes()}
            was_set = wait_for_any([*events.values()], max(0, deadline - perf_counter()))
            readable = [pipe for pipe in self._open_pipes() if pipe.bytes_waiting() != 0]
            if readable or not was_set:  # else it was set for data that has been read
                return readable

    def hung_up(self, seconds: float = 0) -> bool:
        """Wait in the same way, and return whether a pipe has lost its writer."""
        pipes = self.wait(seconds) if seconds else self._open_pipes()
        return any(pipe.bytes_waiting() is None for pipe in pipes)

    def _open_pipes(self) -> list[Pipe]:
        return [pipe for pipe in self._pipes if not pipe.closed]
