"""Turn ordinary envs into an Env: many with `vectorize_gym`, or one that is already built."""

from typing import Any

from gym3lite._build.launch import Placement, close_with, launch
from gym3lite._build.lockstep import InProcessEnv, LockstepEnv
from gym3lite._engine.batch import LockstepBatch
from gym3lite.env import Env

__all__ = ["FromDmEnv", "FromGymEnv", "vectorize_gym"]


def vectorize_gym(
    num: int,
    env_fn: Any = None,
    env_kwargs: Any = None,
    use_subproc: bool = True,
    render_mode: str | None = None,
    seed: Any = None,
    *,
    num_workers: int | None = None,
    copy: bool = True,
    timeout: float | None = None,
    max_restarts: int = 0,
    backend: str = "process",
    ray_options: dict[str, Any] | None = None,
) -> Env:
    """Build `num` envs with `env_fn(**env_kwargs)` and return them as one batch.

    :param env_fn: defaults to `gymnasium.make`. It may return a gymnasium, gym or dm_env env, or an
        Env with `num == 1`. Like `env_kwargs`, it may be a list of `num`.
    :param use_subproc: if false, the envs run in this process and their exceptions pass unchanged
    :param render_mode: "rgb_array" puts a frame in each `info["rgb"]`
    :param seed: env `i` gets `seed + i`, or `seed[i]` from a list
    :param num_workers: defaults to the usable cores, or to `num` if envs cannot share a process
    :param copy: if false, `observe` returns read-only views that are valid until the next `act`
    :param timeout: the seconds that one env may take over one call
    :param max_restarts: how many times in all a worker that dies or times out is replaced
    :param backend: "process", or "ray" to use the cluster that this program is connected to
    :param ray_options: passed to each Ray actor's `options()`, such as `num_cpus` or `resources`
    """
    placement = Placement(use_subproc, num_workers, timeout, max_restarts, backend, ray_options)
    batch = launch(
        LockstepBatch, num, env_fn, env_kwargs, placement, seed=seed, render_mode=render_mode
    )
    env = LockstepEnv(batch, copy=copy) if use_subproc else InProcessEnv(batch, copy=copy)
    close_with(env, batch)
    return env


class _FromBuiltEnv(LockstepEnv):
    def __init__(self, env: Any, render_mode: str | None, seed: Any) -> None:
        in_process = Placement(use_subproc=False)
        super().__init__(
            launch(
                LockstepBatch, 1, lambda: env, None, in_process, seed=seed, render_mode=render_mode
            )
        )
        self.render_mode = render_mode


class FromGymEnv(_FromBuiltEnv):
    """A gymnasium env, or one from any release of gym, as a batch of one in this process.

    `callmethod` finds methods under any depth of wrappers.
    """

    def __init__(self, gym_env: Any, render_mode: str | None = None, seed: Any = None) -> None:
        super().__init__(gym_env, render_mode, seed)
        self.gym_env = gym_env


class FromDmEnv(_FromBuiltEnv):
    """A dm_env env, such as dm_control's, as a batch of one in this process.

    An episode that ends with discount 0 is terminated; any other, as at a time limit, is truncated.
    """

    def __init__(self, dm_env: Any, render_mode: str | None = None, seed: Any = None) -> None:
        super().__init__(dm_env, render_mode, seed)
        self.dm_env = dm_env
