"""Map a part of another process's open file, copy-on-write."""

import _winapi
import contextlib
import ctypes
import errno
import mmap
import os
from typing import Any, NamedTuple

from gym3lite._process.system.windows.files import File
from gym3lite._process.system.windows.handles import duplicate, open_process


class FileAddress(NamedTuple):
    """The identity tells the file from a later one that has got the same handle."""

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
        with open_process(address.pid, _winapi.PROCESS_DUP_HANDLE) as owner:
            file = on_error.enter_context(File(duplicate(address.handle, owner.handle)))
        if file.identity() == address.identity:
            on_error.pop_all()
            return file
    raise FileNotFoundError(errno.ENOENT, "the caller has dropped this array")
