"""Job objects, which hold a process and all that it starts. Nothing can leave ours.

Each worker has one, in place of a process group. The lifeline is one around them all.
"""

import _winapi
import contextlib
import ctypes
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from gym3lite._interrupts import log
from gym3lite._process.system.windows import kernel32
from gym3lite._process.system.windows.handles import Handles, duplicate, inherited_handles

if TYPE_CHECKING:
    from psutil import Process

KILLED = 9  # as an exit code


def open_group(leader: int) -> Handles:
    """A worker's job, which `kill_group` can find for as long as some process has it open."""
    return Handles(kernel32.CreateJobObject(None, _group_name(leader)))


def join(job: Handles) -> None:
    try:
        kernel32.AssignProcessToJobObject(job.handle, _winapi.GetCurrentProcess())
    except OSError as error:  # we are in a job that allows none inside it
        log.warning("processes that envs start may outlive them, for lack of a job: %s", error)


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):  # it has none
        access, inherit = kernel32.JOB_OBJECT_TERMINATE, False
        with Handles(kernel32.OpenJobObject(access, inherit, _group_name(leader))) as job:
            kernel32.TerminateJobObject(job.handle, KILLED)


def _group_name(leader: int) -> str:
    return f"gym3lite-group-{leader}"


def find_descendants(pids: Collection[int]) -> "dict[int, list[Process]]":
    """Only those outside a worker's group matter, and there are none."""
    return {pid: [] for pid in pids}


def kill_descendants(processes: "Iterable[Process]") -> None:
    """`find_descendants` gives none."""


def open_lifeline() -> tuple[Handles, Handles]:
    """The supervisor's end, and the caller's."""
    job = Handles(kernel32.CreateJobObject(None, None))
    limits = kernel32.JobLimits()
    limits.basic.flags = kernel32.KILL_ON_JOB_CLOSE | kernel32.DIE_ON_UNHANDLED_EXCEPTION
    kind = kernel32.JOB_EXTENDED_LIMITS
    kernel32.SetInformationJobObject(job.handle, kind, ctypes.byref(limits), ctypes.sizeof(limits))
    return Handles(duplicate(job.handle)), job


class Lifeline:
    """A job that Windows ends when neither the caller nor the supervisor has it open.

    The supervisor's children are in it from their start, so there is nothing to do for each.
    """

    def __init__(self, descriptor: int) -> None:
        self._job = Handles(*inherited_handles(descriptor))

    def tie_own_group(self) -> None:
        join(self._job)

    def is_cut(self) -> bool:
        """Never, since we hold it too. The channel tells that the caller is gone."""
        return False

    def hold(self) -> None: ...

    def open_tie(self, key: int) -> int | None:
        return None

    def tie(self, key: int, group: int) -> None: ...

    def keep_only(self, key: int) -> None: ...
