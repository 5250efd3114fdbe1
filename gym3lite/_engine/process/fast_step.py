"""A shortcut for lockstep, where queues and headers would cost as much as a cheap env's step.

One store to a shared cell starts a step in every worker, and each reports in a cell of its own.
Whatever is not quick and plain (a long wait, an error, large infos) is left to an ordinary RECALL
request, which a worker answers with the outcome of its latest fast step.
"""

import os
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from gym3lite._engine import wire
from gym3lite._engine.process import ring
from gym3lite._engine.shard import WHOLE, Shard

# A fast step is a count with the request code in its low bits.
STRIDE = 4
# Cells of a report: the fast step that is done, the length of its infos or RECALL_IT, and the
# nanoseconds that it took.
DONE, LENGTH, BUSY = 0, 1, 2
RECALL_IT = -1
_TEXT = 24
_HOMING_PERIOD = 8 * STRIDE
_QUICK_POLLS = range(24)  # before the ordinary poll, which also looks for requests


class Report:
    def __init__(self, control: Any, index: int) -> None:
        start = index * ring.BLOCK + ring.REPORT
        with memoryview(control) as whole:
            self.cells = whole[start : start + _TEXT].cast("q")
            self.text = whole[start + _TEXT : (index + 1) * ring.BLOCK]

    def release(self) -> None:
        self.cells.release()
        self.text.release()


def follow(
    shard: Shard, step_cell: memoryview, report: Report, go_home: Callable[[], None]
) -> tuple[int, tuple[int, bytes]]:
    """In a worker: take fast steps while they come at once. Return the last, and its outcome."""
    cells, status, give_way = report.cells, shard.status, os.sched_yield
    while True:
        step = step_cell[0]
        if step % _HOMING_PERIOD < STRIDE:
            go_home()
        started = monotonic_ns()
        try:
            shard.step(WHOLE)
            infos = wire.update(shard, WHOLE, wire.WITH_INFOS) if step & wire.WITH_INFOS else b""
        except BaseException as error:
            outcome = wire.failed(shard, error)
            cells[LENGTH], cells[DONE] = RECALL_IT, step
            return step, outcome
        status[0], cells[BUSY] = WHOLE, monotonic_ns() - started
        if not infos:
            cells[LENGTH] = 0
        elif len(infos) <= len(report.text):
            report.text[: len(infos)], cells[LENGTH] = infos, len(infos)
        else:
            cells[LENGTH] = RECALL_IT
        cells[DONE] = step
        for _ in _QUICK_POLLS:
            give_way()
            if step_cell[0] != step:
                break
        else:
            return step, (wire.DONE, infos)


def open_step_cell(control: Any) -> memoryview:
    """The cell that all workers watch. It follows their blocks."""
    with memoryview(control) as whole:
        return whole[-8:].cast("q")
