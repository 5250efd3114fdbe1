"""Turn what went wrong in a remote shard into errors that name its envs."""

import pickle
import re
from typing import NamedTuple

from gym3lite._engine import protocol
from gym3lite._engine.buffers import Numbers
from gym3lite._engine.membership import shifted
from gym3lite._engine.protocol import IN_POLICY, Failure, Operation
from gym3lite._engine.transport import Transport
from gym3lite._interrupts import ignoring, log
from gym3lite._interrupts.closing import log_all
from gym3lite.errors import SubprocError, SubprocTimeoutError

_CUDA_DID_NOT_START = re.compile(r"(?=.*cuda)(?=.*(initiali[sz]|fork))", re.IGNORECASE | re.DOTALL)
_CUDA_REMEDY = (
    "\nThis worker is a fork, and CUDA does not work in a fork of a process that has used it: "
    'pass start_method="spawn"'
)


class Death(NamedTuple):
    """How a shard ended."""

    cause: str
    exitcode: int | None = None
    stack: str | None = None


class LastWords(NamedTuple):
    """What went wrong in a shard after it was asked to close.

    :param cut_off: the seconds after which a slot's close was cut off. WHOLE_SHARD stands for a
        call, and a lower number for threads and exit handlers.
    :param first_unclosed: the slot from which on none finished closing. A negative one means all.
    :param is_lost: its failure has been reported already
    """

    failures: list[tuple[Operation, Failure]]
    cut_off: dict[int, float]
    first_unclosed: int | None
    running_slot: int = protocol.WHOLE_SHARD
    death: Death | None = None
    is_lost: bool = False


class Blame:
    """Makes the errors of one shard."""

    def __init__(
        self, transport: Transport, shard: int, close_timeout: float, *, is_fork: bool
    ) -> None:
        self._transport = transport
        self._shard = shard
        self._close_timeout = close_timeout
        self._is_fork = is_fork

    def for_failure(self, operation: Operation, failure: Failure) -> SubprocError:
        slot = failure.slot
        place = ", ".join(filter(None, [place_of(operation, slot), failure.task]))
        if failure.exitcode is not None:
            text = f"exited in {place} with exit code {failure.exitcode} ({failure.text})"
            return SubprocError(*self.of_slot(slot, text), failure.exitcode, failure.traceback)
        text = f"raised in {place}: {failure.text}"
        if slot == IN_POLICY:
            text = f"stopped {failure.task}, because the policy raised {failure.text}"
        if self._is_fork and _CUDA_DID_NOT_START.match(failure.text):
            text += _CUDA_REMEDY
        error = SubprocError(*self.of_slot(slot, text), None, failure.traceback)
        with ignoring(Exception):  # its module may import only in the worker
            error.remote_type = pickle.loads(failure.pickled_type)
        return error

    def of_slot(self, slot: int, text: str) -> tuple[str, Numbers]:
        """The message and the rows of a SubprocError."""
        rows = self._transport.row_map.rows(self._shard, slot)
        return self._transport.with_names(text, rows), rows

    def at_close(self, last: LastWords, *, had_failed: bool) -> list[SubprocError]:
        """Return the errors that `close` should raise, and log what else went wrong."""
        errors = [
            self.for_failure(operation, failure)
            for operation, failure in last.failures
            if operation is protocol.CLOSE or not (had_failed or last.is_lost or failure.refusal)
        ]
        for slot, seconds in last.cut_off.items():
            remedy = ": raise close_timeout" if seconds == self._close_timeout else ""
            if slot >= 0:
                text = f"timed out in close() after {seconds:g} s{remedy}"
                errors.append(SubprocTimeoutError(*self.of_slot(slot, text)))
            else:
                what = "a call" if slot == protocol.WHOLE_SHARD else "a thread or an exit handler"
                envs = self._transport.name_envs(self._transport.row_map.rows(self._shard))
                log.warning("%s of %s was cut off after %g s%s", what, envs, seconds, remedy)
        tolerated: list[SubprocError] = []
        if last.first_unclosed is not None:
            is_expected = had_failed or (self._transport.restarter and last.first_unclosed < 0)
            (tolerated if is_expected else errors).append(self._unclosed(last))
        if last.is_lost:
            tolerated, errors = errors + tolerated, []
        first_row = self._transport.membership.first_row
        log_all(shifted(error, first_row) for error in tolerated)
        return [shifted(error, first_row) for error in errors]

    def _unclosed(self, last: LastWords) -> SubprocError:
        first = last.first_unclosed or 0
        slots = [slot for slot in self._transport.row_map.shard_slots[self._shard] if slot >= first]
        cause, exitcode, stack = last.death or Death("its worker was ended")
        if first < 0 <= last.running_slot and last.death:
            blame = self.of_slot(last.running_slot, f"died in its last call: {cause}")
            return SubprocError(*blame, exitcode, stack)
        text = f"did not finish close(): {cause}"
        return SubprocError(text, self._transport.row_map.rows_of(slots), exitcode, stack)


def place_of(operation: Operation, slot: int) -> str:
    return "the policy" if slot == IN_POLICY else operation.name
