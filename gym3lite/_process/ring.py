"""Numbered messages from one process to another, through shared memory."""

import struct

from gym3lite._process import system

WINDOW = 32  # the most messages that are under way at once

_HEADER = struct.Struct("5q")  # code, slot, length, offset in the spill file, last number consumed
_PAGE = 4096
_LONGEST_IN_PAGE = _PAGE - _HEADER.size
RING_BYTES = _PAGE * (1 + WINDOW)  # the cells, and a page for each message

# The spill file's head is kept free, because it may serve as the worker's stack file.
SPILL_START = 1 << 16
_SPILL_KEPT = 1 << 24

# A ring's cells. Each side writes one, so each has a cache line to itself.
LATEST, READER_ASLEEP = 0, 8


class MessageRing:
    """One direction: a ring of pages, a file for larger payloads, and a pipe to wake the reader.

    Reading consumes nothing and writing can be repeated, so Ctrl-C may cut either short.
    """

    def __init__(
        self, memory: memoryview, spill: system.File, wake_pipe: system.Pipe, *, ordered: bool
    ) -> None:
        self._memory = memory
        self.cells = memory[:_PAGE].cast("q")
        self.spill, self.wake_pipe = spill, wake_pipe
        self._ordered = ordered
        self._latest_in_pipe = memoryview(bytearray(8)).cast("q")
        self._spilled: dict[int, tuple[int, int]] = {}  # each message's part of the spill file
        self._largest_spill = 0

    def put(self, number: int, code: int, slot: int, payload: bytes, consumed: int) -> None:
        """Publish a message. The reader is done with all messages up to `consumed`."""
        page, length, offset = _PAGE * (1 + number % WINDOW), len(payload), 0
        if length > _LONGEST_IN_PAGE:
            offset = self._spill_out(number, payload, consumed)
        elif length:
            self._memory[page + _HEADER.size : page + _HEADER.size + length] = payload
        _HEADER.pack_into(self._memory, page, code, slot, length, offset, consumed)
        self.cells[LATEST] = number
        if self.cells[READER_ASLEEP] or not self._ordered:
            self.wake()

    def wake(self) -> None:
        self.wake_pipe.write(self.cells[: LATEST + 1].tobytes())

    def latest(self) -> int:
        """The number of the last message that can be read."""
        if self._ordered:
            return self.cells[LATEST]
        self.drain_pipe()  # only the pipe proves that the message's memory has reached this core
        return self._latest_in_pipe[0]

    def drain_pipe(self) -> None:
        while self.wake_pipe.readinto(self._latest_in_pipe):
            pass

    def get(self, number: int) -> tuple[int, int, bytes, int]:
        """The `(code, slot, payload, consumed)` that `put` was given."""
        page = _PAGE * (1 + number % WINDOW)
        code, slot, length, offset, consumed = _HEADER.unpack_from(self._memory, page)
        if not length:
            return code, slot, b"", consumed
        if length > _LONGEST_IN_PAGE:
            return code, slot, system.read_at(self.spill, offset, length), consumed
        start = page + _HEADER.size
        return code, slot, self._memory[start : start + length].tobytes(), consumed

    def _spill_out(self, number: int, payload: bytes, consumed: int) -> int:
        """Write to the first gap among the payloads that the reader still needs."""
        needed = {key: span for key, span in self._spilled.items() if consumed < key != number}
        if not needed and self._largest_spill > max(_SPILL_KEPT, 4 * len(payload)):
            self.free_spill()
        offset = SPILL_START
        for start, stop in sorted(needed.values()):
            if offset + len(payload) <= start:
                break
            offset = stop
        self._spilled = {**needed, number: (offset, offset + len(payload))}
        self._largest_spill = max(self._largest_spill, len(payload))
        system.write_at(self.spill, offset, payload)
        return offset

    def free_spill(self) -> None:
        """Either side may do this, while no message is under way."""
        self.spill.truncate(SPILL_START)
        self._largest_spill = 0

    def clear(self) -> None:
        """Forget the messages of an earlier worker."""
        self.cells[LATEST] = self.cells[READER_ASLEEP] = 0

    def release(self) -> None:
        self.cells.release()
        self._memory.release()
