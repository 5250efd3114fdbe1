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

The caller's half is in fast_stepper.py.
"""

from collections.abc import Callable
from time import perf_counter_ns

from gym3lite._engine import serving
from gym3lite._engine.protocol import DONE, RUNNING_SLOT, WHOLE_SHARD
from gym3lite._engine.shard import Shard
from gym3lite._process.control import CLOSING, LATEST, READER_ASLEEP, ControlBlock
from gym3lite._process.system import REORDERS_STORES, fence, yield_core

# A step's number is a multiple of STRIDE, plus its request code, plus POLLS if both sides poll.
POLLS, STRIDE = 4, 8
# The cells of a report.
NUMBER, LENGTH, NANOSECONDS = 0, 1, 2
NEEDS_RECALL = -1  # in place of a length

_CORE_CHECK_PERIOD = 8 * STRIDE
_QUICK_POLLS = range(24)  # before the ordinary poll, which also looks for messages


def serve(
    shard: Shard,
    step_cell: memoryview,
    block: ControlBlock,
    move_to_core: Callable[[], None],
    answered: int,
) -> tuple[int, tuple[int, bytes]]:
    """Step for as long as steps come. Return the last one's number, and its RECALL reply.

    Each line here runs with cold caches, so this waits by itself and makes few calls.

    :param answered: the number of the last message that this worker has answered
    """
    report = block.report
    payload = block.report_payload
    request_cells = block.requests.cells
    reply_cells = block.replies.cells
    sleep = block.requests.bell.wait
    status = shard.status
    while True:
        number = step_cell[0]
        if REORDERS_STORES:
            fence()
        if number % _CORE_CHECK_PERIOD < STRIDE:
            move_to_core()
        started = perf_counter_ns()
        try:
            shard.step()
            code = DONE
            reply = serving.encode_results(shard, WHOLE_SHARD, number)
        except BaseException as error:
            code, reply = serving.failure_reply(shard, error)
        if shard.survived:
            code, reply = serving.with_survived(shard, code, reply)
        status[RUNNING_SLOT] = WHOLE_SHARD
        report[NANOSECONDS] = perf_counter_ns() - started
        if not reply:
            report[LENGTH] = 0
        elif code == DONE and len(reply) <= len(payload):
            payload[: len(reply)] = reply
            report[LENGTH] = len(reply)
        else:
            report[LENGTH] = NEEDS_RECALL
        if not number & POLLS:
            request_cells[READER_ASLEEP] = 1  # before the report, so the next step has to see it
        if REORDERS_STORES:
            fence()
        report[NUMBER] = number
        if number & POLLS and not reply_cells[READER_ASLEEP]:
            for _ in _QUICK_POLLS:
                yield_core()
                if step_cell[0] != number:
                    break
            if step_cell[0] != number:  # so the caller has seen the report
                continue
        block.replies.wake()
        if not number & POLLS:
            if request_cells[LATEST] == answered and not block.cells[CLOSING]:
                sleep()
            request_cells[READER_ASLEEP] = 0
        if step_cell[0] == number:
            return number, (code, reply)
