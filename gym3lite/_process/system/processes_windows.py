"""Start, signal and wait for processes, and find what they may use, on Windows."""

import contextlib
import ctypes
import functools
import math
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NoReturn

from gym3lite._process.system import kernel32
from gym3lite._process.system.common import python_that_boots, wait_while
from gym3lite._process.system.files_windows import File, open_pipe
from gym3lite._process.system.kernel32 import (
    Handles,
    handles_in,
    is_signalled,
    open_process,
)

TERMINATED = int(signal.SIGTERM)  # as an exit code, which is the one that `os.kill` gives
KILLED = 9  # as an exit code
CAN_FORK = False

_CRASHES = {
    0x80000003: "breakpoint",
    0xC0000005: "access violation",
    0xC0000006: "in-page error",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC000008E: "floating-point division by zero",
    0xC0000094: "integer division by zero",
    0xC0000096: "privileged instruction",
    0xC00000FD: "stack overflow",
    0xC0000135: "DLL not found",
    0xC0000139: "entry point not found in a DLL",
    0xC000013A: "Ctrl-C",
    0xC0000142: "DLL initialization failed",
    0xC0000374: "heap corruption",
    0xC0000409: "abort or stack buffer overrun",
    0xE06D7363: "unhandled C++ exception",
}


def boot_command(file: File, length: int) -> list[str]:
    descriptor = f"msvcrt.open_osfhandle({file.handle}, 0)"
    return python_that_boots(f"import mmap, msvcrt; content = mmap.mmap({descriptor}, {length})")


