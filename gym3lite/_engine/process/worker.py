"""The main loop of a worker process."""

import contextlib
import json
import traceback
from collections.abc import Callable

from gym3lite._engine import serving
from gym3lite._engine.buffers import Buffers, Layout, is_opaque
from gym3lite._engine.process import control, fast_step, posix
from gym3lite._engine.process.polling import Poller
from gym3lite._engine.process.ring import READER_ASLEEP
from gym3lite._engine.process.startup import WorkerSettings
from gym3lite._engine.protocol import DONE, FAILED, RECALL, WHOLE_SHARD, Terminated
from gym3lite._engine.shard import Shard

_FIRST_SLEEP, _LATER_SLEEPS = 0.005, 1.0


def main(settings: str) -> None:
    Worker(WorkerSettings(**json.loads(settings))).run()


class Worker:
    """Serves one shard, until the caller asks it to close or is gone."""

    def __init__(self, settings: WorkerSettings) -> None:
        modes = (
            "r",
            "r+",
            "r+",
            "r",
            "r",
            "r",
            "r+",
            "w",
        )  # in the order that ProcessLink passes them
        _, self._arrays_file, control_file, caller_pipe, *own_files = map(
            posix.inherited_file, settings.descriptors, modes
        )
        files, memory = control.WorkerFiles(*own_files), posix.map_file(control_file)
        self._block = control.ControlBlock(
            memory, settings.block_index, files, ordered=settings.ordered_memory
        )
        self._step_cell = control.open_step_cell(memory)
        self._lifetime = posix.WorkerLifetime(
            settings.caller_pid, caller_pipe, files.reply_spill, self._was_asked_to_close
        )
        self._poller = Poller(enabled=settings.polls)
        self._move_to_core = posix.core_mover(settings.core)
        self._request_pipe = posix.PipeWatcher([files.request_pipe])
        self._shard = Shard(self._block.cells, self._open_buffers)  # type: ignore[arg-type]

    def run(self) -> None:
        try:
            self._serve()
        except (Terminated, BrokenPipeError):
            pass
        finally:
            self._close_envs()

    def _serve(self) -> None:
        shard, step_cell, block = self._shard, self._step_cell, self._block
        requests, replies = block.requests, block.replies
        answered = last_fast_step = 0
        recall_reply = DONE, b""

        def has_work() -> bool:
            return step_cell[0] != last_fast_step or requests.latest() > answered

        while self._poller.poll(has_work) or self._sleep_until(has_work):
            if step_cell[0] != last_fast_step:
                last_fast_step, recall_reply = fast_step.serve(
                    shard, step_cell, block, self._move_to_core
                )
                continue
            self._move_to_core()
            answered += 1
            code, slot, payload, consumed = requests.get(answered)
            if slot != WHOLE_SHARD and block.cells[control.CLOSING]:
                return  # nobody will read a pool's queued steps
            code, payload = (
                recall_reply if code == RECALL else serving.serve(shard, code, slot, payload)
            )
            replies.put(answered, code, slot, payload, consumed)
            if code == FAILED:  # the caller may be asleep on another worker
                replies.wake()
            if requests.latest() > answered:
                posix.yield_core()  # a caller that waits for this core can now keep our queue full

    def _sleep_until(self, has_work: Callable[[], bool]) -> bool:
        """Block until there is work. Return False if none will come."""
        requests = self._block.requests
        requests.cells[READER_ASLEEP] = 1
        # The caller may have read the flag just before we set it, so the first sleep is short.
        seconds = _FIRST_SLEEP
        while True:
            requests.drain_pipe()
            closing = self._block.cells[control.CLOSING]  # read first: earlier work is still done
            if has_work():
                requests.cells[READER_ASLEEP] = 0
                return True
            if closing or self._lifetime.caller_is_gone() or self._request_pipe.hung_up(seconds):
                return False
            seconds = _LATER_SLEEPS

    def _was_asked_to_close(self) -> bool:
        return bool(self._block.cells[control.CLOSING])

    def _open_buffers(self, layout: Layout) -> Buffers:
        return Buffers(layout, posix.map_file(self._arrays_file), is_opaque)

    def _close_envs(self) -> None:
        try:
            if not self._lifetime.is_in_fork():
                self._shard.close()
        except Terminated:
            pass
        except BaseException:
            with contextlib.suppress(OSError):
                traceback.print_exc()
