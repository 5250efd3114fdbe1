"""Start, signal and wait for processes, and find what they may use, on Linux and macOS."""

import contextlib
import ctypes
import io
import math
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from gym3lite._process.system.common import (
    OPENMP_PINNING,
    flush_streams,
    python_that_boots,
    wait_while,
)
from gym3lite._process.system.files_posix import open_pipe

TERMINATED = -int(signal.SIGTERM)  # as an exit code
# Schedulers send these to every process of a job. Ours start with them blocked.
JOB_SIGNALS = tuple(
    signal.Signals[f"SIG{name}"] for name in ("TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU")
)


def boot_command(file: io.FileIO, length: int) -> list[str]:
    # Before Python 3.11, the child has to leave our process group by itself.
    return python_that_boots(
        f"import posix; posix.setpgid(0, 0); content = posix.pread({file.fileno()}, {length}, 0)"
    )


class ChildProcess:
    """A child of the caller in a process group of its own, which Ctrl-C does not reach.

    :ivar exit_code: once it has ended, unless something else has collected that
    """

    def __init__(
        self, command: list[str], environment: Mapping[str, str], descriptors: Collection[int]
    ) -> None:
        options: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors, **options
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        process.returncode = 0  # we do the waiting: Popen's takes a lock, which a Ctrl-C can leak
        self._watch(process.pid)

    def _watch(self, pid: int) -> None:
        self.pid = pid
        self._has_ended = False
        self.exit_code: int | None = None

    def is_running(self) -> bool:
        """If it has been stopped, it is continued."""
        if not self._has_ended:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                self._has_ended = True
            else:
                if pid and os.WIFSTOPPED(status):
                    _send(self.pid, signal.SIGCONT)
                elif pid:
                    self.exit_code = os.waitstatus_to_exitcode(status)
                    self._has_ended = True
        return not self._has_ended

    def end(self, patience: float) -> None:
        """Wait at most this long for it to exit, and then kill it and its group."""
        if self._has_ended:  # perhaps long ago, and its id may have been reused
            return
        wait_while(self.is_running, patience)
        kill_group(self.pid)
        if self.is_running():
            kill(self.pid)  # it may not have made its group yet
            wait_while(self.is_running, 1.0)


class Children:
    """The supervisor's children, each in a process group of its own.

    From now on this process ignores the signals that ask it to end: it has to outlive them.

    :ivar exit_pipe: can be read when one may have ended
    """

    def __init__(self) -> None:
        self.exit_pipe, self._exit_pipe_writer = open_pipe()
        signal.set_wakeup_fd(self._exit_pipe_writer.fileno(), warn_on_full_buffer=False)
        numbers: set[int] = {signal.SIGCHLD, signal.SIGINT, *JOB_SIGNALS}
        for number in signal.valid_signals():  # the user's handlers are for the workers
            if callable(signal.getsignal(number)):
                numbers.add(number)
        self._handlers = {
            number: signal.signal(number, lambda number, frame: None)
            for number in numbers
            if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN  # nohup
        }
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def fork(self) -> int:
        """Return the child's id and, in the child, 0."""
        flush_streams()  # else each child would write what is left in them
        signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)  # the child must not ignore one
        pid = -1
        try:
            pid = os.fork()
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # both do it, so that it holds for whichever is first
            if pid == 0:
                self._leave()
            return pid
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, JOB_SIGNALS if pid == 0 else [])

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler if callable(handler) else signal.SIG_DFL)
        self.exit_pipe.close()
        self._exit_pipe_writer.close()

    def spawn(self, command: list[str], descriptors: Iterable[int]) -> int:
        with contextlib.ExitStack() as afterwards:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, True)
                afterwards.callback(os.set_inheritable, descriptor, False)  # noqa: FBT003
            return os.posix_spawn(
                command[0], command, os.environ, setpgroup=0, setsigmask=JOB_SIGNALS
            )

    def ended(self) -> Iterator[tuple[int, int]]:
        """The id and the exit code of each that has ended since the last call."""
        self.exit_pipe.readall()
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                yield pid, os.waitstatus_to_exitcode(status)


