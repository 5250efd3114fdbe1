"""A shortcut for lockstep, where queues and headers would cost as much as a cheap env's step.

    caller                                        each worker
      write the actions
      step cell = next number  ────────────────▶  sees the new number, and steps its envs
      wake those that sleep
      poll or sleep            ◀────────────────  report = reply, time taken, and last the number

      If a report is very late, or says NEEDS_RECALL:
      RECALL, as a message     ────────────────▶  (finishes the step first)
      wait as for any message  ◀────────────────  the step's reply, or its failure

So whatever is not plain (a hang, an error, a death, large infos) takes the path of protocol.py, and
is handled only there. The one store that starts a step also commits it: after a Ctrl-C, the caller
sees that the cell is ahead of the last step that it finished. A lost worker's replacement has no
step to recall, so it gets a STEP in place of the RECALL.

The caller's half is in transport.py.
"""

from collections.abc import Callable
from time import perf_counter_ns

from gym3lite._engine import serving
from gym3lite._engine.protocol import DONE, RUNNING_SLOT, WHOLE_SHARD
from gym3lite._engine.shard import Shard
from gym3lite._process.control import READER_ASLEEP, ControlBlock
from gym3lite._process.system import fence, yield_core

# A step's number is a multiple of STRIDE, plus its request code, plus POLLS if both sides poll.
POLLS, STRIDE = 4, 8
# The cells of a report.
NUMBER, LENGTH, NANOSECONDS = 0, 1, 2
NEEDS_RECALL = -1  # in place of a length

_STEPS_PER_CORE_CHECK = 8
_QUICK_POLLS = range(24)  # before the ordinary poll, which also looks for messages


def serve(
    shard: Shard, step_cell: memoryview, block: ControlBlock, move_to_core: Callable[[], None]
) -> tuple[int, tuple[int, bytes]]:
    """Step for as long as the next number comes at once. Return the last, and its RECALL reply."""
    report = block.report
    payload = block.report_payload
    replies = block.replies
    status = shard.status
    while True:
        number = step_cell[0]
        fence()
        if number // STRIDE % _STEPS_PER_CORE_CHECK == 0:
            move_to_core()
        started = perf_counter_ns()
        try:
            shard.step()
            code = DONE
            reply = serving.encode_results(shard, WHOLE_SHARD, number)
        except BaseException as error:
            code, reply = serving.failure_reply(shard, error)
        status[RUNNING_SLOT] = WHOLE_SHARD
        report[NANOSECONDS] = perf_counter_ns() - started
        if not reply:
            report[LENGTH] = 0
        elif code == DONE and len(reply) <= len(payload):
            payload[: len(reply)] = reply
            report[LENGTH] = len(reply)
        else:
            report[LENGTH] = NEEDS_RECALL
        fence()
        report[NUMBER] = number
        fence()
        if replies.cells[READER_ASLEEP]:
            replies.bell.ring()
        for _ in _QUICK_POLLS if number & POLLS else ():
            yield_core()
            if step_cell[0] != number:
                break
        else:
            return number, (code, reply)
