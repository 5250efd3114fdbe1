"""The machine: its cores, its memory and its limits."""

import ctypes
import math
import os
import resource
import sys
from collections.abc import Callable


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def descriptor_use() -> tuple[int, float]:
    """How many file descriptors are open, and how many may be."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return len(os.listdir("/dev/fd")), math.inf if limit == resource.RLIM_INFINITY else limit


yield_core: Callable[[], None] = os.sched_yield


# The core that this thread is running on, where the system tells.
current_core: Callable[[], int | None] = (
    ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: None
)


def core_mover(core: int | None) -> Callable[[], None]:
    """A function that moves this thread to `core` without pinning it, or its children, there."""
    if core is None or not hasattr(os, "sched_setaffinity"):
        return lambda: None

    def move_to_core() -> None:
        if current_core() != core:
            allowed = os.sched_getaffinity(0)
            if core in allowed:
                os.sched_setaffinity(0, {core})
                os.sched_setaffinity(0, allowed)

    return move_to_core


def after_fork(callback: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=callback)


def before_fork(callback: Callable[[], object]) -> None:
    os.register_at_fork(before=callback)
