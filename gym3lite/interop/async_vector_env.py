"""A drop-in for gymnasium's AsyncVectorEnv."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode, utils
from gymnasium.vector.async_vector_env import AsyncState
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine.layers import owner_of
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.verbatim import Verbatim
from gym3lite._interrupts import pass_on_interrupt
from gym3lite._values import arguments
from gym3lite._values.aliases import Bools, EnvFn, Info, Seed
from gym3lite._values.joining import UnlikeSpacesError
from gym3lite._values.leaves import Tree
from gym3lite._values.spaces import space_to_type
from gym3lite.errors import NotSupportedError
from gym3lite.interop._attributes import values_by_row
from gym3lite.interop._drop_in import DropIn, Shown, attribute_of_env, spaces_of
from gym3lite.interop._vector_infos import batch_infos, batch_table

__all__ = ["AsyncVectorEnv"]

_SpacePair: TypeAlias = tuple[Space[Any], Space[Any]]
_T = TypeVar("_T")
_IDLE, _STEPPING = AsyncState.DEFAULT, AsyncState.WAITING_STEP  # quicker than through the enum

if TYPE_CHECKING:
    _Original = gymnasium.vector.AsyncVectorEnv[Any, Any]
else:
    _Original = gymnasium.vector.AsyncVectorEnv


class AsyncVectorEnv(_Original):
    """`gymnasium.vector.AsyncVectorEnv` on gym3lite's workers, with the same results.

    Each env gets a process, unless `num_workers` is given or the env is known to be able to share
    one. `shared_memory`, `copy`, `context` and `daemon` change nothing, and `worker` is refused.
    """

    # From the original come only the calls that are made of those below, such as `step`.

    @takes_worker_options
    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | _SpacePair = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        _check_arguments(worker, observation_mode, max_concurrency)
        mode = AutoresetMode(autoreset_mode)
        vars(self).update(env_fns=env_fns, observation_mode=observation_mode, worker=worker)
        self.shared_memory, self.copy = shared_memory, copy
        self.context, self.daemon = context, daemon
        self.autoreset_mode, self.max_concurrency = mode, max_concurrency
        placement = Placement(options, use_subproc=True, most_by_default=max_concurrency)
        rules = Verbatim(casts_obs=True, autoresets=mode is not AutoresetMode.DISABLED)
        try:
            self._envs = DropIn(env_fns, context, placement, rules)
        except UnlikeSpacesError as error:
            raise RuntimeError(str(error)) from None
        self._read_step = partial(self._envs.read, as_table=True)
        self.num_envs, self._state = self._envs.num, AsyncState.DEFAULT
        try:
            self._describe(observation_mode)
            if mode is not AutoresetMode.SAME_STEP:
                self._envs.defer_resets()
        except BaseException:
            self.close(terminate=True)
            raise

    def _describe(self, observation_mode: str | _SpacePair) -> None:
        rows = range(self.num_envs)
        ((self.render_mode, metadata),) = self._envs.call("its description", _rendering, [0])
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        ob_spaces, ac_spaces = zip(*self._envs.call("its spaces", spaces_of, rows), strict=True)
        single = observation_mode[1] if isinstance(observation_mode, tuple) else ob_spaces[0]
        for row in rows:
            if observation_mode == "same" and ob_spaces[row] != single:
                raise RuntimeError(
                    f"env {row} observes {ob_spaces[row]}, but env 0 observes {single}: "
                    "if that is meant, pass observation_mode='different'"
                )
            _check_spaces(row, (ob_spaces[row], ac_spaces[row]), (single, ac_spaces[0]))
        self.single_observation_space, self.single_action_space = single, ac_spaces[0]
        self.action_space = utils.batch_space(ac_spaces[0], self.num_envs)
        # Batching may sort a Dict's keys, and the original's envs get them in that order.
        self._keeps_key_order = _leaf_names(self.action_space) == _leaf_names(ac_spaces[0])
        if isinstance(observation_mode, tuple):
            self.observation_space = observation_mode[0]
        elif observation_mode == "same":
            self.observation_space = utils.batch_space(single, self.num_envs)
        else:
            self.observation_space = utils.batch_differing_spaces(list(ob_spaces))
        self.observations = utils.create_empty_array(single, self.num_envs)

    def reset_async(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        self._require_idle("reset_async")
        seeds, mask = arguments.row_seeds(seed, self.num_envs), [True] * self.num_envs
        if options is not None and "reset_mask" in options:
            options = dict(options)
            if not any(mask := arguments.row_mask(options.pop("reset_mask"), self.num_envs)):
                raise ValueError("options['reset_mask'] chooses no env")
        self._reset_mask = mask
        self._envs.begin_reset(
            {row: {"seed": one, "options": options} for row, one in enumerate(seeds) if mask[row]}
        )
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        self._finish(AsyncState.WAITING_RESET, self._envs.finish, timeout)
        shown = self._envs.read()
        infos = {row: info for row, info in shown.infos.items() if self._reset_mask[row]}
        return self._observations(shown), batch_infos(infos, self.num_envs)

    def step_async(self, actions: object) -> None:
        if self.closed or self._state is not _IDLE:
            self._require_idle("step_async")
        self._envs.begin_step(actions, self._actions_per_env, is_batched=self._keeps_key_order)
        self._state = _STEPPING

    def _actions_per_env(self, actions: object) -> object:
        if type(actions) is np.ndarray and self.action_space.shape:
            return actions  # the same rows, and quicker to pickle
        return list(utils.iterate(self.action_space, actions))

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Any, NDArray[np.float64], Bools, Bools, Info]:
        shown = self._finish(_STEPPING, self._read_step, timeout)
        infos = shown.infos
        for row, (final_ob, reset_info) in shown.endings.items():
            infos[row] = {"final_info": infos[row], "final_obs": final_ob, **reset_info}
        if shown.table:
            batched = batch_table(shown.table, infos)
        else:
            batched = batch_infos(infos, self.num_envs) if infos else {}
        return self._observations(shown), shown.rew, shown.terminated, shown.truncated, batched

    def _observations(self, shown: Shown) -> Any:
        tree, ob = self._envs.ob, shown.ob
        if not tree.is_leaf or tree.leaves[0].opaque:
            leaves = tree.flatten(ob)
            ob = tree.unflatten([tuple(one) if one.dtype == object else one for one in leaves])
        self.observations = ob
        return ob

    def call_async(self, name: str, /, *args: object, **kwargs: object) -> None:
        self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env: use its own {name}()")
        call = partial(_call_or_get, name, args, kwargs)
        self._envs.begin_call(f"call({name!r})", dict.fromkeys(range(self.num_envs), call))
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._finish(AsyncState.WAITING_CALL, self._envs.finish, timeout))

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of every env. A list or a tuple holds one value per env."""
        self._require_idle("set_attr")
        given = values_by_row(values, self.num_envs).items()
        setters = {row: partial(_set, name, value) for row, value in given}
        self._envs.begin_call(f"set_attr({name!r})", setters)
        self._envs.finish()

    def get_state(self) -> list[bytes]:
        """An exact snapshot of each env, at any step."""
        self._require_idle("get_state")
        return self._envs.get_state()

    def set_state(self, states: Sequence[bytes]) -> Any:
        """Restore each env, and return the observations to go on from."""
        self._require_idle("set_state")
        return self._observations(self._envs.set_state(states))

    @property
    def processes(self) -> list[Any]:  # type: ignore[override]
        """Each env's worker, with `pid`, `is_alive`, `terminate`, `kill` and `join`."""
        return self._envs.processes()

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """With `terminate`, envs get about a second in all, and not `close_timeout` each."""
        pending, self._state = self._state, AsyncState.DEFAULT
        self._envs.close(hurry=terminate or timeout == 0)
        if pending is not AsyncState.DEFAULT:
            warnings.warn(f"closed while a `{pending.value}` call was pending", stacklevel=3)

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"{self} is closed")

    def _require_idle(self, name: str) -> None:
        self._require_open()
        if self._state is not AsyncState.DEFAULT:
            pending = self._state.value
            raise AlreadyPendingCallError(f"{name}() must wait: call {pending}_wait()", pending)

    def _finish(
        self, expected: AsyncState, wait: Callable[[float | None], _T], timeout: float | None
    ) -> _T:
        if self.closed or self._state is not expected:
            self._require_open()
            name = expected.value
            raise NoAsyncCallError(f"{name}_wait() needs a call of {name}_async() first", name)
        try:
            results = wait(timeout)
        except Exception as error:
            pass_on_interrupt(error)  # the call can then be waited for again
            self._state = AsyncState.DEFAULT
            raise
        self._state = _IDLE
        return results

    def __del__(self) -> None:
        """The batch closes itself when it is dropped."""

    def __class_getitem__(cls, types: object) -> GenericAlias:
        return GenericAlias(cls, types)


