"""Run the policy where the envs are, so that no step waits for another worker."""

import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine import limits
from gym3lite._engine.batch_env import BatchOwner
from gym3lite._engine.buffers import Numbers
from gym3lite._engine.checkpoints import CheckpointBatch
from gym3lite._engine.launch import launch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.pickling import Pickling
from gym3lite._engine.protocol import (
    IMPORTING,
    IN_POLICY,
    PROGRESS,
    RUNNING_SLOT,
    WHOLE_SHARD,
    Operation,
)
from gym3lite._engine.renewal import Retire
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot
from gym3lite._engine.transport import ShardFunction
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.background import Background
from gym3lite._process.script import importing
from gym3lite._snapshots import global_generators, records
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, Bools, EnvFns, EnvKwargs, Info, Pad, RowNames, Seed
from gym3lite._values.arguments import Policy, takes_ac_mask
from gym3lite._values.leaves import Tree, read_rows, write_rows
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, why_not

__all__ = ["Collector", "Experience"]
_T = TypeVar("_T")
_COLLECT = Operation("collect()", fatal=True, remedy="make a new Collector")


class Experience(NamedTuple):
    """`ob`, `ac`, `rew`, `terminated`, `truncated` and `alive` are shaped (steps, num, ...).

    The policy saw `ob`, chose `ac`, and got `rew`. `final_ob` and `episode_returns` have an entry
    for each step that ended an episode, in the order of `ob[terminated | truncated]`. `next_ob` is
    what the policy will see next, shaped (num, ...). `alive` is false where a game's row was idle.
    """

    ob: Any
    ac: Any
    rew: NDArray[np.float32]
    terminated: Bools
    truncated: Bools
    final_ob: Any
    next_ob: Any
    episode_returns: NDArray[np.float64]
    alive: Bools


