"""Wait for whichever envs are ready first."""

import sys
from itertools import islice
from typing import Any

import numpy as np

from gym3lite._engine.batch.base import Batch
from gym3lite._engine.row_groups import ReadySlots, RowGroup
from gym3lite._spaces.values import write_rows
from gym3lite._util.aliases import Array, Info
from gym3lite._util.arguments import ResetArguments
from gym3lite._util.interrupts import HeldInterrupts


class PoolBatch(Batch):
    """A batch whose slots, of one row each, step at their own pace."""

    def _make_groups(self) -> list[RowGroup]:
        row_map = self._transport.row_map
        self._ready = ReadySlots(len(self.slot_rows))
        return row_map.by_slot(
            [
                RowGroup(self._buffers, shard, slot, row_map.rows(shard, slot), self._ready)
                for slot in slots
            ]
            for shard, slots in enumerate(row_map.shard_slots)
        )

    def ensure_reset(self) -> None:
        with self._transport.lock:
            self._ensure_reset()

    def receive(self, most: int) -> tuple[Array, Array, Any, Array]:
        """`(slots, rew, ob, first)` of the `most` that were ready first, or of all outstanding."""
        handed_out: list[int] = []
        try:
            with self._transport.lock:
                slots, buffers = self._wait_for_ready(most), self._buffers
                ids = np.array(slots)
                result = ids, buffers.rew[ids], self.ob.take(buffers.ob, ids), buffers.first[ids]
                with HeldInterrupts():
                    self._ready.hand_out(handed_out := slots)
                return result
        except BaseException:
            if handed_out:  # but after an interrupt, the caller does not know of them
                with self._transport.lock, HeldInterrupts():
                    self._ready.take_back(handed_out)
            raise

    def _wait_for_ready(self, most: int) -> list[int]:
        self._transport.check()
        self._ensure_reset()
        if self._sharing.is_on:
            self._sharing.advance()
        waiting, count = self._ready.waiting, min(most, self._ready.outstanding)
        if not count:
            raise RuntimeError("no env is outstanding: send() actions before the next recv()")
        self._transport.wait(lambda: len(waiting) >= count)
        return list(islice(waiting, count))

    def send(self, ac: object, slots: list[int]) -> None:
        with self._transport.lock:
            groups = self._received_groups(slots)
            write_rows(self._buffers.ac, slots, self.ac.actions(ac, len(slots)))
            with HeldInterrupts():
                self._step(groups)
                self._ready.received.difference_update(slots)

    def get_info(self, slots: list[int]) -> list[Info]:
        with self._transport.lock:
            groups = self._received_groups(slots)
            # A fetch would queue behind other envs' steps, so all later steps bring their infos.
            self._steps_with_infos = sys.maxsize
            return self._infos(groups)

    def _received_groups(self, slots: list[int]) -> list[RowGroup]:
        self._transport.check()
        self._ready.check_received(slots)
        return [self._groups[slot] for slot in slots]

    def _reset(self, given: ResetArguments) -> None:
        with HeldInterrupts():
            try:
                super()._reset(given)
            finally:  # even a refused reset publishes its rows again
                self._ready.received.difference_update(self._ready.waiting)
