"""A batch whose envs step at their own pace."""

import pickle
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import compress, islice, repeat
from typing import Any

import numpy as np

from gym3lite._engine.buffers import pick
from gym3lite._engine.checkpoints import CheckpointBatch
from gym3lite._engine.protocol import ACT, SOME_SLOTS, Request
from gym3lite._engine.remote import unpickle
from gym3lite._engine.row_groups import RowGroup
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values.aliases import (
    Array,
    Info,
)
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.leaves import write_rows
from gym3lite._values.results import StepResult, info_dicts


class _ReadySlots:
    """In a pool, each slot is in turn stepping, `waiting` to be received, and `received`.

    :ivar restored: those that had been received when their state was saved. They wait again, for a
        program that begins with `recv`, but may also be sent at once.
    """

    def __init__(self, num: int) -> None:
        self._num = num
        self.waiting: dict[int, None] = {}  # oldest first
        self.received: set[int] = set()
        self.restored: set[int] = set()
        self.is_resetting = False

    @property
    def outstanding(self) -> int:
        return self._num - len(self.received)

    def add(self, slot: int) -> None:
        """Its rows have been published, perhaps only after a call that is no step."""
        if self.is_resetting or slot not in self.received:
            self.waiting[slot] = None

    def hand_out(self, slots: list[int]) -> None:
        self.received.update(slots)
        for slot in slots:
            del self.waiting[slot]
        if self.restored:
            self.restored.difference_update(slots)

    def take_back(self, slots: list[int]) -> None:
        """Undo `hand_out`. These slots are the first to be received again."""
        self.waiting = {slot: None for slot in slots if slot in self.received} | self.waiting
        self.received.difference_update(slots)

    def check_received(self, slots: list[int]) -> None:
        if len(self.received.intersection(slots)) == len(slots):
            return
        for place, slot in enumerate(slots):
            if not 0 <= slot < self._num:
                raise ValueError(f"there is no env {slot}: ids go from 0 to {self._num - 1}")
            if slot in slots[:place]:
                raise ValueError(f"env {slot} is repeated in ids")
            if slot not in self.received and slot not in self.restored:
                raise ValueError(f"env {slot} is still busy: recv() has not returned it yet")
        with HeldInterrupts():
            self.hand_out([slot for slot in slots if slot in self.restored])


