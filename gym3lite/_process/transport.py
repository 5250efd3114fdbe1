"""The transport whose shards are in worker processes on this machine."""

import contextlib
import math
import mmap
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from gym3lite._engine import limits
from gym3lite._engine.buffers import Buffers, Layout, RowMap, is_opaque
from gym3lite._engine.protocol import ACT, RECALL, WHOLE_SHARD, Request
from gym3lite._engine.remote import (
    HANG_UP_CHECK_SECONDS,
    HEALTH_CHECK_SECONDS,
    Keeper,
    RemoteOptions,
    RemoteTransport,
)
from gym3lite._engine.transport import Receiver, Restarter
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.closing import log_all
from gym3lite._process import control, system
from gym3lite._process.ending import Ending, note_descendants
from gym3lite._process.fast_stepper import FastStepper
from gym3lite._process.link import ProcessLink, Supervisors
from gym3lite._process.polling import Poller
from gym3lite._process.script.multiprocess import new_identity
from gym3lite._process.script.output import STAMP, OutputReader
from gym3lite._process.startup import WorkerSettings
from gym3lite._process.system import bells
from gym3lite.errors import SubprocError

_live: "weakref.WeakSet[ProcessTransport]" = weakref.WeakSet()


class ProcessTransport(RemoteTransport[ProcessLink]):
    """Starts the workers, shares the batch's arrays with them, waits for them and ends them."""

    polls = True
    is_local = True

    def __init__(self, row_map: RowMap, options: RemoteOptions) -> None:
        super().__init__(row_map, options)
        self._refuse_unless_room(len(row_map.shard_slots))
        self._cores = system.allowed_cores()
        self._poller = Poller(enabled=self.polls)
        self._shared = control.SharedFiles(
            *(system.anonymous_file() for _ in control.SharedFiles._fields)
        )
        self._supervisors = Supervisors(self._shared, options)
        self._control_maps: list[mmap.mmap] = []  # a new one each time the file grows
        self._map_control(len(row_map.shard_slots))
        self._step_cell = control.open_step_cell(self._control_maps[0])
        self._output = OutputReader(self._shared.output, self._control_maps[0])
        self._stepper: FastStepper | None = None
        self._no_open_requests = True
        self._waking_pipe: tuple[system.Pipe, ...] = ()
        self._is_asleep = False
        self._shard_of_pipe: dict[object, int] = {}  # for a keeper
        self._closing = False
        self._closed = False
        _live.add(self)
        try:
            self.regroup(row_map.shard_slots)
        except BaseException:
            self.close(hurry=True)
            raise

    def _refuse_unless_room(self, workers: int) -> None:
        """The workers that have built an env show what each of the others will take."""
        pids = [link.process.pid for link in self.links]
        limits.check_workers(workers, pids, descriptors_each=3 if bells.HAS_SEMAPHORES else 5)

    def _map_control(self, workers: int) -> None:
        self._shared.control.truncate(control.size_for(workers))
        self._control_maps.append(system.map_file(self._shared.control))

    def _make_room(self, workers: int) -> None:
        if self.links:  # the constructor has done this for the first workers
            self._refuse_unless_room(workers)
            self._map_control(workers)
        self._supervisors.prepare(workers)

    def _connect(self, shard: int) -> ProcessLink:
        # With a worker per core and the caller as well, the kernel finds two workers on one core
        # as balanced as any other placement, and leaves them there.
        cores = self._cores
        fills_the_cores = len(self.row_map.shard_slots) % len(cores) == 0
        name = self._options.conventions.process_name.format(shard)
        settings = WorkerSettings(
            block_index=shard,
            polls=self.polls,
            core=cores[shard % len(cores)] if fills_the_cores else None,
            identity=new_identity(name, forks=bool(self._options.inheritance)),
            outlived_signals=system.job_signals_outlived(),
        )
        supervisor = self._supervisors.running(shard)
        close_timeout = self._options.close_timeout
        pipes = self._watched_pipes()
        link = ProcessLink(
            self._control_maps[-1], supervisor, settings, close_timeout, pipes[0] if pipes else None
        )
        if self._stepper:
            self._stepper.connect([*self.links[:shard], link, *self.links[shard + 1 :]])
        self._reply_pipes = system.PipeWatcher([*pipes, link.replies.bell.pipe])
        return link

    def _watched_pipes(self) -> list[system.Pipe]:
        links = (link for link in self.links if not (link.released or link.is_down))
        return [*(link.replies.bell.pipe for link in links), *self._waking_pipe[:1]]

    def allow_waking(self) -> None:
        self._waking_pipe = system.open_pipe(self._watched_pipes()[0])
        self._reply_pipes = system.PipeWatcher(self._watched_pipes())

    def wake(self) -> None:
        if self._is_asleep:
            with contextlib.suppress(ValueError, OSError):  # we have just been closed
                self._waking_pipe[1].write(b"!")

    def take_replies(self, enough: Callable[[], bool], seconds: float) -> None:
        """Each worker rings for every reply, so with hundreds we need look only at those."""
        self.check()
        self._is_asleep = True
        seconds = 0 if enough() else min(seconds, HEALTH_CHECK_SECONDS)
        readable: list[Any] = self._reply_pipes.wait(seconds)
        self._is_asleep = False
        self.check()
        for pipe in readable:
            is_hung_up = not pipe.read(4096)
            if (shard := self._shard_of_pipe.get(pipe)) is None:
                continue
            if is_hung_up:
                self._check_shard(shard)
            else:
                self._collect(self.links[shard])
        if perf_counter() > self._next_health_check:
            self._check_health()
        self._deliver_output()

    def keep_by(self, keeper: Keeper) -> None:
        super().keep_by(keeper)
        for shard in range(len(self.links)):
            self._always_ring(shard)

    def _always_ring(self, shard: int) -> None:
        replies = self.links[shard].replies
        replies.begin_sleep()
        self._shard_of_pipe[replies.bell.pipe] = shard

    def take_down(self, shard: int) -> None:
        self._output.deliver()
        self._shard_of_pipe.pop(self.links[shard].replies.bell.pipe, None)
        super().take_down(shard)
        self._reply_pipes = system.PipeWatcher(self._watched_pipes())

    def reconnect(self, shard: int) -> None:
        log_all(self._take_last_errors(shard, self.links[shard]))
        super().reconnect(shard)
        self._always_ring(shard)

    def forbid_new_shards(self) -> None:
        for file in self._shared.boot, self._shared.arrays, self._shared.control:
            file.close()

    def local_pid(self, shard: int) -> int:
        return self.links[shard].process.pid

    def expect_termination(self, pid: int) -> None:
        for link in self.links:
            if link.process.pid == pid and not link.released:
                link.block.cells[control.CUT_OFF] = control.SERVING

    def allocate(self, layout: Layout) -> Buffers:
        self._shared.arrays.truncate(layout.size)
        return Buffers(layout, system.map_file(self._shared.arrays), is_opaque)

    def submit(self, requests: Iterable[Request]) -> None:
        self._no_open_requests = False
        if len(requests := list(requests)) > 1:
            here = system.current_core()  # a worker on our core may take it, so those come last
            requests.sort(key=lambda request: self.links[request.shard].core == here)
        super().submit(requests)

    # Fast steps. fast_step.py has the diagram.

    def allow_fast_steps(self, receivers: Sequence[Receiver]) -> None:
        cores = len(self._cores)
        self._stepper = FastStepper(self._step_cell, self.links, receivers, self._poller, cores)

    def start_fast_step(self, code: int) -> bool:
        if not self._stepper:
            return False
        try:
            self._stepper.start(code)
        except ValueError:
            self.check()  # as in `wait`
            raise
        return True

    def wait(self, enough: Callable[[], bool] | None = None, deadline: float = math.inf) -> None:
        if self.failure:
            self.check()
        try:
            stepper = self._stepper
            if stepper and self._step_cell[0] != stepper.finished:
                was_recalled = None if self._no_open_requests else self._was_recalled
                if all_were_alive_at := stepper.finish(enough, self._recall, was_recalled):
                    self._next_hang_up_check = all_were_alive_at + HANG_UP_CHECK_SECONDS
                    self._next_health_check = all_were_alive_at + HEALTH_CHECK_SECONDS
                if self._no_open_requests:
                    return
            if not self._no_open_requests or perf_counter() > self._next_hang_up_check:
                super().wait(enough, deadline)
                self._no_open_requests = self.is_idle
        except ValueError:
            self.check()  # a signal handler may have closed us, and released the memory
            raise
        finally:  # as `_deliver_output`, but with no call on the fast path
            if self._output.cells[STAMP] != self._output.seen:
                self._output.deliver()

    def _was_recalled(self, shard: int) -> bool:
        """Whether a wait that Ctrl-C cut short has already sent this shard a RECALL."""
        self._dispatch()
        return bool(self.links[shard].open)  # a fast step starts with no other request open

    def _recall(self, receiver: Receiver) -> None:
        request = Request(receiver.shard, RECALL, WHOLE_SHARD, b"", ACT, receiver.accept)
        self.submit([request])

    # Waiting for messages

    def _pause(
        self, link: ProcessLink | None, seconds: float, enough: Callable[[], bool] | None
    ) -> None:
        self._deliver_output()
        self.check()  # a log handler may have closed us
        awaited = [link] if link else [other for other in self.links if other.open]

        def arrived() -> bool:
            return any(worker.replies.latest() > worker.answered for worker in awaited)

        if self._poller.poll(arrived):
            return
        for worker in awaited:
            worker.replies.begin_sleep()
        system.yield_core()  # a worker on our core may answer, which saves a pool a wake-up
        self._is_asleep = bool(self._waking_pipe)
        is_done = arrived() or (enough and enough())
        readable = set() if is_done else set(self._reply_pipes.wait(seconds))
        self._is_asleep = False
        self.check()
        if self._waking_pipe and self._waking_pipe[0] in readable:
            self._waking_pipe[0].read(4096)
        for worker in awaited:
            worker.replies.end_sleep()
        for worker in self.links:
            if worker.replies.bell.pipe in readable:
                worker.replies.bell.drain()

    def _deliver_output(self) -> None:
        if self._output.cells[STAMP] != self._output.seen:
            self._output.deliver()

    def _some_link_hung_up(self) -> bool:
        return self._reply_pipes.hung_up()

    def _all_are_idle_and_well(self) -> bool:
        return self._supervisors.all_run() and all(map(ProcessLink.is_idle_and_well, self.links))

    def _lose(self, shard: int, error: SubprocError, restarter: Restarter | None = None) -> None:
        link = self.links[shard]
        self._output.deliver()  # so that its last output comes before the report of its loss
        try:
            super()._lose(shard, error, restarter)
        finally:
            with HeldInterrupts():
                log_all(self._take_last_errors(shard, link))
                if not self.keeper and all(other.released for other in self.links):
                    self._end_supervisors()

    # Closing

    def begin_close(self) -> None:
        if self._closed or self._closing:
            return
        super().begin_close()
        with self.lock:  # a thread that is waiting soon notices the failure, and releases it
            links = [link for link in self.links if not (link.released or link.ending)]
            note_descendants(link.process for link in links)
            for link in links:
                link.ask_to_close(self._patience_with(link))
            self._closing = True

    def close(self, *, hurry: bool = False) -> None:
        with HeldInterrupts():
            self.begin_close()
            with self.lock:
                if self._closed:
                    return
                if hurry:
                    for ending in self._endings():
                        ending.hurry()
                try:
                    self._wait_for_workers_to_end()
                finally:
                    links = self.links
                    self.kill_workers()
                    for link in links:
                        link.kill()
                    try:
                        self._end_supervisors()
                    finally:
                        self._release()
                self._report(map(self._take_last_errors, range(len(links)), links), hurry=hurry)

    def _end_supervisors(self) -> None:
        try:
            self._output.deliver()  # else they would print what is unread, as if we had died
        finally:
            self._supervisors.end()

    def _endings(self) -> list[Ending]:
        return [link.ending for link in self.links if link.ending and not link.released]

    def advance_endings(self) -> bool:
        """Return whether some worker is still closing."""
        still_closing = [ending for ending in self._endings() if ending.advance()]
        return bool(still_closing)

    def kill_workers(self) -> None:
        """Kill the workers that are closing, and do not wait for them."""
        workers = [ending.worker for ending in self._endings()]
        note_descendants(workers)
        for worker in workers:
            worker.kill()

    def _wait_for_workers_to_end(self) -> None:
        """Other batches that are closing too, as a ConcatEnv's do, must not wait for their turn."""
        while self.advance_endings():
            if HeldInterrupts.is_pending():
                _for_other_transports(ProcessTransport.kill_workers, own=self)
                return
            _for_other_transports(ProcessTransport.advance_endings, own=self)
            self._deliver_output()
            time.sleep(0.002)

    def _take_last_errors(self, shard: int, link: ProcessLink) -> list[SubprocError]:
        last_words, link.last_words = link.last_words, None
        return self._last_errors(shard, last_words) if last_words else []

    def _release(self) -> None:
        self._closed = True
        self.links = []
        self._stepper = None
        self._options = self._options._replace(script=None, inheritance=None)
        self._supervisors.release()
        _live.discard(self)
        for file in *self._shared, *self._waking_pipe:
            file.close()
        self._step_cell.release()
        self._output.release()
        for memory in self._control_maps:
            with contextlib.suppress(BufferError):  # a traceback still holds a view
                memory.close()

    def disown(self) -> None:
        """In a fork of the caller: neither keep the workers alive nor end them."""
        self.lock = threading.RLock()
        self.failure = RuntimeError(
            "this env belongs to the process that made it, and cannot be used from a fork"
        )
        for link in self.links:
            link.release()
        self._supervisors.disown()
        self._release()


def _for_other_transports(
    action: Callable[[ProcessTransport], object], own: ProcessTransport
) -> None:
    """Skip the transports that another thread is using."""
    for transport in list(_live):
        if transport is not own and transport.lock.acquire(blocking=False):
            try:
                action(transport)
            finally:
                transport.lock.release()


def _disown_all() -> None:
    for transport in list(_live):
        transport.disown()


system.after_fork(_disown_all)
