"""What AsyncVectorEnv and SubprocVecEnv share."""

import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from itertools import compress
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

import cloudpickle
import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from gym3lite._engine import info_tables
from gym3lite._engine.buffers import pick
from gym3lite._engine.info_tables import Table
from gym3lite._engine.launch import close_with, launch
from gym3lite._engine.layers import find_attribute
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement
from gym3lite._engine.protocol import ACT, AS_GIVEN, NO_INFOS, STEP, WITH_INFOS, Request
from gym3lite._engine.single_envs import adapter_for
from gym3lite._engine.verbatim import GIVEN, ResetKeywords, Verbatim
from gym3lite._interrupts import HeldInterrupts, ignoring, pass_on_interrupt
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, EnvFn, EnvVisitor, Info
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.results import without_ending
from gym3lite._values.spaces import type_to_space
from gym3lite.errors import SubprocError
from gym3lite.interop._errors import also_original_type


class WorkerHandle:
    """The part of `multiprocessing.Process` that applies to a running worker."""

    def __init__(self, pid: int) -> None:
        import psutil  # workers import this module too, and start sooner without it

        self.pid, self._gone = pid, psutil.NoSuchProcess
        self._process = psutil.Process(pid)

    def is_alive(self) -> bool:
        with suppress(self._gone):
            return self._process.is_running() and self._process.status() != "zombie"
        return False

    def terminate(self) -> None:
        with suppress(self._gone):
            self._process.terminate()

    def kill(self) -> None:
        with suppress(self._gone):
            self._process.kill()

    def join(self, timeout: float | None = None) -> None:
        """It does not collect the exit code, which the batch needs for its error."""
        deadline = math.inf if timeout is None else time.perf_counter() + timeout
        while self.is_alive() and time.perf_counter() < deadline:
            time.sleep(0.005)


class DropInBatch(LockstepBatch):
    """A batch of single envs in workers, whose calls are begun and finished apart.

    Beginning one never waits for an earlier one, which may have been given up on because it hangs.
    It queues behind that, and `finish` gives the results of the latest.
    """

    _REW_DTYPE = "float64"
    _JOINS_UNLIKE_SPACES = True  # each front end has the rules of its original

    def _start(self) -> None:
        super()._start()
        self._calls: list[Request] = []
        self._is_idle = True
        self._steps_with_infos = sys.maxsize

    def begin_step(self, ac: object, per_env: Callable[[Any], Any], *, is_batched: bool) -> None:
        """Step through the shared arrays if that changes no action, and else with `per_env(ac)`.

        :param is_batched: whether `ac` is meant to have the rows in each leaf
        """
        with self._transport.lock:
            was_idle, self._is_idle, self._calls = self._is_idle, False, []
            if was_idle and is_batched and not self.awaits_first_reset:
                self._transport.wait()
                if self._write_exactly(ac):
                    return self._step(self._groups)
            actions = per_env(ac)
            if len(actions) != self.num:
                raise ValueError(f"got {len(actions)} actions for {self.num} envs")
            self._step_as_given(actions, was_idle=was_idle)

    def _write_exactly(self, ac: object) -> bool:
        """Return whether the actions are now in the shared arrays."""
        try:
            parts = [ac] if self.ac.is_leaf else self.ac.flatten(ac)
            for leaf, array, part in zip(self.ac.leaves, self._buffers.ac, parts):  # noqa: B905
                if type(part) is not np.ndarray or part.dtype != leaf.dtype or leaf.opaque:
                    return False
                if part.shape != array.shape:
                    return False
                array[...] = leaf.convert_actions(part, (self.num,))
        except ValueError as error:  # another structure, or a discrete action is out of range
            pass_on_interrupt(error)
            return False
        return True

    def _step_as_given(self, actions: Any, *, was_idle: bool) -> None:
        try:
            with HeldInterrupts():
                payloads = [
                    cloudpickle.dumps(
                        actions[group.rows]
                        if type(actions) is np.ndarray
                        else pick(actions, group.row_numbers)
                    )
                    for group in self._groups
                ]
        except Exception as error:
            pass_on_interrupt(error)
            raise TypeError(f"the actions cannot be pickled: {error}") from error
        if was_idle:
            self._ensure_reset()
        self._wait_at_most(0)
        code = STEP | AS_GIVEN | WITH_INFOS
        self._transport.submit(
            [
                Request(group.shard, code, group.slot, payload, ACT, group.accept)
                for group, payload in zip(self._groups, payloads, strict=True)
            ]
        )

    def begin_reset(self, given: ResetArguments) -> None:
        with self._transport.lock:
            self._wait_at_most(0)
            self._is_idle = False
            self._calls = self._submit_reset(given)

    def begin_call(self, name: str, functions: list[EnvVisitor | None]) -> None:
        with self._transport.lock:
            self._wait_at_most(0)
            self._is_idle = False
            self._calls = self._submit_to_envs(name, functions)

    def has_finished(self, seconds: float) -> bool:
        """Wait at most this long for the latest call."""
        with self._transport.lock:
            self._wait_at_most(seconds)
            return self._transport.is_idle

    def finish(self) -> list[Any]:
        """Wait for the latest call. For `begin_call`, return each env's result."""
        with self._transport.lock:
            self._transport.wait()
            self._is_idle = True
            per_shard = self._results(self._calls) if self._calls else []
        if not any(per_shard):
            return []
        return [result for (result,) in self._transport.row_map.by_slot(per_shard)]

    def read(self, *, as_table: bool) -> tuple[Array, Any, dict[int, Info], Table | None]:
        """Wait for the latest call. Return the rewards, the observations, and infos by row.

        Infos may be left out if they are empty or, with `as_table`, if the table has them.
        """
        with self._transport.lock:
            self._wait_for_rows()
            self._is_idle = True
            return self._buffers.rew.copy(), self._copy_ob(), *self._read_infos(as_table=as_table)

    def _read_infos(self, *, as_table: bool) -> tuple[dict[int, Info], Table | None]:
        groups, infos = self._groups, {}
        for group in groups:
            if group.infos == NO_INFOS:
                continue
            own = self._load_infos(group, groups)
            if isinstance(own, tuple):
                if as_table:
                    parts = [self._load_infos(one, groups) for one in groups]
                    return info_tables.join(parts, own[0], self._row_order)
                own = group.load_infos()
            for row, info in compress(zip(group.row_numbers, own), own):  # noqa: B905
                infos[row] = info.copy()
        return dict(sorted(infos.items())) if self._row_order else infos, None

    def _wait_at_most(self, seconds: float) -> None:
        """Even with no time, this raises a failure, and turns a fast step into messages."""
        deadline = perf_counter() + seconds
        self._transport.wait(lambda: perf_counter() >= deadline)

    def worker_pids(self) -> list[int]:
        """For each env whose worker is on this machine."""
        with self._transport.lock:
            self._transport.check()
            row_map = self._transport.row_map
            pids = row_map.by_slot(
                [self._transport.local_pid(shard)] * len(slots)
                for shard, slots in enumerate(row_map.shard_slots)
            )
        return [pid for pid in pids if pid]


