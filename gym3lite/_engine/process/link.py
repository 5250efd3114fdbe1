"""The caller's end of one worker process."""

import contextlib
import io
import json
import mmap
import os
import select
import signal
import subprocess
import time
from typing import Any

from gym3lite._engine import system
from gym3lite._engine.process import fast_step, ring
from gym3lite._engine.shard import STARTING, WHOLE
from gym3lite._engine.transports.base import Request
from gym3lite._engine.transports.remote import HEALTH_CHECK_SECONDS, Death, Link

_BOOT = (
    "import json, sys; settings = json.loads(sys.argv.pop()); sys.path[:] = settings['path']; "
    "from gym3lite._engine.process.worker import Worker; Worker(settings).run()"
)
EXIT_SECONDS = 0.3  # seconds for a lost worker to close its envs


class ProcessLink(Link):
    def __init__(self, control: mmap.mmap, shared: list[io.FileIO], settings: dict[str, Any]):
        super().__init__()
        self._descendants: set[tuple[int, str]] = set()
        self._terminated = False
        with contextlib.ExitStack() as on_error:
            request_spill = on_error.enter_context(system.anonymous_file())
            reply_spill = on_error.enter_context(system.anonymous_file())
            request_out, request_in = map(on_error.enter_context, open_pipe())
            reply_out, reply_in = map(on_error.enter_context, open_pipe())
            own = [request_spill, request_in, reply_spill, reply_out]
            self.files = [*own, request_out]  # while we hold the read end, no write gets SIGPIPE
            self.cells, self.requests, self.replies = ring.open_block(
                control, settings["index"], own, settings["ordered"]
            )
            self.report = fast_step.Report(control, settings["index"])
            for cells in self.cells, self.requests.cells, self.replies.cells:
                cells[0] = cells[8] = 0
            self.cells[ring.STATUS_ROW] = STARTING
            passed = [*shared, request_spill, request_out, reply_spill, reply_in]
            descriptors = [file.fileno() for file in passed]
            argument = json.dumps({**settings, "descriptors": descriptors})
            self.process = system.start_python(_BOOT, argument, descriptors)
            reply_in.close()
            on_error.pop_all()

    def flush(self) -> None:
        requests, answered = self.requests, self.answered
        for request in self.open:
            if request.number > requests.cells[ring.HEAD]:
                if request.number > answered + ring.WINDOW:
                    return
                requests.put(request.number, request.code, request.row, request.payload, answered)

    def reply(self, request: Request) -> tuple[Any, ...] | None:
        if self.replies.latest() < request.number:
            return None
        return self.replies.get(request.number)

    def status(self) -> tuple[int, int]:
        return self.cells[ring.STATUS_ROW], self.cells[ring.STATUS_TICKS]

    def death(self) -> Death | None:
        hung_up = select.poll()
        hung_up.register(self.replies.wake_pipe, select.POLLIN)
        if any(event & select.POLLHUP for _, event in hung_up.poll(0)):
            self._wait(EXIT_SECONDS)  # a dying process loses its pipes a moment before it is gone
        code = self.process.poll()
        if code is None:
            if self.open:
                self.requests.wake()  # in case a Ctrl-C came between a request and its bell
            return None
        cause = f"exited with exit code {code}"
        if code < 0:
            names = {int(one): one.name for one in signal.Signals}
            cause = f"was killed by {names.get(-code, f'signal {-code}')}"
        return Death(f"worker {self.process.pid} {cause}", code, self._written_stack())

    def stack(self) -> str | None:
        self.process.send_signal(signal.SIGURG)
        time.sleep(HEALTH_CHECK_SECONDS)
        return self._written_stack()

    def _written_stack(self) -> str | None:
        text = os.pread(self.replies.spill.fileno(), ring.SPILL_START, 0).rstrip(b"\0")
        return text.decode(errors="replace").partition("\nExtension modules:")[0] or None

    def ask_to_close(self) -> None:
        if not self.requests.wake_pipe.closed:
            if self.process.poll() is None:
                self._descendants |= system.descendants(self.process.pid)
            self.cells[ring.CLOSING] = 1
            self.requests.wake()

    def terminate(self) -> None:
        if not self._terminated and self.process.poll() is None:
            self._terminated = True
            self._descendants |= system.descendants(self.process.pid)
            self.process.terminate()

    def destroy(self) -> None:
        if not self.requests.wake_pipe.closed:
            self.ask_to_close()
            if self.status()[0] != WHOLE:  # it is inside an env, and will not hear us
                self.terminate()
            self._wait(EXIT_SECONDS)
            self.kill()

    def kill(self) -> None:
        """End the worker and all that it started, and free what it held."""
        if not self.requests.wake_pipe.closed:
            system.signal_group(self.process.pid, signal.SIGKILL)
            self.process.kill()
            system.kill_all(self._descendants)
            self._wait(1.0)
            self.release()

    def release(self) -> None:
        for file in self.files:
            file.close()
        self.cells.release()
        self.requests.release()
        self.replies.release()
        self.report.release()

    def _wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


def open_pipe(blocking: bool = False) -> tuple[io.FileIO, io.FileIO]:
    out, into = os.pipe()
    os.set_blocking(out, blocking)
    os.set_blocking(into, blocking)
    return io.FileIO(out, "r"), io.FileIO(into, "w")
