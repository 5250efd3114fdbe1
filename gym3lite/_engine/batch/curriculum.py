"""Lockstep whose envs can be replaced. replacing.py has the diagram."""

import warnings
from collections.abc import Callable
from functools import partial

from gym3lite._engine import replacing
from gym3lite._engine.batch.lockstep import LockstepBatch
from gym3lite._engine.building import Description
from gym3lite._engine.process_state import Sharing
from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.transports.base import ShardFunction
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._values.joining import check_fits
from gym3lite.errors import NotSupportedError, SubprocError

_PROPOSE = Operation("the constructor of its replacement")
_DECIDE = Operation("replace()", fatal=True)


class CurriculumBatch(LockstepBatch):
    """A batch whose spaces stay as they were, whichever envs come to fill its rows."""

    def replace_env(
        self, row: int, recipe: object, name: str | None, describe_apart: Callable[[], Description]
    ) -> None:
        """:param describe_apart: builds the env in a process of its own"""
        slot = next(slot for slot, rows in enumerate(self.slot_rows) if row < rows.stop)
        if len((old := self._tasks.descriptions[slot]).names) > 1 or old.games:
            raise NotSupportedError(
                f"row {row} is part of a game or a batch, so it has no env of its own"
            )
        shard = next(one.shard for one in self._groups if row in one.row_numbers)
        with self._transport.lock:
            self._transport.wait()
            try:
                new = self._propose(shard, slot, recipe, describe_apart)
                self._check_fits(row, new)
            except Exception as error:
                pass_on_interrupt(error)  # the next proposal rejects the candidate
                if not self._transport.failure:
                    self._results(self._decide(shard, partial(replacing.reject, index=slot)))
                raise
            with HeldInterrupts():
                seed = None if new.cannot_reset else self._setup.next_seed(slot)
                task = self._tasks.expect(slot, new if name is None else new._replace(names=[name]))
                accept = partial(replacing.accept, index=slot, task=task, recipe=recipe, seed=seed)
                calls = self._decide(shard, accept)
                self._setup.change_recipe(slot, recipe)
                self._note_inabilities(slot, new)
            self._results(calls)

    def _propose(
        self, shard: int, slot: int, recipe: object, describe_apart: Callable[[], Description]
    ) -> Description:
        transport = self._transport
        is_alone = len(transport.row_map.shard_slots[shard]) == 1
        call = transport.call(
            shard, _PROPOSE, partial(replacing.propose, index=slot, recipe=recipe)
        )
        call.workers_lost = 1  # so that it is not tried again, if it kills its worker
        try:
            (found,) = self._results(self._submit([call]))
        except SubprocError as error:
            if transport.failure or not is_alone or isinstance(error, TimeoutError):
                raise
            found = None  # perhaps it fails only beside the old one
        if found is None:
            return describe_apart()
        description: Description = found[0]
        if found[1] is Sharing.NEVER and transport.is_remote and not is_alone:
            raise ValueError(
                f"{description.names[0]} needs a process to itself, but this row shares one: "
                f"build the batch with num_workers={len(self.slot_rows)}"
            )
        return description

    def _check_fits(self, row: int, new: Description) -> None:
        problem = f"{new.names[0]} cannot replace env {row}"
        if len(new.names) > 1 or new.games:
            raise ValueError(f"{problem}: it is a game or a batch, and not a single env")
        if new.rew_shape != self.rew_shape:
            shapes = new.rew_shape, self.rew_shape
            raise ValueError(f"{problem}: its rewards have shape {shapes[0]}, not {shapes[1]}")
        if new.cannot_defer_resets and self.resets_deferred:
            raise ValueError(f"{problem}: it cannot defer its resets, as this batch does")
        try:
            wider = check_fits(new.ob_space, self.ob.type, "ob", pad=self._pads)
            wider += check_fits(new.ac_space, self.ac.type, "ac", pad=self._pads)
        except ValueError as error:
            raise ValueError(f"{problem}: {error}") from None
        if wider:
            warnings.warn(
                f"{new.names[0]} has wider bounds in {' and '.join(wider)} than the batch, whose "
                "spaces stay as they are. Build the batch with one env of each kind.",
                stacklevel=5,
            )

    def _decide(self, shard: int, function: ShardFunction) -> list[Request]:
        call = self._transport.call(shard, _DECIDE, function)
        return self._submit([call], [self._groups[shard]], _DECIDE.name)
