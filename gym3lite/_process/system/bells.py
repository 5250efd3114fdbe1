"""Wake a process that sleeps. What it wakes for is in shared memory, so a bell carries nothing.

A ring that comes before the wait is not lost, and a wait may end for no reason.
"""

import ctypes
import sys
import time
from typing import Protocol

from gym3lite._process import system

# macOS and Windows have no semaphores that live in a process's own shared memory.
HAS_SEMAPHORES = sys.platform == "linux"
SEMAPHORE_BYTES = 128  # a `sem_t` takes at most this much
_LONGEST_SLEEP = 1  # in seconds, so that a worker notices if its supervisor is gone

_SemaphoreMemory = ctypes.c_char * SEMAPHORE_BYTES


class Bell(Protocol):
    """One side's end of a bell."""

    def ring(self) -> None: ...

    def wait(self) -> bool:
        """Return False if nobody is left to ring it."""

    def release(self) -> None: ...


class SemaphoreBell:
    """A POSIX semaphore in shared memory, which has no name and takes no descriptor."""

    def __init__(self, memory: memoryview) -> None:
        self._semaphore = _SemaphoreMemory.from_buffer(memory)  # which keeps the memory mapped
        self._deadline = (ctypes.c_long * 2)()  # a `timespec`

    def clear(self) -> None:
        """Call this before its first use, and after a process has died waiting for it."""
        is_shared = 1
        _libc.sem_init(self._semaphore, is_shared, 0)

    def ring(self) -> None:
        _quick_libc.sem_post(self._semaphore)

    def wait(self) -> bool:
        if _libc.sem_timedwait(self._semaphore, self._deadline):  # one deadline serves many waits
            self._deadline[0] = int(time.time()) + _LONGEST_SLEEP
        return True

    def release(self) -> None:
        self._semaphore = _SemaphoreMemory()


class PipeBell:
    """One end of a pipe. Several can be waited for at once, and a writer's death shows."""

    def __init__(self, pipe: system.Pipe) -> None:
        self.pipe = pipe
        self._watcher = system.PipeWatcher([pipe])

    def ring(self) -> None:
        self.pipe.write(b"!")

    def wait(self, seconds: float | None = None) -> bool:
        has_hung_up = self._watcher.hung_up(seconds or _LONGEST_SLEEP)
        self.drain()
        return not has_hung_up

    def drain(self) -> None:
        self.pipe.read(4096)

    def has_hung_up(self) -> bool:
        return self._watcher.hung_up()

    def release(self) -> None:
        pass


if HAS_SEMAPHORES:
    _libc = ctypes.CDLL(None)
    _quick_libc = ctypes.PyDLL(None)  # its calls keep the GIL
