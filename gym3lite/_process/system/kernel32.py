"""The calls of Windows, and the handles that they take."""

import contextlib
import ctypes
import multiprocessing.connection
import os
from collections.abc import Callable, Iterable
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, UINT
from typing import Any

from typing_extensions import Self

# Access rights
EVENT_MODIFY_STATE = 0x2
JOB_OBJECT_TERMINATE = 0x8
PROCESS_DUP_HANDLE = 0x40
PROCESS_TERMINATE = 0x1
SYNCHRONIZE = 0x100000
# Flags
DIE_ON_UNHANDLED_EXCEPTION = 0x400
DUPLICATE_SAME_ACCESS = 0x2
KILL_ON_JOB_CLOSE = 0x2000
PIPE_NOWAIT = 0x1
SEM_FAILCRITICALERRORS = 0x1
SEM_NOGPFAULTERRORBOX = 0x2
SEM_NOOPENFILEERRORBOX = 0x8000
# Kinds of information
FILE_END_OF_FILE_INFO = 6
JOB_EXTENDED_LIMITS = 9
# Results
ERROR_HANDLE_EOF = 38
WAIT_OBJECT_0 = 0


class Overlapped(ctypes.Structure):
    """Gives a read or a write its place in the file."""

    _fields_ = (
        ("internal", c_size_t * 2),
        ("offset", c_uint64),
        ("event", HANDLE),
    )


class _BasicJobLimits(ctypes.Structure):
    """JOBOBJECT_BASIC_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", c_uint64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("scheduling", c_uint32 * 2),
    )


class JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("basic", _BasicJobLimits), ("io", c_uint64 * 6), ("memory", c_size_t * 4))


class MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (("size", DWORD), ("load", DWORD), ("physical", c_uint64), ("more", c_uint64 * 6))


# Our own instance, because the argument types of `ctypes.windll`'s are shared with other libraries.
_library = ctypes.WinDLL("kernel32", use_last_error=True)


def _declare(name: str, result: Any, *arguments: Any, can_fail: bool = True) -> Callable[..., Any]:
    """A function that can fail raises OSError in place of returning 0."""
    function = getattr(_library, name)
    function.restype = result
    function.argtypes = arguments
    if can_fail:
        function.errcheck = _raise_if_failed
    return function  # type: ignore[no-any-return]


def _raise_if_failed(result: Any, function: object, arguments: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


AssignProcessToJobObject = _declare("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CloseHandle = _declare("CloseHandle", BOOL, HANDLE)
CreateEvent = _declare("CreateEventW", HANDLE, c_void_p, BOOL, BOOL, LPCWSTR)
CreateJobObject = _declare("CreateJobObjectW", HANDLE, c_void_p, LPCWSTR)
CreateMutex = _declare("CreateMutexW", HANDLE, c_void_p, BOOL, LPCWSTR)
CreatePipe = _declare("CreatePipe", BOOL, c_void_p, c_void_p, c_void_p, DWORD)
DuplicateHandle = _declare(
    "DuplicateHandle", BOOL, HANDLE, HANDLE, HANDLE, c_void_p, DWORD, BOOL, DWORD
)
GetConsoleCP = _declare("GetConsoleCP", UINT, can_fail=False)
GetCurrentProcess = _declare("GetCurrentProcess", HANDLE, can_fail=False)
GetFileSize = _declare("GetFileSizeEx", BOOL, HANDLE, c_void_p)
GetProcessAffinityMask = _declare("GetProcessAffinityMask", BOOL, HANDLE, c_void_p, c_void_p)
GlobalMemoryStatus = _declare("GlobalMemoryStatusEx", BOOL, c_void_p)
OpenEvent = _declare("OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
OpenJobObject = _declare("OpenJobObjectW", HANDLE, DWORD, BOOL, LPCWSTR)
OpenProcess = _declare("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
PeekPipe = _declare("PeekNamedPipe", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p, c_void_p)
ReadFile = _declare("ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
ReleaseMutex = _declare("ReleaseMutex", BOOL, HANDLE, can_fail=False)
SetErrorMode = _declare("SetErrorMode", UINT, UINT, can_fail=False)
SetEvent = _declare("SetEvent", BOOL, HANDLE)
SetFileInformation = _declare("SetFileInformationByHandle", BOOL, HANDLE, DWORD, c_void_p, DWORD)
SetInformationJobObject = _declare("SetInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD)
SetPipeState = _declare("SetNamedPipeHandleState", BOOL, HANDLE, c_void_p, c_void_p, c_void_p)
SwitchToThread = _declare("SwitchToThread", None, can_fail=False)
TerminateJobObject = _declare("TerminateJobObject", BOOL, HANDLE, UINT)
TerminateProcess = _declare("TerminateProcess", BOOL, HANDLE, UINT)
WaitForSingleObject = _declare("WaitForSingleObject", DWORD, HANDLE, DWORD, can_fail=False)
WriteFile = _declare("WriteFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)


# Handles, and how they pass for descriptors.
#
# The rest of the engine knows what it gives to another process by one number, its descriptor. Here
# one thing may take several handles, so that number holds them all. Windows uses 32 bits of each.

_BITS = 32


def as_descriptor(handles: Iterable[int]) -> int:
    return sum(handle << (_BITS * index) for index, handle in enumerate(handles))


def handles_in(descriptor: int) -> list[int]:
    return [(descriptor >> shift) % 2**_BITS for shift in range(0, descriptor.bit_length(), _BITS)]


def inherited_handles(descriptor: int) -> list[int]:
    """Handles that were passed to this process. An env's children must not get them."""
    handles = handles_in(descriptor)
    for handle in handles:
        os.set_handle_inheritable(handle, False)
    return handles


def duplicate(handle: int, process: int | None = None) -> int:
    """A handle of our own to the same thing, given one that is ours or that of `process`."""
    own = GetCurrentProcess()
    copy = c_size_t()
    inherit = False
    DuplicateHandle(process or own, handle, own, byref(copy), 0, inherit, DUPLICATE_SAME_ACCESS)
    return copy.value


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
        handles = self._handles
        self._handles = ()
        for handle in handles:
            CloseHandle(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def open_process(pid: int, access: int) -> Handles:
    """:raises OSError: if there is no such process"""
    inherit = False
    return Handles(OpenProcess(access, inherit, pid))


def is_signalled(handle: int) -> bool:
    """For a process: whether it has ended."""
    return bool(WaitForSingleObject(handle, 0) == WAIT_OBJECT_0)


def wait_for_any(handles: list[int], seconds: float) -> bool:
    """Return whether one of at most 63 was signalled in time. Ctrl-C ends the wait too."""
    with contextlib.suppress(InterruptedError):  # its handler did not raise
        return bool(multiprocessing.connection.wait(handles, seconds))
    return False
