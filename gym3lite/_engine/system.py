"""Everything that differs between operating systems."""

import contextlib
import ctypes
import errno
import io
import math
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gym3lite.errors import NotSupportedError

# Whether other cores see our stores in program order. If not, only a system call can publish them.
ORDERED_MEMORY = platform.machine().lower() in ("x86_64", "amd64")

# A worker that is asked to close gets SIGTERM after the first delay and SIGKILL after the second.
TERMINATE_AFTER, KILL_AFTER = 2.5, 3.5

_PROC = Path("/proc")
_CGROUP = Path("/sys/fs/cgroup")
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "HYDRA_", "HYDI_", "MPIR_", "MPI_LOCAL", "PRTE_")
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Else glibc hands each freed frame back to the kernel, and the next one faults its pages in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


def require_workers() -> None:
    if sys.platform == "win32":
        raise NotSupportedError(
            "worker processes need Linux or macOS. On Windows use WSL, or run in process with "
            "vectorize_gym(..., use_subproc=False)"
        )


def after_fork(callback: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def anonymous_file() -> io.FileIO:
    """A file with no name, so that it vanishes with its last user."""
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("gym3lite"), "r+")
    with tempfile.TemporaryFile() as file:
        return io.FileIO(os.dup(file.fileno()), "r+")


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The cores that affinity and the cgroup's quota leave us."""
    quotas = [*_cgroup_numbers("", "cpu.max")]
    quotas += _cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([len(allowed_cores()), *(math.ceil(quota / period) for quota, period in quotas)])


def memory_limit() -> float:
    limits = [
        *_cgroup_numbers("", "memory.max"),
        *_cgroup_numbers("memory", "memory.limit_in_bytes"),
    ]
    if hasattr(os, "sysconf"):
        limits.append([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")])
    return min((limit for (limit,) in limits), default=math.inf)


def _cgroup_numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """The limits in these files, for our cgroup and each one above it."""
    with contextlib.suppress(OSError):
        for line in (_PROC / "self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for group in (Path(own), *Path(own).parents):
                folder = _CGROUP / controller / str(group).lstrip("/")
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    words = " ".join((folder / name).read_text() for name in names).split()
                    if min(map(int, words)) > 0:
                        yield list(map(int, words))


def check_memory(needed: float, purpose: str) -> None:
    limit = memory_limit()
    if needed > limit:
        raise MemoryError(
            f"{purpose} would need about {needed / 2**30:,.1f} GiB of memory, "
            f"but the limit here is {limit / 2**30:,.1f} GiB"
        )


def resident_bytes() -> int:
    """This process's memory, or 0 where that is unknown."""
    try:
        return int((_PROC / "self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0


def check_descriptors(needed: int, purpose: str) -> None:
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    free = limit - len(os.listdir("/dev/fd"))
    if limit != resource.RLIM_INFINITY and needed > free:
        raise OSError(
            errno.EMFILE,
            f"{purpose} would need {needed} file descriptors, but only {free} of the limit of "
            f"{limit} are free: use fewer workers, or raise `ulimit -n`",
        )


def start_python(code: str, argument: str, descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Start a fresh interpreter in a process group of its own, out of reach of Ctrl-C."""
    # With MPI's variables, a child that imports mpi4py would take itself for one of the ranks.
    environment = {
        key: text for key, text in os.environ.items() if not key.startswith(_MPI_PREFIXES)
    }
    if not environment.keys() & set(_THREAD_LIMITS):
        environment.update(dict.fromkeys(_THREAD_LIMITS, "1"))
    for key, text in _ALLOCATOR.items():
        environment.setdefault(key, text)
    group: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {}
    return subprocess.Popen(
        [sys.executable, "-c", f"import os; os.setpgid(0, 0); {code}", argument],
        stdin=subprocess.DEVNULL,
        env=environment,
        pass_fds=descriptors,
        **group,
    )


def start_guard(lifeline: int) -> subprocess.Popen[bytes] | None:
    """Start a shell that ends our process group soon after the lifeline's writer is gone.

    A thread could not do this while native code holds the GIL.
    """
    script = (
        f"trap '' INT TERM HUP; read _; sleep {TERMINATE_AFTER}; kill -s TERM 0; "
        f"sleep {KILL_AFTER - TERMINATE_AFTER}; kill -s KILL 0"
    )
    try:
        return subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
        )
    except FileNotFoundError:  # an image with no shell
        return None


def signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def descendants(pid: int) -> set[tuple[int, str]]:
    """The id and start time of each process below `pid`, where the system tells."""
    found: set[tuple[int, str]] = set()
    with contextlib.suppress(OSError):
        for task in (_PROC / f"{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                for child in map(int, (task / "children").read_text().split()):
                    found |= {(child, _start_time(child)), *descendants(child)}
    return found


def kill_all(processes: set[tuple[int, str]]) -> None:
    # Parents first: a shell that outlives its child reports the kill on the caller's stderr.
    for pid, started in sorted(processes, key=lambda process: (int(process[1]), process[0])):
        with contextlib.suppress(OSError):
            if _start_time(pid) == started:  # else the id has gone to a stranger
                os.kill(pid, signal.SIGKILL)


def _start_time(pid: int) -> str:
    return (_PROC / f"{pid}/stat").read_text().rpartition(")")[2].split()[19]


def homing(core: int | None) -> Callable[[], None]:
    """A function that moves this thread to `core` without pinning it, or its children, there."""
    if core is None or not hasattr(os, "sched_setaffinity"):
        return lambda: None
    current_core = ctypes.PyDLL(None).sched_getcpu

    def go_home() -> None:
        if current_core() != core:
            allowed = os.sched_getaffinity(0)
            if core in allowed:
                os.sched_setaffinity(0, {core})
                os.sched_setaffinity(0, allowed)

    return go_home
