"""The machine: its cores, its memory and its limits."""

import contextlib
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


def reserve_descriptors(count: int) -> tuple[int, float]:
    """Raise the soft limit if `count` more need that. Return how many are open, and may be."""
    used = len(os.listdir("/dev/fd"))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return used, math.inf
    if used + count > soft:
        wanted = soft + count  # which leaves the program all the room that it had
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it tells
            raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return used, soft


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
