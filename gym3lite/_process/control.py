"""The control memory: all that the caller and its workers share, but for the batch's arrays.

| the fast step's cell, the output's stamp | a block for each worker, by its index |

a block:  | status and close cells | request ring | reply ring | fast step's report |
"""

import mmap
from collections.abc import Iterable
from typing import NamedTuple

from gym3lite._process import system
from gym3lite._process.ring import RING_BYTES, MessageRing

_PAGE = 4096
_REQUESTS = _PAGE
_REPLIES = _REQUESTS + RING_BYTES
_REPORT = _REPLIES + RING_BYTES
_REPORT_PAYLOAD = _REPORT + 24
_BLOCK_BYTES = _REPORT + 16 * _PAGE
OUTPUT_STAMP_AT = 64

# A block's cells start with the shard's status. Then each writer has a cache line to itself.
STAGE = 2  # the worker's: the slot that it is closing, or one of these
SERVING, ENVS_CLOSED, EXITING = -1, -2, -3
CLOSING = 8  # set to one of these to ask the worker to close
BY_CALLER, BY_SUPERVISOR = 1, 2
CUT_OFF = 9  # the stage that the next SIGTERM is to end
EXIT_CODE = 16  # the supervisor's: 0 while the worker runs, and then EXITED plus the code
EXITED = 1000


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
    request_pipe: system.Pipe
    reply_spill: system.File
    reply_pipe: system.Pipe
    stack: system.File

    @classmethod
    def inherit(cls, descriptors: Iterable[int]) -> "WorkerFiles":
        request_spill, request_pipe, reply_spill, reply_pipe, stack = descriptors
        return cls(
            system.inherited_file(request_spill, "r"),
            system.inherited_pipe(request_pipe, "r"),
            system.inherited_file(reply_spill, "r+"),
            system.inherited_pipe(reply_pipe, "w"),
            system.inherited_file(stack, "r+"),
        )


class ControlBlock:
    """One side's view of one worker's part of the control memory."""

    def __init__(self, memory: mmap.mmap, index: int, files: WorkerFiles, *, ordered: bool) -> None:
        start = _PAGE + index * _BLOCK_BYTES
        with memoryview(memory) as whole, whole[start : start + _BLOCK_BYTES] as block:
            self.cells = open_cells(whole, index)
            self.requests = MessageRing(
                block[_REQUESTS:_REPLIES], files.request_spill, files.request_pipe, ordered=ordered
            )
            self.replies = MessageRing(
                block[_REPLIES:_REPORT], files.reply_spill, files.reply_pipe, ordered=ordered
            )
            self.report = block[_REPORT:_REPORT_PAYLOAD].cast("q")
            self.report_payload = block[_REPORT_PAYLOAD:]

    def release(self) -> None:
        for view in self.cells, self.requests, self.replies, self.report, self.report_payload:
            view.release()


def size_for(workers: int) -> int:
    return workers * _BLOCK_BYTES + _PAGE


def open_cells(memory: memoryview, index: int) -> memoryview:
    start = _PAGE + index * _BLOCK_BYTES
    return memory[start : start + _REQUESTS].cast("q")


def open_step_cell(memory: mmap.mmap) -> memoryview:
    """The cell that starts a fast step in every worker."""
    with memoryview(memory) as whole:
        return whole[:8].cast("q")


def open_output_cells(memory: mmap.mmap) -> memoryview:
    """The first changes whenever a worker has logged or printed. The second is how much is read."""
    with memoryview(memory) as whole:
        return whole[OUTPUT_STAMP_AT : OUTPUT_STAMP_AT + 16].cast("q")
