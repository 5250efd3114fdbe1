"""Make sure that no worker, and nothing that it starts, is left behind, on Linux and macOS."""

import contextlib
import ctypes
import faulthandler
import fcntl
import io
import os
import re
import resource
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from gym3lite._process.system.common import Worker, exit_hooks, flush_streams
from gym3lite._process.system.files_posix import PipeWatcher, inherited_file, open_pipe
from gym3lite._process.system.processes_posix import JOB_SIGNALS, has_children

if TYPE_CHECKING:
    from psutil import Process

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class WorkerLifetime:
    """Handles a worker's signals, and makes sure that what it starts does not outlive it.

    :param supervisor: its parent. When that dies, the worker is terminated.
    :param stack_file: gets the Python stack on a crash, and when the caller asks for it
    :param caller: its id, and the JOB_SIGNALS that it was known to outlive
    """

    def __init__(
        self,
        worker: Worker,
        supervisor: int,
        stack_file: io.FileIO,
        caller: tuple[int, Collection[int]],
    ) -> None:
        self._worker = worker
        self._caller, self._outlived = caller
        self._pid = os.getpid()
        self._supervisor = supervisor
        self.was_terminated = False
        exit_hooks.append(self._end_descendants)
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.register(signal.SIGURG, stack_file)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # children get the default back
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # let a background group use the terminal
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # reading it fails, and does not stop us
        for number in JOB_SIGNALS:
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_job_signal)
                signal.siginterrupt(number, number == signal.SIGTERM)
        self._restore_job_signals_in_forks()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
            _mark_descendants(self._pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)

    def _restore_job_signals_in_forks(self) -> None:
        """With our handler, a fork could miss an early SIGTERM, and hang a Pool that ends it."""
        masks: dict[int, set[int | signal.Signals]] = {}

        def block() -> None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
            masks[threading.get_ident()] = mask

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(threading.get_ident(), ()))

        def restore() -> None:
            for number in JOB_SIGNALS:
                if signal.getsignal(number) == self._on_job_signal:
                    signal.signal(number, signal.SIG_DFL)
            unblock()

        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)

    def is_orphaned(self) -> bool:
        return os.getppid() != self._supervisor

    def is_in_fork(self) -> bool:
        """Whether this is a process that an env forked, which inherits the worker's handlers."""
        return os.getpid() != self._pid

    def _on_job_signal(self, number: int, frame: FrameType | None) -> None:
        if self.is_in_fork():  # made by native code, so our fork hooks did not run
            _die_by(number)
        is_ours = number == signal.SIGTERM and (self._worker.is_cut_off() or self.is_orphaned())
        if not is_ours and (number in self._outlived or _outlives(self._caller, number)):
            return
        if number != signal.SIGTERM:
            _die_by(number)
        self.was_terminated = True
        self._worker.on_terminate()

    def _end_descendants(self) -> None:
        if self.is_in_fork():
            return
        self._worker.on_exit()
        flush_streams()
        if self.is_orphaned() or not self._worker.was_closed_by_caller():
            kill_descendants(find_descendants([self._pid])[self._pid])
            if self.is_orphaned():  # else the supervisor ends the group
                os.killpg(0, signal.SIGKILL)
            if self.was_terminated:
                _die_by(signal.SIGTERM)


def job_signals_outlived() -> list[int]:
    """Those that this process handles or ignores."""
    return [int(number) for number in JOB_SIGNALS if signal.getsignal(number) != signal.SIG_DFL]