def parent_pid() -> int:
    return os.getppid()


def exit_at_once() -> NoReturn:
    os._exit(0)


def ask_for_stack(pid: int) -> None:
    _send(pid, signal.SIGURG)


def terminate(pid: int) -> None:
    _send(pid, signal.SIGTERM)


def kill(pid: int) -> None:
    _send(pid, signal.SIGKILL)


def kill_group(leader: int) -> None:
    _send(-leader, signal.SIGKILL)


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "has ended"
    if code >= 0:
        return f"exited with exit code {code}"
    names = {int(number): number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def has_ended(pid: int) -> bool:
    with contextlib.suppress(OSError):  # no descriptor is free
        import psutil

        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True
    return False


# Whether the forks of this process would be independent of each other

CAN_FORK = sys.platform == "linux"  # macOS's own libraries break in a fork


def is_safe_to_fork(own_descriptors: Collection[int]) -> bool:
    """Whether we have no other thread, no child, and no open file or memory that forks would share.

    A GPU context is an open device.
    """
    try:
        names = os.listdir("/proc/self/fd")  # one of them is that of the listing
        return (
            len(os.listdir("/proc/self/task")) == 1
            and len({*map(int, names)} - {0, 1, 2, *own_descriptors}) <= 1
            and not _has_shared_memory()
            and not has_children()
        )
    except OSError:
        return False


def native_libraries() -> set[str]:
    """The paths of those that this process has loaded, on Linux."""
    if sys.platform != "linux":
        return set()
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return set(re.findall(r" r-xp [^/\n]*(/.*\.so[.\d]*)$", maps, re.MULTILINE))


def _has_shared_memory() -> bool:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    return any(line.split()[1] in (b"rw-s", b"rwxs") for line in lines)


def has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


# The cores, memory and descriptors that a process may use


def allowed_cores() -> list[int]:
    """The job's cores, also if OpenMP has pinned this thread to some of them."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(0)
    if any(name in os.environ for name in OPENMP_PINNING):
        places = list(_openmp_places())
        if cores in places:
            cores = cores.union(*places)
    return sorted(cores)


def _openmp_places() -> Iterator[set[int]]:
    """The sets of cores that the loaded OpenMP libraries pin their threads to."""
    for path in native_libraries():
        if not re.match("lib[gi]?omp", os.path.basename(path)):
            continue
        with contextlib.suppress(AttributeError):  # a plugin of such a library
            library = ctypes.CDLL(path)
            for place in range(library.omp_get_num_places()):
                cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cores)
                yield set(cores)


def use_cores(cores: Iterable[int]) -> None:
    """Let this thread, and what it starts, run on all of these."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)


def physical_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def reserve_descriptors(count: int) -> tuple[int, float]:
    """Raise the soft limit if `count` more need that. Return how many are free, and the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return count, math.inf
    # The free ones are usually the highest, so this looks at few others.
    free = len(list(islice(filter(_is_free, reversed(range(soft))), count)))
    if free < count:
        wanted = soft + count  # which leaves the program all the room that it had
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it tells
            raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            return free + raised - soft, raised
    return free, soft


def _is_free(descriptor: int) -> bool:
    try:
        os.get_inheritable(descriptor)
    except OSError:
        return True
    return False


yield_core: Callable[[], None] = os.sched_yield


# The core that this thread is running on, where the system tells.
current_core: Callable[[], int | None] = (
    ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: None
)


def core_mover(core: int | None) -> Callable[[], None]:
    """A function that moves this thread to `core` without pinning it, or its children, there."""
    if core is None or not hasattr(os, "sched_setaffinity"):
        return lambda: None

    def move_to_core() -> None:
        if current_core() != core:
            allowed = os.sched_getaffinity(0)
            if core in allowed:
                os.sched_setaffinity(0, {core})
                os.sched_setaffinity(0, allowed)

    return move_to_core


def after_fork(callback: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=callback)


def before_fork(callback: Callable[[], object]) -> None:
    os.register_at_fork(before=callback)
