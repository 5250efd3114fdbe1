"""Files, pipes and channels that processes share, on Windows."""

import contextlib
import ctypes
import errno
import json
import mmap
import msvcrt
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from ctypes import byref
from time import perf_counter
from typing import Any, NamedTuple

from gym3lite._process.system import kernel32
from gym3lite._process.system.kernel32 import (
    Handles,
    as_descriptor,
    duplicate,
    handles_in,
    inherited_handles,
    open_process,
    wait_for_any,
)

_MOST_BYTES_AT_ONCE = 1 << 25
_END_OF_FILE = 2**64 - 1  # as an offset
_STUCK_WRITER_MILLISECONDS = 500


# Processes that share a file also share its position, so nothing here relies on that.


class File(Handles):
    """The few methods of `io.FileIO` that the engine uses."""

    def truncate(self, size: int) -> None:
        """`os.ftruncate` would write zeros at the shared position."""
        end = ctypes.c_int64(size)
        kind = kernel32.FILE_END_OF_FILE_INFO
        kernel32.SetFileInformation(self.handle, kind, byref(end), ctypes.sizeof(end))

    def write(self, content: bytes) -> None:
        """Append in one piece. Windows ensures that by itself, but Wine needs the mutex."""
        name = f"gym3lite-file-{self.identity()}"
        is_held = False
        place = kernel32.Overlapped(offset=_END_OF_FILE)
        count = ctypes.c_uint32()
        with Handles(kernel32.CreateMutex(None, is_held, name)) as mutex:
            try:
                kernel32.WaitForSingleObject(mutex.handle, _STUCK_WRITER_MILLISECONDS)
                kernel32.WriteFile(self.handle, content, len(content), byref(count), byref(place))
            finally:
                kernel32.ReleaseMutex(mutex.handle)

    def identity(self) -> int:
        """A number for the file that is the same in every process."""
        with self.for_c_library() as descriptor:
            return os.fstat(descriptor).st_ino

    def open_for_c_library(self) -> int:
        """A new descriptor of the kind that `os`, `mmap` and `faulthandler` take."""
        return msvcrt.open_osfhandle(duplicate(self.handle), os.O_NOINHERIT)

    @contextlib.contextmanager
    def for_c_library(self) -> Iterator[int]:
        descriptor = self.open_for_c_library()
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def fill_standard_descriptors() -> None:
    """Nothing is needed: our files have handles, and so none can become stderr."""


def anonymous_file() -> File:
    """Windows keeps it in memory while it has room, and deletes it with its last user."""
    path = os.path.join(tempfile.gettempdir(), f"gym3lite-{uuid.uuid4().hex}")
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY | os.O_SHORT_LIVED
    descriptor = os.open(path, flags)
    try:
        return File(duplicate(msvcrt.get_osfhandle(descriptor)))
    finally:
        os.close(descriptor)


def inherited_file(descriptor: int, mode: str) -> File:
    return File(*inherited_handles(descriptor))


def close_descriptor(descriptor: int) -> None:
    for handle in handles_in(descriptor):
        kernel32.CloseHandle(handle)


def stack_file(spill: File) -> File:
    """Not the spill file: `faulthandler` writes at the file's position, and does so even for each
    exception that native code goes on to handle."""
    return anonymous_file()


def map_file(file: File) -> mmap.mmap:
    with file.for_c_library() as descriptor:
        return mmap.mmap(descriptor, 0)


def read_at(file: File, offset: int, length: int) -> bytes:
    """Up to `length` bytes."""
    parts = []
    count = ctypes.c_uint32()
    stop = offset + length
    while offset < stop:
        buffer = ctypes.create_string_buffer(min(stop - offset, _MOST_BYTES_AT_ONCE))
        place = kernel32.Overlapped(offset=offset)
        try:
            kernel32.ReadFile(file.handle, buffer, len(buffer), byref(count), byref(place))
        except OSError as error:
            if error.winerror == kernel32.ERROR_HANDLE_EOF:
                break
            raise
        parts.append(ctypes.string_at(buffer, count.value))
        offset += count.value
    return b"".join(parts)


def write_at(file: File, offset: int, content: bytes | memoryview) -> None:
    view = memoryview(content)
    written = 0
    count = ctypes.c_uint32()
    while written < len(view):
        part = view[written : written + _MOST_BYTES_AT_ONCE].tobytes()
        place = kernel32.Overlapped(offset=offset + written)
        kernel32.WriteFile(file.handle, part, len(part), byref(count), byref(place))
        written += count.value


