"""Between one env of another library and a batch of one."""

from typing import Any

import gymnasium
import numpy as np

from gym3lite._engine import single_envs
from gym3lite._engine.batch_env import LockstepEnv
from gym3lite._engine.games import is_game
from gym3lite._engine.launch import launch
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement
from gym3lite._values import kinds
from gym3lite._values.aliases import Info, Pad, Seed
from gym3lite._values.copying import detach
from gym3lite._values.leaves import Tree
from gym3lite._values.results import StepResult
from gym3lite._values.spaces import is_discrete_space
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, why_not
from gym3lite.interop._adapter import Adapter, EnvDriver

__all__ = ["FromDmEnv", "FromGymEnv", "FromPettingZooEnv", "ToGymEnv"]


class _FromBuiltEnv(LockstepEnv):
    """A batch of one in this process, so that resets and checks are written only once."""

    def __init__(
        self, env: object, render_mode: str | None, seed: Seed, *, pad: Pad = False
    ) -> None:
        self._check_kind(env)  # here, because a batch would close what it cannot use
        super().__init__(
            launch(
                LockstepBatch,
                1,
                lambda: env,
                None,
                Placement({}, use_subproc=False),
                seed=seed,
                render_mode=render_mode,
                pad=pad,
                max_rows=None if is_game(env) else 1,
            )
        )
        self.render_mode = render_mode or self.render_mode
        self._source = env

    def _check_kind(self, env: object) -> None:
        if not isinstance(env, Env):
            single_envs.adapter_for(env, type(self).__name__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._source})"


class FromGymEnv(_FromBuiltEnv):
    """A gymnasium env, or one from any release of gym, as a batch of one in this process.

    `callmethod` finds methods under any depth of wrappers.
    """

    def __init__(self, gym_env: Any, render_mode: str | None = None, seed: Seed = None) -> None:
        super().__init__(gym_env, render_mode, seed)
        self.gym_env = gym_env


class FromDmEnv(_FromBuiltEnv):
    """A dm_env env, such as dm_control's, as a batch of one in this process.

    An episode that ends with discount 0 is terminated; any other, as at a time limit, is truncated.
    """

    def __init__(self, dm_env: Any, render_mode: str | None = None, seed: Seed = None) -> None:
        super().__init__(dm_env, render_mode, seed)
        self.dm_env = dm_env


class FromPettingZooEnv(_FromBuiltEnv):
    """A PettingZoo `ParallelEnv` in this process, with a row for each of its `possible_agents`.

    `info["alive"]` is false while a row has no agent in the game. It then observes zeros, and its
    action is ignored. Agents with unlike spaces need `pad=True`.
    """

    def __init__(
        self, game: Any, render_mode: str | None = None, seed: Seed = None, *, pad: Pad = False
    ) -> None:
        super().__init__(game, render_mode, seed, pad=pad)
        self.game = game

    def _check_kind(self, env: object) -> None:
        if not is_game(env):
            raise kinds.wrong_kind(type(self).__name__, "a PettingZoo ParallelEnv", env)


class ToGymEnv(Adapter, gymnasium.Env[Any, Any]):
    """An Env with `num == 1` as a `gymnasium.Env`. Use only the adapter afterwards, not `env`."""

    def __init__(self, env: Env) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        if env.num != 1:
            raise ValueError(f"ToGymEnv needs num == 1, got {env.num}: use ToGymVectorEnv")
        self.env = env
        self._driver = EnvDriver(env)
        self.observation_space, self.action_space = self._driver.spaces()
        self.render_mode, self.metadata = self._driver.rendering()
        # So that wrappers and render() see an episode's last step.
        if not why_not(env, Ability.DEFERRED_RESETS):
            env.defer_resets()
        self._over: bool | None = False  # None if a call was interrupted, and nobody knows
        self._was_first = True  # before the latest step
        self._ac = Tree(env.ac_space, "action")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        super().reset(seed=seed)
        if self.env.resets_deferred:  # else the env cannot tell later that an episode was over
            self._over = None
        self._driver.reset(np.ones(1, bool), [seed], options)
        self._over = False
        result = self._driver.latest
        return self._single(self._row_of(result)), detach(result.current_info(0))

    def step(self, action: object) -> tuple[Any, Any, bool, bool, Info]:
        driver = self._driver
        if self._over is None:
            self._over = self._has_ended_unseen()
        if self._over:
            raise gymnasium.error.ResetNeeded("the episode is over: call reset() before step()")
        actions = self._ac.unflatten(self._ac.stack([action]))
        self._was_first = driver.latest.first.item(0)
        self._over = None
        driver.begin_step(actions)
        result = driver.finish_step(needs_final_obs=True)
        has_reset_itself = driver.fresh[0] = result.first.item(0)
        terminated, truncated = result.terminated.item(0), result.truncated.item(0)
        if has_reset_itself and self.env.resets_deferred:
            raise RuntimeError(f"{self.env} has reset itself, though it declares can_defer_resets")
        self._over = terminated or truncated
        ob = result.final_obs[0] if has_reset_itself else self._row_of(result)
        rew = result.rew[0].copy() if result.rew.ndim > 1 else result.rew.item(0)
        return self._single(ob), rew, terminated, truncated, detach(result.infos.get(0, {}))

    def _has_ended_unseen(self) -> bool:
        result = self._driver.latest
        if self.env.resets_deferred:
            return bool(result.waiting[0])
        return bool(result.first[0]) and not self._was_first

    def render(self) -> Any:
        last_info = self._driver.latest.infos.get(0, {}) if self._over else {}
        if "rgb" in last_info:  # the last frame, until reset() is called
            return last_info["rgb"]
        return self._driver.render(self.render_mode)[0]

    def close(self) -> None:
        self.env.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"

    def _row_of(self, result: StepResult) -> object:
        tree = self._driver.ob
        return tree.take(tree.flatten(result.ob), 0)

    def _single(self, ob: object) -> object:
        """gymnasium wants a scalar from Discrete, but an array of shape () from any other space."""
        tree = self._driver.ob
        parts = [
            part if leaf.opaque or is_discrete_space(leaf.type) else np.array(part)
            for leaf, part in zip(tree.leaves, tree.flatten(ob), strict=True)
        ]
        return tree.unflatten(parts)
