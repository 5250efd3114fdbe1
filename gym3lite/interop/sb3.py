"""stable-baselines3's VecEnv: the drop-in for its SubprocVecEnv, and the adapter from an Env."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from typing_extensions import Self, Unpack

from gym3lite._engine.options import (
    OtherWorkerOptions,
    Placement,
    WorkerOptions,
    takes_worker_options,
)
from gym3lite._engine.start_methods import STABLE_BASELINES3
from gym3lite._snapshots import records
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import Array, Bools, EnvFn, Info
from gym3lite._values.leaves import Tree
from gym3lite._values.masks import has_choices
from gym3lite._values.results import StepResult
from gym3lite._values.rows import Settable
from gym3lite.env import Env, has_masks
from gym3lite.interop._adapter import Adapter, EnvDriver
from gym3lite.interop._driver import (
    Driver,
    attribute_of_env,
    has_attribute,
    is_wrapped,
    rendering_of,
)
from gym3lite.interop._drop_in import DropIn, Verbatim, spaces_of
from gym3lite.util import require

__all__ = ["SubprocVecEnv", "ToBaselinesVecEnv"]

Indices: TypeAlias = int | Iterable[int] | None
_NEXT_RESET = "next_reset"  # in a state's record: what `seed` and `set_options` have set
_ACTION_MASKS = "action_masks"  # the method that sb3-contrib's MaskablePPO calls on each env

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv as _VecEnv
else:
    _VecEnv = object


class _VecEnvApi(_VecEnv):
    """The calls of a VecEnv, over a Driver.

    Its instances are of a subclass that has VecEnv as a base. So stable-baselines3, and with it
    torch, is not imported before it is needed.
    """

    _driver: Driver
    waiting = False

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        instance: Self = object.__new__(with_vec_env_base(cls))
        return instance

    def reset(self) -> Any:
        seeds = list(self._seeds)
        if self._driver.games and seeds == arguments.row_seeds(seeds[0], self.num_envs):
            seeds = arguments.row_seeds(seeds[0], self.num_envs, self._driver.games)
        keywords = [
            {"seed": seed, "options": options} if options else {"seed": seed}
            for seed, options in zip(seeds, self._options, strict=True)
        ]
        result = self._reset_rows(dict(enumerate(keywords)))
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [result.current_info(row) for row in range(self.num_envs)]
        return result.ob

    def _reset_rows(self, keywords: dict[int, Info]) -> StepResult:
        self.waiting = False
        self._driver.begin_reset(keywords)
        return self._driver.finish_reset()

    def step_async(self, actions: object) -> None:
        self._driver.begin_step(actions)
        self.waiting = True

    def step_wait(self) -> tuple[Any, Array, Bools, list[Info]]:
        if not self.waiting:
            raise RuntimeError("step_wait() needs a call of step_async() first")
        result = self._driver.finish_step()
        self.waiting = False
        infos: list[Info] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        for row, info in result.infos.items():
            infos[row] = info
            info["TimeLimit.truncated"] = False
        ended = result.ended
        if rows := ended.nonzero()[0].tolist():
            self.reset_infos = list(self.reset_infos)  # the user may have kept the last list
        for row in rows:
            infos[row]["TimeLimit.truncated"] = not result.terminated[row]
            if row in result.final_obs:
                infos[row]["terminal_observation"] = result.final_obs[row]
            self.reset_infos[row] = result.reset_infos.get(row, {})
        return result.ob, result.rew, ended, infos

    def has_attr(self, attr_name: str) -> bool:
        check = partial(has_attribute, attr_name)
        return all(self._driver.ask("has_attr()", check, self._rows(None)))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        get = partial(attribute_of_env, attr_name)
        return self._driver.ask(f"get_attr({attr_name!r})", get, self._rows(indices))

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        self._driver.set_attribute(attr_name, dict.fromkeys(self._rows(indices), value))

    def env_method(
        self,
        method_name: str,
        *method_args: object,
        indices: Indices = None,
        **method_kwargs: object,
    ) -> list[Any]:
        rows = self._rows(indices)
        if method_name != "reset" or method_args:
            return self._driver.call_method(method_name, rows, method_args, method_kwargs)
        # Through the driver and not around it, so that the rows' results stay up to date.
        result = self._reset_rows(dict.fromkeys(rows, method_kwargs))
        tree = self._driver.ob
        leaves = tree.flatten(result.ob)
        return [(tree.take(leaves, row), result.current_info(row)) for row in rows]

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        check = partial(is_wrapped, wrapper_class)
        return self._driver.ask("env_is_wrapped()", check, self._rows(indices))

    def get_state(self) -> list[bytes]:
        """An exact snapshot of each env, at any step."""
        per_row = zip(self._driver.get_state(), self._seeds, self._options, strict=True)
        return [
            records.append(state, {_NEXT_RESET: records.pack((seed, options))})
            if seed is not None or options
            else state
            for state, seed, options in per_row
        ]

    def set_state(self, states: Sequence[bytes]) -> Any:
        """Restore each env, and return the observations to go on from."""
        bare = arguments.row_states(states, self.num_envs)
        next_resets: list[Any] = [(None, {}) for _ in bare]
        for row, (state, record) in enumerate(map(records.split, [*bare])):
            if _NEXT_RESET in record:
                bare[row], next_resets[row] = state, records.unpack(record[_NEXT_RESET])
        result = self._driver.set_state(bare)
        self._seeds, self._options = map(list, zip(*next_resets, strict=True))
        self.waiting = False
        return result.ob

    def close(self) -> None:
        self.closed = True
        self._driver.close()

    def _rows(self, indices: Indices) -> list[int]:
        rows = range(self.num_envs)
        if indices is None:
            return list(rows)
        return [rows[index] for index in (indices if isinstance(indices, Iterable) else [indices])]


@cache
def with_vec_env_base(cls: type) -> type:
    base = require("stable_baselines3.common.vec_env", extra="sb3").VecEnv
    if issubclass(cls, base):
        return cls
    combined: type = type(base)(cls.__name__, (cls, base), {"__module__": cls.__module__})
    return combined


class SubprocVecEnv(_VecEnvApi):
    """stable-baselines3's `SubprocVecEnv` on gym3lite's workers, with the same results.

    Each env gets a process, unless `num_workers` is given or the env is known to be able to share
    one. With `use_subproc=False`, the envs run in this process.
    """

    _driver: DropIn

    @takes_worker_options
    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        start_method: str | None = None,
        *,
        use_subproc: bool = True,
        **options: Unpack[OtherWorkerOptions],
    ) -> None:
        self.closed = False
        chosen: WorkerOptions = {**options, "start_method": start_method}
        placement = Placement(chosen, use_subproc=use_subproc, conventions=STABLE_BASELINES3)
        rules = Verbatim(casts_obs=False, autoresets=True)
        # As in the original, `set_attr` sets it on each env's outermost wrapper.
        self._driver = DropIn(env_fns, placement, rules, setattr)
        try:
            self._driver.take_actions(_per_env, as_batches=self._driver.ac.is_leaf)
            super().__init__(self._driver.num, *self._driver.ask("its spaces", spaces_of, [0])[0])
            # VecVideoRecorder asks the envs for their frame rate only if it knows the class.
            ((_, metadata),) = self._driver.ask("its description", rendering_of, [0])
            self.metadata = {**metadata, **self.metadata}
        except BaseException:
            self._driver.close(hurry=True)
            raise

    def get_images(self) -> list[Array | None]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        warnings.warn(f"render_mode is {self.render_mode}, which gives no images", stacklevel=2)
        return [None] * self.num_envs

    @Settable
    def envs(self) -> tuple[Any, ...]:
        """The envs themselves, with `use_subproc=False`."""
        return self._driver.envs()

    @property
    def processes(self) -> list[Any]:
        """Each env's worker, with `pid`, `is_alive`, `terminate`, `kill` and `join`."""
        return self._driver.processes()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_envs={self.num_envs})"


