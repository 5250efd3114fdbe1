"""Run the policy where the envs are, so that no step waits for another worker."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine import limits, policy_copies, policy_runner
from gym3lite._engine.batch_env import BatchOwner
from gym3lite._engine.checkpoints import CheckpointBatch
from gym3lite._engine.launch import launch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.pickling import Pickling
from gym3lite._engine.policy_runner import Order, Progress, Reply, Rows
from gym3lite._engine.protocol import Operation, Request
from gym3lite._engine.step_log import JoinedSteps
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.background import Background
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, Bools, EnvFns, EnvKwargs, Info, Pad, RowNames, Seed
from gym3lite._values.policies import Policy, parameters_of
from gym3lite.errors import SubprocError

__all__ = ["Collector", "Experience"]
_T = TypeVar("_T")
_COLLECT = Operation("collect()", fatal=True, remedy="make a new Collector")
_PREPARE = _COLLECT._replace(is_setup=True)
# A worker sends a result in about this many segments, so long as each is within these bounds.
_SEGMENTS = 16
_SEGMENT_BYTES = 256 << 10, 4 << 20


class Experience(NamedTuple):
    """`ob`, `ac`, `rew`, `terminated`, `truncated` and `alive` are shaped (steps, num, ...).

    The policy saw `ob`, chose `ac`, and got `rew`. `final_ob` and `episode_returns` have an entry
    for each step that ended an episode, in the order of `ob[terminated | truncated]`. `next_ob` is
    what the policy will see next, shaped (num, ...). `alive` is false where a game's row was idle.
    `extras` and `infos` are dicts of arrays shaped (steps, num, ...).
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
    # A stored Experience may lack these.
    extras: dict[str, Array] = {}  # noqa: RUF012
    infos: dict[str, Array] = {}  # noqa: RUF012


