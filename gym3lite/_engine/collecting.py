"""Run a policy on a shard's envs, with no word from the caller between the steps."""

import inspect
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from gym3lite._engine.protocol import IMPORTING, IN_POLICY, PROGRESS, RUNNING_SLOT, WHOLE_SHARD
from gym3lite._engine.shard import Shard
from gym3lite._process.script import importing
from gym3lite._values.aliases import Array, Bools, Info
from gym3lite._values.leaves import Tree, read_rows, write_rows
from gym3lite._values.results import checking_final_ob, how_it_ended
from gym3lite._values.rows import is_idle

Policy: TypeAlias = Callable[..., object]  # of `ob` and `first`, and perhaps `ac_mask`


def takes_ac_mask(policy: Policy) -> bool:
    """Whether it has a parameter of that name with no default. A policy cannot tell its rows."""
    try:
        parameters = inspect.signature(policy).parameters
        if list(parameters) == ["args", "kwargs"]:  # a torch module passes them on
            parameters = inspect.signature(getattr(policy, "forward", policy)).parameters
    except (TypeError, ValueError):  # it has no signature
        return False
    return "ac_mask" in parameters and parameters["ac_mask"].default is inspect.Parameter.empty


class Steps(NamedTuple):
    """What some rows did. `ob`, `ac`, `final_ob` and `next_ob` have an array for each leaf.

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


def collect(
    shard: Shard,
    pickled_policy: bytes,
    steps: int,
    returns_so_far: Array,
    before_step: Callable[[], None] | None,
    ac_mask: object,
) -> Steps:
    """
    :param returns_so_far: for a new shard. An old one knows better, as a result can get lost.
    :param ac_mask: that of this shard's rows, if the policy takes one
    :param before_step: may raise, to stop where the envs are in order
    """
    policy = _load(shard, pickled_policy)
    if ac_mask is not None:
        policy = partial(policy, ac_mask=ac_mask)
    status, buffers, rows = shard.status, shard.buffers, shard.rows
    if shard.episode_returns is None:
        shard.episode_returns = returns_so_far
    record = _Record(shard, steps, shard.episode_returns)
    ob_tree, ac_tree = buffers.layout.ob, Tree(buffers.layout.ac.type, "the policy's action")
    num = len(returns_so_far)
    for time in range(steps):
        record.keep_ob(time)
        status[RUNNING_SLOT] = IN_POLICY
        status[PROGRESS] += 1
        if before_step:
            before_step()
        try:
            ac = policy(ob_tree.take(buffers.ob, rows), buffers.first[rows].copy())
            write_rows(buffers.ac, rows, ac_tree.actions(ac, num))
        except Exception:
            shard.task = f"at step {time}"
            raise
        if time == steps - 1:
            shard.watch.note_generators()  # the policy is meant to draw from them
        shard.step(WHOLE_SHARD)
        record.keep_step(time)
    status[RUNNING_SLOT] = WHOLE_SHARD
    return record.finish()


def _load(shard: Shard, pickled_policy: bytes) -> Policy:
    shard.status[RUNNING_SLOT] = IMPORTING
    try:
        with shard.seeder.overriding_imports() if shard.seeder else nullcontext(), importing():
            policy: Policy = pickle.loads(pickled_policy)
    except Exception:
        shard.status[RUNNING_SLOT], shard.task = IN_POLICY, "before the first step"
        raise
    return policy


class _Record:
    """Copies each step out of a shard's rows, and keeps `returns` up to date."""

    def __init__(self, shard: Shard, steps: int, returns: Array) -> None:
        self._shard, self._buffers, self._returns = shard, shard.buffers, returns
        self._final = Tree(shard.buffers.layout.ob.type, "info['final_ob']")
        self._places = [(slot, place) for slot in shard.slots for place in range(slot.num)]
        shape = steps, len(self._places)

        def over_time(array: Array) -> Array:
            return np.empty(shape + array.shape[1:], array.dtype)

        self._ob = list(map(over_time, self._buffers.ob))
        self._ac = list(map(over_time, self._buffers.ac))
        self._rew = over_time(self._buffers.rew)
        self._terminated, self._truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self._alive, self._is_alive = np.ones(shape, bool), np.ones(shape[1], bool)
        self._has_games = any(slot.games for slot in shard.slots)
        for row, (slot, place) in enumerate(self._places if self._has_games else ()):
            self._is_alive[row] = not is_idle(slot.infos(), slot.games)[place]
        self._final_obs: list[object] = []
        self._episode_returns: list[object] = []

    def keep_ob(self, time: int) -> None:
        for kept, current in zip(self._ob, self._buffers.ob):  # noqa: B905
            kept[time] = current[self._shard.rows]

    def keep_step(self, time: int) -> None:
        buffers, rows = self._buffers, self._shard.rows
        for kept, current in zip(self._ac, buffers.ac):  # noqa: B905
            kept[time] = current[rows]
        self._rew[time] = rew = buffers.rew[rows]
        self._returns += rew
        if self._has_games:
            self._alive[time] = self._is_alive
        slot, infos = None, []
        for row in buffers.first[rows].nonzero()[0].tolist():
            owner, place = self._places[row]
            if owner is not slot:
                self._shard.status[RUNNING_SLOT] = owner.index
                slot, infos = owner, owner.infos()
            if self._is_alive[row]:
                self._end_episode(time, row, infos[place])
            if owner.games:
                self._is_alive[row] = not is_idle(infos, owner.games)[place]
            self._returns[row] = 0.0

    def _end_episode(self, time: int, row: int, info: Info) -> None:
        """If an Env keeps no final observation, it ends on the one before."""
        terminated, truncated = how_it_ended(info)
        # These two are all that marks an end in the result, so one must be true.
        self._terminated[time, row], self._truncated[time, row] = (
            terminated or not truncated,
            truncated,
        )
        if "final_ob" in info:
            self._final_obs.append(info["final_ob"])
        else:
            self._final_obs.append(self._final.take([leaf[time] for leaf in self._ob], row))
        self._episode_returns.append(self._returns[row].copy())

    def finish(self) -> Steps:
        with checking_final_ob():
            final_ob = self._final.stack(self._final_obs)
        return Steps(
            self._ob,
            self._ac,
            self._rew,
            self._terminated,
            self._truncated,
            self._alive,
            final_ob,
            np.array(self._episode_returns, float).reshape(-1, *self._returns.shape[1:]),
            read_rows(self._buffers.ob, self._shard.rows),
            self._returns.copy(),
        )
