"""A batch whose envs step at their own pace."""

import math
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, islice, repeat
from time import perf_counter, sleep
from typing import Any, TypeVar

import numpy as np

from gym3lite._engine.buffers import pick
from gym3lite._engine.checkpoints import CheckpointBatch
from gym3lite._engine.protocol import ACT, FIRST_RESET, RESET, SOME_SLOTS, Request
from gym3lite._engine.remote import unpickle
from gym3lite._engine.row_groups import RowGroup
from gym3lite._engine.shard import Shard
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values.aliases import (
    Array,
    Info,
)
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.leaves import write_rows
from gym3lite._values.results import StepResult, info_dicts

_T = TypeVar("_T")
_HANDOVER_SECONDS = 50e-6  # a lock goes to whoever asks first, so let the other thread ask


class NotInTimeError(Exception):
    """A wait has reached its deadline."""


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
        self.resetting: set[int] = set()

    @property
    def outstanding(self) -> int:
        return self._num - len(self.received)

    def add(self, slot: int) -> None:
        """Its rows have been published, perhaps only after a call that is no step."""
        if slot not in self.received:
            self.waiting[slot] = None
        self.resetting.discard(slot)

    def hand_out(self, slots: list[int]) -> None:
        self.received.update(slots)
        for slot in slots:
            del self.waiting[slot]
        if self.restored:
            self.restored.difference_update(slots)

    def are_at_rest(self, slots: list[int]) -> bool:
        return all(slot in self.waiting or slot in self.received for slot in slots)

    def begin_reset(self, slots: list[int]) -> None:
        for slot in slots:
            self.waiting.pop(slot, None)
        self.resetting.update(slots)
        self.received.difference_update(slots)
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
    """A batch whose slots step at their own pace.

    A thread that waits for envs holds the lock, but gives way to any that asks at the turnstile,
    and to any other whose own wait is over.
    """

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

    def _start(self) -> None:
        self._turnstile = threading.RLock()
        self._is_lock_wanted = False
        self._waits: dict[int, tuple[Callable[[], bool], float]] = {}  # by thread
        self._has_begun_first_reset = False
        super()._start()
        self._transport.allow_waking()

    def with_priority(self, call: Callable[..., _T], *args: object) -> _T:
        """Make a call at once, even if another thread is waiting for envs."""
        with self._turnstile:
            self._is_lock_wanted = True
            self._transport.wake()
            with self._transport.lock:
                self._is_lock_wanted = False
                return call(*args)

    def _when(
        self, is_due: Callable[[], bool], call: Callable[[], _T], deadline: float = math.inf
    ) -> _T:
        """Wait until `is_due()`, and make the call before any other thread can change that."""
        transport = self._transport
        thread = threading.get_ident()
        try:
            self._waits[thread] = is_due, deadline
            transport.wake()
            while True:
                with transport.lock:
                    transport.check()
                    transport.wait(self._is_anyone_due, deadline)
                    if is_due():
                        return call()
                if perf_counter() >= deadline:
                    raise NotInTimeError
                with self._turnstile:
                    self._is_lock_wanted = False  # an interrupt may have left it set
                if len(self._waits) > 1:
                    sleep(_HANDOVER_SECONDS)
        finally:
            self._waits.pop(thread, None)

    def _is_anyone_due(self) -> bool:
        for is_due, deadline in [*self._waits.values()]:
            if is_due() or perf_counter() > deadline:
                return True
        return self._is_lock_wanted

    def receive(self, most: int, deadline: float = math.inf) -> tuple[Array, Array, Any, Array]:
        """`(rows, rew, ob, first)` of the `most` slots that were ready first, or of all."""
        ready = self._ready
        handed_out: list[int] = []

        def hand_out() -> tuple[Array, Array, Any, Array]:
            slots = list(islice(ready.waiting, most))
            if not slots:
                raise RuntimeError("no env is outstanding: send() actions before the next recv()")
            buffers = self._buffers
            ids = np.array(self._rows_of(slots))
            result = ids, buffers.rew[ids], self.ob.take(buffers.ob, ids), buffers.first[ids]
            handed_out.extend(slots)
            ready.hand_out(slots)
            return result

        if self.awaits_first_reset:
            self.with_priority(self._begin_first_reset)
            self._when(lambda: self._transport.is_idle, self._ensure_reset, deadline)
        try:
            return self._when(
                lambda: len(ready.waiting) >= min(most, ready.outstanding), hand_out, deadline
            )
        except BaseException:
            if handed_out:  # but after an interrupt, the caller does not know of them
                with self._transport.lock, HeldInterrupts():
                    self._ready.take_back(handed_out)
            raise

    def _begin_first_reset(self) -> None:
        """`_ensure_reset` then has nothing to wait for."""
        self._transport.check()
        if self._transport.is_remote and not self._has_begun_first_reset:
            self._has_begun_first_reset = True
            self._submit_to_shards(FIRST_RESET, lambda *_: Shard.ensure_reset, self._groups)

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

    def reset(self, reset_args: ResetArguments) -> None:
        slots = list(dict.fromkeys(compress(self._slot_of_row, reset_args.mask)))
        if not self._transport.is_remote:
            super().reset(reset_args)
            return
        self._check_can_reset(reset_args)
        calls = self._when(
            partial(self._ready.are_at_rest, slots), partial(self._submit_reset, reset_args)
        )
        self._when(
            lambda: (
                self._ready.resetting.isdisjoint(slots) and all(call.finished for call in calls)
            ),
            lambda: [self._transport.result(call) for call in calls],
        )
        if self.awaits_first_reset and all(reset_args.mask):
            self._when(lambda: self._transport.is_idle, self._ensure_reset)

    def _submit(
        self, calls: list[Request], changes: Sequence[RowGroup] = (), name: str = ""
    ) -> list[Request]:
        if name != RESET.name:
            return super()._submit(calls, changes, name)
        with HeldInterrupts():  # even a refused reset publishes its rows again
            self._ready.begin_reset([group.slot for group in changes])
            return super()._submit(calls, changes, name)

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
