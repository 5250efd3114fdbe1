"""Give a slot another env, from the end of its episode.

    caller                               shard
      CALL propose(recipe)  ───────────▶ builds the new env beside the old, as a candidate
      check that it fits    ◀─────────── its description
      CALL accept or reject ───────────▶ makes it the slot's successor, or closes it
      STEP, some time later ───────────▶ the episode ends: hands the rows over, and writes `task`

Where the old env may not share its process, the new one is described by another process. It is
then accepted with no candidate, and built once the old one is closed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gym3lite._engine.batch import Batch
from gym3lite._engine.descriptions import Description, Source, describe
from gym3lite._engine.launch import Envs
from gym3lite._engine.membership import shifted
from gym3lite._engine.options import Placement
from gym3lite._engine.protocol import RUNNING_SLOT, Operation, Request
from gym3lite._engine.recipes import make_recipes, pickle_recipes
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Successor
from gym3lite._engine.transport import ShardFunction
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._snapshots import records
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFn, Info, Options
from gym3lite._values.padding import check_fits
from gym3lite._values.wrapper_rule import Ability
from gym3lite.errors import NotSupportedError, SubprocError


def propose(shard: Shard, index: int, recipe: object) -> Description:
    reject(shard, index)  # one that a Ctrl-C left undecided
    slot = shard.slot(index)
    slot.candidate = shard.build_slot(index, recipe, is_rebuild=True)
    return describe(slot.candidate.env, shard.factory, None)


def reject(shard: Shard, index: int) -> None:
    slot = shard.slot(index)
    shard.status[RUNNING_SLOT] = index
    candidate, slot.candidate = slot.candidate, None
    if candidate:
        candidate.close()


def accept(
    shard: Shard, index: int, task: int, recipe: object, seed: int | None, *, at_once: bool
) -> None:
    slot = shard.slot(index)
    shard.status[RUNNING_SLOT] = index
    earlier = slot.successor
    slot.successor = Successor(task, recipe, seed, slot.candidate)
    slot.candidate = None
    shard.choose_way_of_stepping()
    if earlier and earlier.slot:
        earlier.slot.close()
    if at_once:
        shard.hand_over(slot, slot.successor).begin(seed)
    elif slot.awaits_first_reset:  # it has no episode to finish
        shard.hand_over(slot, slot.successor).start(seed, after_loss=False)


def cancel(shard: Shard, index: int) -> None:
    slot = shard.slot(index)
    shard.status[RUNNING_SLOT] = index
    successor, slot.successor = slot.successor, None
    shard.choose_way_of_stepping()
    if successor and successor.slot:
        successor.slot.close()


_PROPOSE = Operation("the constructor of its replacement")
_DECIDE = Operation("replace()", fatal=True)


_MOST_KEPT = 256


class Offer(NamedTuple):
    """An env that is to be built.

    :param describe_apart: builds it in a process of its own
    """

    source: Source
    describe_apart: Callable[[], Description]


class ReplacingBatch(Batch):
    """A batch whose spaces stay as they were, whichever envs come to fill its rows."""

    def _start(self) -> None:
        super()._start()
        self._described: dict[bytes, Description] = {}  # since each costs a new process
        self._first_envs: dict[int, Description] = {}  # of the slots that have had others

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options, name: str | None
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, got {name!r}")
        row = arguments.whole_number(row, "row", 0, self.num - 1)
        self.check()
        slot = next(slot for slot, rows in enumerate(self.slot_rows) if row < rows.stop)
        if not self._tasks.descriptions[slot].is_single_row:
            raise NotSupportedError(
                f"row {row} is part of a game or a batch, so it has no env of its own"
            )
        offer = self._offer(row, env_fn, env_kwargs, records.pack_recipe(env_fn, env_kwargs))
        with self._transport.lock:
            self._admit(slot, offer, name, partial(self._setup.next_seed, slot))

    def _offer(self, row: int, env_fn: EnvFn | None, env_kwargs: Options, stored: Info) -> Offer:
        (made,) = make_recipes(1, [env_fn], [env_kwargs], self._setup.blueprint.render_mode)
        recipe: object = made
        if pickling := self._transport.recipe_pickling():
            (recipe,), _ = pickle_recipes([made], pickling)
        describe = partial(self._describe_apart, row, env_fn, env_kwargs, recipe)
        return Offer(Source(recipe, stored), describe)

    def _describe_apart(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options, recipe: object
    ) -> Description:
        if isinstance(recipe, bytes) and recipe in self._described:
            return self._described[recipe]
        blueprint = self._setup.blueprint
        placement = blueprint.placement
        if not placement.use_subproc:
            placement = Placement({}, use_subproc=True)
        try:
            (found,) = Envs(1, [env_fn], [env_kwargs], placement, blueprint.render_mode).survey([0])
        except SubprocError as error:
            raise shifted(error, row) from None
        if isinstance(recipe, bytes) and len(self._described) < _MOST_KEPT:
            self._described[recipe] = found
        return found

    def _admit(
        self,
        slot: int,
        offer: Offer,
        name: str | None,
        next_seed: Callable[[], int | None],
        *,
        at_once: bool = False,
    ) -> None:
        """Make an env the slot's successor or, with `at_once`, cut its episode short."""
        recipe, shard = offer.source.recipe, self._shard_of(slot)
        self._transport.wait()
        try:
            new = self._propose(shard, slot, recipe, offer.describe_apart)
            if offer.source.stored:  # else it is the slot's first env
                self._check_fits(self.slot_rows[slot].start, new)
        except Exception as error:
            pass_on_interrupt(error)  # the next proposal rejects the candidate
            if not self._transport.failure:
                self._results(self._decide(shard, partial(reject, index=slot)))
            raise
        with HeldInterrupts():
            if slot not in self._first_envs:
                source = Source(self._setup.blueprint.recipes[slot], {})
                self._first_envs[slot] = self._tasks.descriptions[slot]._replace(source=source)
            seed = None if Ability.RESET in new.lacking else next_seed()
            new = new._replace(source=offer.source._replace(seed=seed))
            task = self._tasks.expect(slot, new if name is None else new.named([name]))
            decision = partial(
                accept, index=slot, task=task, recipe=recipe, seed=seed, at_once=at_once
            )
            calls = self._decide(shard, decision)
            self._setup.change_recipe(slot, recipe)
            self._note_inabilities(slot, new)
        self._results(calls)

    def _cancel_successor(self, slot: int) -> None:
        """Interrupts must be held."""
        if self._tasks.expected_in(slot):
            self._results(self._decide(self._shard_of(slot), partial(cancel, index=slot)))
        if self._tasks.expected.pop(slot, None):  # else a restart has built it meanwhile
            present = self._tasks.descriptions[slot].source
            source = present if present.stored else self._first_envs[slot].source
            self._setup.change_recipe(slot, source.recipe)

    def _shard_of(self, slot: int) -> int:
        shard_slots = self._transport.row_map.shard_slots
        return next(shard for shard, slots in enumerate(shard_slots) if slot in slots)

    def _propose(
        self, shard: int, slot: int, recipe: object, describe_apart: Callable[[], Description]
    ) -> Description:
        transport, is_alone = self._transport, not self.shares_a_worker(slot)
        present = self._tasks.present_and_expected(slot)
        obstacles = [env.obstacle for env in present if env.obstacle]
        if is_alone and any(transport.is_remote or obstacle.is_certain for obstacle in obstacles):
            return describe_apart()
        call = transport.call(shard, _PROPOSE, partial(propose, index=slot, recipe=recipe))
        call.workers_lost = 1  # so that it is not tried again, if it kills its worker
        description: Description = self._results(self._submit([call]))[0]
        if transport.is_remote and not is_alone and self._needs_own_process(description):
            raise ValueError(
                f"{description.name} is not known to be able to share a process, but this row "
                f"shares one: build the batch with num_workers={len(self.slot_rows)}"
            )
        return description

    def _needs_own_process(self, description: Description) -> bool:
        obstacle = description.obstacle
        return obstacle is not None and (self._isolates or obstacle.is_certain)

    def _check_fits(self, row: int, new: Description) -> None:
        problem = f"{new.name} cannot replace env {row}"
        if not new.is_single_row:
            raise ValueError(f"{problem}: it is a game or a batch, and not a single env")
        if new.rew_shape != self.rew_shape:
            shapes = new.rew_shape, self.rew_shape
            raise ValueError(f"{problem}: its rewards have shape {shapes[0]}, not {shapes[1]}")
        if Ability.DEFERRED_RESETS in new.lacking and self.resets_deferred:
            raise ValueError(f"{problem}: it cannot defer its resets, as this batch does")
        try:
            check_fits(new.ob_space, self.ob.type, "ob", pad=self._pads)
            check_fits(new.ac_space, self.ac.type, "ac", pad=self._pads)
        except ValueError as error:
            raise ValueError(f"{problem}: {error}") from None

    def _decide(self, shard: int, function: ShardFunction) -> list[Request]:
        call = self._transport.call(shard, _DECIDE, function)
        return self._submit(
            [call], [group for group in self._groups if group.shard == shard], _DECIDE.name
        )