def _per_env(actions: Any) -> object:
    if isinstance(actions, dict):
        raise ValueError("actions must be a list with one for each env, got a dict")
    return actions if type(actions) is np.ndarray else list(actions)


class ToBaselinesVecEnv(Adapter, _VecEnvApi):
    """`env` as a stable-baselines3 `VecEnv`. A padded batch has `action_masks`, for MaskablePPO."""

    _driver: EnvDriver

    def __init__(self, env: Env) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        self.env = env
        if env.resets_deferred:
            env.defer_resets(enabled=False)
        self._driver = EnvDriver(env)
        self._ac = Tree(env.ac_space, "ac")
        self.render_mode, metadata = self._driver.rendering()
        super().__init__(env.num, *self._driver.spaces())
        self.metadata = metadata

    def step_async(self, actions: object) -> None:
        is_leaf = self._ac.is_leaf
        super().step_async(actions if is_leaf else _as_batch(self._ac, actions, self.num_envs))

    def get_images(self) -> list[Array | None]:
        return self._driver.render(self.render_mode)

    def has_attr(self, attr_name: str) -> bool:
        return self._is_our_action_masks(attr_name) or super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        if attr_name == "render_mode":
            return [self.render_mode for _ in self._rows(indices)]
        return super().get_attr(attr_name, indices)

    def env_method(
        self,
        method_name: str,
        *method_args: object,
        indices: Indices = None,
        **method_kwargs: object,
    ) -> list[Any]:
        if not (method_args or method_kwargs) and self._is_our_action_masks(method_name):
            return self._action_masks(self._rows(indices))
        self._driver.forget_fresh_starts()
        return super().env_method(method_name, *method_args, indices=indices, **method_kwargs)

    def _is_our_action_masks(self, name: str) -> bool:
        return name == _ACTION_MASKS and has_choices(self.env.ac_space) and has_masks(self.env)

    def _action_masks(self, rows: list[int]) -> list[object]:
        """Each row's `ac_mask` in MaskablePPO's form, less what its env's own method leaves out."""
        driver = self._driver
        space = self.env.ac_space
        have_own = driver.ask(_ACTION_MASKS, partial(has_attribute, _ACTION_MASKS), rows)
        own_rows = list(compress(rows, have_own))
        results = driver.call_method(_ACTION_MASKS, own_rows, (), {}) if own_rows else []
        own_masks = dict(zip(own_rows, results, strict=True))
        masks = self.env.ac_mask
        counts = np.broadcast_to(space.eltype.n, space.shape)
        exists = np.arange(masks.shape[-1]) < counts[..., None]
        return [_flat_mask(masks[row], exists, own_masks.get(row)) for row in rows]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"


def _flat_mask(real: Bools, exists: Bools, env_mask: Any) -> object:
    mask = real.copy()
    if env_mask is not None:
        places = next((where for where in (real, exists) if where.sum() == np.size(env_mask)), None)
        if places is None:  # the env's mask has some other format
            return env_mask
        mask[places] &= np.asarray(env_mask, bool).ravel()
    mask[..., 0] |= ~real.any(-1)  # even an entry that is padding needs a choice
    return mask[exists]


def _as_batch(tree: Tree, actions: object, num: int) -> object:
    """stable-baselines3 gives one dict or tuple per env. A dict or a tuple of arrays is a batch."""
    if not arguments.is_list(actions):
        return actions
    if isinstance(actions, tuple) and all(
        isinstance(action, np.ndarray | dict) for action in actions
    ):
        with suppress(ValueError):
            return tree.unflatten(tree.actions(actions, num))
    try:
        rows = [tuple(action) if isinstance(action, np.ndarray) else action for action in actions]
        return tree.unflatten(tree.actions(tree.unflatten(tree.stack(rows)), num))
    except ValueError as error:
        with suppress(ValueError):
            return tree.unflatten(tree.actions(actions, num))
        raise ValueError(f"actions must be a list of {num}, one for each env: {error}") from None
