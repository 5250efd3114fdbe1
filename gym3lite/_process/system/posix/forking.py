"""Tell whether the forks of this process would be independent of each other."""

import contextlib
import os
import sys
from collections.abc import Collection
from pathlib import Path

CAN_FORK = sys.platform == "linux"  # macOS's own libraries do not survive it


def is_safe_to_fork(own_descriptors: Collection[int]) -> bool:
    """Whether we have no other thread, no child, and no open file or memory that forks would share.

    A GPU context is an open device.
    """
    try:
        names = os.listdir("/proc/self/fd")  # one of them is that of the listing
        return (
            len(os.listdir("/proc/self/task")) == 1
            and len({*map(int, names)} - {0, 1, 2, *own_descriptors}) <= 1
            and not _has_shared_memory()
            and not _has_children()
        )
    except OSError:
        return False


def _has_shared_memory() -> bool:
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    return any(line.split()[1] in (b"rw-s", b"rwxs") for line in lines)


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False
