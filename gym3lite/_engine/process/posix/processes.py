"""Other processes: starting them, and ending them."""

import contextlib
import functools
import io
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping


class WorkerProcess:
    """A fresh interpreter in a process group of its own, which Ctrl-C does not reach."""

    def __init__(
        self, code: str, argument: str, environment: Mapping[str, str], files: Iterable[io.FileIO]
    ) -> None:
        # Before Python 3.11, the child has to leave our group by itself.
        command = [sys.executable, "-c", f"import os; os.setpgid(0, 0); {code}", argument]
        descriptors = [file.fileno() for file in files]
        if sys.version_info >= (3, 11):
            start = functools.partial(subprocess.Popen, process_group=0)
        else:
            start = functools.partial(subprocess.Popen)
        self._process = start(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors
        )
        self.pid = self._process.pid

    def exit_code(self) -> int | None:
        """None while it runs, and minus the signal's number if one killed it."""
        return self._process.poll()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def ask_for_stack(self) -> None:
        self._process.send_signal(signal.SIGURG)

    def terminate(self) -> None:
        self._process.terminate()

    def kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def disown(self) -> None:
        """In a fork of the caller: never wait for this process, or warn that it still runs."""
        self._process.returncode = 0


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with exit code {code}"
    names = {int(one): one.name for one in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
