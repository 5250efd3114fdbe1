"""gymnasium's vector API: the drop-in for its AsyncVectorEnv, and the adapter from an Env."""

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode, VectorEnv, utils
from gymnasium.vector.async_vector_env import AsyncState
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine.info_tables import Table
from gym3lite._engine.layers import layers_of, owner_of
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.start_methods import GYMNASIUM
from gym3lite._interrupts import pass_on_interrupt
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import Array, Bools, EnvFn, Info, Seed
from gym3lite._values.leaves import Tree
from gym3lite._values.padding import UnlikeSpacesError
from gym3lite._values.results import StepResult
from gym3lite._values.rows import Settable, whole_games
from gym3lite._values.spaces import space_to_type
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.interop._adapter import Adapter, EnvDriver
from gym3lite.interop._driver import Driver, attribute_of_env, has_attribute, rendering_of
from gym3lite.interop._drop_in import DropIn, Verbatim, spaces_of
from gym3lite.interop._vector_infos import batch_infos, batch_step_infos

__all__ = ["AsyncVectorEnv", "ToGymVectorEnv"]


_SpacePair: TypeAlias = tuple[Space[Any], Space[Any]]
_Step: TypeAlias = tuple[Any, NDArray[np.float64], Bools, Bools, Info]
_T = TypeVar("_T")
# Each step reads these, which is quicker than through their enums.
_IDLE = AsyncState.DEFAULT
_STEPPING = AsyncState.WAITING_STEP
_SAME_STEP = AutoresetMode.SAME_STEP

if TYPE_CHECKING:
    _Original = gymnasium.vector.AsyncVectorEnv[Any, Any]
else:
    _Original = gymnasium.vector.AsyncVectorEnv


