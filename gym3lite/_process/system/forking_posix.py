"""Fork the caller, whatever it has loaded, and cut the fork off from the caller's life."""

import atexit
import contextlib
import ctypes
import gc
import os
import re
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from multiprocessing import util
from pathlib import Path

from gym3lite._process.system.common import flush_streams, register_exit_hooks, set_environment
from gym3lite._process.system.processes_posix import ChildProcess, native_libraries

_OMP_PAUSE_SOFT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CURRENT_CONTEXT = {
    "libEGL.so": "eglGetCurrentContext",
    "libGLX.so": "glXGetCurrentContext",
    "libGL.so": "glXGetCurrentContext",
    "libOSMesa.so": "OSMesaGetCurrentContext",
}
_OPENBLAS_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
]


class ForkedChild(ChildProcess):
    """A fork of this process that runs `main`, and never returns to the code that made it.

    `main` starts with all signals blocked. The caller's objects are frozen, so that none of them
    is ever finalised there, and none of its exit handlers runs there.
    """

    def __init__(self, main: Callable[[], int], environment: Mapping[str, str]) -> None:
        libraries = native_libraries()
        can_use_openmp = _end_openmp_threads(libraries)
        flush_streams()
        collects_garbage = gc.isenabled()
        gc.disable()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            pid = os.fork()
            if pid == 0:
                code = 1
                try:
                    gc.freeze()
                    if collects_garbage:
                        gc.enable()
                    _leave_caller()
                    _adopt(environment, libraries, can_use_openmp=can_use_openmp)
                    code = main()
                except Exception:
                    traceback.print_exc()
                finally:
                    flush_streams()
                    os._exit(code)
            self._watch(pid)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # both do it, so that it holds for whichever is first
        finally:
            if collects_garbage:
                gc.enable()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def duplicate(descriptor: int) -> int:
    return os.dup(descriptor)


def point_at_nothing(descriptor: int) -> None:
    """Close a file, while whatever has its descriptor can still use that."""
    with open(os.devnull, "r+b", 0) as nothing:
        os.dup2(nothing.fileno(), descriptor)


def _end_openmp_threads(libraries: Collection[str]) -> bool:
    """A fork would wait for ever for GNU OpenMP's threads. Ours start again when they are needed.

    Return whether that worked. It needs the library of GCC 9.
    """
    return all(
        hasattr(library, "omp_pause_resource_all")
        and library.omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0
        for library in list(_loaded(libraries, r"libgomp(?!-plugin)"))
    )


def _loaded(libraries: Collection[str], pattern: str) -> Iterator[ctypes.CDLL]:
    for path in libraries:
        if re.match(pattern, os.path.basename(path)):
            with contextlib.suppress(OSError):  # it is only mapped
                yield ctypes.CDLL(path, os.RTLD_NOLOAD)


def _leave_caller() -> None:
    os.setpgid(0, 0)
    point_at_nothing(0)
    # Nothing public forgets exit handlers. multiprocessing's forks use the first of these too.
    atexit._clear()  # noqa: SLF001
    weakref.finalize._registry.clear()  # type: ignore[attr-defined]  # noqa: SLF001
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]  # noqa: SLF001
    register_exit_hooks()
    atexit.register(util._exit_function)  # type: ignore[attr-defined]  # noqa: SLF001
    if sys.platform == "linux":  # else each worker would print what C has yet to print for us
        libc = ctypes.CDLL(None)
        libc["__fpurge"](ctypes.c_void_p.in_dll(libc, "stdout"))


def _adopt(
    environment: Mapping[str, str], libraries: Collection[str], *, can_use_openmp: bool
) -> None:
    """Set these variables, and tell the loaded libraries what they would have read from them."""
    set_environment(environment)
    if environment["OMP_NUM_THREADS"] == "1" or not can_use_openmp:
        for library in _loaded(libraries, r"lib[gi]?omp5?[.-](?!plugin)"):
            library.omp_set_num_threads(1)
        if set_torchs_threads := getattr(sys.modules.get("torch"), "set_num_threads", None):
            set_torchs_threads(1)
    if environment["OPENBLAS_NUM_THREADS"] == "1":
        for library in _loaded(libraries, r"lib(scipy_)?openblas"):
            for name in _OPENBLAS_SETTERS:
                if hasattr(library, name):
                    library[name](1)
    with contextlib.suppress(AttributeError, ValueError):  # only glibc has it
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, int(environment["MALLOC_MMAP_THRESHOLD_"]))
        mallopt(_M_TRIM_THRESHOLD, int(environment["MALLOC_TRIM_THRESHOLD_"]))


def has_used_gl(libraries: Collection[str]) -> bool:
    """A driver keeps its threads and its device after its last context, and forks have neither."""
    for name, getter in _CURRENT_CONTEXT.items():
        if any(library[getter]() for library in _loaded(libraries, re.escape(name))):
            return True
    if any(path.endswith("_dri.so") for path in libraries):
        return True
    for thread in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            if thread.read_bytes().startswith(b"llvmpipe"):
                return True
    return False
