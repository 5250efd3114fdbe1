"""One env that is already built, as an Env."""

from typing import Any

from gym3lite._build import single_envs
from gym3lite._build.launch import launch
from gym3lite._build.lockstep import LockstepEnv
from gym3lite._build.options import Placement
from gym3lite._engine.batch import LockstepBatch
from gym3lite._util.aliases import Seed
from gym3lite.env import Env

__all__ = ["FromDmEnv", "FromGymEnv"]


class _FromBuiltEnv(LockstepEnv):
    """A batch of one in this process, so that resets and checks are written only once."""

    def __init__(self, env: object, render_mode: str | None, seed: Seed) -> None:
        if not isinstance(env, Env):  # refuse here, where a batch would close what it cannot use
            single_envs.adapter_for(env, type(self).__name__)
        in_process = Placement({}, use_subproc=False)
        super().__init__(
            launch(
                LockstepBatch, 1, lambda: env, None, in_process, seed=seed, render_mode=render_mode
            )
        )
        self.render_mode = render_mode
        self._source = env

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
