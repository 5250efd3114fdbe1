"""Make sure that no worker, and nothing that it starts, is left behind, on Windows."""

import _thread
import contextlib
import ctypes
import faulthandler
import multiprocessing.connection
import os
import signal
import sys
import traceback
from collections.abc import Collection, Iterable
from types import FrameType
from typing import TYPE_CHECKING

from gym3lite._interrupts import log
from gym3lite._process.system import kernel32
from gym3lite._process.system.common import Worker, exit_hooks, flush_streams
from gym3lite._process.system.files_windows import File, new_event
from gym3lite._process.system.kernel32 import (
    Handles,
    duplicate,
    inherited_handles,
    is_signalled,
    open_process,
)
from gym3lite._process.system.processes_windows import (
    TERMINATED,
    event_name,
    ignore_signal,
    kill_group,
    open_group,
    silence_dialogs_and_ctrl_c,
)

if TYPE_CHECKING:
    from psutil import Process


class WorkerLifetime:
    """Handles a worker's signals, and makes sure that what it starts does not outlive it.

    Windows cannot send a signal to another process. So a thread waits for events, and has the main
    thread run its SIGTERM handler. That ends `time.sleep`, but no other call that blocks.

    :param supervisor: its parent. When that dies, the worker is terminated.
    :param stack_file: gets the Python stack on a crash, and when the caller asks for it
    """

    def __init__(
        self, worker: Worker, supervisor: int, stack_file: File, caller: tuple[int, Collection[int]]
    ) -> None:
        self._worker = worker
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._supervisor: int | None = None
        with contextlib.suppress(OSError):
            self._supervisor = open_process(supervisor, kernel32.SYNCHRONIZE).handle
        self.was_terminated = self._supervisor is None
        _join_job(open_group(self._pid))
        exit_hooks.append(self._end_descendants)
        self._stack_file = stack_file.open_for_c_library()
        faulthandler.enable(self._stack_file, all_threads=False)
        silence_dialogs_and_ctrl_c()
        signal.signal(signal.SIGTERM, self._on_terminate)
        self._stack_event = new_event(event_name("stack", self._pid))
        self._terminate_event = new_event(event_name("terminate", self._pid))
        _thread.start_new_thread(self._watch, ())  # the envs would see a `threading.Thread`

    def _watch(self) -> None:
        handles = [self._stack_event, self._terminate_event]
        if self._supervisor is not None:
            handles.append(self._supervisor)
        while True:
            for handle in multiprocessing.connection.wait(handles):
                if handle == self._stack_event:
                    self._write_stack()
                    continue
                if handle == self._supervisor:
                    handles.pop()  # it stays signalled
                _thread.interrupt_main(signal.SIGTERM)
                if signal.getsignal(signal.SIGINT) is ignore_signal:
                    signal.raise_signal(signal.SIGINT)  # only this signal ends a sleep

    def _write_stack(self) -> None:
        """As `faulthandler` would, which can write only its own thread's or all."""
        # Documented despite its name. Nothing else gives another thread's frame.
        innermost = sys._current_frames()[self._main_thread]  # noqa: SLF001
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_stack(innermost)
        ]
        text = "".join(["Stack (most recent call first):\n", *lines])
        os.write(self._stack_file, text.encode(errors="replace"))

    def is_orphaned(self) -> bool:
        return self._supervisor is None or is_signalled(self._supervisor)

    def is_in_fork(self) -> bool:
        return False

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        self.was_terminated = True
        self._worker.on_terminate()

    def _end_descendants(self) -> None:
        self._worker.on_exit()
        flush_streams()
        if self.is_orphaned():  # else the supervisor ends the group
            kill_group(self._pid)
        if self.was_terminated and not self._worker.was_closed_by_caller():
            os._exit(TERMINATED)


# Job objects, which hold a process and all that it starts. Nothing can leave ours.
#
# Each worker has one, in place of a process group. The lifeline is one around them all.


def _join_job(job: Handles) -> None:
    try:
        kernel32.AssignProcessToJobObject(job.handle, kernel32.GetCurrentProcess())
    except OSError as error:  # we are in a job that allows none inside it
        log.warning("processes that envs start may outlive them, for lack of a job: %s", error)


def find_descendants(pids: Collection[int]) -> "dict[int, list[Process]]":
    """Only those outside a worker's group matter, and there are none."""
    return {pid: [] for pid in pids}


def kill_descendants(processes: "Iterable[Process]") -> None:
    """`find_descendants` gives none."""


def job_signals_outlived() -> list[int]:
    """No other process can send one."""
    return []


keeping_job_handlers = contextlib.nullcontext


def adopt_orphans() -> None:
    """A worker's job holds them."""


def kill_orphans(ended_workers: Collection[int]) -> None:
    """They end with their worker's job."""


def open_lifeline() -> tuple[Handles, Handles]:
    """The supervisor's end, and the caller's."""
    job = Handles(kernel32.CreateJobObject(None, None))
    limits = kernel32.JobLimits()
    limits.basic.flags = kernel32.KILL_ON_JOB_CLOSE | kernel32.DIE_ON_UNHANDLED_EXCEPTION
    kind = kernel32.JOB_EXTENDED_LIMITS
    kernel32.SetInformationJobObject(job.handle, kind, ctypes.byref(limits), ctypes.sizeof(limits))
    return Handles(duplicate(job.handle)), job


class Lifeline:
    """A job that Windows ends when neither the caller nor the supervisor has it open.

    The supervisor's children are in it from their start, so there is nothing to do for each.
    """

    def __init__(self, descriptor: int) -> None:
        self._job = Handles(*inherited_handles(descriptor))

    def tie_own_group(self) -> None:
        _join_job(self._job)

    def is_cut(self) -> bool:
        """Never, since we hold it too. The channel tells that the caller is gone."""
        return False

    def hold(self) -> None: ...

    def open_tie(self, key: int) -> int | None:
        return None

    def tie(self, key: int, group: int) -> None: ...

    def keep_only(self, key: int) -> None: ...
