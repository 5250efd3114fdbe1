"""A worker's own signals and its end.

Windows cannot send a signal to another process. So a thread waits for events, and has the main
thread run its SIGTERM handler. That ends `time.sleep`, but no other call that blocks.
"""

import _thread
import _winapi
import contextlib
import faulthandler
import os
import signal
import sys
import traceback
from types import FrameType

from gym3lite._process.system.common import Worker, flush_streams, last_acts
from gym3lite._process.system.windows import jobs, processes
from gym3lite._process.system.windows.files import File
from gym3lite._process.system.windows.handles import is_signalled, open_process
from gym3lite._process.system.windows.pipes import new_event


class WorkerLifetime:
    """Handles a worker's signals, and makes sure that what it starts does not outlive it.

    :param supervisor: its parent. When that dies, the worker is terminated.
    :param stack_file: gets the Python stack on a crash, and when the caller asks for it
    """

    def __init__(self, worker: Worker, supervisor: int, stack_file: File) -> None:
        self._worker, self._pid, self._main_thread = worker, os.getpid(), _thread.get_ident()
        self._supervisor: int | None = None
        with contextlib.suppress(OSError):
            self._supervisor = open_process(supervisor, _winapi.SYNCHRONIZE).handle
        self.was_terminated = self._supervisor is None
        jobs.join(jobs.open_group(self._pid))
        last_acts.append(self._end_descendants)
        self._stack_file = stack_file.open_for_c_library()
        faulthandler.enable(self._stack_file, all_threads=False)
        processes.leave_the_desktop_alone()
        signal.signal(signal.SIGTERM, self._on_terminate)
        events = [new_event(processes.event_name(one, self._pid)) for one in ("stack", "terminate")]
        # Not a `threading.Thread`, which the envs would see.
        _thread.start_new_thread(self._watch, ([*filter(None, [*events, self._supervisor])],))

    def _watch(self, handles: list[int]) -> None:
        for_all = False
        while True:
            index = _winapi.WaitForMultipleObjects(handles, for_all, _winapi.INFINITE)
            if index == 0:
                self._write_stack()
                continue
            if handles[index] == self._supervisor:
                del handles[index]
            _thread.interrupt_main(signal.SIGTERM)
            if signal.getsignal(signal.SIGINT) is processes.ignore_signal:
                signal.raise_signal(signal.SIGINT)  # only this one ends a sleep

    def _write_stack(self) -> None:
        """As `faulthandler` would, which can write only its own thread's or all."""
        lines = [
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_stack(sys._current_frames()[self._main_thread])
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
            jobs.kill_group(self._pid)
        if self.was_terminated and not self._worker.was_closed_by_caller():
            os._exit(processes.TERMINATED)
