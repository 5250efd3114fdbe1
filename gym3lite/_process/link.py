"""The caller's end of one worker process."""

import contextlib
import mmap
import time
from functools import partial

from gym3lite._engine.protocol import IMPORTING, PROGRESS, RUNNING_SLOT, WHOLE_SHARD, Request
from gym3lite._engine.remote import HEALTH_CHECK_SECONDS, Death, Link
from gym3lite._interrupts import HeldInterrupts
from gym3lite._process import control, system
from gym3lite._process.ending import EXIT_SECONDS, Ending, WorkerProcess, note_descendants
from gym3lite._process.startup import WorkerSettings
from gym3lite._process.supervisor_link import SupervisorLink


class ProcessLink(Link):
    """Starts a worker, exchanges messages with it, and ends it with all that it started.

    :param watched_with: the reply pipe of another worker of the batch
    """

    def __init__(
        self,
        memory: mmap.mmap,
        supervisor: SupervisorLink,
        settings: WorkerSettings,
        close_timeout: float,
        watched_with: system.Pipe | None,
    ) -> None:
        super().__init__()
        self._close_timeout, self.core = close_timeout, settings.core
        self._supervisor = supervisor.process
        self.released = False
        self.ending: Ending | None = None
        self.last_stage = control.SERVING  # known once it is released
        with contextlib.ExitStack() as on_error:
            keep = on_error.enter_context
            request_spill = keep(system.anonymous_file())
            reply_spill = keep(system.anonymous_file())
            request_reader, request_writer = map(keep, system.open_pipe())
            reply_reader, reply_writer = map(keep, system.open_pipe(watched_with))
            self._stack_file = keep(system.stack_file(reply_spill))
            ours = control.WorkerFiles(
                request_spill, request_writer, reply_spill, reply_reader, self._stack_file
            )
            theirs = ours._replace(request_pipe=request_reader, reply_pipe=reply_writer)
            self._files = [*ours, request_reader]  # while we hold that, no write gets SIGPIPE
            self.block = control.ControlBlock(
                memory, settings.block_index, ours, ordered=settings.ordered_memory
            )
            on_error.callback(self.block.release)
            self.requests, self.replies = self.block.requests, self.block.replies
            self.requests.clear()
            self.replies.clear()
            cells = self.block.cells
            cells[RUNNING_SLOT], cells[control.CLOSING], cells[control.EXIT_CODE] = IMPORTING, 0, 0
            cells[control.STAGE] = cells[control.CUT_OFF] = control.SERVING
            self._reply_pipe = system.PipeWatcher([reply_reader])
            pid = supervisor.start_worker(settings, theirs)
            has_vanished = partial(_has_vanished, pid, self._reply_pipe, supervisor.process)
            self.process = WorkerProcess(pid, cells, has_vanished)
            reply_writer.close()
            on_error.pop_all()

    def flush(self) -> None:
        requests, answered = self.requests, self.answered
        for request in self.open:
            if request.number > requests.cells[control.LATEST]:
                if request.number > answered + control.WINDOW:
                    return
                requests.put(request.number, request.code, request.slot, request.payload, answered)

    def reply(self, request: Request) -> tuple[int, bytes] | None:
        if self.replies.latest() < request.number:
            return None
        code, _, payload, _ = self.replies.get(request.number)
        return code, payload

    def free_space(self) -> None:
        self.requests.free_spill()
        self.replies.free_spill()
        super().free_space()

    def status(self) -> tuple[int, int]:
        return self.block.cells[RUNNING_SLOT], self.block.cells[PROGRESS]

    def death(self) -> Death | None:
        has_stopped = self.block.cells[control.STAGE] != control.SERVING
        if has_stopped or self._reply_pipe.hung_up():
            self.process.wait(EXIT_SECONDS)  # it is usually gone a moment later
        if (code := self.process.exit_code()) is not None:
            cause = f"worker {self.process.pid} {system.describe_exit(code)}"
            return Death(cause, code, self._written_stack())
        if not self._supervisor.is_running():
            pid, code = self._supervisor.pid, self._supervisor.exit_code
            return Death(f"the workers' supervisor {pid} {system.describe_exit(code)}", code)
        if has_stopped:  # it may take long to close, or have a thread that keeps it from exiting
            return Death(f"worker {self.process.pid} was sent SIGTERM", system.TERMINATED)
        if self.open:
            self.requests.wake()  # in case a Ctrl-C came between a request and its wake-up
        return None

    def stack(self) -> str | None:
        if self.process.is_running():
            system.ask_for_stack(self.process.pid)
        time.sleep(HEALTH_CHECK_SECONDS)
        return self._written_stack()

    def _written_stack(self) -> str | None:
        text = system.read_at(self._stack_file, 0, control.SPILL_START).rstrip(b"\0")
        return text.decode(errors="replace").partition("\nExtension modules:")[0] or None

    def ask_to_close(self, *, is_lost: bool = False) -> Ending:
        """Its descendants must have been noted."""
        self.ending = Ending(self.process, self._close_timeout, is_lost=is_lost)
        self.block.cells[control.CLOSING] = control.BY_CALLER
        self.requests.wake()
        return self.ending

    def abandon(self) -> None:
        """A worker that has begun to close its envs goes on with that."""
        if self.released:
            return
        if self.process.is_running():
            note_descendants([self.process])
            ending = self.ask_to_close(is_lost=True)
            is_serving = self.block.cells[control.STAGE] == control.SERVING
            if is_serving and self.status()[0] != WHOLE_SHARD:  # inside an env, it cannot hear us
                ending.interrupt()
            self.process.wait(EXIT_SECONDS)
            if self.process.is_running() and self.block.cells[control.STAGE] != control.SERVING:
                return
        self.kill()

    def destroy(self) -> None:
        self.abandon()
        while not self.released and self.ending and self.ending.advance():
            if HeldInterrupts.is_pending():
                break
            time.sleep(0.002)
        self.kill()

    def kill(self) -> None:
        """End the worker and all that it started, and free what it held."""
        if not self.released:
            note_descendants([self.process])
            self.process.kill()
            self.process.wait(1.0)
            self.last_stage = self.block.cells[control.STAGE]
            self.release()

    def release(self) -> None:
        self.released = True
        for file in self._files:
            file.close()
        self.block.release()


def _has_vanished(
    pid: int, reply_pipe: system.PipeWatcher, supervisor: system.ChildProcess
) -> bool:
    """Neither sign is enough: a fork may hold its pipe, and a stranger may have got its id."""
    return not supervisor.is_running() and (reply_pipe.hung_up() or system.has_ended(pid))
