"""Turn many ordinary envs into one Env."""

import importlib
from typing import TYPE_CHECKING, Any

from gym3lite._build.launch import Placement, close_with, launch
from gym3lite._build.lockstep import InProcessEnv, LockstepEnv
from gym3lite._engine.batch import LockstepBatch
from gym3lite.env import Env

__all__ = ["vectorize_gym"]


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


if not TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> object:
        """These two can be imported from here as well. `interop` builds on this module."""
        if name in ("FromDmEnv", "FromGymEnv"):
            return getattr(importlib.import_module("gym3lite.interop"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
