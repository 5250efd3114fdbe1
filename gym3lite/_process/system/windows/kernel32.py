"""The calls of Windows that the standard library's `_winapi` lacks, and their constants."""

import ctypes
from collections.abc import Callable
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, UINT
from typing import Any

EVENT_MODIFY_STATE = 0x2
JOB_OBJECT_TERMINATE = 0x8
PROCESS_TERMINATE = 0x1
PIPE_NOWAIT = 0x1
ERROR_HANDLE_EOF = 38
FILE_END_OF_FILE_INFO = 6
JOB_EXTENDED_LIMITS = 9
DIE_ON_UNHANDLED_EXCEPTION, KILL_ON_JOB_CLOSE = 0x400, 0x2000
SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SEM_NOOPENFILEERRORBOX = 0x1, 0x2, 0x8000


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
    """One that can fail raises OSError in place of returning 0."""
    function = getattr(_library, name)
    function.restype, function.argtypes = result, arguments
    if can_fail:
        function.errcheck = _raise_if_failed
    return function  # type: ignore[no-any-return]


def _raise_if_failed(result: Any, function: object, arguments: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


AssignProcessToJobObject = _declare("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CreateEvent = _declare("CreateEventW", HANDLE, c_void_p, BOOL, BOOL, LPCWSTR)
CreateJobObject = _declare("CreateJobObjectW", HANDLE, c_void_p, LPCWSTR)
CreateMutex = _declare("CreateMutexW", HANDLE, c_void_p, BOOL, LPCWSTR)
GetConsoleCP = _declare("GetConsoleCP", UINT, can_fail=False)
GetFileSize = _declare("GetFileSizeEx", BOOL, HANDLE, c_void_p)
GetProcessAffinityMask = _declare("GetProcessAffinityMask", BOOL, HANDLE, c_void_p, c_void_p)
GlobalMemoryStatus = _declare("GlobalMemoryStatusEx", BOOL, c_void_p)
OpenEvent = _declare("OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
OpenJobObject = _declare("OpenJobObjectW", HANDLE, DWORD, BOOL, LPCWSTR)
ReadFile = _declare("ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
ReleaseMutex = _declare("ReleaseMutex", BOOL, HANDLE, can_fail=False)
SetErrorMode = _declare("SetErrorMode", UINT, UINT, can_fail=False)
SetEvent = _declare("SetEvent", BOOL, HANDLE)
SetFileInformation = _declare("SetFileInformationByHandle", BOOL, HANDLE, DWORD, c_void_p, DWORD)
SetInformationJobObject = _declare("SetInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD)
SwitchToThread = _declare("SwitchToThread", None, can_fail=False)
TerminateJobObject = _declare("TerminateJobObject", BOOL, HANDLE, UINT)
WriteFile = _declare("WriteFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