class Collector(BatchOwner):
    """`num` envs whose episodes run on from one `collect` to the next.

    `seed` also seeds each worker's global generators: those of numpy, `random` and torch. The
    arguments are otherwise as in `vectorize_gym`.
    """

    _batch: "CollectorBatch"

    @takes_worker_options
    def __init__(
        self,
        num: int,
        env_fn: EnvFns = None,
        env_kwargs: EnvKwargs = None,
        *,
        seed: Seed = None,
        use_subproc: bool = True,
        pad: Pad = False,
        row_names: RowNames = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        placement = Placement(options, use_subproc=use_subproc)
        batch = launch(
            CollectorBatch,
            num,
            env_fn,
            env_kwargs,
            placement,
            seed=seed,
            row_names=row_names,
            pad=pad,
            max_rows=None,
        )
        super().__init__(batch)
        self._background: Background | None = None

    @overload
    def collect(
        self, policy: Policy, steps: int, *, blocking: Literal[True] = True
    ) -> Experience: ...

    @overload
    def collect(
        self, policy: Policy, steps: int, *, blocking: Literal[False]
    ) -> Future[Experience]: ...

    @overload
    def collect(
        self, policy: Policy, steps: int, *, blocking: bool
    ) -> Experience | Future[Experience]: ...

    def collect(
        self, policy: Policy, steps: int, *, blocking: bool = True
    ) -> Experience | Future[Experience]:
        """Take `steps` steps in every env. Each worker gets a copy of `policy`, as it is now.

        `policy(ob, first)` returns the actions for the rows of the worker that it runs in. If it
        has a parameter `ac_mask` too, that gets the masks of those rows. With `blocking=False` the
        result is a `concurrent.futures.Future`. Calls run in their order.
        """
        if not callable(policy):
            raise TypeError(f"policy must be a function of (ob, first), got {policy!r}")
        order = self._batch.order(policy, arguments.whole_number(steps, "steps"))
        if blocking:
            return self._in_turn(partial(self._collect, order))
        self._background = self._background or Background(1)
        return self._background.submit(self._collect, order)

    def _in_turn(self, call: Callable[[], _T]) -> _T:
        # A future's callback runs on the background thread, which must not wait for itself.
        if not self._background or self._background.owns_current_thread():
            return call()
        return self._background.submit(call).result()

    def _collect(self, order: "_Order") -> Experience:
        steps = self._batch.collect(order)
        unflatten_ob = self._batch.ob.unflatten
        return Experience(
            unflatten_ob(steps.ob),
            self._batch.ac.unflatten(steps.ac),
            steps.rew,
            steps.terminated,
            steps.truncated,
            unflatten_ob(steps.final_ob),
            unflatten_ob(steps.next_ob),
            steps.episode_returns,
            steps.alive,
        )

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._background:
                self._background.stop(patience=1.0)


# In the caller


class _Steps(NamedTuple):
    """The steps of some rows. `ob`, `ac`, `final_ob` and `next_ob` have an array for each leaf.

    `final_ob` and `episode_returns` have an entry for each step that ended an episode, in the order
    of `np.nonzero`. The arrays before those have time in front.
    """

    ob: list[Array]
    ac: list[Array]
    rew: Array
    terminated: Bools
    truncated: Bools
    alive: Bools
    final_ob: list[Array]
    episode_returns: Array
    next_ob: list[Array]
    returns_so_far: Array


class _Order(NamedTuple):
    """One call of `collect`, with the policy pickled as it was at that time."""

    pickled_policy: bytes
    steps: int
    keeps: object  # what the pickle refers to
    takes_ac_mask: bool


class CollectorBatch(CheckpointBatch):
    """A batch whose slots are stepped by a policy in their shard."""

    REPLACES_ENVS = _SEEDS_GENERATORS = True

    def _start(self) -> None:
        super()._start()
        self._returns_so_far = np.zeros((self.num, *self.rew_shape))

    def order(self, policy: Policy, steps: int) -> _Order:
        self.check()
        limits.check_memory(steps * self._layout.step_size, f"{steps} steps of {self.num} envs")
        pickling = Pickling(maps_arrays=self._transport.is_local)
        pickled_policy = pickling.dumps(policy, "the policy must be picklable")
        return _Order(pickled_policy, steps, pickling.array_file, takes_ac_mask(policy))

    def collect(self, order: _Order) -> _Steps:
        transport = self._transport
        with transport.lock:
            transport.wait()
            self._ensure_reset()
            shard_rows = [group.rows for group in self._groups]
            functions = [
                partial(
                    _collect_in_shard,
                    pickled_policy=order.pickled_policy,
                    steps=order.steps,
                    returns_so_far=self._returns_so_far[rows].copy(),
                    before_step=None if transport.is_remote else self._stop_if_asked,
                    takes_ac_mask=order.takes_ac_mask,
                )
                for rows in shard_rows
            ]
            calls = transport.call_each(_COLLECT, functions)
            for call, slots in zip(calls, transport.row_map.shard_slots, strict=True):
                call.env_calls = order.steps * (len(slots) + 1)  # the policy counts as one more
                call.keeps += (order.keeps,)
            parts = self._results(self._submit(calls, self._groups, _COLLECT.name))
            joined = parts[0] if len(parts) == 1 else _join(parts, shard_rows, self.num)
            self._returns_so_far = joined.returns_so_far
        return joined

    def _notes(self) -> list[Info]:
        def save(rows: Numbers, _: Numbers) -> ShardFunction:
            return partial(_save_notes, returns_so_far=self._returns_so_far[list(rows)])

        return self._transport.row_map.by_slot(self._call_shards(Operation("get_state()"), save))

    def _take_notes(self, slot_records: list[Info]) -> None:
        for rows, record in zip(self.slot_rows, slot_records, strict=True):
            self._returns_so_far[rows] = record.get("returns", 0)
        self._call_shards(
            Operation("set_state()"),
            lambda rows, slots: partial(
                _restore_notes,
                returns_so_far=self._returns_so_far[list(rows)],
                generators=slot_records[slots[0]].get("generators"),
            ),
        )

    def _stop_if_asked(self) -> None:
        HeldInterrupts.let_through()
        self.check()


def _join(parts: list[_Steps], shard_rows: Sequence[slice | Array], num: int) -> _Steps:
    def by_row(arrays: Sequence[Array], axis: int = 1) -> Array:
        shape = arrays[0].shape
        joined = np.empty((*shape[:axis], num, *shape[axis + 1 :]), arrays[0].dtype)
        for array, rows in zip(arrays, shard_rows, strict=True):
            joined[(slice(None),) * axis + (rows,)] = array
        return joined

    # Number the batch's steps as `np.nonzero` orders them, to sort the shards' endings.
    numbers = np.arange(len(parts[0].rew) * num).reshape(-1, num)
    ends = [
        numbers[:, rows][part.terminated | part.truncated]
        for part, rows in zip(parts, shard_rows, strict=True)
    ]
    order = np.concatenate(ends).argsort()
    ob, ac, rew, terminated, truncated, alive, final_ob, returns, next_ob, so_far = zip(
        *parts, strict=True
    )
    return _Steps(
        [by_row(leaves) for leaves in zip(*ob, strict=True)],
        [by_row(leaves) for leaves in zip(*ac, strict=True)],
        by_row(rew),
        by_row(terminated),
        by_row(truncated),
        by_row(alive),
        [np.concatenate(leaves)[order] for leaves in zip(*final_ob, strict=True)],
        np.concatenate(returns)[order],
        [by_row(leaves, axis=0) for leaves in zip(*next_ob, strict=True)],
        by_row(so_far, axis=0),
    )


# In the worker


def _save_notes(shard: Shard, returns_so_far: Array) -> list[Info]:
    """The policy may draw from a worker's global generators, so its first slot holds them."""
    returns = iter(shard.memory.get("returns", returns_so_far).tolist())
    notes: list[Info] = [{"returns": list(islice(returns, slot.num))} for slot in shard.slots]
    if shard.seeder:
        waiting = shard.memory.get("generators")
        notes[0]["generators"] = waiting or records.pack(global_generators.save())
    return notes


def _restore_notes(shard: Shard, returns_so_far: Array, generators: bytes | None) -> None:
    shard.memory["returns"] = returns_so_far
    if shard.seeder:  # they wait for the policy, whose imports may seed them
        shard.memory["generators"] = generators


def _collect_in_shard(
    shard: Shard,
    pickled_policy: bytes,
    steps: int,
    returns_so_far: Array,
    before_step: Callable[[], None] | None,
    *,
    takes_ac_mask: bool,
) -> _Steps:
    """Let the policy step a shard's envs `steps` times.

    :param returns_so_far: used only by a new shard. An old one has its own, as a reply can be lost.
    :param before_step: may raise, to stop at a point where no env is in the middle of a step
    """
    status, buffers, rows = shard.status, shard.buffers, shard.rows
    log = _StepLog(shard, steps, shard.memory.setdefault("returns", returns_so_far))
    unfinished = shard.memory.pop("collect", None)  # by the process that this one follows
    policy = _load_policy(shard, unfinished.pickled_policy if unfinished else pickled_policy)
    ob_tree = buffers.layout.ob
    ac_tree = Tree(buffers.layout.ac.type, "the policy's action")
    num = len(returns_so_far)
    time = log.go_on_from(unfinished) if unfinished else 0
    masks: dict[str, object] = {}
    masked_slots: list[Slot] = []
    try:
        if unfinished:
            shard.step()
            log.record_step(time)
        for time in range(time + bool(unfinished), steps):  # noqa: B020
            log.record_ob(time)
            if takes_ac_mask and shard.slots != masked_slots:
                masks["ac_mask"], masked_slots = shard.mask("ac"), [*shard.slots]
            status[RUNNING_SLOT] = IN_POLICY
            status[PROGRESS] += 1
            if before_step:
                before_step()
            try:
                ac = policy(ob_tree.take(buffers.ob, rows), buffers.first[rows].copy(), **masks)
                write_rows(buffers.ac, rows, ac_tree.actions(ac, num))
            except Exception:
                shard.task = f"at step {time}"
                raise
            log.record_ac(time)
            shard.step()
            log.record_step(time)
    except Retire:
        shard.task = "pickling the policy, which recycle_after moves to the env's new process"
        shard.memory["collect"] = log.so_far(time, Pickling().dumps(policy))
        raise
    status[RUNNING_SLOT] = WHOLE_SHARD
    return log.finish()


class _Unfinished(NamedTuple):
    """A call whose env is recycled in the step at `time`."""

    time: int
    pickled_policy: bytes
    arrays: list[Array]
    final_obs: list[object]
    episode_returns: list[object]


def _load_policy(shard: Shard, pickled_policy: bytes) -> Policy:
    shard.status[RUNNING_SLOT] = IMPORTING
    try:
        with shard.importing(), importing():
            policy: Policy = pickle.loads(pickled_policy)
        if generators := shard.memory.pop("generators", None):
            global_generators.restore(records.unpack(generators), imports_torch=True)
    except Exception:
        shard.status[RUNNING_SLOT] = IN_POLICY
        shard.task = "before the first step"
        raise
    return policy


class _StepLog:
    """Copies each step out of a shard's rows, and keeps `returns` up to date."""

    def __init__(self, shard: Shard, steps: int, returns: Array) -> None:
        self._shard = shard
        self._buffers = shard.buffers
        self._returns = returns
        self._tree = shard.buffers.layout.ob
        shape = steps, len(returns)

        def over_time(array: Array) -> Array:
            return np.empty(shape + array.shape[1:], array.dtype)

        self._ob = list(map(over_time, self._buffers.ob))
        self._ac = list(map(over_time, self._buffers.ac))
        self._rew = over_time(self._buffers.rew)
        self._terminated, self._truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self._alive = np.ones(shape, bool)
        self._has_envs = any(isinstance(slot.env, Env) for slot in shard.slots)
        self._final_obs: list[object] = []
        self._episode_returns: list[object] = []

    def record_ob(self, time: int) -> None:
        for recorded, current in zip(self._ob, self._buffers.ob):  # noqa: B905
            recorded[time] = current[self._shard.rows]
        if self._has_envs:  # only those can be games
            self._alive[time] = self._buffers.alive[self._shard.rows]

    def record_ac(self, time: int) -> None:
        for recorded, current in zip(self._ac, self._buffers.ac):  # noqa: B905
            recorded[time] = current[self._shard.rows]

    def record_step(self, time: int) -> None:
        buffers = self._buffers
        rows = self._shard.rows
        self._rew[time] = rew = buffers.rew[rows]
        self._returns += rew
        if starting := buffers.first[rows].nonzero()[0].tolist():
            self._end_episodes(time, [row for row in starting if self._alive[time, row]])
            for row in starting:
                self._returns[row] = 0.0

    def _end_episodes(self, time: int, rows: list[int]) -> None:
        result = self._buffers.read(self._shard.rows)
        result.fill_in_endings(
            rows, lambda row: self._tree.take([leaf[time] for leaf in self._ob], row), self._refusal
        )
        for row in rows:
            self._terminated[time, row] = result.terminated[row]
            self._truncated[time, row] = result.truncated[row]
            self._final_obs.append(result.final_obs[row])
            self._episode_returns.append(self._returns[row].copy())

    def _refusal(self) -> str:
        envs = (slot.env for slot in self._shard.slots if isinstance(slot.env, Env))
        return next(filter(None, (why_not(env, Ability.FINAL_OB) for env in envs)), "")

    def _arrays(self) -> list[Array]:
        return [*self._ob, *self._ac, self._rew, self._terminated, self._truncated, self._alive]

    def so_far(self, time: int, pickled_policy: bytes) -> _Unfinished:
        arrays = [array[: time + 1] for array in self._arrays()]
        return _Unfinished(time, pickled_policy, arrays, self._final_obs, self._episode_returns)

    def go_on_from(self, unfinished: _Unfinished) -> int:
        for array, part in zip(self._arrays(), unfinished.arrays, strict=True):
            array[: len(part)] = part
        self._final_obs, self._episode_returns = unfinished.final_obs, unfinished.episode_returns
        return unfinished.time

    def finish(self) -> _Steps:
        return _Steps(
            self._ob,
            self._ac,
            self._rew,
            self._terminated,
            self._truncated,
            self._alive,
            self._tree.stack(self._final_obs),
            np.array(self._episode_returns, float).reshape(-1, *self._returns.shape[1:]),
            read_rows(self._buffers.ob, self._shard.rows),
            self._returns.copy(),
        )