class _VectorApi(VectorEnv[Any, Any, Any]):
    """The calls of a gymnasium vector env, over a Driver.

    Without this base, `patch` could not turn an object of the original class into the drop-in.
    """

    _driver: Driver
    num_envs: int
    autoreset_mode: AutoresetMode
    observations: Any

    def _begin_reset(self, seed: Seed, options: dict[str, Any] | None) -> list[int]:
        """Begin a reset, and return the rows that it covers."""
        seeds = arguments.row_seeds(seed, self.num_envs, self._driver.games)
        mask = None
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = options.pop("reset_mask")
        rows = list(compress(range(self.num_envs), arguments.row_mask(mask, self.num_envs)))
        self._driver.begin_reset({row: {"seed": seeds[row], "options": options} for row in rows})
        return rows

    def _reset_results(self, result: StepResult, rows: list[int]) -> tuple[Any, Info]:
        infos = {row: result.current_info(row) for row in rows}
        return self._observations(result), batch_infos(infos, self.num_envs)

    def _step_results(self, result: StepResult, tables: list[Table]) -> _Step:
        batched = batch_step_infos(result, tables, is_same_step=self.autoreset_mode is _SAME_STEP)
        return self._observations(result), result.rew, result.terminated, result.truncated, batched

    def _observations(self, result: StepResult) -> Any:
        """gymnasium batches text and other objects as tuples."""
        tree = self._driver.ob
        ob = result.ob
        if not tree.is_leaf or tree.leaves[0].opaque:
            leaves = tree.flatten(ob)
            ob = tree.unflatten([tuple(leaf) if leaf.dtype == object else leaf for leaf in leaves])
        self.observations = ob
        return ob

    def _require_idle(self, name: str) -> None:
        """Raise if a call cannot be made now."""

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of every env. A list or a tuple holds one value per env."""
        self._require_idle("set_attr")
        per_env = values if isinstance(values, list | tuple) else [values] * self.num_envs
        checked = arguments.one_per_row(per_env, self.num_envs, "values")
        self._driver.set_attribute(name, dict(enumerate(checked)))

    def get_state(self) -> list[bytes]:
        """An exact snapshot of each env, at any step."""
        self._require_idle("get_state")
        return self._driver.get_state()

    def set_state(self, states: Sequence[bytes]) -> Any:
        """Restore each env, and return the observations to go on from."""
        self._require_idle("set_state")
        return self._observations(self._driver.set_state(states))


class AsyncVectorEnv(_VectorApi, _Original):
    """`gymnasium.vector.AsyncVectorEnv` on gym3lite's workers, with the same results.

    Each env gets a process, unless `num_workers` is given or the env is known to be able to share
    one. `context` is another name for `start_method`. `shared_memory`, `copy` and `daemon` change
    nothing, and `worker` is refused. With `use_subproc=False`, the envs run in this process.
    """

    _driver: DropIn

    # It inherits from the original only the calls that combine those below, such as `step`.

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
        *,
        use_subproc: bool = True,
        **options: Unpack[WorkerOptions],
    ) -> None:
        _check_arguments(worker, observation_mode, max_concurrency)
        mode = AutoresetMode(autoreset_mode)
        vars(self).update(env_fns=env_fns, observation_mode=observation_mode, worker=worker)
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.autoreset_mode = mode
        self.max_concurrency = max_concurrency
        options["start_method"] = options.get("start_method") or context
        if context not in (None, options["start_method"]):
            raise ValueError("context and start_method are the same option: pass only one")
        placement = Placement(
            options, use_subproc=use_subproc, most_by_default=max_concurrency, conventions=GYMNASIUM
        )
        rules = Verbatim(casts_obs=True, autoresets=mode is not AutoresetMode.DISABLED)
        try:
            self._driver = DropIn(env_fns, placement, rules, _set_wrapper_attribute)
        except UnlikeSpacesError as error:
            raise RuntimeError(str(error)) from None
        self.num_envs = self._driver.num
        self._state = AsyncState.DEFAULT
        try:
            self._describe(observation_mode)
            if mode is not AutoresetMode.SAME_STEP:
                self._driver.defer_resets()
        except BaseException:
            self.close(terminate=True)
            raise

    def _describe(self, observation_mode: str | _SpacePair) -> None:
        rows = range(self.num_envs)
        ((self.render_mode, metadata),) = self._driver.ask("its description", rendering_of, [0])
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        (reward_space,) = self._driver.ask("its reward space", _reward_space, [0])
        if reward_space is not None:
            self.reward_space = reward_space
        ob_spaces, ac_spaces = zip(*self._driver.ask("its spaces", spaces_of, rows), strict=True)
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
        keeps_key_order = _leaf_names(self.action_space) == _leaf_names(ac_spaces[0])
        self._driver.take_actions(partial(_per_env, self.action_space), as_batches=keeps_key_order)
        if isinstance(observation_mode, tuple):
            self.observation_space = observation_mode[0]
        elif observation_mode == "same":
            self.observation_space = utils.batch_space(single, self.num_envs)
        else:
            self.observation_space = utils.batch_differing_spaces(list(ob_spaces))
        self.observations = utils.create_empty_array(single, self.num_envs)

    def reset_async(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        self._require_idle("reset_async")
        if (
            options
            and "reset_mask" in options
            and not any(arguments.row_mask(options["reset_mask"], self.num_envs))
        ):
            raise ValueError("options['reset_mask'] chooses no env")
        self._rows_being_reset = self._begin_reset(seed, options)
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        result = self._finish(AsyncState.WAITING_RESET, self._driver.finish_reset, timeout)
        return self._reset_results(result, self._rows_being_reset)

    def step_async(self, actions: object) -> None:
        if self.closed or self._state is not _IDLE:
            self._require_idle("step_async")
        self._driver.begin_step(actions)
        self._state = _STEPPING

    def step_wait(self, timeout: float | None = None) -> _Step:
        result, tables = self._finish(_STEPPING, self._driver.finish_step_with_tables, timeout)
        return self._step_results(result, tables)

    def call_async(self, name: str, /, *args: object, **kwargs: object) -> None:
        self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env: use its own {name}()")
        call = partial(_call_or_get, name, args, kwargs)
        self._driver.begin_call(f"call({name!r})", dict.fromkeys(range(self.num_envs), call))
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return tuple(self._finish(AsyncState.WAITING_CALL, self._driver.finish_call, timeout))

    @Settable
    def envs(self) -> tuple[Any, ...]:
        """The envs themselves, with `use_subproc=False`."""
        return self._driver.envs()

    @property
    def processes(self) -> list[Any]:  # type: ignore[override]
        """Each env's worker, with `pid`, `is_alive`, `terminate`, `kill` and `join`."""
        return self._driver.processes()

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """With `terminate`, envs get about a second in all, and not `close_timeout` each.

        So they do if a pending call takes longer than `timeout`.
        """
        pending = self._state
        self._state = AsyncState.DEFAULT
        self.closed = True
        try:
            if timeout and not terminate and pending is not AsyncState.DEFAULT:
                self._driver.finish_call(timeout)
        except multiprocessing.TimeoutError:
            terminate = True
        finally:
            self._driver.close(hurry=terminate or timeout == 0)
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