def _check_arguments(worker: object, observation_mode: object, max_concurrency: object) -> None:
    if worker is not None:
        raise NotSupportedError("a custom `worker` cannot run here: put its logic in a wrapper")
    if isinstance(observation_mode, tuple) and len(observation_mode) == 2:
        if not all(isinstance(space, Space) for space in observation_mode):
            raise TypeError(f"observation_mode must hold two spaces, got {observation_mode}")
    elif observation_mode not in ("same", "different"):
        raise ValueError(
            "observation_mode must be 'same', 'different', or a batched and a single space, "
            f"got {observation_mode!r}"
        )
    is_count = isinstance(max_concurrency, int | np.integer) and max_concurrency > 0
    if max_concurrency is not None and not is_count:
        raise ValueError(f"max_concurrency must be a positive int, got {max_concurrency!r}")


def _leaf_names(space: Space[Any]) -> list[str]:
    return [leaf.name for leaf in Tree(space_to_type(space), "").leaves]


def _check_spaces(row: int, own: _SpacePair, batch: _SpacePair) -> None:
    if own[0] != batch[0] and not is_space_dtype_shape_equiv(batch[0], own[0]):
        raise RuntimeError(f"env {row} observes {own[0]}, unlike {batch[0]} in shape or dtype")
    if own[1] != batch[1]:
        raise RuntimeError(f"env {row} has the action space {own[1]}, but env 0 has {batch[1]}")


# These run in the workers.


def _rendering(env: object) -> tuple[str | None, Info]:
    metadata = {}
    for key, value in (getattr(env, "metadata", None) or {}).items():
        with suppress(Exception):
            cloudpickle.dumps(value)
            metadata[key] = value
    return getattr(env, "render_mode", None), metadata


def _call_or_get(name: str, args: Sequence[object], kwargs: Info, env: object) -> object:
    attribute = attribute_of_env(name, env)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def _set(name: str, value: object, env: object) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(owner_of(env, name), name, value)