class PoolBatch(CheckpointBatch):
    """A batch whose slots step at their own pace."""

    REPLACES_ENVS = True
    # Envs share a message, and so become ready together, while their steps add up to less.
    _SECONDS_PER_MESSAGE = 0.001

    def _make_groups(self) -> list[RowGroup]:
        row_map = self._transport.row_map
        self._ready = _ReadySlots(len(self.slot_rows))
        self._slot_of_row = [
            slot for slot, rows in enumerate(self.slot_rows) for _ in range(rows.start, rows.stop)
        ]
        self._rows_are_slots = self.num == len(self.slot_rows)
        self._step_seconds = [self._SECONDS_PER_MESSAGE] * self.num_workers  # moving means
        return row_map.by_slot(
            [
                RowGroup(self._buffers, shard, slot, row_map.rows(shard, slot), self._ready.add)
                for slot in slots
            ]
            for shard, slots in enumerate(row_map.shard_slots)
        )

    def ensure_reset(self) -> None:
        with self._transport.lock:
            self._ensure_reset()

    def receive(self, most: int) -> tuple[Array, Array, Any, Array]:
        """`(rows, rew, ob, first)` of the `most` slots that were ready first, or of all."""
        handed_out: list[int] = []
        try:
            with self._transport.lock:
                slots = self._wait_for_ready(most)
                buffers = self._buffers
                ids = np.array(self._rows_of(slots))
                result = ids, buffers.rew[ids], self.ob.take(buffers.ob, ids), buffers.first[ids]
                handed_out = slots
                self._ready.hand_out(slots)
                return result
        except BaseException:
            if handed_out:  # but after an interrupt, the caller does not know of them
                with self._transport.lock, HeldInterrupts():
                    self._ready.take_back(handed_out)
            raise

    def _wait_for_ready(self, most: int) -> list[int]:
        self._transport.check()
        self._ensure_reset()
        waiting = self._ready.waiting
        count = min(most, self._ready.outstanding)
        if not count:
            raise RuntimeError("no env is outstanding: send() actions before the next recv()")
        self._transport.wait(lambda: len(waiting) >= count)
        return list(islice(waiting, count))

    def _rows_of(self, slots: list[int]) -> list[int]:
        if self._rows_are_slots:
            return slots
        return [row for slot in slots for row in self._groups[slot].row_numbers]

    def _slots_of(self, rows: list[int]) -> list[int]:
        if self._rows_are_slots:
            return rows
        for row in rows:
            if not 0 <= row < self.num:
                raise ValueError(f"there is no row {row}: ids go from 0 to {self.num - 1}")
        return list(dict.fromkeys(pick(self._slot_of_row, rows)))

    def send(self, ac: object, rows: list[int]) -> None:
        with self._transport.lock:
            slots = self._slots_of(rows)
            groups = self._received_groups(slots)
            if slots is not rows and sorted(rows) != (whole := sorted(self._rows_of(slots))):
                raise ValueError(
                    f"an env's rows step together, so ids must have each of {whole} once"
                )
            write_rows(self._buffers.ac, rows, self.ac.actions(ac, len(rows)))
            if self._transport.is_remote:
                self._send_to_workers(slots)
            else:
                with HeldInterrupts():
                    self._ready.received.difference_update(slots)
                    self._step(groups)

    def _send_to_workers(self, slots: list[int]) -> None:
        """Roll back after an interrupt, because holding it would double the cost of a send."""
        code = self._count_step()
        requests = [self._request_for(shard, part, code) for shard, part in self._messages(slots)]
        received = self._ready.received
        try:
            received.difference_update(slots)
            self._transport.submit(requests)
        except BaseException:
            with HeldInterrupts():
                if requests and not self._transport.has_taken(requests[0]):
                    received.update(slots)
            raise

    def _by_shard(self, slots: list[int]) -> dict[int, list[int]]:
        by_shard: defaultdict[int, list[int]] = defaultdict(list)
        for slot in slots:
            by_shard[self._groups[slot].shard].append(slot)
        return by_shard

    def _messages(self, slots: list[int]) -> Iterator[tuple[int, list[int]]]:
        """The shard and the slots of each message that steps these."""
        for shard, own in self._by_shard(slots).items():
            size = max(1, int(self._SECONDS_PER_MESSAGE / self._step_seconds[shard]))
            for start in range(0, len(own), size):
                yield shard, own[start : start + size]

    def _request_for(self, shard: int, slots: list[int], code: int) -> Request:
        actions = [array[self._rows_of(slots)] for array in self._buffers.pickled_actions]
        order = slots, actions, None
        payload = self._transport.pickling().dumps(order) if actions else pickle.dumps(order)
        which = slots[0] if len(slots) == 1 else SOME_SLOTS
        accept = partial(self._accept_several, shard, slots)
        request = Request(shard, code, which, payload, ACT, accept)
        request.env_calls = len(slots)
        return request

    def _accept_several(self, shard: int, slots: list[int], reply: bytes) -> None:
        rows = self._rows_of(slots)
        seconds, copied, infos = unpickle(reply, sorted(rows), "an observation")
        self._step_seconds[shard] += (seconds / len(slots) + 1e-6 - self._step_seconds[shard]) / 8
        if copied:
            self._buffers.paste_rows(np.array(rows), copied, only_pickled=True)
        for slot, slot_infos in zip(slots, infos or repeat(b"")):  # noqa: B905
            self._groups[slot].accept_infos(slot_infos)

    def get_info(self, rows: list[int]) -> list[Info]:
        with self._transport.lock:
            slots = self._slots_of(rows)
            whole_rows = self._rows_of(slots)
            result = self.read(whole_rows)
        if slots is rows and not self.games:
            return info_dicts(result, [])
        in_games = {row for game in self.games for row in range(game.start, game.stop)}
        agents = [
            slice(place, place + 1) for place, row in enumerate(whole_rows) if row in in_games
        ]
        by_row = dict(zip(whole_rows, info_dicts(result, agents), strict=True))
        return [by_row[row] for row in rows]

    def read(self, rows: list[int]) -> StepResult:
        """The result of these rows, without observations. Their slots must be received."""
        with self._transport.lock:
            groups = self._received_groups(self._slots_of(rows))
            # A fetch would queue behind other envs' steps, so all later steps bring their infos.
            self._steps_with_infos = sys.maxsize
            return self._read(groups, np.array(rows, int))

    def _received_groups(self, slots: list[int]) -> list[RowGroup]:
        self._transport.check()
        self._ready.check_received(slots)
        return [self._groups[slot] for slot in slots]

    def _reset(self, reset_args: ResetArguments) -> None:
        with HeldInterrupts():
            ready = self._ready
            ready.is_resetting = True
            try:
                super()._reset(reset_args)
            finally:  # even a refused reset publishes its rows again
                ready.is_resetting = False
                ready.received.difference_update(ready.waiting)
                ready.restored.difference_update(compress(self._slot_of_row, reset_args.mask))

    def _notes(self) -> list[Info]:
        ready = self._ready
        places = {slot: place for place, slot in enumerate(ready.waiting)}
        return [
            {"pool": -1 if slot in ready.restored else places.get(slot, -1)}
            for slot in range(len(self.slot_rows))
        ]

    def _take_notes(self, slot_records: list[Info]) -> None:
        places = [record.get("pool", -1) for record in slot_records]
        ready = self._ready
        ready.waiting = dict.fromkeys(sorted(range(len(places)), key=places.__getitem__))
        ready.received = set()
        ready.restored = {slot for slot, place in enumerate(places) if place < 0}
