"""Step envs by id, with a budget of episodes for each."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Unpack

from gym3lite._engine.batch_env import BatchOwner
from gym3lite._engine.launch import check_room, launch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.pool_batch import PoolBatch
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFns, EnvKwargs, Info, Pad, RowNames, Seed
from gym3lite._values.leaves import Tree
from gym3lite._values.results import info_dicts
from gym3lite._values.wrapper_rule import Ability

__all__ = ["EnvManager", "Timestep"]


class Timestep(NamedTuple):
    """One env's step. If `done`, `obs` is the final one and `info` has `eval_episode_return`."""

    obs: Any
    reward: Any  # a float, or an array for an env with a `reward_space`
    done: bool
    info: Info


class _ManagerBatch(PoolBatch):
    """Its rewards become Python floats, so none is rounded on the way."""

    _REW_DTYPE = "float64"


class EnvManager(BatchOwner):
    """`num` envs that each run `episode_num` episodes (default: without end).

    A budget per env keeps an evaluation from favouring short episodes. The other arguments are as
    in `vectorize_gym`.
    """

    _batch: PoolBatch

    @takes_worker_options
    def __init__(
        self,
        num: int,
        env_fn: EnvFns = None,
        env_kwargs: EnvKwargs = None,
        *,
        episode_num: float | None = None,
        seed: Seed | Mapping[int, int | None] = None,
        use_subproc: bool = True,
        render_mode: str | None = None,
        pad: Pad = False,
        row_names: RowNames = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self.num = arguments.whole_number(num, "num")
        check_room(self.num)
        endless = episode_num is None or episode_num == math.inf
        self._budget = math.inf if endless else arguments.whole_number(episode_num, "episode_num")
        self._used = False
        self._seeds: list[int | None]
        self._obs: dict[int, Any]
        self._episodes: dict[int, int]
        self._returns: list[Any]
        self.seed(seed)
        placement = Placement(options, use_subproc=use_subproc)
        batch = launch(
            _ManagerBatch,
            num,
            env_fn,
            env_kwargs,
            placement,
            seed=self._seeds,
            render_mode=render_mode,
            row_names=row_names,
            pad=pad,
        )
        super().__init__(batch)
        self._ob = batch.ob
        self._ac = Tree(batch.ac.type, "action")
        self._seeds = [None] * self.num
        self._has_begun = False

    @property
    def ready_obs(self) -> dict[int, Any]:
        """The current observation of each env that still has episodes to run."""
        self._collect()
        return {env_id: ob for env_id, ob in self._obs.items() if self._has_episodes_left(env_id)}

    @property
    def done(self) -> bool:
        """Whether every env has run all its episodes."""
        return not self.ready_obs

    def step(self, actions: Mapping[int, object]) -> dict[int, Timestep]:
        """Step the envs in `actions` and no others, and return the step of each."""
        if not isinstance(actions, Mapping):
            raise TypeError(f"actions must be a dict by env id, got {type(actions).__name__}")
        self._collect()
        for env_id in actions:
            if env_id not in self._obs:
                raise ValueError(f"env {env_id!r} is unknown")
            if not self._has_episodes_left(env_id):
                raise ValueError(f"env {env_id!r} has no episodes left")
        try:
            leaves = self._ac.stack(list(actions.values()))
        except ValueError:
            leaves = self._ac.stack([self._squeezed(action) for action in actions.values()])
        batch = self._ac.unflatten(leaves)
        with HeldInterrupts():
            self._used = True
            ids = [arguments.whole_number(env_id, "an env id", 0) for env_id in actions]
            self._batch.send(batch, ids)
            self._stepping = bool(actions)
        steps = self._collect()
        return self._spend_budget({int(env_id): steps[env_id] for env_id in actions})

    def _has_episodes_left(self, env_id: int) -> bool:
        return self._episodes[env_id] < self._budget

    def _spend_budget(self, steps: dict[int, Timestep]) -> dict[int, Timestep]:
        """Count the episodes that ended. It comes last: one lost to an interrupt must not count."""
        before = self._episodes
        try:
            ended = {env_id: before[env_id] + 1 for env_id, step in steps.items() if step.done}
            self._episodes = before | ended if ended else before
            return steps
        except BaseException:
            self._episodes = before
            raise

    def seed(self, seed: Seed | Mapping[int, int | None]) -> None:
        """Set the seeds for the next `reset`: an int, a list of `num`, or a dict by id."""
        if isinstance(seed, Mapping):
            for env_id in seed:
                arguments.whole_number(env_id, "an env id", 0, self.num - 1)
            seed = [seed.get(env_id) for env_id in range(self.num)]
        self._seeds = arguments.row_seeds(seed, self.num)

    def reset(self) -> None:
        """Start a new episode in every env, with a full budget."""
        with HeldInterrupts():
            # Envs that have not been used keep the first reset, and so the constructor's seeds.
            if self._used or any(seed is not None for seed in self._seeds):
                self._batch.reset(arguments.reset_arguments(self._seeds, None, None, self.num))
                self._seeds = [None] * self.num
                self._has_begun = False
            self._used = True
        self._collect()

    def get_state(self) -> list[bytes]:
        """A state for each env, with its return so far and the episodes that it has run."""
        self._collect()
        notes = [
            {"manager": (np.array(total).tolist(), self._episodes[env_id], seed, self._used)}
            for env_id, (total, seed) in enumerate(zip(self._returns, self._seeds, strict=True))
        ]
        return self._batch.get_state(notes)

    def set_state(self, states: Sequence[bytes]) -> None:
        """Go on from these states."""
        checked = arguments.row_states(states, self.num)
        self._collect()
        with HeldInterrupts():
            notes = [record.get("manager") for record in self._batch.set_state(checked)]
            self._begin()
            self._used = True
            for env_id, note in enumerate(notes):
                if note:
                    total, self._episodes[env_id], self._seeds[env_id], self._used = note
                    self._returns[env_id] = np.array(total) if self._batch.rew_shape else total

    def _settings(self) -> dict[str, object]:
        return {"episode_num": self._budget}

    def _squeezed(self, action: object) -> object:
        """Drop the extra axis of a scalar action. Policies often give those the shape (1,)."""
        parts = [
            part[0] if not (leaf.shape or leaf.opaque) and np.shape(part) == (1,) else part
            for leaf, part in zip(self._ac.leaves, self._ac.flatten(action), strict=True)
        ]
        return self._ac.unflatten(parts)

    def _begin(self) -> None:
        self._batch.ensure_reset()
        with HeldInterrupts():
            ids, _, ob, _ = self._batch.receive(self.num)
            leaves = self._ob.flatten(ob)
            self._obs = {int(ids[index]): self._ob.take(leaves, index) for index in ids.argsort()}
            self._returns = [0.0] * self.num
            self._episodes = dict.fromkeys(self._obs, 0)
            self._stepping = False
            self._has_begun = True

    def _collect(self) -> dict[int, Timestep]:
        """Take in the step that is under way, even one whose call was interrupted."""
        self._batch.wait()
        if not self._has_begun:
            self._begin()
        steps: dict[int, Timestep] = {}
        if not self._stepping:
            return steps
        with HeldInterrupts():
            ids, rew, ob, first = self._batch.receive(self.num)
            self._stepping = False
            leaves = self._ob.flatten(ob)
            for index, env_id in enumerate(ids.tolist()):
                reward = rew[index].astype(float) if rew.ndim > 1 else float(rew[index])
                done = bool(first[index])
                steps[env_id] = Timestep(self._obs[env_id], reward, done, {})
                self._obs[env_id] = self._ob.take(leaves, index)
                self._returns[env_id] = self._returns[env_id] + reward
                if done:
                    steps[env_id].info["eval_episode_return"] = self._returns[env_id]
                    self._returns[env_id] = 0.0
        result = self._batch.read(ids.tolist())
        infos = info_dicts(result, [])
        earlier_obs = [step.obs for step in steps.values()]
        refusal = partial(self._batch.why_not, Ability.FINAL_OB)
        result.fill_in_endings(first.nonzero()[0].tolist(), earlier_obs.__getitem__, refusal)
        for index, (env_id, step) in enumerate(steps.items()):
            obs = result.final_obs[index] if step.done else self._obs[env_id]
            steps[env_id] = step._replace(obs=obs, info={**infos[index], **step.info})
        return steps
