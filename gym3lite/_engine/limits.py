"""How many cores and how much memory this process may use, and refusing what exceeds that."""

import contextlib
import errno
import math
from collections.abc import Iterator
from pathlib import Path

from gym3lite._process import system

LEAST_BYTES_PER_WORKER = 16 << 20  # an interpreter with numpy
LEAST_BYTES_PER_ENV = 2048
CALLERS_BYTES_PER_ENV = 1024  # its share of those: seeds, recipes, rows and infos

FEWER_WORKERS = (
    ". Use fewer envs or, if `gym3lite check` shows that they can share a process, "
    "pass a smaller num_workers"
)
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that affinity and the cgroup's quota leave us."""
    quotas = [*_cgroup_numbers("", "cpu.max")]
    quotas += _cgroup_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    allowed = len(system.allowed_cores())
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas)])


def check_memory(needed: float, purpose: str, remedy: str = "") -> None:
    if needed < LEAST_BYTES_PER_WORKER:  # reading the limits would slow each worker's start
        return
    quotas = [*_cgroup_numbers("", "memory.max")]
    quotas += _cgroup_numbers("memory", "memory.limit_in_bytes")
    limit = min([system.physical_memory(), *(quota for (quota,) in quotas)])
    if needed > limit:
        raise MemoryError(
            f"{purpose} would need about {needed / 2**30:,.1f} GiB of memory, "
            f"but the limit here is {limit / 2**30:,.1f} GiB{remedy}"
        )


def check_workers(count: int, running: list[int], descriptors_each: int) -> None:
    """Refuse `count` worker processes in all, if this machine cannot hold them.

    :param running: the ids of those that have been started
    """
    purpose = f"{count} workers"
    new_workers = count - len(running)
    bytes_each = max(LEAST_BYTES_PER_WORKER, min(map(_private_bytes, running[:2]), default=0))
    check_memory(bytes_each * count, purpose, FEWER_WORKERS)
    for limit, used in _cgroup_numbers("", "pids.max", "pids.current"):
        if new_workers > limit - used:
            text = f"{purpose} would exceed the limit of {limit} processes{FEWER_WORKERS}"
            raise OSError(errno.EAGAIN, text)
    needed = 16 + descriptors_each * new_workers
    free, most = system.reserve_descriptors(needed)
    if needed > free:
        raise OSError(
            errno.EMFILE,
            f"{purpose} would need {needed} file descriptors, but only {free} of the "
            f"limit of {most} (`ulimit -n`) are free{FEWER_WORKERS}",
        )


def _private_bytes(pid: int) -> int:
    import psutil  # most workers never need it, and start sooner without it

    try:
        return psutil.Process(pid).memory_full_info().uss
    except (psutil.Error, OSError):  # it has died, or the system does not tell
        return 0


class MemoryGauge:
    """Measures the memory that the first envs take, and refuses if `total` would not fit."""

    _FIRST_MEASURED = 32  # the envs before it also pay for imports and caches
    _LAST_MEASURED = 128

    def __init__(self, total: int, built_here: int) -> None:
        self._total = total
        self._count = 0
        self._before = 0
        self._enabled = built_here >= self._LAST_MEASURED

    def count_env(self) -> None:
        self._count += 1
        if self._count == 1:
            check_memory(LEAST_BYTES_PER_ENV * self._total, f"{self._total} envs")
        elif self._enabled and self._count == self._FIRST_MEASURED:
            self._before = _resident_bytes()
        elif self._enabled and self._count == self._LAST_MEASURED:
            bytes_each = (_resident_bytes() - self._before) / (
                self._LAST_MEASURED - self._FIRST_MEASURED
            )
            check_memory(bytes_each * self._total, f"{self._total} envs")


def _resident_bytes() -> int:
    import psutil  # most workers never need it, and start sooner without it

    return psutil.Process().memory_info().rss


def _cgroup_numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """The limits in these files, for our cgroup and each one above it."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, our_group = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            for group in (Path(our_group), *Path(our_group).parents):
                folder = _CGROUP_ROOT / controller / str(group).lstrip("/")
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    words = " ".join((folder / name).read_text() for name in names).split()
                    if min(map(int, words)) > 0:
                        yield list(map(int, words))
