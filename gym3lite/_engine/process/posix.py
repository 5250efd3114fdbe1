"""Every call that needs Linux or macOS. On Windows this file imports, but starts no workers."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import io
import math
import mmap
import os
import platform
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from types import FrameType

from gym3lite._engine import protocol
from gym3lite._engine.process import descendants
from gym3lite.errors import NotSupportedError

# Whether other cores see our stores in program order. If not, only a system call can publish them.
ORDERED_MEMORY = platform.machine().lower() in ("x86_64", "amd64")

# The machine


def require_workers() -> None:
    if sys.platform == "win32":
        raise NotSupportedError(
            "worker processes need Linux or macOS. On Windows use WSL, or run in process with "
            "vectorize_gym(..., use_subproc=False)"
        )


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def descriptor_use() -> tuple[int, float]:
    """How many file descriptors are open, and how many may be."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return len(os.listdir("/dev/fd")), math.inf if limit == resource.RLIM_INFINITY else limit


yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


def core_mover(core: int | None) -> Callable[[], None]:
    """A function that moves this thread to `core` without pinning it, or its children, there."""
    if core is None or not hasattr(os, "sched_setaffinity"):
        return lambda: None
    current_core = ctypes.PyDLL(None).sched_getcpu

    def move_to_core() -> None:
        if current_core() != core:
            allowed = os.sched_getaffinity(0)
            if core in allowed:
                os.sched_setaffinity(0, {core})
                os.sched_setaffinity(0, allowed)

    return move_to_core


def after_fork(callback: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


# Shared files and pipes


def anonymous_file() -> io.FileIO:
    """A file with no name, so that it vanishes with its last user."""
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("gym3lite"), "r+")
    with tempfile.TemporaryFile() as file:
        return io.FileIO(os.dup(file.fileno()), "r+")


def inherited_file(descriptor: int, mode: str) -> io.FileIO:
    """A file that the caller passed to this worker, and that the env's children must not get."""
    os.set_inheritable(descriptor, False)
    return io.FileIO(descriptor, mode, closefd=False)


def map_file(file: io.FileIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0)


def read_at(file: io.FileIO, offset: int, length: int) -> bytes:
    """Up to `length` bytes. Both processes share the file's position, so it is not used."""
    content = os.pread(file.fileno(), length, offset)
    while len(content) < length:  # one read stops at 2 GB
        more = os.pread(file.fileno(), length - len(content), offset + len(content))
        if not more:
            break
        content += more
    return content


def write_at(file: io.FileIO, offset: int, content: bytes) -> None:
    view, written = memoryview(content), 0
    while written < len(view):
        written += os.pwrite(file.fileno(), view[written:], offset + written)


def open_pipe(*, blocking: bool) -> tuple[io.FileIO, io.FileIO]:
    """The end to read from, and the end to write to."""
    reader, writer = os.pipe()
    os.set_blocking(reader, blocking)
    os.set_blocking(writer, blocking)
    return io.FileIO(reader, "r"), io.FileIO(writer, "w")


class PipeWatcher:
    """Sleeps until one of some pipes can be read."""

    def __init__(self, pipes: Iterable[io.FileIO]) -> None:
        self._pipes = {pipe.fileno(): pipe for pipe in pipes}
        self._poll = select.poll()
        for descriptor in self._pipes:
            self._poll.register(descriptor, select.POLLIN)

    def wait(self, seconds: float) -> list[io.FileIO]:
        """The pipes that have data or have lost their writer, as soon as there is one."""
        return [self._pipes[descriptor] for descriptor, _ in self._poll.poll(seconds * 1000)]

    def hung_up(self, seconds: float = 0) -> bool:
        """Wait in the same way, and return whether a pipe has lost its writer."""
        return any(event & select.POLLHUP for _, event in self._poll.poll(seconds * 1000))


# A worker, as the caller sees it


