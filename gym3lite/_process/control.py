"""The control memory: all that the caller and its workers share, except the batch's arrays.

memory:  | the fast step's cell, the output's cells | a block for each worker, by its index |
block:   | status, close cells and bell | request ring | reply ring | fast step's report |
ring:    | cells | a page for each message that can be under way |
"""

import mmap
import struct
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from gym3lite._process import system
from gym3lite._process.system import REORDERS_STORES, fence
from gym3lite._process.system.bells import SEMAPHORE_BYTES, Bell, PipeBell, SemaphoreBell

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

# Offsets in a block
_REQUESTS = _PAGE
_REPLIES = _REQUESTS + RING_BYTES
_REPORT = _REPLIES + RING_BYTES
_REPORT_PAYLOAD = _REPORT + 24
_BLOCK_BYTES = _REPORT + 16 * _PAGE

OUTPUT_STAMP_AT = 64  # in the memory's first page

# A block's cells start with the shard's status. Then each writer has a cache line to itself.
STAGE = 2  # written by the worker: the slot that it is closing, or one of these
SERVING, ENVS_CLOSED, EXITING, NO_STAGE = -1, -2, -3, -4
CLOSING = 8  # set to one of these to ask the worker to close
BY_CALLER, BY_SUPERVISOR = 1, 2
CUT_OFF = 9  # the stage that the next SIGTERM is to end
EXIT_CODE = 16  # written by the supervisor: 0 while the worker runs, and then EXITED plus the code
EXITED = 1000
_BELL = slice(24, 24 + SEMAPHORE_BYTES // 8)

_BellT = TypeVar("_BellT", bound=Bell)


class MessageRing(Generic[_BellT]):
    """Numbered messages from one process to another.

    It has a ring of pages, a spill file for larger payloads, and a bell to wake the reader.
    Reading consumes nothing and writing can be repeated, so Ctrl-C may cut either short.
    """

    def __init__(self, memory: memoryview, spill: system.File, bell: _BellT) -> None:
        self._memory = memory
        self.cells = memory[:_PAGE].cast("q")
        self.spill = spill
        self.bell = bell
        self._spilled: dict[int, tuple[int, int]] = {}  # each message's part of the spill file
        self._largest_spill = 0

    def put(self, number: int, code: int, slot: int, payload: bytes, consumed: int) -> None:
        """Publish a message. The reader is done with all messages up to `consumed`."""
        page = _PAGE * (1 + number % WINDOW)
        length = len(payload)
        offset = 0
        if length > _LONGEST_IN_PAGE:
            offset = self._spill_out(number, payload, consumed)
        elif length:
            self._memory[page + _HEADER.size : page + _HEADER.size + length] = payload
        _HEADER.pack_into(self._memory, page, code, slot, length, offset, consumed)
        if REORDERS_STORES:
            fence()
        self.cells[LATEST] = number
        self.wake()

    def wake(self) -> None:
        """Wake the reader, if it sleeps, to see what has been written so far."""
        fence()
        if self.cells[READER_ASLEEP]:
            self.bell.ring()

    def begin_sleep(self) -> None:
        """The reader calls this, looks once more for work, and then waits for the bell."""
        self.cells[READER_ASLEEP] = 1
        fence()

    def end_sleep(self) -> None:
        self.cells[READER_ASLEEP] = 0

    def latest(self) -> int:
        """The number of the last message that can be read."""
        return self.cells[LATEST]

    def get(self, number: int) -> tuple[int, int, bytes, int]:
        """The `(code, slot, payload, consumed)` that `put` was given."""
        if REORDERS_STORES:
            fence()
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
        needed = {key: span for key, span in self._spilled.items() if key > consumed}
        needed.pop(number, None)  # from an earlier try that Ctrl-C cut short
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
        self.bell.release()
        self.cells.release()
        self._memory.release()


class SharedFiles(NamedTuple):
    """The files that all workers of a batch have."""

    boot: system.File
    arrays: system.File
    control: system.File
    output: system.File

    @classmethod
    def inherit(cls, descriptors: Iterable[int]) -> "SharedFiles":
        return cls(*(system.inherited_file(descriptor, "r+") for descriptor in descriptors))


class WorkerFiles(NamedTuple):
    """One side's ends of a worker's own files: those of its two rings, and one for its stack."""

    request_spill: system.File
    reply_spill: system.File
    reply_pipe: system.Pipe
    stack: system.File
    request_pipe: system.Pipe | None = None  # where a semaphore cannot be the worker's bell

    @classmethod
    def inherit(cls, descriptors: Iterable[int]) -> "WorkerFiles":
        request_spill, reply_spill, reply_pipe, stack, *request_pipe = descriptors
        return cls(
            system.inherited_file(request_spill, "r"),
            system.inherited_file(reply_spill, "r+"),
            system.inherited_pipe(reply_pipe, "w"),
            system.inherited_file(stack, "r+"),
            system.inherited_pipe(request_pipe[0], "r") if request_pipe else None,
        )


class ControlBlock:
    """One side's view of one worker's part of the control memory."""

    def __init__(self, memory: mmap.mmap, index: int, files: WorkerFiles) -> None:
        start = _PAGE + index * _BLOCK_BYTES
        with memoryview(memory) as whole, whole[start : start + _BLOCK_BYTES] as block:
            self.cells = open_cells(whole, index)
            pipe = files.request_pipe
            bell: Bell = PipeBell(pipe) if pipe else open_semaphore(self.cells)
            self.requests = MessageRing(block[_REQUESTS:_REPLIES], files.request_spill, bell)
            self.replies = MessageRing(
                block[_REPLIES:_REPORT], files.reply_spill, PipeBell(files.reply_pipe)
            )
            self.report = block[_REPORT:_REPORT_PAYLOAD].cast("q")
            self.report_payload = block[_REPORT_PAYLOAD:]

    def release(self) -> None:
        for view in self.requests, self.replies, self.cells, self.report, self.report_payload:
            view.release()


def size_for(workers: int) -> int:
    return workers * _BLOCK_BYTES + _PAGE


def open_cells(memory: memoryview, index: int) -> memoryview:
    start = _PAGE + index * _BLOCK_BYTES
    return memory[start : start + _REQUESTS].cast("q")


def open_semaphore(cells: memoryview) -> SemaphoreBell:
    """The bell of the worker that has these cells, unless it has a pipe for that."""
    return SemaphoreBell(cells[_BELL])


def open_step_cell(memory: mmap.mmap) -> memoryview:
    """The cell that starts a fast step in every worker."""
    with memoryview(memory) as whole:
        return whole[:8].cast("q")


def open_output_cells(memory: mmap.mmap) -> memoryview:
    """A stamp that changes whenever a worker logs or prints, and the number of bytes read."""
    with memoryview(memory) as whole:
        return whole[OUTPUT_STAMP_AT : OUTPUT_STAMP_AT + 16].cast("q")
