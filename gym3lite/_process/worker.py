"""The main loop of a worker process."""

import contextlib
import json
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial

from gym3lite._engine import serving
from gym3lite._engine.buffers import Buffers, Layout, is_opaque
from gym3lite._engine.failure_reports import describe_failure
from gym3lite._engine.protocol import (
    CLOSE_FAILED,
    DONE,
    FAST_STEP_FAILED,
    RECALL,
    WHOLE_SHARD,
    Terminated,
    failure_in,
)
from gym3lite._engine.shard import Shard
from gym3lite._interrupts import HeldInterrupts
from gym3lite._process import control, fast_step, system
from gym3lite._process.control import CUT_OFF, SERVING, STAGE
from gym3lite._process.polling import Poller
from gym3lite._process.script import multiprocess, output
from gym3lite._process.startup import WorkerSettings
from gym3lite._process.system import exiting


def main(argument: str, script: bytes) -> None:
    """For a worker that is a fresh interpreter."""
    fields, inherited = json.loads(argument)
    settings = WorkerSettings(*fields)
    set_up_process(script, settings.shared, inherited)
    sys.exit(run(settings, exiting.wait_for_threads))


def set_up_process(script: bytes, shared: Sequence[int], inherited: Sequence[int]) -> None:
    """Call before importing any of the user's modules. A fork inherits this from its template."""
    system.fill_standard_descriptors()
    system.register_exit_hooks()
    for descriptor in inherited:
        system.inherited_file(descriptor, "r")
    pickle.loads(script).apply(partial(output.send, control.SharedFiles.inherit(shared)))


def run(settings: WorkerSettings, end: Callable[[], None]) -> int:
    """Serve, and then call `end`. If that does not exit, return the exit code."""
    HeldInterrupts.disable()
    pid = os.getpid()

    def serve() -> None:
        Worker(settings).run()
        if os.getpid() == pid:  # else an env has forked, and this is its child
            end()

    return multiprocess.run_as_child(serve, multiprocess.Identity(*settings.identity))


class Worker:
    """Serves one shard, until it is asked to close or its caller is gone."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._shared = control.SharedFiles.inherit(settings.shared)
        files = control.WorkerFiles.inherit(settings.own)
        memory = system.map_file(self._shared.control)
        self._block = control.ControlBlock(memory, settings.block_index, files)
        self._cells = self._block.cells
        self._step_cell = control.open_step_cell(memory)
        self._poller = Poller(enabled=settings.polls)
        self._move_to_core = system.core_mover(settings.core)
        self._shard = Shard(self._cells, self._open_buffers)  # type: ignore[arg-type]
        self._can_be_interrupted = False
        self._fast_step_reply = DONE, b""
        caller = multiprocess.Identity(*settings.identity).parent_pid, settings.outlived_signals
        self._lifetime = system.WorkerLifetime(self, settings.supervisor_pid, files.stack, caller)

    def run(self) -> None:
        try:
            self._interruptibly(self._serve)
        except BrokenPipeError:
            pass
        finally:
            self._close_envs()

    def _interruptibly(self, function: Callable[[], None]) -> None:
        with contextlib.suppress(Terminated):
            try:
                self._can_be_interrupted = True
                function()
            finally:
                self._can_be_interrupted = False

    def on_terminate(self) -> None:
        """Any SIGTERM ends the serving. A later stage ends only by one that is meant for it."""
        if self._can_be_interrupted and (self._cells[STAGE] == SERVING or self.is_cut_off()):
            self._can_be_interrupted = False
            raise Terminated

    def is_cut_off(self) -> bool:
        return self._cells[STAGE] == self._cells[CUT_OFF]

    def on_exit(self) -> None:
        self._can_be_interrupted = False
        self._cells[STAGE] = control.EXITING
        del self._shard  # our signal handler may be kept to the end, and ALE reports that as a leak

    def was_closed_by_caller(self) -> bool:
        return self._cells[control.CLOSING] == control.BY_CALLER

    def _serve(self) -> None:
        if self._lifetime.was_terminated:  # while it started
            return
        shard = self._shard
        step_cell = self._step_cell
        block = self._block
        requests = block.requests
        replies = block.replies
        answered = 0
        last_fast_step = step_cell[0]  # a replacement starts after some steps

        def has_work() -> bool:
            return step_cell[0] != last_fast_step or requests.latest() > answered

        polls = True
        while (polls and self._poller.poll(has_work)) or self._sleep_until(has_work):
            if system.REORDERS_STORES:  # a RECALL must not be seen before its step
                system.fence()
            if step_cell[0] != last_fast_step:
                last_fast_step, self._fast_step_reply = fast_step.serve(
                    shard, step_cell, block, self._move_to_core, answered
                )
                polls = bool(last_fast_step & fast_step.POLLS)
                continue
            polls = True
            self._move_to_core()
            answered += 1
            code, slot, payload, consumed = requests.get(answered)
            if code == RECALL:
                code, payload = self._fast_step_reply
            else:
                code, payload = serving.serve(shard, code, slot, payload)
            replies.put(answered, code, slot, payload, consumed)
            del payload  # it may be large
            if code != DONE:  # the caller may be asleep on another worker
                replies.bell.ring()
            if requests.latest() > answered:
                system.yield_core()  # a caller that waits for this core can now keep our queue full

    def _sleep_until(self, has_work: Callable[[], bool]) -> bool:
        """Block until there is work. Return False if none will come."""
        requests = self._block.requests
        requests.begin_sleep()
        while not (self._cells[control.CLOSING] or has_work()):
            if self._lifetime.is_orphaned() or not requests.bell.wait():
                break
        requests.end_sleep()
        return has_work()  # what came before a request to close is still done

    def _open_buffers(self, layout: Layout) -> Buffers:
        return Buffers(layout, system.map_file(self._shared.arrays), is_opaque)

    def _close_envs(self) -> None:
        slots = self._shard.slots
        step_failure = failure_in(*self._fast_step_reply)
        if step_failure and self.was_closed_by_caller():  # which may not have asked for it
            self._send_unasked(FAST_STEP_FAILED, pickle.dumps(step_failure))
        while not self._lifetime.is_in_fork():
            if not slots:
                # What remains is to wait for the envs' threads, and to run their exit handlers.
                self._cells[STAGE] = control.ENVS_CLOSED
                self._can_be_interrupted = True
                return
            self._cells[STAGE] = index = slots[0].index
            try:
                self._interruptibly(slots.pop(0).close)
            except BaseException as error:
                with contextlib.suppress(OSError):
                    if self.was_closed_by_caller() and not self._lifetime.is_in_fork():
                        failure = pickle.dumps(describe_failure(error, index))
                        self._send_unasked(CLOSE_FAILED, failure)
                    else:
                        traceback.print_exc()

    def _send_unasked(self, code: int, payload: bytes) -> None:
        replies = self._block.replies
        with contextlib.suppress(BrokenPipeError):  # the caller has died since
            replies.put(replies.latest() + 1, code, WHOLE_SHARD, payload, consumed=0)
