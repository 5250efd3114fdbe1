"""A drop-in for stable-baselines3's SubprocVecEnv."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.verbatim import Verbatim
from gym3lite._values.aliases import Array, Bools, EnvFn, Info
from gym3lite.interop._attributes import is_wrapped
from gym3lite.interop._drop_in import DropIn, attribute_of_env, spaces_of
from gym3lite.interop._vec_env_base import Indices, LazyVecEnv

__all__ = ["SubprocVecEnv"]


class SubprocVecEnv(LazyVecEnv):
    """stable-baselines3's `SubprocVecEnv` on gym3lite's workers, with the same results.

    Each env gets a process, unless `num_workers` is given or the env is known to be able to share
    one. `start_method` changes nothing.
    """

    @takes_worker_options
    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        start_method: str | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        self.waiting = self.closed = False
        rules = Verbatim(casts_obs=False, autoresets=True)
        self._envs = DropIn(env_fns, start_method, Placement(options, use_subproc=True), rules)
        try:
            super().__init__(self._envs.num, *self._envs.call("its spaces", spaces_of, [0])[0])
        except BaseException:
            self._envs.close(hurry=True)
            raise

    def reset(self) -> Any:
        keywords = [
            {"seed": seed, "options": options} if options else {"seed": seed}
            for seed, options in zip(self._seeds, self._options, strict=True)
        ]
        self.waiting = False
        self._envs.begin_reset(dict(enumerate(keywords)))
        self._envs.finish()
        shown = self._envs.read()
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [shown.infos.get(row, {}) for row in range(self.num_envs)]
        return shown.ob

    def step_async(self, actions: object) -> None:
        self._envs.begin_step(actions, _per_env, is_batched=type(actions) is np.ndarray)
        self.waiting = True

    def step_wait(self) -> tuple[Any, NDArray[np.float64], Bools, list[Info]]:
        if not self.waiting:
            raise RuntimeError("step_wait() needs a call of step_async() first")
        shown = self._envs.read()
        self.waiting = False
        infos: list[Info] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        for row, info in shown.infos.items():
            infos[row], info["TimeLimit.truncated"] = info, False
        if shown.endings:
            self.reset_infos = list(self.reset_infos)  # the user may have kept the last list
        for row, (final_ob, reset_info) in shown.endings.items():
            infos[row]["TimeLimit.truncated"] = not shown.terminated[row]
            infos[row]["terminal_observation"], self.reset_infos[row] = final_ob, reset_info
        return shown.ob, shown.rew, shown.terminated | shown.truncated, infos

    def get_images(self) -> list[Array | None]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        warnings.warn(f"render_mode is {self.render_mode}, which gives no images", stacklevel=2)
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return all(self._envs.call("has_attr()", partial(_has, attr_name), self._rows(None)))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        get = partial(attribute_of_env, attr_name)
        return self._envs.call(f"get_attr({attr_name!r})", get, self._rows(indices))

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        """As in the original, this sets it on each env's outermost wrapper."""
        set_one = partial(_set, attr_name, value)
        self._envs.call(f"set_attr({attr_name!r})", set_one, self._rows(indices))

    def env_method(
        self,
        method_name: str,
        *method_args: object,
        indices: Indices = None,
        **method_kwargs: object,
    ) -> list[Any]:
        rows = self._rows(indices)
        if method_name == "reset" and not method_args:  # it may be these envs' first
            self._envs.begin_reset(dict.fromkeys(rows, method_kwargs))
            self._envs.finish()
            return self._starts(rows)
        call = partial(_call, method_name, method_args, method_kwargs)
        return self._envs.call(f"env_method({method_name!r})", call, rows)

    def _starts(self, rows: list[int]) -> list[tuple[object, Info]]:
        shown, tree = self._envs.read(), self._envs.ob
        leaves = tree.flatten(shown.ob)
        return [(tree.take(leaves, row), shown.infos.get(row, {})) for row in rows]

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        check = partial(is_wrapped, wrapper_class)
        return self._envs.call("env_is_wrapped()", check, self._rows(indices))

    def get_state(self) -> list[bytes]:
        """An exact snapshot of each env, at any step."""
        return self._envs.get_state()

    def set_state(self, states: Sequence[bytes]) -> Any:
        """Restore each env, and return the observations to go on from."""
        shown, self.waiting = self._envs.set_state(states), False
        return shown.ob

    @property
    def processes(self) -> list[Any]:
        """Each env's worker, with `pid`, `is_alive`, `terminate`, `kill` and `join`."""
        return self._envs.processes()

    def close(self) -> None:
        self._envs.close()
        self.closed = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_envs={self.num_envs})"


def _per_env(actions: Any) -> object:
    if isinstance(actions, dict):
        raise ValueError("actions must be a list with one for each env, got a dict")
    return actions if type(actions) is np.ndarray else list(actions)


# These run in the workers.


def _has(name: str, env: object) -> bool:
    try:
        attribute_of_env(name, env)
    except AttributeError:
        return False
    return True


def _set(name: str, value: object, env: object) -> None:
    setattr(env, name, value)


def _call(name: str, args: Sequence[object], kwargs: Info, env: object) -> object:
    return attribute_of_env(name, env)(*args, **kwargs)
