"""Numbered messages between two processes, through shared memory.

Nothing here consumes anything, so any operation can be repeated after a Ctrl-C.
"""

import io
import os
import struct
from typing import Any

WINDOW = 32  # the most requests that a worker has at once

_HEADER = struct.Struct("5q")  # code, row, length, offset in the spill file, last number consumed
_SLOT = 4096
_INLINE = _SLOT - _HEADER.size
_RING = _SLOT * (1 + WINDOW)
# One worker's share of the control memory: its cells, its two rings, and its report on a fast step.
REPORT = _SLOT + 2 * _RING
BLOCK = REPORT + 16 * _SLOT

# The spill file's head is kept for the stack that a crashing worker writes.
SPILL_START = 1 << 16
_SPILL_KEPT = 1 << 24

# Cells of a ring, and of a block; those that different sides write have a cache line each.
HEAD, ASLEEP = 0, 8
STATUS_ROW, STATUS_TICKS, CLOSING = 0, 1, 8


class MessageRing:
    """One direction: a ring of slots, a file for large payloads, and a pipe to wake the reader."""

    def __init__(self, memory: memoryview, spill: io.FileIO, wake_pipe: io.FileIO, ordered: bool):
        self._memory = memory
        self.cells = memory[:_SLOT].cast("q")
        self.spill, self.wake_pipe = spill, wake_pipe
        self._ordered = ordered
        self._announced = memoryview(bytearray(8)).cast("q")
        self._regions: dict[int, tuple[int, int]] = {}
        self._spilled = 0

    def put(self, number: int, code: int, row: int, payload: bytes, consumed: int) -> None:
        """Publish a message. The reader is done with all messages up to `consumed`."""
        slot, length, offset = _SLOT * (1 + number % WINDOW), len(payload), 0
        if length > _INLINE:
            offset = self._spill_out(number, payload, consumed)
        elif length:
            self._memory[slot + _HEADER.size : slot + _HEADER.size + length] = payload
        _HEADER.pack_into(self._memory, slot, code, row, length, offset, consumed)
        self.cells[HEAD] = number
        if self.cells[ASLEEP] or not self._ordered:
            self.wake()

    def wake(self) -> None:
        self.wake_pipe.write(self.cells[:1].tobytes())

    def latest(self) -> int:
        """The number of the last message that can be read."""
        if self._ordered:
            return self.cells[HEAD]
        self.drain()  # only the pipe proves that the message's memory has reached this core
        return self._announced[0]

    def drain(self) -> None:
        while self.wake_pipe.readinto(self._announced):
            pass

    def get(self, number: int) -> tuple[int, int, Any, int]:
        slot = _SLOT * (1 + number % WINDOW)
        code, row, length, offset, consumed = _HEADER.unpack_from(self._memory, slot)
        if not length:
            return code, row, b"", consumed
        if length <= _INLINE:
            start = slot + _HEADER.size
            return code, row, self._memory[start : start + length].tobytes(), consumed
        payload = os.pread(self.spill.fileno(), length, offset)
        while len(payload) < length:  # one read stops at 2 GB
            payload += os.pread(self.spill.fileno(), length - len(payload), offset + len(payload))
        return code, row, payload, consumed

    def _spill_out(self, number: int, payload: bytes, consumed: int) -> int:
        """Write to the first gap among the payloads that the reader still needs."""
        live = {key: span for key, span in self._regions.items() if consumed < key != number}
        if not live and self._spilled > max(_SPILL_KEPT, 4 * len(payload)):
            self.spill.truncate(SPILL_START)
            self._spilled = 0
        offset = SPILL_START
        for start, stop in sorted(live.values()):
            if offset + len(payload) <= start:
                break
            offset = stop
        self._regions = {**live, number: (offset, offset + len(payload))}
        self._spilled = max(self._spilled, len(payload))
        view, written = memoryview(payload), 0
        while written < len(view):
            written += os.pwrite(self.spill.fileno(), view[written:], offset + written)
        return offset

    def release(self) -> None:
        self.cells.release()
        self._memory.release()


def open_block(
    control: Any, index: int, files: list[io.FileIO], ordered: bool
) -> tuple[memoryview, MessageRing, MessageRing]:
    """A worker's cells and its two rings. `files` holds each ring's spill file and bell."""
    with memoryview(control) as whole, whole[index * BLOCK : (index + 1) * BLOCK] as block:
        requests = MessageRing(block[_SLOT : _SLOT + _RING], files[0], files[1], ordered)
        replies = MessageRing(block[_SLOT + _RING : REPORT], files[2], files[3], ordered)
        return block[:_SLOT].cast("q"), requests, replies
