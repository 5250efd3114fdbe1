"""The main loop of a worker process."""

import atexit
import contextlib
import faulthandler
import io
import mmap
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from gym3lite._engine import system, wire
from gym3lite._engine.buffers import Buffers, Layout, is_opaque
from gym3lite._engine.process import fast_step, ring
from gym3lite._engine.process.polling import Poller
from gym3lite._engine.shard import WHOLE, Shard


class Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._pid, self._caller = os.getpid(), settings["caller"]
        self._terminated = False
        for descriptor in settings["descriptors"]:
            os.set_inheritable(descriptor, False)
        self._data, control, lifeline, *own = settings["descriptors"]
        files = [io.FileIO(fd, mode) for fd, mode in zip(own, ("r", "r", "r+", "w"), strict=True)]
        memory = mmap.mmap(control, 0)
        self._cells, self._requests, self._replies = ring.open_block(
            memory, settings["index"], files, settings["ordered"]
        )
        self._step_cell, self._report = (
            fast_step.open_step_cell(memory),
            fast_step.Report(memory, settings["index"]),
        )
        self._guard = system.start_guard(lifeline)
        atexit.register(self._end_group)  # registered first, so it runs last
        faulthandler.enable(self._replies.spill, all_threads=False)
        faulthandler.register(signal.SIGURG, self._replies.spill)
        signal.signal(signal.SIGINT, lambda number, frame: None)  # children get the default back
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # let a background group use the terminal
        signal.signal(signal.SIGTERM, self._on_terminate)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._poller = Poller(settings["polls"])
        self._go_home = system.homing(settings["core"])
        self._wake_pipe = select.poll()
        self._wake_pipe.register(self._requests.wake_pipe, select.POLLIN)
        self._shard = Shard(self._cells, self._open_buffers)  # type: ignore[arg-type]

    def run(self) -> None:
        try:
            self._serve()
        except (wire.Terminated, BrokenPipeError):
            pass
        finally:
            self._close_envs()

    def _serve(self) -> None:
        shard, step_cell, latest = self._shard, self._step_cell, self._requests.latest
        answered = step = 0
        outcome = wire.DONE, b""

        def has_work() -> bool:
            return step_cell[0] != step or latest() > answered

        while self._poller.poll(has_work) or self._sleep_until(has_work):
            if step_cell[0] != step:
                step, outcome = fast_step.follow(shard, step_cell, self._report, self._go_home)
                continue
            self._go_home()
            answered += 1
            code, row, payload, consumed = self._requests.get(answered)
            if row != WHOLE and self._cells[ring.CLOSING]:  # nobody will read a pool's queue now
                return
            code, payload = (
                outcome if code == wire.RECALL else wire.serve(shard, code, row, payload)
            )
            self._replies.put(answered, code, row, payload, consumed)
            if code == wire.FAILED:  # the caller may be asleep on another worker
                self._replies.wake()
            if latest() > answered:
                os.sched_yield()  # a caller that waits for this core can now keep our queue full

    def _sleep_until(self, has_work: Callable[[], bool]) -> bool:
        """Block for a request. Return False if none will come."""
        requests = self._requests
        requests.cells[ring.ASLEEP] = 1
        # The caller may have read the flag just before we set it, so the first sleep is short.
        milliseconds = 5
        while True:
            requests.drain()
            closing = self._cells[ring.CLOSING]
            if has_work():
                requests.cells[ring.ASLEEP] = 0
                return True
            if closing or os.getppid() != self._caller:
                return False
            if any(event & select.POLLHUP for _, event in self._wake_pipe.poll(milliseconds)):
                return False
            milliseconds = 1000

    def _open_buffers(self, layout: Layout) -> Buffers:
        return Buffers(layout, mmap.mmap(self._data, layout.size), is_opaque)

    def _close_envs(self) -> None:
        try:
            if os.getpid() == self._pid:
                self._shard.close()
        except wire.Terminated:
            pass
        except BaseException:
            with contextlib.suppress(OSError):
                traceback.print_exc()

    def _on_terminate(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # an env's fork inherited this handler
            _die_by(number)
        if not self._terminated:
            self._terminated = True
            raise wire.Terminated

    def _end_group(self) -> None:
        if os.getpid() != self._pid:
            return
        terminated, self._terminated = self._terminated, True
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        if self._guard:
            self._guard.kill()
            self._guard.wait()
        if os.getppid() != self._caller or not self._cells[ring.CLOSING]:
            system.kill_all(system.descendants(self._pid))  # nobody else may be left to do it
            if terminated and os.getppid() == self._caller:
                _die_by(signal.SIGTERM)
            os.killpg(0, signal.SIGKILL)


def _die_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
