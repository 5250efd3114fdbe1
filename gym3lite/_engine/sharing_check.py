"""Ask now and then whether envs disturb the process that they share, and warn once."""

import warnings

from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.transport import Transport

_CHECK = Operation("a check of its process")


class SharingCheck:
    """Is due after 1, 2, 4, 8... steps and resets, so it finds most at once and costs nothing.

    :param shards: those that run several envs, not all of them known to be safe
    """

    def __init__(self, transport: Transport, shards: list[int]) -> None:
        self._transport, self._shards = transport, shards
        self._calls = 0
        self._asked: list[Request] = []
        self.is_on = self.is_due = bool(shards)

    def count_call(self) -> None:
        self._calls = calls = self._calls + 1
        self.is_due |= self.is_on and calls & (calls - 1) == 0

    def run(self) -> None:
        self.advance()
        self._transport.wait()
        self.advance()

    def advance(self) -> None:
        """Read the answers if they have come, and ask again if that is due. It never waits."""
        transport = self._transport
        if all(request.finished for request in self._asked):
            answered, self._asked = self._asked, []
            for request in answered:
                if not request.error and (changes := transport.result(request)):
                    self._warn(request.shard, changes)
            if self.is_due:
                asked = [transport.call(one, _CHECK, Shard.process_changes) for one in self._shards]
                transport.submit(asked)
                self._asked, self.is_due = asked, False

    def _warn(self, shard: int, changes: list[str]) -> None:
        if self.is_on:
            self.is_on = self.is_due = False
            row_map = self._transport.row_map
            envs = self._transport.name_envs(row_map.rows(shard))
            warnings.warn(
                f"{envs} share a process, and with it {' and '.join(changes)}"
                f", so they may disturb each other. Pass num_workers={row_map.num_slots} to give "
                'each its own or, if that is harmless, set their metadata["shares_process"] = True',
                stacklevel=2,
            )
