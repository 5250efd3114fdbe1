"""Some envs and their rows of the batch. A shard knows nothing of processes."""

import os
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, pairwise, repeat, starmap
from typing import Any, TypeVar

import numpy as np

from gym3lite._engine import limits, renewal
from gym3lite._engine.buffers import Buffers, Index, Layout, Numbers, RowsCopy, as_index, is_opaque
from gym3lite._engine.descriptions import Description, Factory, Tasks, describe, make_slot
from gym3lite._engine.generators import Seeder, Seeds
from gym3lite._engine.info_tables import OF_RESET, OF_STEP, Entry, Tables
from gym3lite._engine.protocol import (
    IMPORTING,
    PROGRESS,
    RUNNING_SLOT,
    WHOLE_SHARD,
    Failure,
    Refusal,
)
from gym3lite._engine.renewal import Care, Handover, Lineage
from gym3lite._engine.single_slot import SingleEnvSlot
from gym3lite._engine.slots import FROM_ROWS, RowInfos, Slot, Successor
from gym3lite._interrupts.closing import close_all
from gym3lite._snapshots import global_generators
from gym3lite._values.aliases import Array, EnvVisitor
from gym3lite._values.arguments import MethodArguments, ResetArguments
from gym3lite._values.copying import detach
from gym3lite._values.masks import Side, mask_of
from gym3lite.env import Env, has_masks
from gym3lite.errors import NotSupportedError

_T = TypeVar("_T")