_P = ParamSpec("_P")
_T = TypeVar("_T")


def _with_original_types(method: Callable[_P, _T]) -> Callable[_P, _T]:
    @wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return method(*args, **kwargs)
        except SubprocError as error:
            raise also_original_type(error) from None

    return call


class Shown:
    """What each env's latest step or reset returned.

    :ivar infos: by row, with only the envs' own keys. Those in `table`, and some empty ones, are
        left out.
    :ivar endings: the final observation and the reset's info, for rows that have reset themselves
    """

    __slots__ = "endings", "infos", "ob", "rew", "table", "terminated", "truncated"

    def __init__(
        self, rew: NDArray[np.float64], ob: Any, infos: dict[int, Info], table: Table | None
    ) -> None:
        self.rew, self.ob, self.infos, self.table = rew, ob, infos, table
        self.terminated, self.truncated = np.zeros(len(rew), bool), np.zeros(len(rew), bool)
        self.endings: dict[int, tuple[object, Info]] = {}


class DropIn:
    """Envs in workers, whose results are exactly those that they returned.

    :param start_method: only checked, because workers are never forks of the caller
    """

    @_with_original_types
    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        start_method: str | None,
        placement: Placement,
        rules: Verbatim,
    ) -> None:
        if start_method is not None:
            multiprocessing.get_context(start_method)
        if not isinstance(env_fns, Iterable) or not (functions := list(env_fns)):
            raise TypeError(f"env_fns must be a list of functions that build envs, got {env_fns!r}")
        self.num, self._casts_obs = len(functions), rules.casts_obs
        self._batch = launch(DropInBatch, self.num, functions, None, placement, verbatim=rules)
        close_with(self, self._batch)
        self.ob = self._batch.ob
        self._processes: list[WorkerHandle] = []
        self.processes()
        self._rew_shape: tuple[int, ...] = ()  # as the envs last gave it

    @_with_original_types
    def defer_resets(self) -> None:
        self._batch.defer_resets(enabled=True)

    # `begin_step` and `read` run at every step, so they do without the decorator's call.

    def begin_step(
        self, actions: object, per_env: Callable[[Any], Any], *, is_batched: bool
    ) -> None:
        try:
            self._batch.begin_step(actions, per_env, is_batched=is_batched)
        except SubprocError as error:
            raise also_original_type(error) from None

    @_with_original_types
    def begin_reset(self, keywords: Mapping[int, Info]) -> None:
        """Call `reset(**keywords[row])` in these rows."""
        rows = range(self.num)
        self._batch.begin_reset(
            arguments.ResetArguments(
                arguments.row_seeds([keywords.get(row, {}).get("seed") for row in rows], self.num),
                [ResetKeywords(keywords.get(row, {})) for row in rows],
                [row in keywords for row in rows],
            )
        )

    @_with_original_types
    def begin_call(self, name: str, functions: Mapping[int, EnvVisitor]) -> None:
        self._batch.begin_call(name, [functions.get(row) for row in range(self.num)])

    @_with_original_types
    def finish(self, timeout: float | None = None) -> list[Any]:
        """Wait for what was begun last. After `begin_call`, return each env's result."""
        self._wait_at_most(timeout)
        return self._batch.finish()

    def _wait_at_most(self, timeout: float | None) -> None:
        if timeout is not None and not self._batch.has_finished(timeout):
            raise multiprocessing.TimeoutError(f"the envs did not finish within {timeout} s")

    def call(self, name: str, function: EnvVisitor, rows: Sequence[int]) -> list[Any]:
        self.begin_call(name, dict.fromkeys(rows, function))
        results = self.finish()
        return [results[row] for row in rows]

    def read(self, timeout: float | None = None, *, as_table: bool = False) -> Shown:
        """Wait for a step, if one is under way."""
        try:
            self._wait_at_most(timeout)
            shown = Shown(*self._batch.read(as_table=as_table))
        except SubprocError as error:
            raise also_original_type(error) from None
        has_given = False
        for row, info in shown.infos.items():
            if "final_ob" in info:  # an env's own is inside GIVEN
                shown.infos[row] = without_ending(info)
                shown.terminated[row], shown.truncated[row] = info["terminated"], info["truncated"]
                if "reset_info" in info:
                    shown.endings[row] = info["final_ob"], {**info["reset_info"]}
                    has_given |= GIVEN in info["reset_info"]
            if GIVEN in info:
                has_given = True
        if has_given:
            self._use_given_values(shown)
        if self._rew_shape and shown.rew.ndim == 1:  # every env has just been reset
            shown.rew = np.zeros((self.num, *self._rew_shape))
        return shown

    def _use_given_values(self, shown: Shown) -> None:
        obs, rewards = {}, {}
        for row, info in shown.infos.items():
            if GIVEN in info:
                given = _take_given(info)
                if "rew" in given:
                    rewards[row] = given["rew"]
                if "ending" in given:
                    shown.terminated[row], shown.truncated[row] = given["ending"]
                if "ob" in given and row in shown.endings:
                    shown.endings[row] = given["ob"], shown.endings[row][1]
                elif "ob" in given and not self._casts_obs:
                    obs[row] = given["ob"]
        for row, (_, reset_info) in shown.endings.items():
            if GIVEN in reset_info and "ob" in (given := _take_given(reset_info)):
                obs[row] = given["ob"]
        if rewards:
            shown.rew = self._vector_rewards(shown.rew, rewards)
        if obs:
            shown.ob = self._stacked(shown.ob, obs)

    def _vector_rewards(self, numbers: NDArray[np.float64], vectors: Mapping[int, Any]) -> Any:
        """A row with no vector has taken no step, so its number is 0."""
        self._rew_shape = shape = next(iter(vectors.values())).shape
        rows = [vectors.get(row, one or np.zeros(shape)) for row, one in enumerate(numbers)]
        if any(np.shape(one) != shape for one in rows):
            raise ValueError(f"the envs' rewards differ in shape: {rows}")
        return np.array(rows, np.float64)

    def _stacked(self, batch: object, given: Mapping[int, object]) -> object:
        leaves = self.ob.flatten(batch)
        rows = [
            self.ob.flatten(given[row], lenient=True)
            if row in given
            else [leaf[row] for leaf in leaves]
            for row in range(self.num)
        ]
        return self.ob.unflatten([np.stack(parts) for parts in zip(*rows, strict=True)])

    @_with_original_types
    def get_state(self) -> list[bytes]:
        return self._batch.get_state()

    @_with_original_types
    def set_state(self, states: Sequence[bytes]) -> Shown:
        self._batch.set_state(arguments.row_states(states, self.num))
        return self.read()

    def processes(self) -> list[WorkerHandle]:
        """Each env's worker. Once the batch has failed or is closed, the last that it had."""
        with ignoring(Exception):
            self._processes = [WorkerHandle(pid) for pid in self._batch.worker_pids()]
        return self._processes

    def close(self, *, hurry: bool = False) -> None:
        self._batch.close(hurry=hurry)


def _take_given(info: Info) -> Info:
    """Leave the info as the env gave it, and return what else was sent in it."""
    given: Info = info.pop(GIVEN)
    info.update(given.get("info", ()))
    return given


# These run in the workers.


def spaces_of(env: Any) -> tuple[Space[Any], Space[Any]]:
    if isinstance(getattr(env, "observation_space", None), Space):
        return env.observation_space, env.action_space
    adapter = adapter_for(env, "each row")(env, None)  # of old gym or dm_env
    return type_to_space(adapter.ob_space), type_to_space(adapter.ac_space)


def attribute_of_env(name: str, env: Any) -> Any:
    is_gymnasium = hasattr(env, "get_wrapper_attr")
    return env.get_wrapper_attr(name) if is_gymnasium else find_attribute(env, name)
