"""Shards in worker processes on this machine."""

import contextlib
import mmap
import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from gym3lite._engine import system, wire
from gym3lite._engine.buffers import Buffers, Layout, is_opaque
from gym3lite._engine.process import fast_step, ring
from gym3lite._engine.process.fast_step import DONE, LENGTH, RECALL_IT
from gym3lite._engine.process.link import EXIT_SECONDS, ProcessLink, open_pipe
from gym3lite._engine.process.polling import POLL_SECONDS, WAKE_UP_SECONDS, Poller
from gym3lite._engine.shard import WHOLE
from gym3lite._engine.transports.base import Receiver, Request
from gym3lite._engine.transports.remote import HEALTH_CHECK_SECONDS, RemoteTransport
from gym3lite._util.interrupts import HeldInterrupts

_TURNS = 600  # about POLL_SECONDS, on a core of our own
_DESCRIPTORS_PER_WORKER = 5
_BYTES_PER_WORKER = 16 << 20  # the least that an interpreter with numpy takes

_live: "weakref.WeakSet[ProcessTransport]" = weakref.WeakSet()


class ProcessTransport(RemoteTransport[ProcessLink]):
    polls = True

    def __init__(self, spans: list[range], timeout: float | None) -> None:
        super().__init__(spans, timeout)
        system.require_workers()
        purpose = f"{len(spans)} workers"
        system.check_descriptors(16 + _DESCRIPTORS_PER_WORKER * len(spans), purpose)
        system.check_memory(_BYTES_PER_WORKER * len(spans), purpose)
        self._asked_at: float | None = None
        self._closed = False
        self._ordered = system.ORDERED_MEMORY
        self._cores = len(system.allowed_cores())
        self._poller = Poller(self.polls)
        self._wake_pipes = select.poll()
        # Nothing is ever written to the lifeline: each worker's guard waits for it to close.
        lifeline_out, lifeline_in = open_pipe(blocking=True)
        self._files = [system.anonymous_file(), system.anonymous_file(), lifeline_out, lifeline_in]
        self._files[1].truncate(ring.BLOCK * len(spans) + mmap.PAGESIZE)
        self._control = mmap.mmap(self._files[1].fileno(), 0)
        self._step_cell = fast_step.open_step_cell(self._control)
        self._finished_step = 0
        self._reports: list[tuple[memoryview, memoryview, Receiver]] = []
        self._idle = True  # false if a request may be open
        _live.add(self)
        try:
            for index in range(len(spans)):
                with HeldInterrupts():
                    self.links.append(self._connect(index))
        except BaseException:
            self.close(hurry=True)
            raise

    def _connect(self, index: int) -> ProcessLink:
        # With a worker per core and the caller as well, the kernel finds two workers on one core
        # as balanced as any other placement, and leaves them there.
        cores = system.allowed_cores()
        settings = {
            "index": index,
            "caller": os.getpid(),
            "path": [os.fspath(entry) for entry in sys.path],
            "ordered": self._ordered,
            "polls": self.polls,
            "core": cores[index % len(cores)] if len(self.spans) % len(cores) == 0 else None,
        }
        link = ProcessLink(self._control, self._files[:3], settings)
        self._wake_pipes = select.poll()
        for one in [*self.links[:index], link, *self.links[index + 1 :]]:
            self._wake_pipes.register(one.replies.wake_pipe, select.POLLIN)
        return link

    def allocate(self, layout: Layout) -> Buffers:
        self._files[0].truncate(layout.size)
        return Buffers(layout, mmap.mmap(self._files[0].fileno(), layout.size), is_opaque)

    def submit(self, requests: Iterable[Request]) -> None:
        self._idle = False
        super().submit(requests)

    def allow_fast_steps(self, receivers: Sequence[Receiver]) -> None:
        if self._ordered:
            pairs = zip(self.links, receivers, strict=True)
            self._reports = [(link.report.cells, link.report.text, one) for link, one in pairs]

    def start_fast_step(self, code: int) -> bool:
        if self._poller.resting or not self._reports:
            return False
        self._step_cell[0] = (self._finished_step | fast_step.STRIDE - 1) + 1 + code
        for link in self.links:
            if link.requests.cells[ring.ASLEEP]:
                link.requests.wake()
        return True

    def wait(self, enough: Callable[[], bool] | None = None) -> None:
        if self.failure:
            self.check()
        step = self._step_cell[0]
        if step != self._finished_step:
            # Turns, not time: one yield may last a whole step of the worker that shares our core.
            started, turns = monotonic(), _TURNS
            for cells, text, receiver in self._reports:
                while cells[DONE] != step and turns:
                    os.sched_yield()
                    turns -= 1
                if cells[DONE] != step or cells[LENGTH] == RECALL_IT:
                    self._recall(receiver)
                else:
                    receiver.infos = text[: cells[LENGTH]].tobytes() if cells[LENGTH] else b""
            self._finished_step = step
            waited = monotonic() - started
            if waited > POLL_SECONDS or not turns:
                self._account_for(waited, gave_up=not turns)
            elif self._idle:
                self._poller.balance += WAKE_UP_SECONDS
                return
        if not self._idle or monotonic() > self._next_hang_up_check:
            super().wait(enough)
            self._idle = not any(link.open for link in self.links)

    def _recall(self, receiver: Receiver) -> None:
        request = Request(receiver.shard, wire.RECALL, WHOLE, b"", "act()", True, receiver.accept)
        self.submit([request])

    def _account_for(self, waited: float, gave_up: bool) -> None:
        """Tell the poller how much of a long fast step the workers' own work does not explain."""
        busy = [cells[fast_step.BUSY] / 1e9 for cells, _, _ in self._reports]
        lost = waited - max(*busy, sum(busy) / self._cores)
        if gave_up or lost > POLL_SECONDS:
            self._poller.stalled(max(lost, POLL_SECONDS))
        else:
            self._poller.balance += 3 * WAKE_UP_SECONDS  # the caller's sleep, and the requests

    def _pause(self, link: ProcessLink | None) -> None:
        busy = [link] if link else [one for one in self.links if one.open]

        def arrived() -> bool:
            return any(one.replies.latest() > one.answered for one in busy)

        if self._poller.poll(arrived):
            return
        for one in busy:
            one.replies.cells[ring.ASLEEP] = 1
        os.sched_yield()  # a system call, so that the flags are out before we look again
        events = [] if arrived() else self._wake_pipes.poll(HEALTH_CHECK_SECONDS * 1000)
        self.check()
        for one in busy:
            one.replies.cells[ring.ASLEEP] = 0
        ringing = dict(events)
        for one in self.links:
            if one.replies.wake_pipe.fileno() in ringing:
                one.replies.drain()

    def _some_link_hung_up(self) -> bool:
        return any(event & select.POLLHUP for _, event in self._wake_pipes.poll(0))

    def begin_close(self) -> None:
        if self._closed or self._asked_at is not None:
            return
        super().begin_close()
        with self.lock:  # a thread that is waiting notices within a tick, and lets go
            for link in self.links:
                link.ask_to_close()
            self._asked_at = monotonic()

    def close(self, hurry: bool = False) -> None:
        with HeldInterrupts():
            self.begin_close()
            with self.lock:
                if self._closed:
                    return
                if hurry:
                    self._asked_at = monotonic() - system.TERMINATE_AFTER + EXIT_SECONDS
                try:
                    while self._terminate_if_due():
                        for other in list(_live):  # those closing with us share the time limit
                            other._terminate_if_due()
                        time.sleep(0.002)
                finally:
                    for link in self.links:
                        link.kill()
                    self._release()

    def _terminate_if_due(self) -> bool:
        """Send SIGTERM when it is due. Return whether the workers deserve more time."""
        if self._asked_at is None:
            return False
        waited = monotonic() - self._asked_at
        running = [link for link in self.links if link.process.poll() is None]
        if waited > system.TERMINATE_AFTER:
            for link in running:
                link.terminate()
        return bool(running) and waited < system.KILL_AFTER

    def _release(self) -> None:
        self._closed, self.links, self._reports = True, [], []
        _live.discard(self)
        for file in self._files:
            file.close()
        self._step_cell.release()
        with contextlib.suppress(BufferError):  # a traceback still holds a view
            self._control.close()

    def _disown(self) -> None:
        """In a fork of the caller: neither keep the workers alive nor end them."""
        self.lock = threading.RLock()
        self.failure = RuntimeError(
            "this env belongs to the process that made it, and cannot be used from a fork"
        )
        for link in self.links:
            link.process.returncode = 0
            link.release()
        self._release()


def _disown_all() -> None:
    for transport in list(_live):
        transport._disown()


system.after_fork(_disown_all)
