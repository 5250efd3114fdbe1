"""Files that processes share. They also share a file's position, so nothing here relies on it."""

import _winapi
import contextlib
import ctypes
import mmap
import msvcrt
import os
import tempfile
import uuid
from collections.abc import Iterator
from ctypes import byref
from typing import Any

from gym3lite._process.system.windows import kernel32
from gym3lite._process.system.windows.handles import Handles, duplicate, inherited_handles

_MOST_BYTES_AT_ONCE = 1 << 25
_END_OF_FILE = 2**64 - 1  # as an offset
_STUCK_WRITER_MILLISECONDS = 500


class File(Handles):
    """The few methods of `io.FileIO` that the engine uses."""

    def truncate(self, size: int) -> None:
        """`os.ftruncate` would write zeros at the shared position."""
        end = ctypes.c_int64(size)
        kind = kernel32.FILE_END_OF_FILE_INFO
        kernel32.SetFileInformation(self.handle, kind, byref(end), ctypes.sizeof(end))

    def write(self, content: bytes) -> None:
        """To the end, in one piece. Windows ensures that by itself, but Wine needs the mutex."""
        name, is_held = f"gym3lite-file-{self.identity()}", False
        place, count = kernel32.Overlapped(offset=_END_OF_FILE), ctypes.c_uint32()
        with Handles(kernel32.CreateMutex(None, is_held, name)) as mutex:
            try:
                _winapi.WaitForSingleObject(mutex.handle, _STUCK_WRITER_MILLISECONDS)
                kernel32.WriteFile(self.handle, content, len(content), byref(count), byref(place))
            finally:
                kernel32.ReleaseMutex(mutex.handle)

    def identity(self) -> int:
        """Tells it from other files, in any process."""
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


def stack_file(spill: File) -> File:
    """Not the spill file: `faulthandler` writes at the file's position, and does so even for each
    exception that native code goes on to handle."""
    return anonymous_file()


def map_file(file: File) -> mmap.mmap:
    with file.for_c_library() as descriptor:
        return mmap.mmap(descriptor, 0)


def read_at(file: File, offset: int, length: int) -> bytes:
    """Up to `length` bytes."""
    parts, count, stop = [], ctypes.c_uint32(), offset + length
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
    view, written, count = memoryview(content), 0, ctypes.c_uint32()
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
