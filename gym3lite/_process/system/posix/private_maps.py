"""Map a part of another process's open file, copy-on-write. Only Linux can find such a file."""

import contextlib
import ctypes
import errno
import functools
import io
import mmap
import os
import weakref
from typing import Any, NamedTuple

from gym3lite._process.system.posix.files import read_at

_MOST_MAPPINGS = 20_000  # Linux allows a process about 65,000, which its envs need too
_FAILED = ctypes.c_void_p(-1).value

_mappings: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class FileAddress(NamedTuple):
    """The inode tells the file from a later one that has got the same descriptor."""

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
        libc, access = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
        start = _FAILED
        if len(_mappings) < _MOST_MAPPINGS:
            start = libc.mmap(None, length, access, mmap.MAP_PRIVATE, file.fileno(), offset)
        if start is None or start == _FAILED:
            return bytearray(read_at(file, offset, length))
    _mappings[start] = memory = (ctypes.c_char * length).from_address(start)
    weakref.finalize(memory, libc.munmap, start, length).atexit = False
    return memory


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size, number = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mmap.restype = pointer
    libc.munmap.argtypes = pointer, size
    return libc