class WorkerProcess:
    """A fresh interpreter in a process group of its own, which Ctrl-C does not reach."""

    def __init__(
        self, code: str, argument: str, environment: Mapping[str, str], files: Iterable[io.FileIO]
    ) -> None:
        # Before Python 3.11, the child has to leave our group by itself.
        command = [sys.executable, "-c", f"import os; os.setpgid(0, 0); {code}", argument]
        descriptors = [file.fileno() for file in files]
        if sys.version_info >= (3, 11):
            start = functools.partial(subprocess.Popen, process_group=0)
        else:
            start = functools.partial(subprocess.Popen)
        self._process = start(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors
        )
        self.pid = self._process.pid

    def exit_code(self) -> int | None:
        """None while it runs, and minus the signal's number if one killed it."""
        return self._process.poll()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def ask_for_stack(self) -> None:
        self._process.send_signal(signal.SIGURG)

    def terminate(self) -> None:
        self._process.terminate()

    def kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def disown(self) -> None:
        """In a fork of the caller: never wait for this process, or warn that it still runs."""
        self._process.returncode = 0


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with exit code {code}"
    names = {int(one): one.name for one in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


# A worker, as it sees itself


class WorkerLifetime:
    """Handles a worker's signals, and makes sure that its process group does not outlive it.

    :param caller_pipe: closes when the caller dies. Nothing is ever written to it.
    :param stack_file: gets the Python stack on a crash, and when the caller asks for it
    :param was_asked_to_close: if so, a living caller ends what the worker leaves behind
    """

    def __init__(
        self,
        caller: int,
        caller_pipe: io.FileIO,
        stack_file: io.FileIO,
        was_asked_to_close: Callable[[], bool],
    ) -> None:
        self._pid, self._caller = os.getpid(), caller
        self._was_asked_to_close = was_asked_to_close
        self._terminated = False
        self._watchdog = _start_watchdog(caller_pipe)
        atexit.register(self._end_group)  # registered first, so it runs last
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.register(signal.SIGURG, stack_file)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # children get the default back
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # let a background group use the terminal
        signal.signal(signal.SIGTERM, self._on_terminate)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._restore_sigterm_in_forks()

    def _restore_sigterm_in_forks(self) -> None:
        """With our handler, a fork could miss an early SIGTERM, and hang a Pool that ends it."""
        masks: dict[int, set[int | signal.Signals]] = {}

        def block() -> None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            masks[threading.get_ident()] = mask

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(threading.get_ident(), ()))

        def restore() -> None:
            if signal.getsignal(signal.SIGTERM) == self._on_terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            unblock()

        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)

    def caller_is_gone(self) -> bool:
        return os.getppid() != self._caller

    def is_in_fork(self) -> bool:
        """Whether this is a process that an env forked, which inherits the worker's handlers."""
        return os.getpid() != self._pid

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        if self.is_in_fork():  # one that native code made
            _die_by(number)
        if not self._terminated:
            self._terminated = True
            raise protocol.Terminated

    def _end_group(self) -> None:
        if self.is_in_fork():
            return
        terminated, self._terminated = self._terminated, True
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
        if self.caller_is_gone() or not self._was_asked_to_close():
            descendants.kill(descendants.find([self._pid])[self._pid])
            if terminated and not self.caller_is_gone():
                _die_by(signal.SIGTERM)
            os.killpg(0, signal.SIGKILL)


def _start_watchdog(caller_pipe: io.FileIO) -> subprocess.Popen[bytes] | None:
    """Start a shell that ends our process group soon after the caller is gone.

    A thread could not do this while native code holds the GIL.
    """
    script = (
        f"trap '' INT TERM HUP; read _; sleep {protocol.TERMINATE_AFTER}; kill -s TERM 0; "
        f"sleep {protocol.KILL_AFTER - protocol.TERMINATE_AFTER}; kill -s KILL 0"
    )
    try:
        return subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=caller_pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
        )
    except FileNotFoundError:  # an image with no shell
        return None


def _die_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
