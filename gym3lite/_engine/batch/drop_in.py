"""Lockstep as gymnasium's and stable-baselines3's vectorizers have it."""

import sys
from collections.abc import Callable
from itertools import compress
from time import perf_counter
from typing import Any

import cloudpickle
import numpy as np

from gym3lite._engine import info_tables
from gym3lite._engine.batch.lockstep import LockstepBatch
from gym3lite._engine.info_tables import Table
from gym3lite._engine.protocol import ACT, AS_GIVEN, NO_INFOS, STEP, WITH_INFOS, Request
from gym3lite._engine.row_map import pick
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._values.aliases import Array, EnvVisitor, Info
from gym3lite._values.arguments import ResetArguments


class DropInBatch(LockstepBatch):
    """A batch of single envs in workers, whose calls are begun and finished apart.

    Beginning one never waits for an earlier one, which may have been given up on because it hangs.
    It queues behind that, and `finish` gives the results of the latest.
    """

    _REW_DTYPE = "float64"
    _JOINS_UNLIKE_SPACES = True  # each front end has the rules of its original

    def _start(self) -> None:
        super()._start()
        self._calls: list[Request] = []
        self._is_idle = True
        self._steps_with_infos = sys.maxsize

    def begin_step(self, ac: object, per_env: Callable[[Any], Any], *, is_batched: bool) -> None:
        """Step through the shared arrays if that changes no action, and else with `per_env(ac)`.

        :param is_batched: whether `ac` is meant to have the rows in each leaf
        """
        with self._transport.lock:
            was_idle, self._is_idle, self._calls = self._is_idle, False, []
            if was_idle and is_batched and not self.awaits_first_reset:
                self._transport.wait()
                if self._write_exactly(ac):
                    return self._step(self._groups)
            actions = per_env(ac)
            if len(actions) != self.num:
                raise ValueError(f"got {len(actions)} actions for {self.num} envs")
            self._step_as_given(actions, was_idle=was_idle)

    def _write_exactly(self, ac: object) -> bool:
        """Return whether the actions are now in the shared arrays."""
        try:
            parts = [ac] if self.ac.is_leaf else self.ac.flatten(ac)
            for leaf, array, part in zip(self.ac.leaves, self._buffers.ac, parts):  # noqa: B905
                if type(part) is not np.ndarray or part.dtype != leaf.dtype or leaf.opaque:
                    return False
                if part.shape != array.shape:
                    return False
                array[...] = leaf.convert_actions(part, (self.num,))
        except ValueError as error:  # another structure, or a discrete action is out of range
            pass_on_interrupt(error)
            return False
        return True

    def _step_as_given(self, actions: Any, *, was_idle: bool) -> None:
        try:
            with HeldInterrupts():
                payloads = [
                    cloudpickle.dumps(
                        actions[group.rows]
                        if type(actions) is np.ndarray
                        else pick(actions, group.row_numbers)
                    )
                    for group in self._groups
                ]
        except Exception as error:
            pass_on_interrupt(error)
            raise TypeError(f"the actions cannot be pickled: {error}") from error
        if was_idle:
            self._ensure_reset()
        self._wait_at_most(0)
        self._sharing.count_call()
        code = STEP | AS_GIVEN | WITH_INFOS
        self._transport.submit(
            [
                Request(group.shard, code, group.slot, payload, ACT, group.accept)
                for group, payload in zip(self._groups, payloads, strict=True)
            ]
        )

    def begin_reset(self, given: ResetArguments) -> None:
        with self._transport.lock:
            self._wait_at_most(0)
            self._is_idle = False
            self._calls = self._submit_reset(given)

    def begin_call(self, name: str, functions: list[EnvVisitor | None]) -> None:
        with self._transport.lock:
            self._wait_at_most(0)
            self._is_idle = False
            self._calls = self._submit_to_envs(name, functions)

    def has_finished(self, seconds: float) -> bool:
        """Wait at most this long for the latest call."""
        with self._transport.lock:
            self._wait_at_most(seconds)
            return self._transport.is_idle

    def finish(self) -> list[Any]:
        """Wait for the latest call. For `begin_call`, return each env's result."""
        with self._transport.lock:
            self._transport.wait()
            self._is_idle = True
            per_shard = self._results(self._calls) if self._calls else []
        if not any(per_shard):
            return []
        return [result for (result,) in self._transport.row_map.by_slot(per_shard)]

    def read(self, *, as_table: bool) -> tuple[Array, Any, dict[int, Info], Table | None]:
        """Wait for the latest call. Return the rewards, the observations, and infos by row.

        Infos may be left out if they are empty or, with `as_table`, if the table has them.
        """
        with self._transport.lock:
            self._wait_for_rows()
            self._is_idle = True
            return self._buffers.rew.copy(), self._copy_ob(), *self._read_infos(as_table=as_table)

    def _read_infos(self, *, as_table: bool) -> tuple[dict[int, Info], Table | None]:
        groups, infos = self._groups, {}
        for group in groups:
            if group.infos == NO_INFOS:
                continue
            own = self._load_infos(group, groups)
            if isinstance(own, tuple):
                if as_table:
                    parts = [self._load_infos(one, groups) for one in groups]
                    return info_tables.join(parts, own[0], self._row_order)
                own = group.load_infos()
            for row, info in compress(zip(group.row_numbers, own), own):  # noqa: B905
                infos[row] = info.copy()
        return dict(sorted(infos.items())) if self._row_order else infos, None

    def _wait_at_most(self, seconds: float) -> None:
        """Even with no time, this raises a failure, and turns a fast step into messages."""
        deadline = perf_counter() + seconds
        self._transport.wait(lambda: perf_counter() >= deadline)

    def worker_pids(self) -> list[int]:
        """For each env whose worker is on this machine."""
        with self._transport.lock:
            self._transport.check()
            row_map = self._transport.row_map
            pids = row_map.by_slot(
                [self._transport.local_pid(shard)] * len(slots)
                for shard, slots in enumerate(row_map.shard_slots)
            )
        return [pid for pid in pids if pid]
