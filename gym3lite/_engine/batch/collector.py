"""Wait once for many steps."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gym3lite._engine import collecting, limits
from gym3lite._engine.batch.base import Batch
from gym3lite._engine.collecting import Policy, Steps, takes_ac_mask
from gym3lite._engine.pickling import Pickling
from gym3lite._engine.protocol import Operation
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._values.aliases import Array
from gym3lite._values.trees import map_leaves

_COLLECT = Operation("collect()", fatal=True, remedy="make a new Collector")


class Order(NamedTuple):
    """What to collect. The policy is as it was when the order was made."""

    pickled_policy: bytes
    steps: int
    keeps: object  # what the pickle refers to
    takes_ac_mask: bool


class CollectorBatch(Batch):
    """A batch whose slots are stepped by a policy in their shard."""

    _SEEDS_GENERATORS = True

    def _start(self) -> None:
        super()._start()
        self._returns_so_far = np.zeros((self.num, *self.rew_shape))

    def order(self, policy: Policy, steps: int) -> Order:
        self.check()
        limits.check_memory(steps * self._layout.unpadded_size, f"{steps} steps of {self.num} envs")
        pickling = Pickling(maps_arrays=self._transport.is_local)
        try:
            return Order(pickling.dumps(policy), steps, pickling.array_file, takes_ac_mask(policy))
        except Exception as error:
            pass_on_interrupt(error)
            raise TypeError(f"the policy must be picklable: {error}") from error

    def collect(self, order: Order) -> Steps:
        transport, (pickled_policy, steps, keeps, is_masked) = self._transport, order
        before_step = None if transport.is_remote else self._stop_if_asked
        collect = partial(
            collecting.collect, pickled_policy=pickled_policy, steps=steps, before_step=before_step
        )
        with transport.lock:
            transport.wait()
            self._ensure_reset()
            rows = [group.rows for group in self._groups]
            mask = self.mask("ac") if is_masked else None
            functions = [
                partial(
                    collect,
                    returns_so_far=self._returns_so_far[own].copy(),
                    ac_mask=map_leaves(itemgetter(own), [mask]) if is_masked else None,
                )
                for own in rows
            ]
            calls = transport.call_each(_COLLECT, functions)
            for call, slots in zip(calls, transport.row_map.shard_slots, strict=True):
                call.env_calls, call.keeps = steps * (len(slots) + 1), (*call.keeps, keeps)
            parts = self._results(self._submit(calls, self._groups, _COLLECT.name))
            joined = parts[0] if len(parts) == 1 else _join(parts, rows, self.num)
            self._returns_so_far = joined.returns_so_far
            self._sharing.count_call()
            if self._sharing.is_due:
                self._sharing.run()
        return joined

    def _stop_if_asked(self) -> None:
        HeldInterrupts.let_through()
        self.check()


def _join(parts: list[Steps], rows: Sequence[slice | Array], num: int) -> Steps:
    def by_row(arrays: Sequence[Array], axis: int = 1) -> Array:
        shape = arrays[0].shape
        joined = np.empty((*shape[:axis], num, *shape[axis + 1 :]), arrays[0].dtype)
        for array, own in zip(arrays, rows, strict=True):
            joined[(slice(None),) * axis + (own,)] = array
        return joined

    # Number the batch's steps as `np.nonzero` orders them, to sort the shards' endings.
    numbers = np.arange(len(parts[0].rew) * num).reshape(-1, num)
    ends = [
        numbers[:, own][one.terminated | one.truncated]
        for one, own in zip(parts, rows, strict=True)
    ]
    order = np.concatenate(ends).argsort()
    ob, ac, rew, terminated, truncated, alive, final_ob, returns, next_ob, so_far = zip(
        *parts, strict=True
    )
    return Steps(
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