class Shard:
    """The slots that one worker runs. Lists have an entry for each of its rows, or of its slots.

    :param status: its RUNNING_SLOT and PROGRESS cells, which the caller may be watching
    :ivar slots_nearby: on a cluster, how many slots the batch's other shards have on this machine
    :ivar seeder: not in the caller's process
    :ivar memory: what a front end keeps here. It moves to the new process of a recycled env.
    :ivar survived: the exceptions of `restart_on` that the caller has not been told of
    :ivar arrival: in the new process of a recycled env, until its first episode begins
    """

    def __init__(
        self, status: MutableSequence[int], open_buffers: Callable[[Layout], Buffers]
    ) -> None:
        self.status = status
        self.pid = os.getpid()
        self.slots: list[Slot] = []
        self.task = ""  # which part of a long request is running, for error messages
        self.slots_nearby: int | None = None
        self.seeder: Seeder | None = None
        self.memory: dict[str, Any] = {}
        self.care = Care()
        self.lineages: dict[int, Lineage] = {}
        self.survived: list[Failure] = []
        self.arrival: Handover | None = None
        self.has_retired = False
        self._tasks: Tasks | None = None
        self._open_buffers = open_buffers
        self.resets_deferred = False

    def build(
        self,
        factory: Factory,
        recipes: Sequence[object],
        worker_index: int,
        indices: Numbers,
        slots_in_batch: int,
        generator_seeds: Sequence[Seeds],
        *,
        isolates: bool,
        seeds_again: bool,
        care: Care,
        is_rebuild: bool,
    ) -> dict[int, Description]:
        """Build the envs in order, and describe each by its slot.

        :param generator_seeds: for the first slot, or for each with `seeds_again`, or for none
        :param isolates: stop at an env that may not share a process, and keep only that one
        :param seeds_again: in the end, since a constructor may have seeded all workers alike
        :param is_rebuild: this shard takes the place of another
        """
        self.care = care
        if not self.slots:  # else it has built its first env ahead of the others
            self.seeder = Seeder(generator_seeds[0]) if generator_seeds else None
            self.set_up(factory, worker_index)
        nearby = self.slots_nearby
        slots_here = slots_in_batch if nearby is None else nearby + len(recipes)
        gauge = limits.MemoryGauge(slots_here, len(recipes))
        descriptions: dict[int, Description] = {}
        previous = None
        for position, (index, recipe) in enumerate(zip(indices, recipes, strict=True)):
            self.lineages[index] = Lineage(recipe)
            slot = (
                self._build_again(index, recipe) if is_rebuild else self.build_slot(index, recipe)
            )
            self.slots.append(slot)
            description = descriptions[index] = describe(slot.env, self.factory, previous)
            try:  # rather than build envs until the machine is full
                if not previous or description.ob_space is not previous.ob_space:
                    Layout(description.ob_space, description.ac_space, slots_here * slot.num)
                gauge.count_env()
            except MemoryError as error:
                raise Refusal(error) from None
            if isolates and description.obstacle:
                # The safe envs move elsewhere, since only for them is a second build harmless.
                while len(self.slots) > 1:
                    self.slots.pop(0).close()
                if self.seeder and position and seeds_again:
                    self.seeder = Seeder(generator_seeds[position])
                break
            previous = description
        if self.seeder and seeds_again:
            self.seeder.seed_all()
        return descriptions

    def _build_again(self, index: int, recipe: object) -> Slot:
        while True:
            try:
                return self.build_slot(index, recipe, is_rebuild=True)
            except Exception as error:
                self._load_restart_on()
                if not renewal.spend_restart(self, index, error):
                    raise
                self.status[PROGRESS] += 1

    def _load_restart_on(self) -> None:
        if self.care.pickled_classes:
            self.care.restart_on = self.factory.load(self.care.pickled_classes)

    @property
    def is_on_a_cluster(self) -> bool:
        return self.slots_nearby is not None

    def set_up(self, factory: Factory, worker_index: int) -> None:
        self.status[RUNNING_SLOT] = IMPORTING
        with self.importing():
            factory.set_up_worker(worker_index)
        self.task = "worker_init"
        factory.run_worker_init(worker_index)
        self.factory = factory
        self.task = ""

    def importing(self) -> AbstractContextManager[None]:
        return self.seeder.overriding_imports() if self.seeder else nullcontext()

    def build_slot(self, index: int, recipe: object, *, is_rebuild: bool = False) -> Slot:
        self.status[RUNNING_SLOT] = IMPORTING
        try:
            with self.importing():
                make = self.factory.prepare(recipe, is_rebuild=is_rebuild)
        finally:
            self.status[RUNNING_SLOT] = index
        return make_slot(index, make())

    def start(
        self,
        layout: Layout,
        rows: Numbers,
        seeds: list[int | None],
        lost: list[bool],
        *,
        pad: bool,
    ) -> bool:
        """Give each slot its rows and its seed. Return whether some await their first reset.

        :param lost: for each slot, whether it stands in for an env that was lost in an episode
        """
        if (size := sum(slot.num for slot in self.slots)) != len(rows):
            raise ValueError(f"env_fn has now built {size} rows, in place of {len(rows)}")
        self._rows_in_batch = rows
        self._load_restart_on()
        if not (self.care.restart_on or self.care.recycle_after):
            self.lineages = {index: Lineage(None) for index in self.lineages}  # frees the recipes
        self._pad_to = layout if pad else None
        if pad:
            self.slots[:] = [make_slot(slot.index, slot.env, layout) for slot in self.slots]
        if self.is_on_a_cluster:  # its arrays are not shared, so they need only its rows
            layout = layout.with_rows(size)
            rows = range(size)
        self.buffers = self._open_buffers(layout)
        self.rows = as_index(rows)
        self._by_index = {slot.index: slot for slot in self.slots}
        edges = pairwise([0, *accumulate(slot.num for slot in self.slots)])
        # Where each slot's entries are in a list that has one for each row of this shard.
        self._local_rows = dict(zip(self._by_index, starmap(slice, edges), strict=True))
        self._note_owner_of_generators()
        shared = self.buffers
        if any(lost):  # a pool may be reading the rows that a replacement takes over
            self.buffers = Buffers(layout, None, is_opaque)
        for slot, seed, after_loss in zip([*self.slots], seeds, lost, strict=True):
            slot.attach(self.buffers, rows[self._local_rows[slot.index].start])
            self._start_slot(slot, seed, after_loss=after_loss)
        if any(lost):
            self.buffers = shared
            for slot in self.slots:
                slot.attach(shared, slot.rows.start)
        self._prepare_hot_loop()
        return any(slot.awaits_first_reset for slot in self.slots)

    def _start_slot(self, slot: Slot, seed: int | None, *, after_loss: bool) -> None:
        def start(slot: Slot, *_: object) -> None:
            slot.start(seed, after_loss=after_loss)

        self.status[RUNNING_SLOT] = slot.index
        renewal.surviving(self, slot, start, start)
        self.lineages[slot.index].seed = seed

    def put(self, new: Slot) -> Slot:
        """Pad a slot, let it replace the one with the same index, and return it."""
        old = self._by_index[new.index]
        new = make_slot(new.index, new.env, self._pad_to)
        new.attach(self.buffers, old.rows.start)
        self.slots[self.slots.index(old)] = self._by_index[new.index] = new
        self._tasks = None
        self._prepare_hot_loop()
        self._note_owner_of_generators()
        if self.resets_deferred:
            new.defer_resets(enabled=True)
        return new

    def hand_over(self, old: Slot, successor: Successor) -> Slot:
        """Close a slot's env, and return its successor, which is in place but has not started."""
        task, recipe, seed, built = successor
        self.task = "closing the env that is replaced"
        old.close_env()
        self.buffers.task[old.rows] = task
        self.task = "building its next env"
        new = self.put(built or self.build_slot(old.index, recipe, is_rebuild=True))
        old.successor = None
        lineage = self.lineages[old.index]
        lineage.recipe, lineage.seed = recipe, seed
        self.task = ""
        old.close()  # and so any candidate
        return new

    def _note_owner_of_generators(self) -> None:
        """An env that may share a process draws from no global generator."""
        if self.seeder and len(self.slots) == 1:
            obstacle = self.factory.obstacle_to_sharing(self.slots[0].env)
            global_generators.belong_to_env = obstacle is not None

    def ensure_reset(self) -> None:
        def ensure(slot: Slot) -> None:
            renewal.surviving(self, slot, type(slot).ensure_reset, lambda new, *_: new.begin(None))

        self._each(ensure)

    def choose_way_of_stepping(self) -> None:
        """Call this after a change to the successors."""
        is_watched = bool(self.care.restart_on or self.care.recycle_after)
        self._may_renew = is_watched or any(slot.successor for slot in self.slots)

    def _prepare_hot_loop(self) -> None:
        """Single envs whose action is one array can all be stepped by one tight loop."""
        buffers = self.buffers
        rows = self.rows
        self.choose_way_of_stepping()
        self._single_slots = [slot for slot in self.slots if isinstance(slot, SingleEnvSlot)]
        self._are_all_single = len(self._single_slots) == len(self.slots)
        self._read_actions: Callable[[], Iterable[object]] | None = None
        ac = buffers.layout.ac
        if not self._are_all_single or not ac.is_leaf or ac.leaves[0].opaque:
            return
        leaf = ac.leaves[0]
        # An env may keep its action, so it gets a copy, or a scalar that is made only once.
        self._scalars = {choice: leaf.dtype.type(choice) for choice in leaf.choices}
        # How a step clears the flags of our rows with one store. Bytes are quicker than numpy.
        if isinstance(rows, slice):
            self._flags: Any = buffers.flags[rows].reshape(-1).view(np.uint8).data
            self._flags_index: Index = slice(None)
            self._no_flags: object = bytes(len(self._flags))
            actions = buffers.ac[0][rows]
            read_choices = partial(map, self._scalars.__getitem__, actions.data)
            self._read_actions = read_choices if leaf.choices else actions.copy
        else:
            self._flags = buffers.flags
            self._flags_index = rows
            self._no_flags = False
            self._read_actions = partial(self._actions_in, rows)
        if buffers.given_ac:
            self._read_actions = partial(buffers.given_ac.read, rows)

    def take_over(self, cause: str, last_results: dict[int, tuple[RowsCopy, RowInfos]]) -> None:
        """Restore the last results of the shard that this one replaces.

        :param last_results: those results, for the WHOLE_SHARD or for each slot
        """
        for which, (copied, (infos, reset_infos)) in last_results.items():
            self.buffers.paste_rows(self.rows_of(which), copied, only_pickled=False)
            start = 0
            for slot in self.select(which):
                places = range(start, start + slot.num)
                slot_reset_infos = {
                    place - start: reset_infos[place] for place in places if place in reset_infos
                }
                if not slot.awaits_first_reset:
                    slot.take_over(cause, (infos[start : places.stop], slot_reset_infos))
                start = places.stop

    def step(self, raw_actions: Iterable[object] | None = None) -> None:
        """Step every slot.

        :param raw_actions: for single envs, in place of the arrays. They need not fit the space.
        """
        if self._may_renew:
            if raw_actions is not None:
                actions: Iterable[object] = map(detach, raw_actions)
            else:
                actions = self._read_actions() if self._read_actions else repeat(FROM_ROWS)
            for slot, action in zip([*self.slots], actions):  # noqa: B905
                renewal.step(self, slot, action)
        elif raw_actions is not None:
            for single, action in zip(self._single_slots, raw_actions, strict=True):
                self.status[RUNNING_SLOT] = single.index
                single.step_with(detach(action))  # two envs may have been given the same array
        elif self._read_actions is not None:
            self._flags[self._flags_index] = self._no_flags
            SingleEnvSlot.step_all(self._single_slots, self._read_actions(), self.status)
        else:
            self._step_each(self.slots)

    def step_several(self, indices: list[int], rows: Index) -> None:
        """Step these slots, which have these rows, in this order."""
        slots: Any = map(self._by_index.__getitem__, indices)
        if self._may_renew:
            for slot in slots:
                renewal.step(self, slot, FROM_ROWS)
        elif self._read_actions is None:
            self._step_each(slots)
        else:
            self.buffers.flags[rows] = False
            SingleEnvSlot.step_all(slots, self._actions_in(rows), self.status)

    def _step_each(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.status[RUNNING_SLOT] = slot.index
            slot.step()

    def _actions_in(self, rows: Index) -> Iterable[object]:
        actions = self.buffers.ac[0][rows]
        return map(self._scalars.__getitem__, actions.data) if self._scalars else actions.copy()

    def infos(self, which: int, tables: Tables | None = None) -> list[Entry]:
        """The infos that are not empty. Some may go straight into `tables` instead."""
        if which == WHOLE_SHARD and self._are_all_single:
            return SingleEnvSlot.infos_of_all(self._single_slots, self._rows_in_batch, tables)
        entries: list[Entry] = []
        for slot in self.select(which):
            self.status[RUNNING_SLOT] = slot.index
            rows = self._rows_in_batch[self._local_rows[slot.index]]
            infos, reset_infos = slot.infos()
            entries += [(OF_STEP, row, info) for row, info in zip(rows, infos, strict=True) if info]
            entries += [(OF_RESET, rows[place], info) for place, info in reset_infos.items()]
        return entries

    def reset(self, reset_args: ResetArguments) -> None:
        def reset_slot(slot: Slot) -> None:
            slot_args = reset_args.of_rows(self._local_rows[slot.index])
            if any(slot_args.mask):
                renewal.reset(self, slot, slot_args)

        self._each(reset_slot, refusals=(NotSupportedError,))

    def callmethod(self, name: str, per_slot: list[MethodArguments]) -> list[object]:
        remaining = iter(per_slot)
        return self._each(lambda slot: slot.callmethod(name, next(remaining)))

    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[list[object]]:
        return self._each(lambda slot: slot.call_on_envs(functions[self._local_rows[slot.index]]))

    def defer_resets(self, *, enabled: bool) -> None:
        self._each(lambda slot: slot.defer_resets(enabled=enabled), refusals=(NotSupportedError,))
        self.resets_deferred = enabled

    def get_state(self) -> list[list[bytes]]:
        return self._each(lambda slot: slot.get_state(), refusals=(NotSupportedError,))

    def own_masks(self, side: Side) -> list[object]:
        """The mask of each Env that has masks of its own, and None for the other slots."""

        def ask(slot: Slot) -> object:
            is_masked = isinstance(slot.env, Env) and has_masks(slot.env)
            return mask_of(slot.env, side) if is_masked else None

        return self._each(ask, refusals=(NotSupportedError,))

    def mask(self, side: Side) -> Any:
        """The mask of this shard's rows, with the envs that are in them now."""
        if self._tasks is None:
            descriptions = [describe(slot.env, self.factory, None) for slot in self.slots]
            self._tasks = Tasks(descriptions, list(self._local_rows.values()))
        layout = self.buffers.layout
        own_masks = self.own_masks(side) if self._tasks.have_masks else None
        return self._tasks.mask(side, (layout.ob if side == "ob" else layout.ac).type, own_masks)

    def check_saveable(self) -> None:
        self._each(lambda slot: slot.check_saveable(), refusals=(NotSupportedError,))

    def check_state(self, states: list[Any]) -> None:
        """:param states: None for a slot that is not to be checked"""

        def check(slot: Slot) -> None:
            if None not in (own := states[self._local_rows[slot.index]]):
                slot.check_state(own)

        self._each(check, refusals=(NotSupportedError, ValueError))

    def set_state(self, states: list[bytes]) -> None:
        refusals = NotSupportedError, ValueError
        self._each(lambda slot: slot.set_state(states[self._local_rows[slot.index]]), refusals)

    def close(self) -> None:
        slots, self.slots = self.slots, []
        close_all(slot.close for slot in slots)

    def slot(self, index: int) -> Slot:
        return self._by_index[index]

    def select(self, which: int) -> list[Slot]:
        return self.slots if which == WHOLE_SHARD else [self._by_index[which]]

    def rows_of(self, which: int) -> Index:
        return self.rows if which == WHOLE_SHARD else self._by_index[which].rows

    def rows_of_several(self, indices: list[int]) -> Array:
        spans = [self._by_index[index].rows for index in indices]
        if self._are_all_single:
            return np.array([span.start for span in spans], int)
        return np.array([row for span in spans for row in range(span.start, span.stop)], int)

    def _each(
        self, call: Callable[[Slot], _T], refusals: tuple[type[Exception], ...] = ()
    ) -> list[_T]:
        """Call every slot even if one raises, so that the outcome is the same on any split.

        :param refusals: the errors that mean the user's request was wrong, and not the env
        """
        results: list[_T] = []
        failure: tuple[Slot, Exception] | None = None
        pid = os.getpid()
        for slot in self.slots:
            self.status[RUNNING_SLOT] = slot.index
            try:
                results.append(call(slot))
            except Exception as error:
                if os.getpid() != pid:  # the env has forked, and this is its child
                    raise
                failure = failure or (slot, error)
        if failure is None:
            return results
        slot, cause = failure
        self.status[RUNNING_SLOT] = slot.index
        for refusal in refusals:
            if isinstance(cause, refusal):
                row = self._rows_in_batch[self._local_rows[slot.index].start]
                raise Refusal(refusal(f"env {row}: {cause}")) from cause
        raise cause
