"""What workers log and print, on its way to the caller.

All append to one unnamed file. So they never wait for the caller, the messages keep their order,
and a crash loses none. Each is a line of its own, so one that a kill has torn spoils no other.
"""

import base64
import binascii
import contextlib
import mmap
import struct
import time
from collections import deque

from gym3lite._interrupts import HeldInterrupts
from gym3lite._process import control, script, system

STAMP, _READ = 0, 1
_KEPT_BYTES = 1 << 20


def send(shared: control.SharedFiles, message: bytes) -> None:
    shared.output.write(b"\n%b\n" % base64.b64encode(message))
    stamp = struct.pack("q", time.perf_counter_ns())
    system.write_mapped(shared.control, control.OUTPUT_STAMP_AT, stamp)


class OutputReader:
    """The end of the caller or, when that is gone, of the supervisor.

    There is something to `deliver` while `cells[STAMP]` differs from `seen`.
    """

    def __init__(self, file: system.File, memory: mmap.mmap) -> None:
        system.only_append(file)
        self._file, self.cells = file, control.open_output_cells(memory)
        self.seen = self._freed = 0
        self._lines: deque[bytes] = deque()  # a handler may use the batch, and so call us again

    def deliver(self) -> None:
        if self._file.closed:
            return
        with HeldInterrupts():
            stamp, start = self.cells
            content = system.read_at(self._file, start, system.size_of(self._file) - start)
            *lines, unfinished = content.split(b"\n")
            self._lines.extend(filter(None, lines))
            self.cells[_READ] = stop = start + len(content) - len(unfinished)
            if stop > self._freed + _KEPT_BYTES:
                system.free_start(self._file, stop)
                self._freed = stop
            while self._lines:
                with contextlib.suppress(binascii.Error):
                    script.deliver(base64.b64decode(self._lines.popleft()))
            self.seen = self.seen if self._file.closed else stamp

    def release(self) -> None:
        cells, self.cells = self.cells, memoryview(struct.pack("q", self.seen)).cast("q")
        cells.release()