class Collector(BatchOwner):
    """`num` envs whose episodes run on from one `collect` to the next.

    `seed` also seeds each worker's `rng`, and its global generators: those of numpy, `random` and
    torch. The arguments are otherwise as in `vectorize_gym`.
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
        self,
        policy: Policy,
        steps: int,
        *,
        info_keys: Sequence[str] = (),
        blocking: Literal[True] = True,
    ) -> Experience: ...

    @overload
    def collect(
        self, policy: Policy, steps: int, *, info_keys: Sequence[str] = (), blocking: Literal[False]
    ) -> Future[Experience]: ...

    @overload
    def collect(
        self, policy: Policy, steps: int, *, info_keys: Sequence[str] = (), blocking: bool
    ) -> Experience | Future[Experience]: ...

    def collect(
        self, policy: Policy, steps: int, *, info_keys: Sequence[str] = (), blocking: bool = True
    ) -> Experience | Future[Experience]:
        """Take `steps` steps in every env. Each worker gets a copy of `policy`, as it is now.

        `policy(ob, first)` returns the actions for the rows of the worker that it runs in. It also
        gets each of `ac_mask`, `rows`, `names`, `rng`, `memory` and `extras` that it names. With
        `blocking=False` the result is a `concurrent.futures.Future`. Calls run in their order.

        :param info_keys: the entries of each step's info to return, in `Experience.infos`
        """
        keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        order = self._batch.order(policy, arguments.whole_number(steps, "steps"), keys)
        collect = partial(self._batch.collect, *order)
        if blocking:
            return self._in_turn(collect)
        self._background = self._background or Background(1)
        return self._background.submit(collect)

    def _in_turn(self, call: Callable[[], _T]) -> _T:
        # A future's callback runs on the background thread, which must not wait for itself.
        if not self._background or self._background.owns_current_thread():
            return call()
        return self._background.submit(call).result()

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._background:
                self._background.stop(patience=1.0)


@dataclass
class _Call:
    """A `collect` under way. After a Ctrl-C, the next wait finishes it.

    :param keeps: what the order's pickle refers to
    :param times: for each shard that has not finished, the steps that it has sent
    """

    order: Order
    keeps: object
    steps: JoinedSteps
    times: dict[int, int]
    requests: list[Request] = field(default_factory=list)
    error: Exception | None = None


class CollectorBatch(CheckpointBatch):
    """A batch whose slots are stepped by a policy in their shard. See policy_runner.py."""

    REPLACES_ENVS = _SEEDS_GENERATORS = True

    def _start(self) -> None:
        self._call: _Call | None = None
        is_remote = self._transport.is_remote
        self._modules_at_start = policy_copies.fingerprint_modules() if is_remote else None
        # Each shard's, as of its latest reply, for a worker that takes its place.
        self._progress = [self._first_progress(shard) for shard in self._shards]
        super()._start()
        self._submit([self._restore_runner(shard) for shard in self._shards])

    def _first_progress(self, shard: int) -> Progress:
        row_map = self._transport.row_map
        slot = row_map.shard_slots[shard][0]
        bits = np.random.PCG64(self._setup.seeds_for_policy(slot))
        return Progress(np.zeros((len(row_map.rows(shard)), *self.rew_shape)), bits.state, b"")

    def order(self, policy: Policy, steps: int, info_keys: list[str]) -> tuple[Order, object]:
        """Also return what the order refers to."""
        self.check()
        parameters = parameters_of(policy)
        size = steps * self._layout.step_size
        limits.check_memory(size, f"{steps} steps of {self.num} envs")
        is_remote = self._transport.is_remote
        pickling = Pickling(maps_arrays=self._transport.is_local)
        pickled = policy_copies.dumps(policy, pickling, self._modules_at_start)
        policy_bytes = len(pickled) + (pickling.array_file.size if pickling.array_file else 0)
        least, most = _SEGMENT_BYTES
        segment_bytes = min(most, max(least, size // self.num_workers // _SEGMENTS))
        order = Order(
            pickled,
            policy_bytes,
            parameters,
            steps,
            info_keys,
            segment_bytes if is_remote else None,
        )
        return order, pickling.array_file

    def collect(self, order: Order, keeps: object) -> Experience:
        with self._transport.lock:
            self._transport.wait()
            self._ensure_reset()
            steps = JoinedSteps(self._layout, order.steps, order.info_keys)
            call = self._call = _Call(order, keeps, steps, dict.fromkeys(self._shards, 0))
            requests = [self._begin(call, shard) for shard in self._shards]
            requests += [self._advance(call, shard) for shard in self._shards]
            self._submit(requests)
            self._results([])
            self._call = None
            for request in call.requests:  # else a cycle would keep the steps and the policy
                request.on_reply = None
            if failed := [request for request in call.requests if request.error]:
                self._results(failed)
        if call.error:
            raise call.error
        returns, final_ob = steps.endings()
        ob, ac, rew, terminated, truncated, alive = steps.columns
        return Experience(
            self.ob.unflatten(ob),
            self.ac.unflatten(ac),
            rew,
            terminated,
            truncated,
            self.ob.unflatten(final_ob),
            self.ob.unflatten(steps.next_ob),
            returns,
            alive,
            steps.extras.arrays,
            steps.infos(),
        )

    def _restore_runner(self, shard: int) -> Request:
        restore = partial(policy_runner.restore, progress=self._progress[shard])
        return self._transport.call(shard, _PREPARE, restore)

    def _begin(self, call: _Call, shard: int) -> Request:
        numbers = self._transport.row_map.rows(shard)
        names = self._tasks.names_of(numbers)
        later_names = {task: env.name for task, env in self._tasks.expected.values()}
        rows = Rows(list(numbers), names, later_names)
        begin = partial(policy_runner.begin, order=call.order, rows=rows, time=call.times[shard])
        return self._transport.call(shard, _PREPARE, begin)

    def _advance(self, call: _Call, shard: int) -> Request:
        advance = partial(
            policy_runner.advance,
            before_step=None if self._transport.is_remote else self._stop_if_asked,
            may_restart=bool(self._setup.restarts_left),
        )
        request = self._call_then(shard, _COLLECT, advance, partial(self._take, call, shard))
        slots = self._transport.row_map.shard_slots[shard]
        request.env_calls = call.order.steps * (len(slots) + 1)  # the policy counts as one more
        call.requests.append(request)
        return request

    def _take(self, call: _Call, shard: int, reply: Reply | None) -> None:
        if reply is None:
            return
        group = self._groups[shard]
        group.accept(reply.published)
        self._progress[shard] = reply.progress or self._progress[shard]
        if reply.is_last:
            del call.times[shard]
        else:
            call.times[shard] = reply.segment.stop
            # With two under way, a worker never waits for us. But a restart needs its rows at rest.
            count = 2 if reply.segment.start == 0 and not self._setup.restarts_left else 1
            self._submit([self._advance(call, shard) for _ in range(count)])
        try:
            call.steps.take(reply.segment, group.rows)
        except ValueError as error:  # its extras do not fit those of another segment
            call.error = ValueError(*error.args)

    def _restart(self, shard: int, error: SubprocError) -> list[Request] | None:
        setup = super()._restart(shard, error)
        if setup is None:
            return None
        progress = self._progress[shard]
        bits = np.random.PCG64(0)
        bits.state = progress.rng_state
        # The same draws might lead to the same crash.
        self._progress[shard] = progress._replace(rng_state=bits.jumped().state)
        setup.append(self._restore_runner(shard))
        if self._call and shard in self._call.times:
            setup.append(self._begin(self._call, shard))
        return setup

    def _stop_if_asked(self) -> None:
        HeldInterrupts.let_through()
        self.check()

    # Checkpoints

    def _notes(self) -> list[Info]:
        per_shard = self._call_shards(Operation("get_state()"), lambda *_: policy_runner.save_notes)
        return self._transport.row_map.by_slot(
            [{**first, "worker": list(slots)}, *others]
            for (first, *others), slots in zip(
                per_shard, self._transport.row_map.shard_slots, strict=True
            )
        )

    def _check(self, states: list[bytes], slot_records: list[Info]) -> None:
        super()._check(states, slot_records)
        workers = [record["worker"] for record in slot_records if "worker" in record]
        has_memory = any("memory" in record for record in slot_records)
        if has_memory and sorted(workers) != sorted(map(list, self._transport.row_map.shard_slots)):
            raise ValueError(
                "these states hold the policy's memory, which is for the rows of the workers that "
                f"they were saved from: build the same envs, with num_workers={len(workers)}"
            )

    def _take_notes(self, slot_records: list[Info]) -> None:
        returns = np.zeros((self.num, *self.rew_shape))
        for rows, record in zip(self.slot_rows, slot_records, strict=True):
            returns[rows] = record.get("returns", 0)
        requests = []
        present = self._notes()
        for shard, group in enumerate(self._groups):
            slot = self._transport.row_map.shard_slots[shard][0]
            record = slot_records[slot]
            rng_state = record.get("rng", present[slot]["rng"])
            progress = Progress(returns[group.rows], rng_state, record.get("memory", b""))
            self._progress[shard] = progress
            restore = partial(
                policy_runner.restore, progress=progress, generators=record.get("generators")
            )
            requests.append(self._transport.call(shard, Operation("set_state()"), restore))
        self._results(self._submit(requests))