def write_mapped(file: File, offset: int, content: bytes) -> None:
    """`WriteFile` may first zero what is before the offset, if only a mapping has written that."""
    with file.for_c_library() as descriptor, mmap.mmap(descriptor, offset + len(content)) as memory:
        memory[offset:] = content


def size_of(file: File) -> int:
    size = ctypes.c_int64()
    kernel32.GetFileSize(file.handle, byref(size))
    return size.value


def only_append(file: File) -> None:
    """Nothing is needed: `File.write` always appends."""


def free_start(file: File, length: int) -> None:
    """As on macOS, the space is given back only when the file is closed."""


def is_callers_terminal(stream: Any) -> bool:
    """A console has no background, so a worker that opens it can read from it."""
    return False


# Pipes that never block, and the wait for them.
#
# Windows cannot wait for a pipe to have data, so each comes with an event that its writer sets. One
# wait takes at most 64 handles, so pipes that are watched together share their event.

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
        count = ctypes.c_uint32()
        kernel32.WriteFile(self.handle, content, len(content), byref(count), None)
        kernel32.SetEvent(self.event)

    def bytes_waiting(self) -> int | None:
        """None if there are none, and the writer is gone."""
        waiting = ctypes.c_uint32()
        try:
            kernel32.PeekPipe(self.handle, None, 0, None, byref(waiting), None)
        except BrokenPipeError:
            return None
        return waiting.value

    def read(self, most: int = _CAPACITY) -> bytes:
        waiting = self.bytes_waiting()
        if not waiting:
            return b""
        buffer = ctypes.create_string_buffer(min(waiting, most))
        count = ctypes.c_uint32()
        kernel32.ReadFile(self.handle, buffer, len(buffer), byref(count), None)
        return buffer.raw[: count.value]

    def close(self) -> None:
        """This wakes the reader. If its writer is killed, it learns that after its sleep."""
        handles = self._handles
        self._handles = ()
        if handles:
            pipe, event = handles
            kernel32.CloseHandle(pipe)
            kernel32.SetEvent(event)
            kernel32.CloseHandle(event)


def open_pipe(watched_with: Pipe | None = None) -> tuple[Pipe, Pipe]:
    """The end to read from, and the end to write to."""
    reading = ctypes.c_size_t()
    writing = ctypes.c_size_t()
    kernel32.CreatePipe(byref(reading), byref(writing), None, _CAPACITY)
    kernel32.SetPipeState(writing.value, byref(ctypes.c_uint32(kernel32.PIPE_NOWAIT)), None, None)
    if watched_with:
        reader = Pipe(reading.value, duplicate(watched_with.event), watched_with.group)
    else:
        reader = Pipe(reading.value, new_event())
    return reader, Pipe(writing.value, duplicate(reader.event))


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
        first_in, second_out = open_pipe()
        second_in, first_out = open_pipe()
        return (
            cls(as_descriptor(first_in.handles + first_out.handles)),
            cls(as_descriptor(second_in.handles + second_out.handles)),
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
        access = kernel32.PROCESS_DUP_HANDLE
        with contextlib.suppress(OSError), open_process(sender, access) as owner:
            if self.bytes_waiting() is not None:  # else the sender's id may have been reused
                return [_copy_descriptor(descriptor, owner) for descriptor in descriptors]
        raise EOFError

    def close(self) -> None:
        self._outgoing.close()
        super().close()


def _copy_descriptor(descriptor: int, owner: Handles) -> int:
    return as_descriptor(duplicate(handle, owner.handle) for handle in handles_in(descriptor))


# Map a part of another process's open file, copy-on-write.


class FileAddress(NamedTuple):
    """Where another process can open a file. The identity shows if the handle was reused."""

    pid: int
    handle: int
    identity: int


def address_of(file: File) -> FileAddress | None:
    return FileAddress(os.getpid(), file.handle, file.identity())


def map_privately(address: FileAddress, offset: int, length: int) -> Any:
    """A writable buffer. It is not an `mmap.mmap`, which would be taken for shared memory."""
    with _open(address) as file, file.for_c_library() as descriptor:
        memory = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=offset)
    return (ctypes.c_char * length).from_buffer(memory)


def _open(address: FileAddress) -> File:
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
        with open_process(address.pid, kernel32.PROCESS_DUP_HANDLE) as owner:
            file = on_error.enter_context(File(duplicate(address.handle, owner.handle)))
        if file.identity() == address.identity:
            on_error.pop_all()
            return file
    raise FileNotFoundError(errno.ENOENT, "the caller has dropped this array")
