"""What is the same on POSIX and on Windows: interpreter flags, exit hooks and time limits."""

import _thread
import atexit
import contextlib
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

# The `sys.flags` that a child should have too, with their options on the command line.
_FLAG_LETTERS = {
    "bytes_warning": "b",
    "debug": "d",
    "dont_write_bytecode": "B",
    "ignore_environment": "E",
    "isolated": "I",
    "no_site": "S",
    "no_user_site": "s",
    "optimize": "O",
    "quiet": "q",
    "safe_path": "P",
    "verbose": "v",
}

# With any of these, importing torch or another user of OpenMP pins the main thread to one place.
OPENMP_PINNING = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"

_USUAL_GAP_SECONDS = 0.1

# What a worker does when it exits. The list is registered before the template imports anything, so
# that it runs after the exit handlers of those modules.
exit_hooks: list[Callable[[], None]] = []


def register_exit_hooks() -> None:
    atexit.register(_run_exit_hooks)


def _run_exit_hooks() -> None:
    for hook in exit_hooks:
        hook()


class Worker(Protocol):
    """What a WorkerLifetime needs from its worker."""

    def on_terminate(self) -> None: ...

    def is_cut_off(self) -> bool:
        """Whether the caller or the supervisor has meant a SIGTERM for its present stage."""

    def on_exit(self) -> None: ...

    def was_closed_by_caller(self) -> bool:
        """If so, the caller ends what the worker leaves behind."""


def fence() -> None:
    """Keep other cores from seeing a later load or store before an earlier one.

    On ARM, a counter could otherwise overtake its message. On any processor, two processes that
    each set a flag and then read the other's could both miss it. Python has no call for this, but
    releasing a lock and then taking it has that effect.
    """
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


# x86 lets only a load overtake a store, so a counter and its message need no fence there.
if sys.platform == "win32":  # where `platform.machine` would start a shell
    REORDERS_STORES = "AMD64" not in sys.version
else:
    REORDERS_STORES = platform.machine().lower() not in ("x86_64", "amd64")


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()


def python_that_boots(reading: str) -> list[str]:
    """This Python, with our flags, running a marshalled `boot` with its arguments.

    :param reading: code that puts those in `content`. Only built-in modules are safe to import.
    """
    code = (
        f"{reading}; import marshal; code, *arguments = marshal.loads(content); del content; "
        "exec(code, names := {'__name__': 'boot'}); names['boot'](*arguments)"
    )
    return [sys.executable, *_interpreter_flags(), "-c", code]


def _interpreter_flags() -> list[str]:
    """The command-line options that make another Python behave as this one does."""
    flags = []
    for name, letter in _FLAG_LETTERS.items():
        if count := int(getattr(sys.flags, name, 0)):  # `safe_path` is new in Python 3.11
            flags.append("-" + letter * count)
    flags += [f"-W{option}" for option in sys.warnoptions]
    if sys.flags.dev_mode:
        flags += ["-X", "dev"]
    # Documented, though as a detail of CPython. Nothing else lists the -X options.
    for name, value in getattr(sys, "_xoptions", {}).items():
        flags += ["-X", name if value is True else f"{name}={value}"]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    return flags


@contextlib.contextmanager
def restoring_surroundings(folder: str) -> Iterator[None]:
    """Work in this folder, if it exists. Afterwards the directory and variables are as before."""
    variables = dict(os.environ)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(set_environment, variables)
        with contextlib.suppress(OSError):
            afterwards.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        yield


def set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while condition() and time.perf_counter() < deadline:
        time.sleep(0.001)


class Stopwatch:
    """For a time limit that a pause of the whole job, as by a scheduler, must not use up.

    Nothing tells us of a pause but a long gap between two looks. So a gap counts for at most a
    tenth of the limit, and one who looks only now and then still gets to the end.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_look = time.perf_counter()

    def exceeds(self, limit: float) -> bool:
        last_look = self._last_look
        self._last_look = time.perf_counter()
        self._seconds += min(self._last_look - last_look, max(_USUAL_GAP_SECONDS, limit / 10))
        return self._seconds > limit
