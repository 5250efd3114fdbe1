"""Find and end what a worker started, even if that has left the worker's process group."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process


def find_descendants(pids: Collection[int]) -> "dict[int, list[Process]]":
    """The processes below each of these."""
    children: dict[int, list[Process]] = defaultdict(list)
    with contextlib.suppress(OSError):  # with no descriptor free, even the import fails
        children |= _children_by_parent(pids) if pids else {}

    def below(pid: int) -> "list[Process]":
        return [one for child in children[pid] for one in (child, *below(child.pid))]

    return {pid: below(pid) for pid in pids}


def _children_by_parent(pids: Collection[int]) -> "dict[int, list[Process]]":
    """A search reads every process of the machine, so one serves all that are below this one."""
    import psutil  # most workers never need it, and start sooner without it

    children, searched = defaultdict(list), set()
    for root in os.getpid(), *pids:
        with contextlib.suppress(psutil.Error):
            for process in (
                () if root in searched else psutil.Process(root).children(recursive=True)
            ):
                searched.add(process.pid)
                with contextlib.suppress(psutil.Error):
                    children[process.ppid()].append(process)
        searched.add(root)
    return children


def kill_descendants(processes: "Iterable[Process]") -> None:
    """Kill in the order found: a shell that outlives its child reports the kill."""
    for process in processes:
        with contextlib.suppress(Exception):  # it has ended, or its id has gone to a stranger
            process.kill()


def has_ended(pid: int) -> bool:
    with contextlib.suppress(OSError):  # no descriptor is free
        import psutil

        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return True
    return False
