"""The base class of all batches: starting the envs, calling them, reading infos, and closing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from gym3lite._engine import info_tables, protocol
from gym3lite._engine.buffers import Index, Layout, Numbers, pick
from gym3lite._engine.descriptions import Description, Tasks, join_spaces
from gym3lite._engine.pickling import SeparateCopies
from gym3lite._engine.protocol import (
    ACT,
    FIRST_RESET,
    NO_INFOS,
    RESET,
    STEP,
    WHOLE_SHARD,
    Operation,
    Request,
)
from gym3lite._engine.renewal import Handover
from gym3lite._engine.row_groups import RowGroup
from gym3lite._engine.setup import Blueprint, ShardSetup
from gym3lite._engine.shard import Shard
from gym3lite._engine.transport import ShardFunction, Transport
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values.aliases import EnvVisitor
from gym3lite._values.arguments import ResetArguments, row_seeds
from gym3lite._values.leaves import read_rows
from gym3lite._values.masks import Side
from gym3lite._values.padding import Padding
from gym3lite._values.results import StepResult
from gym3lite._values.rows import RowSpec, checked_names, games_in
from gym3lite._values.wrapper_rule import Ability
from gym3lite.errors import NotSupportedError, SubprocError

_T = TypeVar("_T")
_STEP_WITH_INFOS = STEP | protocol.WITH_INFOS


class Batch:
    """The caller's side of some envs, on any transport. Each call takes the lock and does the
    waiting that it needs, so a front end only checks arguments and shapes results.

    If the envs cannot be started, the transport is closed.

    :ivar ob, ac: the trees of one row's observation and action
    :ivar slot_rows, games: the rows of each env, and of each multi-agent game
    :ivar awaits_first_reset: some env was given no seed, and may not have been reset since
    """

    REPLACES_ENVS = False
    _REW_DTYPE = "float32"
    _JOINS_UNLIKE_SPACES = _SEEDS_GENERATORS = _TAKES_ANY_DTYPE = _LENDS_ENVS = False

    def __init__(self, transport: Transport, blueprint: Blueprint) -> None:
        self._transport = transport
        self._setup = ShardSetup(transport, blueprint, seeds_generators=self._SEEDS_GENERATORS)
        self._groups: list[RowGroup] = []
        self._tasks = Tasks([], [])
        self._steps_with_infos = 0
        self._pads = blueprint.pad.is_on
        self._isolates = blueprint.placement.isolates
        self.close_timeout = blueprint.placement.close_timeout
        # For each ability, the slots that lack it, and why.
        self._lacking: dict[Ability, dict[int, str]] = {ability: {} for ability in Ability}
        self.resets_deferred = self.awaits_first_reset = False
        try:
            self._build(blueprint)
            self._start()
        except BaseException:
            self.close(hurry=True)
            raise

    def _build(self, blueprint: Blueprint) -> None:
        descriptions = self._setup.build_all()
        row_map = self._transport.row_map
        self.num_workers = len(row_map.shard_slots)
        self._shards = range(self.num_workers)
        self.obstacles = [description.obstacle for description in descriptions]
        row_map.set_sizes(len(description.rows) for description in descriptions)
        self.num = row_map.num_rows
        self.slot_rows = row_map.of_each_slot()
        self.render_mode = descriptions[0].render_mode
        self._tasks = Tasks(descriptions, self.slot_rows)
        self.games = games_in(self._tasks.specs)
        if blueprint.row_names is not None:
            self._tasks.rename(self._name_each_row(blueprint.row_names))
        if blueprint.seeds_count_up:
            seeds = row_seeds(blueprint.seeds[0], self.num, self.games)
            self._setup.note_seeds([seeds[rows.start] for rows in self.slot_rows])
        else:
            _refuse_overlapping_seeds(blueprint.seeds, descriptions)
        self._transport.names_of = self._tasks.names_of
        for slot, description in enumerate(descriptions):
            self._note_inabilities(slot, description)
            if blueprint.placement.recycle_after and description.rows[-1].env_index:
                raise ValueError(
                    f"recycle_after needs a process for each env, but env {slot} is a batch whose "
                    "envs share one"
                )
        ob_space, ac_space, self.rew_shape = join_spaces(
            dict(enumerate(self._tasks.descriptions)) | blueprint.later_envs,
            pad=Padding(is_on=True) if self._JOINS_UNLIKE_SPACES else blueprint.pad,
        )
        self._layout = Layout(
            ob_space,
            ac_space,
            self.num,
            self._REW_DTYPE,
            self.rew_shape,
            takes_any_dtype=self._TAKES_ANY_DTYPE,
        )
        if spare_rows := self._spare_rows():
            self._layout = self._layout.with_rows(self.num + spare_rows)
        self.ob, self.ac = self._layout.ob, self._layout.ac
        self._buffers = self._transport.allocate(self._layout)
        self._buffers.alive[:] = True
        self._tasks.task_numbers = self._buffers.task

    def _spare_rows(self) -> int:
        """How many rows the arrays need after those of the envs."""
        return 0

    def shares_a_worker(self, slot: int) -> bool:
        shard_slots = self._transport.row_map.shard_slots
        return any(len(slots) > 1 and slot in slots for slots in shard_slots)

    def _name_each_row(self, names: Sequence[str]) -> list[str]:
        """:param names: one for each row, or for each env"""
        if len(names) != len(self.slot_rows):
            return checked_names(names, self.num)
        pairs = zip(names, self.slot_rows, strict=True)
        return [name for name, rows in pairs for _ in range(rows.start, rows.stop)]

    def _note_inabilities(self, slot: int, env: Description) -> None:
        for ability, reason in env.lacking.items():
            self._lacking[ability][slot] = reason

    def why_not(self, ability: Ability) -> str:
        """Why some env lacks the ability, or an empty string if every env has it."""
        for slot, reason in self._lacking[ability].items():
            return f"env {self.slot_rows[slot].start}: {reason}"
        return ""

    def _start(self) -> None:
        self._groups = self._make_groups()
        for group in self._groups:
            group.keeps_copy = bool(self._setup.restarts_left)
        starts = [self._setup.start(shard, self._layout) for shard in self._shards]
        self._transport.spend_restart = self._spend_restart
        self._transport.recycler = self._recycle
        self._submit(starts, self._groups, FIRST_RESET.name)
        self.awaits_first_reset = any(self._results(starts))
        if self._setup.restarts_left:
            self._transport.restarter = self._restart
        elif not (self._setup.blueprint.placement.recycle_after or self._LENDS_ENVS):
            self._transport.forbid_new_shards()
        self._drop_what_restarts_need()

    def _make_groups(self) -> list[RowGroup]:
        rows = self._transport.row_map.rows
        return [RowGroup(self._buffers, shard, WHOLE_SHARD, rows(shard)) for shard in self._shards]

    def check(self) -> None:
        """Raise if the batch has failed, is closed, or belongs to another process."""
        self._transport.check()

    def wait(self) -> None:
        """Wait until no step is under way."""
        with self._transport.lock:
            self._transport.wait()

    @property
    def row_specs(self) -> list[RowSpec]:
        self._wait_for_task_changes()
        return list(self._tasks.specs)

    def _wait_for_task_changes(self) -> None:
        if self._tasks.expected and not self._transport.failure:
            self.wait()

    @property
    def rows_to_be_replaced(self) -> list[int]:
        return self._tasks.rows_expecting

    def rename_rows(self, names: list[str]) -> None:
        self._tasks.rename(names)

    @property
    def has_masks(self) -> bool:
        replacements = (description for _, description in self._tasks.expected.values())
        return self._pads or self._tasks.have_masks or any(env.has_masks for env in replacements)

    def mask(self, side: Side) -> Any:
        with self._transport.lock:
            self._wait_for_task_changes()
            own_masks = None
            if self._tasks.have_masks:
                ask = partial(Shard.own_masks, side=side)
                per_shard = self._call_shards(Operation(f"{side}_mask"), lambda *_: ask)
                own_masks = self._transport.row_map.by_slot(per_shard)
            return self._tasks.mask(side, (self.ob if side == "ob" else self.ac).type, own_masks)

    def _check_can_reset(self, reset_args: ResetArguments) -> None:
        for slot, reason in self._lacking[Ability.RESET].items():
            if reset_args.concerns(rows := self.slot_rows[slot]):
                raise NotSupportedError(f"env {rows.start}: {reason}")

    def reset(self, reset_args: ResetArguments) -> None:
        self._check_can_reset(reset_args)
        # Once a failure has been cleared, nothing may stop the reset that repairs it.
        with self._transport.lock, HeldInterrupts() if self._transport.failure else nullcontext():
            if all(reset_args.mask):
                self._transport.recover()
            self._transport.wait()
            self._reset(reset_args)
            if all(reset_args.mask):
                self._ensure_reset()

    def _reset(self, reset_args: ResetArguments) -> None:
        self._results(self._submit_reset(reset_args))

    def _submit_reset(self, reset_args: ResetArguments) -> list[Request]:
        groups = [group for group in self._groups if any(pick(reset_args.mask, group.row_numbers))]
        rows_of = self._transport.row_map.rows
        functions: dict[int, ShardFunction] = {
            shard: partial(Shard.reset, reset_args=reset_args.of_rows(rows_of(shard)))
            for shard in dict.fromkeys(group.shard for group in groups)
        }
        calls = self._submit(self._transport.call_some(RESET, functions), groups, RESET.name)
        first_rows = (rows.start for rows in self.slot_rows)
        self._setup.note_seeds(
            [reset_args.seeds[row] if reset_args.mask[row] else None for row in first_rows]
        )
        return calls

    def defer_resets(self, *, enabled: bool) -> None:
        if enabled and (reason := self.why_not(Ability.DEFERRED_RESETS)):
            raise NotSupportedError(reason)
        with self._transport.lock:
            defer = partial(Shard.defer_resets, enabled=enabled)
            self._transport.wait()
            with HeldInterrupts():
                self._call_shards(Operation("defer_resets()"), lambda rows, slots: defer)
                self.resets_deferred = enabled

    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]:
        with self._transport.lock:
            self._transport.wait()
            per_shard = self._results(self._submit_to_envs("call_on_envs()", functions))
        return self._by_row(per_shard)

    def _submit_to_envs(self, name: str, functions: list[EnvVisitor | None]) -> list[Request]:
        return self._submit_to_shards(
            Operation(name),
            lambda rows, slots: partial(
                Shard.call_on_envs, functions=SeparateCopies(pick(functions, rows))
            ),
            changes=self._groups,
        )

    def _by_row(self, per_shard: list[list[list[_T]]]) -> list[_T]:
        return [item for items in self._transport.row_map.by_slot(per_shard) for item in items]

    def begin_close(self) -> None:
        self._transport.begin_close()

    def close(self, *, hurry: bool = False) -> None:
        try:
            self._transport.close(hurry=hurry)
        finally:  # the memory goes with its last view, which may be the user's
            self._tasks.release()
            while self._groups:
                self._groups.pop().release()
            for name in "_buffers", "_setup":
                vars(self).pop(name, None)

    # The rest needs the lock to be held.

    def _ensure_reset(self) -> None:
        """Reset the envs that never have been."""
        while self.awaits_first_reset:
            self._transport.check()
            restarts_left = self._setup.restarts_left
            self._call_shards(FIRST_RESET, lambda *_: Shard.ensure_reset, changes=self._groups)
            # A worker that was replaced meanwhile may be waiting again.
            self.awaits_first_reset = restarts_left != self._setup.restarts_left

    def _call_shards(
        self,
        operation: Operation,
        function_for: Callable[[Numbers, Numbers], ShardFunction],
        changes: Sequence[RowGroup] = (),
    ) -> list[Any]:
        """Run `function_for(its rows, its slots)` in each shard, and list the results."""
        self._transport.wait()
        return self._results(self._submit_to_shards(operation, function_for, changes))

    def _submit_to_shards(
        self,
        operation: Operation,
        function_for: Callable[[Numbers, Numbers], ShardFunction],
        changes: Sequence[RowGroup],
    ) -> list[Request]:
        row_map = self._transport.row_map
        functions = [
            function_for(row_map.rows(shard), slots)
            for shard, slots in enumerate(row_map.shard_slots)
        ]
        calls = self._transport.call_each(operation, functions)
        return self._submit(calls, changes, operation.name)

    def _submit(
        self, calls: list[Request], changes: Sequence[RowGroup] = (), name: str = ""
    ) -> list[Request]:
        """Submit calls that may change the rows of the groups in `changes`."""
        code = protocol.PUBLISH | (protocol.WITH_INFOS if self._setup.restarts_left else 0)
        operation = Operation(name, fatal=True)
        publishes = [
            Request(group.shard, code, group.slot, b"", operation, group.accept)
            for group in changes
        ]
        self._transport.submit_with_publishes(calls, publishes)
        return calls

    def _call_then(
        self,
        shard: int,
        operation: Operation,
        function: ShardFunction,
        on_result: Callable[[Any], None],
        *,
        is_plain: bool = False,
    ) -> Request:
        """A request whose result goes to `on_result`, once, in whichever wait receives it."""
        transport = self._transport
        request = (transport.plain_call if is_plain else transport.call)(shard, operation, function)

        def accept(reply: bytes) -> None:
            with HeldInterrupts():
                request.on_reply = None
                request.reply = reply or request.reply  # in this process, it is there already
                result = transport.result(request)
                request.reply = b""
                on_result(result)

        request.on_reply = accept
        return request

    def _results(self, calls: list[Request]) -> list[Any]:
        self._transport.wait()
        if failed := [call for call in calls if call.error]:
            self._transport.result(min(failed, key=lambda call: call.failed_row))
        return [self._transport.result(call) for call in calls]

    def _step(self, groups: Sequence[RowGroup]) -> None:
        """Step these groups, which must be idle, with the actions that are in the buffers."""
        code = self._count_step()
        if not self._transport.start_fast_step(code):
            self._transport.submit(self._step_requests(groups, code))

    def _count_step(self) -> int:
        """Count a step, and return its request code."""
        if self._steps_with_infos:
            self._steps_with_infos -= 1
            return _STEP_WITH_INFOS
        # A dead worker cannot be asked for its infos, so a restart needs them from every step.
        return _STEP_WITH_INFOS if self._setup.restarts_left else STEP

    def _step_requests(self, groups: Sequence[RowGroup], code: int) -> list[Request]:
        requests = [
            Request(group.shard, code, group.slot, b"", ACT, group.accept) for group in groups
        ]
        if actions := self._buffers.pickled_actions:
            orders = [(None, read_rows(actions, group.rows), None) for group in groups]
            payloads = self._transport.pickling().dumps_each(orders)
            for request, payload in zip(requests, payloads, strict=True):
                request.payload = payload
        return requests

    def _read(self, groups: Sequence[RowGroup], rows: Index, ob: object = None) -> StepResult:
        """A copy of the current result of these rows, whose groups must be idle."""
        result = self._buffers.read(rows, ob)
        if packed := self._load_infos(groups):
            tables, infos, reset_infos = info_tables.join(packed)
            info_tables.unpack(tables, infos, reset_infos)
            if not isinstance(rows, slice):
                places = {row: place for place, row in enumerate(rows.tolist())}
                infos = {places[row]: info for row, info in infos.items()}
                reset_infos = {places[row]: info for row, info in reset_infos.items()}
            result.infos = infos
            result.reset_infos = reset_infos
        return result

    def _load_infos(self, groups: Sequence[RowGroup]) -> list[info_tables.Packed]:
        """The infos of those of these groups that have any."""
        packed = []
        for group in groups:
            if group.infos == NO_INFOS:
                continue
            if not group.infos:
                self._fetch_infos([other for other in groups if not other.infos], verify=False)
            try:
                packed.append(group.load_infos())
            except SubprocError:
                self._fetch_infos([group], verify=True)  # the worker may be able to name the key
                raise
        return packed

    def _fetch_infos(self, groups: list[RowGroup], *, verify: bool) -> None:
        transport = self._transport
        calls = [
            transport.call_for_infos(group.shard, group.slot, verify=verify) for group in groups
        ]
        transport.submit(calls)
        transport.wait(lambda: all(call.finished for call in calls))
        for group, call in zip(groups, calls, strict=True):
            group.infos = transport.result(call)

    def _restart(self, shard: int, error: SubprocError) -> list[Request] | None:
        if not self._setup.restarts_left:
            return None
        lost = [group for group in self._groups if group.shard == shard]
        setup = self._setup.restart(
            lost,
            error,
            self._layout,
            resets_deferred=self.resets_deferred,
            awaits_first_reset=self.awaits_first_reset,
        )
        for slot in self._transport.row_map.shard_slots[shard]:
            self._tasks.take_expected(slot)  # its new recipe is what gets built
        self._drop_what_restarts_need()
        return setup

    def _spend_restart(self, error: SubprocError) -> bool:
        if not self._setup.restarts_left:
            return False
        self._setup.spend_restart(error)
        self._drop_what_restarts_need()
        return True

    def _drop_what_restarts_need(self) -> None:
        if self._setup.restarts_left:
            return
        for group in self._groups:
            group.keeps_copy = False
            group.last_good = None
        if not (self.REPLACES_ENVS or self._setup.blueprint.placement.recycle_after):
            self._setup.drop_recipes()

    def _recycle(self, shard: int, handover: Handover) -> list[Request]:
        deferred = self.resets_deferred
        return self._setup.recycle(shard, handover, self._layout, resets_deferred=deferred)


def _refuse_overlapping_seeds(seeds: list[int | None], envs: list[Description]) -> None:
    """An Env's rows count up from its seed. Equal seeds are meant, as gym3 gives them."""
    counts = [len({spec.env_index for spec in env.rows}) for env in envs]
    spans = sorted((seed, slot) for slot, seed in enumerate(seeds) if seed is not None)
    for (seed, slot), (next_seed, next_slot) in pairwise(spans):
        if seed < next_seed < seed + counts[slot]:
            raise ValueError(
                f"the rows of env {slot} take the seeds {seed} to {seed + counts[slot] - 1}, but "
                f"env {next_slot} has the seed {next_seed}: pass one int, or leave room for them"
            )
