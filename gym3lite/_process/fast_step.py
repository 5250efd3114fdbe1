"""A shortcut for lockstep, where queues and headers would cost as much as a cheap env's step.

    caller                                        each worker
      write the actions
      step cell = next number  ────────────────▶  sees the new number, and steps its envs
      wake those that sleep
      spin on each report      ◀────────────────  report = reply, time taken, and last the number

      If a report is late, or says NEEDS_RECALL:
      RECALL, as a message     ────────────────▶  (finishes the step first)
      wait as for any message  ◀────────────────  the step's reply, or its failure

So whatever is not quick and plain (a long wait, an error, a death, large infos) takes the path of
protocol.py, and is handled only there. The one store that starts a step also commits it: after a
Ctrl-C, the caller sees that the cell is ahead of the last step that it finished. A lost worker's
replacement has no step to recall, so it gets a STEP in place of the RECALL.

This relies on other cores seeing stores in order, so it is used only on x86. The caller's half is
in transport.py.
"""

from collections.abc import Callable
from time import perf_counter_ns

from gym3lite._engine import serving
from gym3lite._engine.protocol import DONE, RUNNING_SLOT, WHOLE_SHARD
from gym3lite._engine.shard import Shard
from gym3lite._process.control import ControlBlock
from gym3lite._process.system import yield_core

# A step's number holds a count and one of this many request codes.
_CODES = 4
# The cells of a report.
NUMBER, LENGTH, NANOSECONDS = 0, 1, 2
NEEDS_RECALL = -1  # in place of a length

_STEPS_PER_CORE_CHECK = 8
_QUICK_POLLS = range(24)  # before the ordinary poll, which also looks for messages


def encode_next_step(last_number: int, code: int) -> int:
    """The number of the step after `last_number`, with this request code."""
    count = last_number // _CODES + 1
    return count * _CODES + code


def serve(
    shard: Shard, step_cell: memoryview, block: ControlBlock, move_to_core: Callable[[], None]
) -> tuple[int, tuple[int, bytes]]:
    """Step for as long as the next number comes at once. Return the last, and its RECALL reply."""
    report = block.report
    payload = block.report_payload
    status = shard.status
    while True:
        number = step_cell[0]
        if number // _CODES % _STEPS_PER_CORE_CHECK == 0:
            move_to_core()
        started = perf_counter_ns()
        try:
            shard.step()
            result = serving.encode_results(shard, WHOLE_SHARD, number)
        except BaseException as error:
            reply = serving.failure_reply(shard, error)
            report[LENGTH] = NEEDS_RECALL
            report[NUMBER] = number
            return number, reply
        status[RUNNING_SLOT] = WHOLE_SHARD
        report[NANOSECONDS] = perf_counter_ns() - started
        if not result:
            report[LENGTH] = 0
        elif len(result) <= len(payload):
            payload[: len(result)] = result
            report[LENGTH] = len(result)
        else:
            report[LENGTH] = NEEDS_RECALL
        report[NUMBER] = number
        for _ in _QUICK_POLLS:
            yield_core()
            if step_cell[0] != number:
                break
        else:
            return number, (DONE, result)