def _outlives(pid: int, number: int) -> bool:
    """Whether that process handles or ignores the signal now. Only Linux tells."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        masks = re.findall(rb"^Sig(?:Ign|Cgt):\s*(\w+)", status, re.MULTILINE)
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return False


@contextlib.contextmanager
def keeping_job_handlers() -> Iterator[None]:
    """For the import of a script, whose handlers are meant for the caller."""
    handlers = {number: signal.getsignal(number) for number in JOB_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)


def _die_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def find_descendants(pids: Collection[int]) -> "dict[int, list[Process]]":
    """The processes below each of these, even those that have left its process group."""
    children: dict[int, list[Process]] = defaultdict(list)
    if pids:
        with contextlib.suppress(OSError):  # with no descriptor free, even the import fails
            children = _children_by_parent(pids)

    def below(pid: int) -> "list[Process]":
        found = []
        for child in children[pid]:
            found += [child, *below(child.pid)]
        return found

    return {pid: below(pid) for pid in pids}


def _children_by_parent(pids: Collection[int]) -> "dict[int, list[Process]]":
    """A search reads every process of the machine, so one serves all that are below this one."""
    import psutil  # most workers never need it, and start sooner without it

    children = defaultdict(list)
    searched = set()
    for root in os.getpid(), *pids:
        if root in searched:
            continue
        searched.add(root)
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(root).children(recursive=True):
                searched.add(process.pid)
                with contextlib.suppress(psutil.Error):
                    children[process.ppid()].append(process)
    return children


def kill_descendants(processes: "Iterable[Process]") -> None:
    """Kill in the order found: a shell that outlives its child reports the kill."""
    for process in processes:
        with contextlib.suppress(Exception):  # it has ended, or its id has been reused
            process.kill()


def open_lifeline() -> tuple[io.FileIO, io.FileIO]:
    """The supervisor's end, and the caller's."""
    return open_pipe()


class Lifeline:
    """The last resort against orphans, for when the caller and the supervisor are both gone.

    It is a pipe that is never written to. When its last writer is gone, Linux kills the process
    groups that are tied to it, even if they are stuck. The caller has a writer, and gives the
    supervisor the reader.
    """

    def __init__(self, descriptor: int) -> None:
        self._reader = inherited_file(descriptor, "r", owned=True)
        self._writer: io.FileIO | None = None
        # Each opening of the pipe can signal one group. None is closed early, because before
        # Linux 5.5 that would signal them all.
        self._ties: dict[int, io.FileIO] = {}

    def tie_own_group(self) -> None:
        _kill_on_hang_up(self._reader, os.getpid())

    def is_cut(self) -> bool:
        return PipeWatcher([self._reader]).hung_up()

    def hold(self) -> None:
        """Untie our own group, and keep all others alive for as long as we live."""
        _kill_on_hang_up(self._reader, 0)
        self._writer = self._reopen(os.O_WRONLY, "w")

    def open_tie(self, key: int) -> int | None:
        """A descriptor that a new child must keep open, if the platform has this."""
        if key not in self._ties and self._writer and (tie := self._reopen(os.O_RDONLY, "r")):
            self._ties[key] = tie
        return self._ties[key].fileno() if key in self._ties else None

    def tie(self, key: int, group: int) -> None:
        if key in self._ties:
            _kill_on_hang_up(self._ties[key], group)

    def keep_only(self, key: int) -> None:
        """In a fork of the supervisor: close all but its own tie."""
        if key in self._ties:
            os.dup(self._ties[key].fileno())
        for file in self._reader, self._writer, *self._ties.values():
            if file:
                file.close()

    def _reopen(self, flags: int, mode: str) -> io.FileIO | None:
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{self._reader.fileno()}"
            return io.FileIO(os.open(path, flags | os.O_NONBLOCK), mode)
        return None


def _kill_on_hang_up(reader: io.FileIO, group: int) -> None:
    """Have the kernel kill this process group when the writers are gone. 0 cancels that."""
    if hasattr(fcntl, "F_SETSIG"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(reader, fcntl.F_SETOWN, -group)
            fcntl.fcntl(reader, fcntl.F_SETFL, os.O_NONBLOCK | (os.O_ASYNC if group else 0))


# When a worker crashes, what it started outside its group has no tie to it any more. So on Linux
# the supervisor adopts such orphans, and tells whose they are by a resource limit that the kernel
# no longer uses. Unlike a variable, that is inherited even by a program with its own environment.

_RLIMIT_LOCKS = 10


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        _mark_descendants(resource.RLIM_INFINITY)  # inside a worker, we end our own workers


def _mark_descendants(mark: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # somebody has set a hard limit
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))


def kill_orphans(ended_workers: Collection[int]) -> None:
    if sys.platform == "linux" and has_children():
        for process in find_descendants([os.getpid()])[os.getpid()]:
            with contextlib.suppress(Exception):  # it has ended
                if process.rlimit(_RLIMIT_LOCKS)[0] in ended_workers:
                    process.kill()
