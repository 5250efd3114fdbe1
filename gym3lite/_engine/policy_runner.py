"""The worker's half of a Collector.

    caller                        shard
      CALL restore(progress) ───▶ at the start, after a restart, and for `set_state`
      CALL begin(order)      ───▶ for each `collect`, and after a restart in one
      CALL advance           ───▶ lets the policy take some steps
      copy them              ◀─── a segment. This repeats until the order is filled.

Segments keep a large result from being held three times, and a crash from costing a whole call.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine import serving
from gym3lite._engine.policy_copies import PolicyCopy
from gym3lite._engine.protocol import (
    IMPORTING,
    IN_POLICY,
    PROGRESS,
    PUBLISH,
    RUNNING_SLOT,
    WHOLE_SHARD,
    WITH_INFOS,
    Refusal,
)
from gym3lite._engine.renewal import Retire
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot
from gym3lite._engine.step_log import Segment, StepLog
from gym3lite._process.script import importing
from gym3lite._snapshots import global_generators, records
from gym3lite._values.aliases import Array, Info
from gym3lite._values.leaves import Tree, write_rows

_MOST_DEAD_BYTES = 8 << 20  # of old policies, before a slow search for them is worth its time


class Order(NamedTuple):
    """One call of `collect`, with the policy pickled as it was at that time.

    :param policy_bytes: with its mapped arrays
    :param segment_bytes: about the most that a segment may take. With None there is only one.
    """

    pickled_policy: bytes
    policy_bytes: int
    parameters: frozenset[str]
    steps: int
    info_keys: Sequence[str]
    segment_bytes: int | None


class Rows(NamedTuple):
    """What the caller knows of a shard's rows.

    :param later_names: by the task number of each replacement that is to come
    """

    numbers: list[int]
    names: list[str]
    later_names: Mapping[int, str]


class Progress(NamedTuple):
    """What a shard passes on from one call to the next. `memory` is packed, or else empty."""

    returns: Array
    rng_state: Any
    memory: bytes


class Reply(NamedTuple):
    """The result of an `advance`. `progress` and `published` are for a caller that may restart."""

    segment: Segment
    is_last: bool
    progress: Progress | None
    published: bytes


def restore(shard: Shard, progress: Progress, generators: bytes | None = None) -> None:
    shard.memory["runner"] = _Runner(progress, generators if shard.seeder else None)


def begin(shard: Shard, order: Order, rows: Rows, time: int) -> None:
    shard.memory["runner"].begin(order, rows, time)


def advance(
    shard: Shard, before_step: Callable[[], None] | None, *, may_restart: bool
) -> Reply | None:
    """:param before_step: may raise, to stop where no env is in the middle of a step"""
    runner: _Runner = shard.memory["runner"]
    return runner.advance(shard, before_step, may_restart=may_restart)


def save_notes(shard: Shard) -> list[Info]:
    """What belongs to the worker goes with its first slot. docs/checkpoints.md has the keys."""
    runner: _Runner = shard.memory["runner"]
    progress = runner.progress()
    returns = iter(progress.returns.tolist())
    notes: list[Info] = [{"returns": list(islice(returns, slot.num))} for slot in shard.slots]
    notes[0]["rng"] = progress.rng_state
    if progress.memory:
        notes[0]["memory"] = progress.memory
    if shard.seeder:
        notes[0]["generators"] = runner.generators or records.pack(global_generators.save())
    return notes


class _Runner:
    """Lets a policy step a shard. It moves to the new process of a recycled env.

    :ivar generators: restored global ones. They wait for the policy, whose imports may seed them.
    """

    def __init__(self, progress: Progress, generators: bytes | None) -> None:
        self._returns = progress.returns.copy()
        self._rng = np.random.default_rng(0)
        self._rng.bit_generator.state = progress.rng_state
        self._memory: dict[object, object] = {}
        self._packed_memory = progress.memory  # which may need the policy's classes
        self.generators = generators
        self._order: Order | None = None
        self._policy: PolicyCopy | None = None
        self._unfinished: StepLog | None = None  # its env is recycled in the step under way
        self._error: tuple[Exception, str] | None = None  # for the next request to raise
        self._steps_taken = self._bytes_per_step = self._dead_bytes = 0

    def begin(self, order: Order, rows: Rows, time: int) -> None:
        self._end()
        self._order = order
        self._rows = rows
        self._time = time
        self._error = None

    def progress(self) -> Progress:
        memory = self._packed_memory
        if self._memory:
            try:
                memory = records.pack(self._memory)
            except Exception as error:
                text = "the policy's memory cannot be pickled, for a checkpoint or a new worker"
                raise Refusal(TypeError(f"{text}: {error}")) from None
        return Progress(self._returns.copy(), self._rng.bit_generator.state, memory)

    def advance(
        self, shard: Shard, before_step: Callable[[], None] | None, *, may_restart: bool
    ) -> Reply | None:
        if self._error:
            (error, shard.task), self._error = self._error, None
            shard.status[RUNNING_SLOT] = IN_POLICY
            raise error
        if not (order := self._order):
            return None
        log = self._unfinished or self._new_log(shard, order, may_restart=may_restart)
        try:
            self._play(shard, order, log, before_step)
        except Retire:
            self._suspend(shard, order, log)
            raise
        except BaseException as error:
            self._end()
            is_policys = shard.status[RUNNING_SLOT] == IN_POLICY and isinstance(error, Exception)
            if not (may_restart and is_policys):
                raise
            # The caller must first learn how far the envs have come.
            self._error = error, shard.task  # type: ignore[assignment]
        shard.status[RUNNING_SLOT] = WHOLE_SHARD
        return self._reply(shard, order, log.finish(shard), may_restart=may_restart)

    def _new_log(self, shard: Shard, order: Order, *, may_restart: bool) -> StepLog:
        steps = order.steps - self._time
        if order.segment_bytes:  # the first step shows how large they are
            fitting = order.segment_bytes // self._bytes_per_step if self._bytes_per_step else 1
            steps = min(steps, fitting)
        if may_restart:  # so a crash costs at most half of what this worker has done
            steps = min(steps, self._steps_taken)
        return StepLog(shard, self._time, max(1, steps), self._returns, order.info_keys)

    def _reply(self, shard: Shard, order: Order, segment: Segment, *, may_restart: bool) -> Reply:
        steps = segment.stop - segment.start
        self._time += steps
        self._steps_taken += steps
        if steps:
            arrays = *segment.columns.arrays(), *segment.extras.values(), *segment.final_ob
            self._bytes_per_step = sum(array.nbytes for array in arrays) // steps
        if self._time == order.steps:
            self._end()
        progress = None
        if may_restart:
            try:
                progress = self.progress()
            except Refusal as error:
                self._end()
                self._memory = {}
                self._error = error, ""
                progress = self.progress()
        code = PUBLISH | (WITH_INFOS if may_restart else 0)
        published = serving.encode_results(shard, WHOLE_SHARD, code)
        return Reply(segment, not (self._order or self._error), progress, published)

    def _play(
        self, shard: Shard, order: Order, log: StepLog, before_step: Callable[[], None] | None
    ) -> None:
        copy = self._policy or self._load_policy(shard, order)
        policy = copy.caller()
        status, buffers, rows = shard.status, shard.buffers, shard.rows
        ob_tree = buffers.layout.ob
        ac_tree = Tree(buffers.layout.ac.type, "the policy's action")
        num = len(self._returns)
        given: dict[str, Any] = {}
        described_slots: list[Slot] = []
        if self._unfinished:
            self._unfinished = None
            shard.step()
            log.record_step(shard)
        while log.time < log.steps:
            log.record_ob(shard)
            if order.parameters:
                if shard.slots != described_slots:
                    described_slots = [*shard.slots]
                    makers = self._argument_makers(shard, order.parameters)
                given = {name: make() for name, make in makers.items()}
            status[RUNNING_SLOT] = IN_POLICY
            status[PROGRESS] += 1
            if before_step:
                before_step()
            try:
                ac = policy(ob_tree.take(buffers.ob, rows), buffers.first[rows].copy(), **given)
                write_rows(buffers.ac, rows, ac_tree.actions(ac, num))
                if "extras" in given:
                    log.record_extras(given["extras"])
            except Exception:
                shard.task = f"at step {self._time + log.time}"
                raise
            if not (log.time or self._steps_taken):
                copy.refuse_if_changed()
            log.record_ac(shard)
            shard.step()
            log.record_step(shard)
        if self._time + log.time == order.steps:
            status[RUNNING_SLOT] = IN_POLICY
            copy.refuse_if_changed()

    def _argument_makers(
        self, shard: Shard, parameters: frozenset[str]
    ) -> dict[str, Callable[[], object]]:
        """For the envs that are in the rows now."""
        numbers, first_names, later_names = self._rows
        tasks = shard.buffers.task[shard.rows].tolist()
        mask = shard.mask("ac") if "ac_mask" in parameters else None
        makers: dict[str, Callable[[], object]] = {
            "ac_mask": lambda: mask,
            "extras": dict,
            "memory": lambda: self._memory,
            "names": list(map(later_names.get, tasks, first_names)).copy,
            "rng": lambda: self._rng,
            "rows": np.array(numbers, np.int64).copy,
        }
        return {name: makers[name] for name in parameters}

    def _load_policy(self, shard: Shard, order: Order) -> PolicyCopy:
        shard.status[RUNNING_SLOT] = IMPORTING
        try:
            with shard.importing(), importing():
                policy = PolicyCopy(order.pickled_policy, may_change="memory" in order.parameters)
                if self._packed_memory:
                    self._memory = records.unpack(self._packed_memory)
                    self._packed_memory = b""
            if not self._unfinished:
                policy.reseed(self._rng)
            if self.generators:
                global_generators.restore(records.unpack(self.generators), imports_torch=True)
                self.generators = None
        except Exception:
            shard.status[RUNNING_SLOT] = IN_POLICY
            shard.task = "before the first step"
            raise
        self._policy = policy
        return policy

    def _suspend(self, shard: Shard, order: Order, log: StepLog) -> None:
        """Become plain data."""
        shard.task = "pickling the policy, which recycle_after moves to the env's new process"
        assert self._policy
        self._order = order._replace(pickled_policy=self._policy.dumps())
        self._packed_memory = self.progress().memory
        self._memory = {}
        self._policy = None
        self._unfinished = log

    def _end(self) -> None:
        order, self._order = self._order, None
        if order and self._policy:
            self._policy = None
            # Functions and their globals refer to each other, so only `gc` frees their weights.
            self._dead_bytes += order.policy_bytes
            if self._dead_bytes < _MOST_DEAD_BYTES:
                gc.collect(1)
            else:
                gc.collect()
                self._dead_bytes = 0