def _per_env(batch_space: Space[Any], actions: object) -> object:
    if type(actions) is np.ndarray and batch_space.shape:
        return actions  # the same rows, and quicker to pickle
    return list(utils.iterate(batch_space, actions))


def _leaf_names(space: Space[Any]) -> list[str]:
    return [leaf.name for leaf in Tree(space_to_type(space), "").leaves]


def _check_spaces(row: int, env_spaces: _SpacePair, expected: _SpacePair) -> None:
    if env_spaces[0] != expected[0] and not is_space_dtype_shape_equiv(expected[0], env_spaces[0]):
        raise RuntimeError(
            f"env {row} observes {env_spaces[0]}, unlike {expected[0]} in shape or dtype"
        )
    if env_spaces[1] != expected[1]:
        raise RuntimeError(
            f"env {row} has the action space {env_spaces[1]}, but env 0 has {expected[1]}"
        )


class ToGymVectorEnv(Adapter, _VectorApi, VectorEnv[Any, Any, Array]):
    """`env` as a `gymnasium.vector.VectorEnv`. Use only the adapter afterwards, not `env`.

    Every Env supports SAME_STEP. The other modes need one that can defer its resets, as those
    of `vectorize_gym` can.
    """

    _driver: EnvDriver

    def __init__(
        self, env: Env, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP
    ) -> None:
        self.closed = True  # until it is built: before gymnasium 1.3, dropping it would close `env`
        kinds.require_instance(env, Env, type(self).__name__)
        self.env = env
        self.num_envs = env.num
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        try:
            env.defer_resets(enabled=self.autoreset_mode is not _SAME_STEP)
        except NotSupportedError as error:
            raise NotSupportedError(
                f"{error}. As it is, it supports only autoreset_mode=AutoresetMode.SAME_STEP"
            ) from None
        self._driver = EnvDriver(env)
        self.single_observation_space, self.single_action_space = self._driver.spaces()
        self.observation_space = utils.batch_space(self.single_observation_space, env.num)
        self.action_space = utils.batch_space(self.single_action_space, env.num)
        self.render_mode, metadata = self._driver.rendering()
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.closed = False

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        rows = self._begin_reset(seed, options)
        return self._reset_results(self._driver.finish_reset(), rows)

    def step(self, actions: object) -> _Step:
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._refuse_if_any_ended()
        self._driver.begin_step(actions)
        result = self._driver.finish_step()
        result.rew = result.rew.astype(np.float64, copy=False)
        for row in (result.ended & result.first).nonzero()[0].tolist():
            if row not in result.final_obs:
                last_step = {"final_info": result.infos.get(row, {})}
                result.infos[row] = {**last_step, **result.reset_infos.get(row, {})}
        return self._step_results(result, [])

    def _refuse_if_any_ended(self) -> None:
        # An agent that has left waits for the rest of its game.
        is_playing = whole_games(~self._driver.observe().waiting, self._driver.games)
        if rows := np.flatnonzero(~is_playing).tolist():
            raise ValueError(
                f"envs {rows} have ended: reset them with options={{'reset_mask': ...}}"
            )

    def render(self) -> tuple[Any, ...]:
        return tuple(self._driver.render(self.render_mode))

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of every env with the same arguments, or read an attribute."""
        driver = self._driver
        rows = range(self.num_envs)
        if all(driver.ask(name, partial(_is_value, name), [0])):
            return tuple(driver.ask(name, partial(attribute_of_env, name), rows))
        driver.forget_fresh_starts()
        return tuple(driver.call_method(name, rows, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: object) -> None:
        self.closed = True
        self._driver.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, autoreset_mode={self.autoreset_mode})"


# These run where the envs are.


def _reward_space(env: object) -> Space[Any] | None:
    """One env's, as in MO-Gymnasium's vector envs. Its LinearReward turns vectors into numbers."""
    for layer in layers_of(env):
        if hasattr(layer, "reward_space"):
            return layer.reward_space if isinstance(layer.reward_space, Space) else None
        if type(layer).__name__ == "LinearReward":
            break
    return None


def _is_value(name: str, env: object) -> bool:
    """Whether it is something to read, rather than a method to call."""
    return has_attribute(name, env) and not callable(attribute_of_env(name, env))


def _call_or_get(name: str, args: Sequence[object], kwargs: Info, env: object) -> object:
    attribute = attribute_of_env(name, env)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def _set_wrapper_attribute(env: Any, name: str, value: object) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(owner_of(env, name), name, value)
