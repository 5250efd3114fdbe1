"""The control memory: all that the caller and its workers share, but for the batch's arrays.

| the fast step's cell | a block for each worker, in the order that they were started |

a block:  | status and close cells | request ring | reply ring | fast step's report |
"""

import io
import mmap
from typing import NamedTuple

from gym3lite._engine.process.ring import RING_BYTES, MessageRing

_PAGE = 4096
_REQUESTS = _PAGE
_REPLIES = _REQUESTS + RING_BYTES
_REPORT = _REPLIES + RING_BYTES
_REPORT_INFOS = _REPORT + 24
_BLOCK_BYTES = _REPORT + 16 * _PAGE

# A block's cells start with the shard's status. The caller writes this one, a cache line further.
CLOSING = 8


class WorkerFiles(NamedTuple):
    """One side's ends of the files that go with a worker's two rings."""

    request_spill: io.FileIO
    request_pipe: io.FileIO
    reply_spill: io.FileIO
    reply_pipe: io.FileIO


class ControlBlock:
    """One side's view of one worker's part of the control memory."""

    def __init__(self, memory: mmap.mmap, index: int, files: WorkerFiles, *, ordered: bool) -> None:
        start = _PAGE + index * _BLOCK_BYTES
        with memoryview(memory) as whole, whole[start : start + _BLOCK_BYTES] as block:
            self.cells = block[:_REQUESTS].cast("q")
            self.requests = MessageRing(
                block[_REQUESTS:_REPLIES], files.request_spill, files.request_pipe, ordered=ordered
            )
            self.replies = MessageRing(
                block[_REPLIES:_REPORT], files.reply_spill, files.reply_pipe, ordered=ordered
            )
            self.report = block[_REPORT:_REPORT_INFOS].cast("q")
            self.report_infos = block[_REPORT_INFOS:]

    def release(self) -> None:
        for view in self.cells, self.requests, self.replies, self.report, self.report_infos:
            view.release()


def size_for(workers: int) -> int:
    return workers * _BLOCK_BYTES + _PAGE


def open_step_cell(memory: mmap.mmap) -> memoryview:
    """The cell that starts a fast step in every worker."""
    with memoryview(memory) as whole:
        return whole[:8].cast("q")
