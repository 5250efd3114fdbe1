"""Files, pipes and channels that processes share, on Linux and macOS."""

import array
import contextlib
import ctypes
import errno
import fcntl
import functools
import io
import json
import mmap
import os
import select
import socket
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from _typeshed import HasFileno

File = io.FileIO
Pipe = io.FileIO

_MFD_CLOEXEC = 1
_LARGEST_PIECE = 1 << 30  # macOS refuses to read or write 2 GiB at once


def fill_standard_descriptors() -> None:
    """Else one of our files could become stderr, and be overwritten by a warning."""
    for descriptor in 0, 1, 2:
        try:
            os.fstat(descriptor)
        except OSError:  # a new descriptor is the lowest that is free
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


def anonymous_file() -> io.FileIO:
    """A file with no name, so that it vanishes with its last user."""
    fill_standard_descriptors()
    if memfd_create := _find_memfd_create():
        return io.FileIO(memfd_create("gym3lite"), "r+")
    with tempfile.TemporaryFile() as file:
        return io.FileIO(os.dup(file.fileno()), "r+")


@functools.cache
def _find_memfd_create() -> Callable[[str], int] | None:
    """conda's Pythons lack it though the system has it, and a temporary file may be on a disk."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create
    if sys.platform != "linux":
        return None
    libc = ctypes.CDLL(None, use_errno=True)

    def from_libc(name: str) -> int:
        descriptor: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
        if descriptor < 0:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
        return descriptor

    return from_libc if hasattr(libc, "memfd_create") else None


def inherited_file(descriptor: int, mode: str, *, owned: bool = False) -> io.FileIO:
    """A file that was passed to this process, and that an env's children must not get."""
    os.set_inheritable(descriptor, False)
    return io.FileIO(descriptor, mode, closefd=owned)


def inherited_pipe(descriptor: int, mode: str) -> io.FileIO:
    return inherited_file(descriptor, mode)


def close_descriptor(descriptor: int) -> None:
    os.close(descriptor)


def stack_file(spill: io.FileIO) -> io.FileIO:
    """Where a worker writes its stack. The head of its spill file saves the caller a descriptor."""
    return spill


def map_file(file: io.FileIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0)


def read_at(file: io.FileIO, offset: int, length: int) -> bytes:
    """Up to `length` bytes. Both processes share the file's position, so it is not used."""
    pieces = []
    while length and (piece := os.pread(file.fileno(), min(length, _LARGEST_PIECE), offset)):
        pieces.append(piece)
        offset += len(piece)
        length -= len(piece)
    return b"".join(pieces)


def write_at(file: io.FileIO, offset: int, content: bytes | memoryview) -> None:
    view = memoryview(content)
    written = 0
    while written < len(view):
        written += os.pwrite(file.fileno(), view[written:][:_LARGEST_PIECE], offset + written)


def write_mapped(file: io.FileIO, offset: int, content: bytes) -> None:
    """Write to a file that others have mapped. A template must not map it too."""
    write_at(file, offset, content)


def size_of(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def only_append(file: io.FileIO) -> None:
    """From now on each write, by any process, goes to the end in one piece."""
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)


def free_start(file: io.FileIO, length: int) -> None:
    """Give back the memory of the file's first bytes, on Linux. Its size stays."""
    if hasattr(mmap, "MADV_REMOVE"):
        whole_pages = length - length % mmap.PAGESIZE
        with contextlib.suppress(OSError), mmap.mmap(file.fileno(), whole_pages) as start:
            start.madvise(mmap.MADV_REMOVE)


def is_callers_terminal(stream: Any) -> bool:
    """A worker is in the background there, and cannot read from it."""
    try:
        return os.tcgetpgrp(stream.fileno()) > 0
    except (AttributeError, OSError, ValueError):
        return False


# Pipes, and the channel between the caller and a supervisor


def open_pipe(watched_with: io.FileIO | None = None) -> tuple[io.FileIO, io.FileIO]:
    """The end to read from, and the end to write to. Neither blocks.

    :param watched_with: a reader that will be in the same PipeWatcher, which Windows needs to know
    """
    reader, writer = os.pipe()
    for end in reader, writer:
        os.set_blocking(end, False)
    return io.FileIO(reader, "r"), io.FileIO(writer, "w")


class PipeWatcher:
    """Sleeps until one of some pipes can be read."""

    def __init__(self, pipes: "Iterable[HasFileno]") -> None:
        self._pipes = {pipe.fileno(): pipe for pipe in pipes}
        self._idle: list[select.poll] = []

    def _poll(self, seconds: float) -> "list[tuple[int, int]]":
        """A signal handler may call this during a poll, and one object takes only one."""
        if self._idle:
            poll = self._idle.pop()
        else:
            poll = select.poll()
            for descriptor in self._pipes:
                poll.register(descriptor, select.POLLIN)
        events = poll.poll(seconds * 1000)
        self._idle.append(poll)
        return events

    def wait(self, seconds: float) -> "list[HasFileno]":
        """The pipes that have data or have lost their writer, as soon as there is one."""
        return [self._pipes[descriptor] for descriptor, _ in self._poll(seconds)]

    def hung_up(self, seconds: float = 0) -> bool:
        """Wait in the same way, and return whether a pipe has lost its writer."""
        return any(event & select.POLLHUP for _, event in self._poll(seconds))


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
        first, second = socket.socketpair()
        return cls(first.detach()), cls(second.detach())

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
        poll = select.poll()
        descriptors = []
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


# Map a part of another process's open file, copy-on-write. Only Linux can find such a file.

_MOST_MAPPINGS = 20_000  # Linux allows a process about 65,000, which its envs need too
_FAILED = c_void_p(-1).value

_mappings: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class FileAddress(NamedTuple):
    """Where another process can open a file. The inode shows if the descriptor was reused."""

    path: str
    inode: int


def address_of(file: io.FileIO) -> FileAddress | None:
    """Where our descendants can open this file, if they can."""
    with contextlib.suppress(OSError):
        folder = f"/proc/{os.readlink('/proc/self')}/fd"
        if os.stat(folder).st_uid == os.geteuid():  # else we have changed our privileges
            return FileAddress(f"{folder}/{file.fileno()}", os.fstat(file.fileno()).st_ino)
    return None


def map_privately(address: FileAddress, offset: int, length: int) -> Any:
    """A writable buffer. It is not an `mmap.mmap`, because each of those holds a descriptor."""
    with io.FileIO(address.path, "r") as file:
        if os.fstat(file.fileno()).st_ino != address.inode:
            raise FileNotFoundError(errno.ENOENT, "the caller has dropped this array")
        libc = _libc()
        access = mmap.PROT_READ | mmap.PROT_WRITE
        start = _FAILED
        if len(_mappings) < _MOST_MAPPINGS:
            start = libc.mmap(None, length, access, mmap.MAP_PRIVATE, file.fileno(), offset)
        if start is None or start == _FAILED:
            return bytearray(read_at(file, offset, length))
    memory = (ctypes.c_char * length).from_address(start)
    _mappings[start] = memory
    weakref.finalize(memory, libc.munmap, start, length).atexit = False
    return memory


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
    libc.mmap.restype = c_void_p
    libc.munmap.argtypes = c_void_p, c_size_t
    return libc
