"""One env or one game that is already built, as an Env."""

from typing import Any

from gym3lite._engine import single_envs
from gym3lite._engine.batch_env import LockstepEnv
from gym3lite._engine.games import is_game
from gym3lite._engine.launch import launch
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement
from gym3lite._values import kinds
from gym3lite._values.aliases import Seed
from gym3lite.env import Env

__all__ = ["FromDmEnv", "FromGymEnv", "FromPettingZooEnv"]


class _FromBuiltEnv(LockstepEnv):
    """A batch of one in this process, so that resets and checks are written only once."""

    def __init__(
        self, env: object, render_mode: str | None, seed: Seed, *, pad: bool = False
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
        self.render_mode = render_mode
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

    `info["alive"]` is false while a row has no agent in the game. It then shows zeros, and its
    action is ignored. Agents with unlike spaces need `pad=True`.
    """

    def __init__(
        self, game: Any, render_mode: str | None = None, seed: Seed = None, *, pad: bool = False
    ) -> None:
        super().__init__(game, render_mode, seed, pad=pad)
        self.game = game

    def _check_kind(self, env: object) -> None:
        if not is_game(env):
            raise kinds.wrong_kind(type(self).__name__, "a PettingZoo ParallelEnv", env)
