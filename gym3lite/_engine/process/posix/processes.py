"""Other processes: starting them, and ending them."""

import contextlib
import functools
import io
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping


def boot_command(file: io.FileIO, length: int) -> list[str]:
    """This Python, with our flags, running the marshalled `boot` and its arguments from a file."""
    # Only built-in modules are safe to import here. Before Python 3.11, the child has to leave our
    # process group by itself.
    code = (
        "import marshal, posix; posix.setpgid(0, 0); "
        f"code, *arguments = marshal.loads(posix.pread({file.fileno()}, {length}, 0)); "
        "exec(code, names := {'__name__': 'boot'}); names['boot'](*arguments)"
    )
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():  # that gives only some of these
        flags += ["-X", name if value is True else f"{name}={value}"]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    return [sys.executable, *flags, "-c", code]


class WorkerProcess:
    """A fresh interpreter in a process group of its own, which Ctrl-C does not reach."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], files: Iterable[io.FileIO]
    ) -> None:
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
