"""Turn many ordinary envs into one Env."""

from typing_extensions import Unpack

from gym3lite._engine.batch_env import InProcessEnv, LockstepEnv
from gym3lite._engine.launch import close_with, launch
from gym3lite._engine.lockstep import CurriculumBatch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._values.aliases import EnvFns, EnvKwargs, Pad, RowNames, Seed
from gym3lite.env import Env

__all__ = ["vectorize_gym"]


@takes_worker_options
def vectorize_gym(
    num: int,
    env_fn: EnvFns = None,
    env_kwargs: EnvKwargs = None,
    use_subproc: bool = True,
    render_mode: str | None = None,
    seed: Seed = None,
    *,
    copy: bool = True,
    pad: Pad = False,
    row_names: RowNames = None,
    **options: Unpack[WorkerOptions],
) -> Env:
    """Build `num` envs with `env_fn(**env_kwargs)` and return them as one batch.

    :param env_fn: defaults to `gymnasium.make`. It may return a gymnasium, gym or dm_env env, a
        PettingZoo ParallelEnv with a row for each agent, or an Env with any number of rows. Like
        `env_kwargs`, it may be a list of `num`.
    :param use_subproc: if false, the envs run in this process and their exceptions pass unchanged
    :param render_mode: "rgb_array" puts a frame in each `info["rgb"]`
    :param seed: env `i` gets `seed + i`, or `seed[i]` from a list
    :param pad: join envs with unlike spaces, as ConcatEnv does. `ob_mask` and `ac_mask` show how.
        `(ob_space, ac_space)` pads to those.
    :param row_names: what errors and recordings call each row, in place of its env's id or class
    :param copy: if false, `observe` returns read-only views that are valid until the next `act`
    """
    placement = Placement(options, use_subproc=use_subproc)
    batch = launch(
        CurriculumBatch,
        num,
        env_fn,
        env_kwargs,
        placement,
        seed=seed,
        render_mode=render_mode,
        row_names=row_names,
        pad=pad,
        max_rows=None,  # an env may have any number of rows
    )
    env_class = LockstepEnv if use_subproc else InProcessEnv
    env = env_class(batch, copy=copy)
    close_with(env, batch)
    return env
