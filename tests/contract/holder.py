"""An env that holds an array. Its workers start sooner because it is not beside pytest."""

import ctypes
import os
from pathlib import Path

from envs import WINDOWS, Scripted


class Holder(Scripted):
    def __init__(self, data=None, kept=()):
        super().__init__()
        self.data, self.kept = data, kept

    def hold(self, data):
        self.data = data

    def mark(self, value):
        self.data[0] += value
        return self.data[:2].tolist()

    def source(self):
        """The inode that the data is mapped from, and how."""
        if WINDOWS:  # which tells no inode
            return (1, "rw-p") if isinstance(self.data.base, ctypes.Array) else None
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, access, _, _, inode, *_ = line.split()
            start, stop = (int(edge, 16) for edge in span.split("-"))
            if start <= self.data.ctypes.data < stop:
                return int(inode), access

    def pid(self):
        return os.getpid()