def _start(
    command: list[str], environment: Mapping[str, str], descriptors: Iterable[int], windowless: int
) -> "subprocess.Popen[bytes]":
    """A child that inherits only these and ignores Ctrl-C. It prints to our console.

    :param windowless: the flag for when we have no console, and Windows would open one for it
    """
    python, *arguments = command
    variables = {name.upper(): text for name, text in environment.items()}
    if python == sys.executable and (base := _python_behind_launcher()):
        variables["__PYVENV_LAUNCHER__"] = python
        python = base
    console = 0 if kernel32.GetConsoleCP() else windowless
    handles = [handle for descriptor in descriptors for handle in handles_in(descriptor)]
    with contextlib.ExitStack() as afterwards:
        for handle in handles:
            os.set_handle_inheritable(handle, True)
            afterwards.callback(os.set_handle_inheritable, handle, False)  # noqa: FBT003
        return subprocess.Popen(
            [python, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=_if_open(1),
            stderr=_if_open(2),
            env=variables,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | console,
        )


def _python_behind_launcher() -> str | None:
    """A venv's python.exe only starts the real one. We would get the wrong id and exit code."""
    # Nothing public names the real one. `multiprocessing` does the same.
    base = getattr(sys, "_base_executable", sys.executable)
    in_venv = sys.prefix != sys.base_prefix
    return base if in_venv and os.path.normcase(base) != os.path.normcase(sys.executable) else None


def _if_open(descriptor: int) -> int:
    try:
        os.fstat(descriptor)
    except OSError:  # as under pythonw.exe
        return subprocess.DEVNULL
    return descriptor


def silence_dialogs_and_ctrl_c() -> None:
    """Show no error dialog, and leave Ctrl-C and Ctrl-Break to the caller."""
    kernel32.SetErrorMode(
        kernel32.SEM_FAILCRITICALERRORS
        | kernel32.SEM_NOGPFAULTERRORBOX
        | kernel32.SEM_NOOPENFILEERRORBOX
    )
    for number in signal.SIGINT, signal.SIGBREAK:
        signal.signal(number, ignore_signal)


def ignore_signal(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this lets a SIGINT end `time.sleep`."""


class ChildProcess:
    """A child of the caller, which Ctrl-C does not reach.

    :ivar exit_code: once it has ended
    """

    def __init__(
        self, command: list[str], environment: Mapping[str, str], descriptors: Collection[int]
    ) -> None:
        # Not a hidden console, whose host process may inherit the lifeline.
        process = _start(command, environment, descriptors, subprocess.DETACHED_PROCESS)
        self._process: subprocess.Popen[bytes] | None = process
        self.pid = process.pid
        self.exit_code: int | None = None

    def is_running(self) -> bool:
        if self._process and (code := self._process.poll()) is not None:
            self.exit_code = code
            self._process = None  # which closes its handle
        return self._process is not None

    def end(self, patience: float) -> None:
        """Wait at most this long for it to exit, and then kill it."""
        wait_while(self.is_running, patience)
        if self.is_running():
            kill(self.pid)
            wait_while(self.is_running, 1.0)


class Children:
    """The supervisor's children. Each has a thread that waits for it, so they may be any number.

    From now on this process ignores Ctrl-C and Ctrl-Break: it has to outlive them.

    :ivar exit_pipe: can be read when one may have ended
    """

    def __init__(self) -> None:
        self.exit_pipe, self._exit_pipe_writer = open_pipe()
        self._ended: queue.SimpleQueue[tuple[subprocess.Popen[bytes], Handles]]
        self._ended = queue.SimpleQueue()
        silence_dialogs_and_ctrl_c()

    def fork(self) -> int:
        raise OSError("Windows cannot fork")

    def spawn(self, command: list[str], descriptors: Iterable[int]) -> int:
        # With a hidden console, the programs that an env starts open no window either.
        child = _start(command, os.environ, descriptors, subprocess.CREATE_NO_WINDOW)
        # The worker joins it by itself. We keep it open, to end what a crash leaves behind.
        group = open_group(child.pid)
        threading.Thread(target=self._wait_for, args=(child, group), daemon=True).start()
        return child.pid

    def _wait_for(self, child: "subprocess.Popen[bytes]", group: Handles) -> None:
        child.wait()
        self._ended.put((child, group))
        self._exit_pipe_writer.write(b"\0")

    def ended(self) -> Iterator[tuple[int, int]]:
        """The id and the exit code of each that has ended since the last call."""
        self.exit_pipe.read()
        while not self._ended.empty():
            child, group = self._ended.get()
            with group:
                yield child.pid, child.returncode


@functools.cache
def parent_pid() -> int:
    """This stays the same when the parent is gone. With no forks, the channel always tells that."""
    return os.getppid()


def exit_at_once() -> NoReturn:
    os._exit(0)


def native_libraries() -> set[str]:
    """Only a template needs these."""
    return set()


def event_name(purpose: str, pid: int) -> str:
    """A worker has an event for each signal that it would get on POSIX."""
    return f"gym3lite-{purpose}-{pid}"


def _set_event(purpose: str, pid: int) -> bool:
    """Return whether the worker has that event."""
    access = kernel32.EVENT_MODIFY_STATE
    inherit = False
    with contextlib.suppress(OSError):
        with Handles(kernel32.OpenEvent(access, inherit, event_name(purpose, pid))) as event:
            kernel32.SetEvent(event.handle)
        return True
    return False


def ask_for_stack(pid: int) -> None:
    _set_event("stack", pid)


def terminate(pid: int) -> None:
    if not _set_event("terminate", pid):  # it is still starting
        _end(pid, TERMINATED)


def kill(pid: int) -> None:
    _end(pid, KILLED)


def _end(pid: int, exit_code: int) -> None:
    with contextlib.suppress(OSError), open_process(pid, kernel32.PROCESS_TERMINATE) as process:
        kernel32.TerminateProcess(process.handle, exit_code)


def has_ended(pid: int) -> bool:
    with contextlib.suppress(OSError), open_process(pid, kernel32.SYNCHRONIZE) as process:
        return is_signalled(process.handle)
    return True


def describe_exit(code: int | None) -> str:
    if code is None:
        return "has ended"
    if code in _CRASHES:
        return f"crashed with 0x{code:X} ({_CRASHES[code]})"
    if code >= 2**31:
        return f"exited with exit code {code} (0x{code:X})"
    return f"exited with exit code {code}"


def open_group(leader: int) -> Handles:
    """A worker's job, which `kill_group` can find for as long as some process has it open."""
    return Handles(kernel32.CreateJobObject(None, _group_name(leader)))


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):  # it has none
        access = kernel32.JOB_OBJECT_TERMINATE
        inherit = False
        with Handles(kernel32.OpenJobObject(access, inherit, _group_name(leader))) as job:
            kernel32.TerminateJobObject(job.handle, KILLED)


def _group_name(leader: int) -> str:
    return f"gym3lite-group-{leader}"


# The cores, memory and descriptors that a process may use

yield_core: Callable[[], None] = kernel32.SwitchToThread


def allowed_cores() -> list[int]:
    """A mask covers only 64 cores, so it counts only if it leaves out some of those."""
    ours = ctypes.c_size_t()
    existing = ctypes.c_size_t()
    process = kernel32.GetCurrentProcess()
    kernel32.GetProcessAffinityMask(process, ctypes.byref(ours), ctypes.byref(existing))
    if ours.value == existing.value:
        return list(range(os.cpu_count() or 1))
    return _set_bits(ours.value)


def use_cores(cores: Iterable[int]) -> None:
    """Nothing is needed: a child gets the cores of our process, and not those of a thread."""


def _set_bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask & (1 << bit)]


def physical_memory() -> float:
    status = kernel32.MemoryStatus(size=ctypes.sizeof(kernel32.MemoryStatus))
    kernel32.GlobalMemoryStatus(ctypes.byref(status))
    return int(status.physical)


def reserve_descriptors(count: int) -> tuple[int, float]:
    """A process may have millions of handles."""
    return count, math.inf


def current_core() -> int | None:
    """Windows places the workers by itself."""
    return None


def core_mover(core: int | None) -> Callable[[], None]:
    return lambda: None


def is_safe_to_fork(own_descriptors: Collection[int]) -> bool:
    return False


def after_fork(callback: Callable[[], None]) -> None: ...


def before_fork(callback: Callable[[], object]) -> None: ...
