"""The caller's end of one worker process."""

import contextlib
import io
import mmap
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gym3lite._engine.process import control, descendants, posix, ring, startup
from gym3lite._engine.protocol import IMPORTING, PROGRESS, RUNNING_SLOT, WHOLE_SHARD, Request
from gym3lite._engine.transports.remote import HEALTH_CHECK_SECONDS, Death, Link

if TYPE_CHECKING:
    from psutil import Process

EXIT_SECONDS = 0.3  # for a worker that is given up on to close its envs


class ProcessLink(Link):
    """Starts a worker, exchanges messages with it, and ends it with all that it started."""

    def __init__(
        self,
        memory: mmap.mmap,
        shared_files: list[io.FileIO],
        settings: startup.WorkerSettings,
        command: list[str],
    ) -> None:
        super().__init__()
        self.started: list[Process] = []  # its descendants, as of the last search
        self.terminated = self.released = False
        with contextlib.ExitStack() as on_error:
            keep = on_error.enter_context
            request_spill, reply_spill = keep(posix.anonymous_file()), keep(posix.anonymous_file())
            request_reader, request_writer = map(keep, posix.open_pipe(blocking=False))
            reply_reader, reply_writer = map(keep, posix.open_pipe(blocking=False))
            ours = control.WorkerFiles(request_spill, request_writer, reply_spill, reply_reader)
            theirs = control.WorkerFiles(request_spill, request_reader, reply_spill, reply_writer)
            self._files = [*ours, request_reader]  # while we hold that, no write gets SIGPIPE
            self.block = control.ControlBlock(
                memory, settings.block_index, ours, ordered=settings.ordered_memory
            )
            on_error.callback(self.block.release)
            self.requests, self.replies = self.block.requests, self.block.replies
            self.requests.clear()
            self.replies.clear()
            self.block.cells[RUNNING_SLOT], self.block.cells[control.CLOSING] = IMPORTING, 0
            self._reply_pipe = posix.PipeWatcher([reply_reader])
            passed = [*shared_files, *theirs]
            settings = settings._replace(descriptors=tuple(file.fileno() for file in passed))
            self.process = posix.WorkerProcess(
                [*command, "gym3lite._engine.process.worker", settings.to_json()],
                startup.worker_environment(),
                passed,
            )
            reply_writer.close()
            on_error.pop_all()

    def flush(self) -> None:
        requests, answered = self.requests, self.answered
        for request in self.open:
            if request.number > requests.cells[ring.LATEST]:
                if request.number > answered + ring.WINDOW:
                    return
                requests.put(request.number, request.code, request.slot, request.payload, answered)

    def reply(self, request: Request) -> tuple[int, bytes] | None:
        if self.replies.latest() < request.number:
            return None
        code, _, payload, _ = self.replies.get(request.number)
        return code, payload

    def status(self) -> tuple[int, int]:
        return self.block.cells[RUNNING_SLOT], self.block.cells[PROGRESS]

    def is_running(self) -> bool:
        return not self.released and self.process.exit_code() is None

    def death(self) -> Death | None:
        if self._reply_pipe.hung_up():
            self.process.wait(EXIT_SECONDS)  # it loses its pipes a moment before it is gone
        code = self.process.exit_code()
        if code is None:
            if self.open:
                self.requests.wake()  # in case a Ctrl-C came between a request and its wake-up
            return None
        cause = f"worker {self.process.pid} {posix.describe_exit(code)}"
        return Death(cause, code, self._written_stack())

    def stack(self) -> str | None:
        self.process.ask_for_stack()
        time.sleep(HEALTH_CHECK_SECONDS)
        return self._written_stack()

    def _written_stack(self) -> str | None:
        text = posix.read_at(self.replies.spill, 0, ring.SPILL_START).rstrip(b"\0")
        return text.decode(errors="replace").partition("\nExtension modules:")[0] or None

    @staticmethod
    def note_descendants(links: Iterable["ProcessLink"]) -> None:
        """Call before these workers end: afterwards, nothing ties their descendants to them."""
        running = {link.process.pid: link for link in links if link.is_running()}
        for pid, found in descendants.find(running).items():
            running[pid].started += found

    def ask_to_close(self) -> None:
        if not self.released:
            self.block.cells[control.CLOSING] = 1
            self.requests.wake()

    def terminate(self) -> None:
        if not self.terminated:
            self.terminated = True
            self.process.terminate()

    def destroy(self) -> None:
        if not self.released:
            self.note_descendants([self])
            self.ask_to_close()
            if self.status()[0] != WHOLE_SHARD:  # it is inside an env, and will not hear us
                self.terminate()
            self.process.wait(EXIT_SECONDS)
            self.kill()

    def kill(self) -> None:
        """End the worker and all that it started, and free what it held."""
        if not self.released:
            self.process.kill_group()
            descendants.kill(self.started)
            self.process.wait(1.0)
            self.release()

    def release(self) -> None:
        self.released = True
        for file in self._files:
            file.close()
        self.block.release()
