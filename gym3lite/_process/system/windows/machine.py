"""The machine: its cores, its memory and its limits."""

import _winapi
import ctypes
import math
import os
from collections.abc import Callable, Collection

from gym3lite._process.system.windows import kernel32

CAN_FORK = False

yield_core: Callable[[], None] = kernel32.SwitchToThread


def allowed_cores() -> list[int]:
    """A mask covers only 64 cores, so it counts only if it leaves out some of those."""
    ours, existing = ctypes.c_size_t(), ctypes.c_size_t()
    process = _winapi.GetCurrentProcess()
    kernel32.GetProcessAffinityMask(process, ctypes.byref(ours), ctypes.byref(existing))
    if ours.value == existing.value:
        return list(range(os.cpu_count() or 1))
    return [core for core in range(ours.value.bit_length()) if ours.value >> core & 1]


def physical_memory() -> float:
    status = kernel32.MemoryStatus(size=ctypes.sizeof(kernel32.MemoryStatus))
    kernel32.GlobalMemoryStatus(ctypes.byref(status))
    return int(status.physical)


def reserve_descriptors(count: int) -> tuple[int, float]:
    """A process may have millions of handles."""
    return 0, math.inf


def current_core() -> int | None:
    """Windows places the workers by itself."""
    return None


def core_mover(core: int | None) -> Callable[[], None]:
    return lambda: None


def is_safe_to_fork(own_descriptors: Collection[int]) -> bool:
    return False


def after_fork(callback: Callable[[], None]) -> None: ...


def before_fork(callback: Callable[[], object]) -> None: ...
