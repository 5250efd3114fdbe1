"""What AsyncVectorEnv and SubprocVecEnv share: single envs, whose values pass unchanged.

An Env casts actions, rewards and observations to the dtypes of its spaces, and a drop-in must not.
So a value that the shared arrays would change travels beside them: an action in room of its own
or in the step's message, and a reward or an observation in the info.
"""

import copy
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from gym3lite._engine import info_tables
from gym3lite._engine.buffers import pick
from gym3lite._engine.info_tables import Table
from gym3lite._engine.launch import close_with, launch
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement
from gym3lite._engine.protocol import ACT, CALL, STEP, WHOLE_SHARD, WITH_INFOS, Request
from gym3lite._engine.shard import Shard
from gym3lite._engine.single_envs import GymnasiumAdapter, SingleEnvAdapter, adapter_for
from gym3lite._engine.transport import Transport
from gym3lite._interrupts import ignoring, pass_on_interrupt
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFn, EnvVisitor, Info, Options
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.copying import IMMUTABLE, copy_containers
from gym3lite._values.leaves import Tree
from gym3lite._values.results import StepResult
from gym3lite._values.spaces import type_to_space
from gym3lite.errors import SubprocError
from gym3lite.interop._driver import Driver, also_original_type, with_original_types

# Under this key, an info holds "ob" or "rew" as the env returned them. Saved states have it too.
_RAW_VALUES = "gym3lite.given"


class Verbatim(NamedTuple):
    """How the vectorizer that a drop-in stands for treats its envs.

    :param casts_obs: whether observations get their space's dtype. Final ones never do.
    :param autoresets: if not, an env whose episode has ended is simply stepped again
    """

    casts_obs: bool
    autoresets: bool


# In the worker


class _ResetKeywords(dict[str, object]):
    """Passed in place of options, these are exactly the keywords for an env's `reset`."""


class _VerbatimAdapter(SingleEnvAdapter):
    """Puts raw values in the info only where needed, so that a usual step pays little."""

    is_verbatim = True

    def __init__(self, inner: SingleEnvAdapter, rules: Verbatim, *, is_in_worker: bool) -> None:
        self._inner = inner
        # Each env has its own options, but in the caller's process they hold the script's objects.
        self._copy_options: Callable[[Info], Info] = (
            copy.deepcopy if is_in_worker else copy_containers
        )
        self._step = inner.step
        self._casts_obs, self.autoresets = rules
        self.ob_space, self.ac_space = inner.ob_space, inner.ac_space
        self._ob = Tree(inner.ob_space, "ob")
        super().__init__(inner.env, render_mode=None)
        self.rew_shape = ()  # a vector is one of the things that go in the info

    def before_casts(
        self, ob: object, rew: Any, info: Info | None, *, has_ended: bool
    ) -> tuple[object, Info | None]:
        raw: Info = {}
        if type(rew) not in IMMUTABLE and np.ndim(rew):
            raw["rew"] = np.array(rew)
            rew = 0.0
        if has_ended:
            if type(ob) is not np.ndarray or not self._ob.is_leaf or not self._fits_arrays(ob):
                raw["ob"] = copy.deepcopy(ob)
        elif not self._casts_obs and not self._fits_arrays(ob):
            raw["ob"] = ob
        return rew, {**(info or {}), _RAW_VALUES: raw} if raw else info

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        if not isinstance(options, _ResetKeywords):
            ob, info = self._inner.reset(seed, options)
        elif isinstance(self._inner, GymnasiumAdapter):
            ob, info = self.env.reset(**self._copy_options(dict(options)))
        else:
            ob, info = self._inner.reset(seed, options.get("options"))  # type: ignore[arg-type]
        if self._casts_obs or self._fits_arrays(ob):
            return ob, info
        return ob, {**(info or {}), _RAW_VALUES: {"ob": ob}}

    def _fits_arrays(self, ob: object) -> bool:
        """Whether the arrays will hold this observation in its own dtypes."""
        leaves = self._ob.leaves
        if self._ob.is_leaf and type(ob) is int:
            return leaves[0].is_int
        if self._ob.is_leaf and type(ob) is np.ndarray:
            return bool(ob.dtype == leaves[0].dtype and ob.shape)
        parts = zip(leaves, self._ob.flatten(ob, lenient=True), strict=True)
        return all(not leaf.opaque and np.asarray(part).dtype == leaf.dtype for leaf, part in parts)


def _set(setter: Callable[[Any, str, object], None], name: str, value: object, env: object) -> None:
    setter(env, name, value)


def spaces_of(env: Any) -> tuple[Space[Any], Space[Any]]:
    if isinstance(getattr(env, "observation_space", None), Space):
        return env.observation_space, env.action_space
    adapter = adapter_for(env, "each row")(env, None)  # of old gym or dm_env
    return type_to_space(adapter.ob_space), type_to_space(adapter.ac_space)


# In the caller


class _WorkerHandle:
    """The part of `multiprocessing.Process` that applies to a running worker."""

    def __init__(self, pid: int, transport: Transport) -> None:
        import psutil  # workers import this module too, and start sooner without it

        self.pid = pid
        self._transport = transport
        self._gone = psutil.NoSuchProcess
        self._process = psutil.Process(pid)

    def is_alive(self) -> bool:
        with suppress(self._gone):
            return self._process.is_running() and self._process.status() != "zombie"
        return False

    def terminate(self) -> None:
        self._transport.expect_termination(self.pid)
        with suppress(self._gone):
            self._process.terminate()

    def kill(self) -> None:
        with suppress(self._gone):
            self._process.kill()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the worker to end, without taking the exit code that the batch's error needs."""
        deadline = math.inf if timeout is None else time.perf_counter() + timeout
        while self.is_alive() and time.perf_counter() < deadline:
            time.sleep(0.005)


class _DropInBatch(LockstepBatch):
    """A batch of single envs. Each call is begun and finished separately.

    Beginning one never waits for an earlier one, which may have been given up on because it hangs.
    It queues behind that, and `finish` gives the results of the latest.
    """

    _REW_DTYPE = "float64"
    _TAKES_ANY_DTYPE = True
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
            was_idle = self._is_idle or not self._transport.is_remote
            # One statement, so that an interrupt cannot leave an earlier call's requests behind.
            self._is_idle, self._calls = False, []
            if was_idle and is_batched and not self.awaits_first_reset:
                self._transport.wait()
                given = self._buffers.given_ac
                if given.write(ac) if given else self._write_exactly(ac):
                    return self._step(self._groups)
            actions = per_env(ac)
            if len(actions) != self.num:
                raise ValueError(f"got {len(actions)} actions for {self.num} envs")
            if self._transport.is_remote:
                self._step_by_message(actions, was_idle=was_idle)
            else:
                self._step_here(actions)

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

    def _step_by_message(self, actions: Any, *, was_idle: bool) -> None:
        is_array = type(actions) is np.ndarray
        orders = [
            (None, (), actions[group.rows] if is_array else pick(actions, group.row_numbers))
            for group in self._groups
        ]
        payloads = self._transport.pickling().dumps_each(orders, "the actions cannot be pickled")
        if was_idle:
            self._ensure_reset()
        self._wait_at_most(0)
        code = STEP | WITH_INFOS
        self._transport.submit(
            [
                Request(group.shard, code, group.slot, payload, ACT, group.accept)
                for group, payload in zip(self._groups, payloads, strict=True)
            ]
        )

    def _step_here(self, actions: Any) -> None:
        self._ensure_reset()
        self._transport.check()
        (group,) = self._groups
        step = partial(Shard.step, raw_actions=actions)
        self._transport.submit([Request(group.shard, CALL, WHOLE_SHARD, step, ACT, group.accept)])

    def begin_reset(self, reset_args: ResetArguments) -> None:
        with self._transport.lock:
            if all(reset_args.mask):
                self._transport.recover()
            self._wait_at_most(0)
            self._is_idle = False
            self._calls = self._submit_reset(reset_args)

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

    def read_latest(self) -> tuple[StepResult, list[Table]]:
        """Wait for the latest call. The infos that came in tables stay there."""
        with self._transport.lock:
            self._wait_for_rows()
            self._is_idle = True
            result = self._buffers.read_all(self._copy_ob())
            if not (packed := self._load_infos(self._groups)):
                return result, []
        tables, result.infos, result.reset_infos = info_tables.join(packed)
        return result, tables

    def _wait_at_most(self, seconds: float) -> None:
        """Even with no time, this raises a failure, and turns a fast step into messages."""
        deadline = perf_counter() + seconds
        self._transport.wait(lambda: perf_counter() >= deadline)

    def workers(self) -> list[_WorkerHandle]:
        """Each env's worker, for the workers that are on this machine."""
        with self._transport.lock:
            self._transport.check()
            row_map = self._transport.row_map
            pids = row_map.by_slot(
                [self._transport.local_pid(shard)] * len(slots)
                for shard, slots in enumerate(row_map.shard_slots)
            )
        return [_WorkerHandle(pid, self._transport) for pid in pids if pid]


class DropIn(Driver):
    """Single envs, whose results are exactly those that they returned.

    :param setter: sets an attribute of an env, as the original would
    """

    @with_original_types
    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        placement: Placement,
        rules: Verbatim,
        setter: Callable[[Any, str, object], None],
    ) -> None:
        if not isinstance(env_fns, Iterable) or not (functions := list(env_fns)):
            raise TypeError(f"env_fns must be a list of functions that build envs, got {env_fns!r}")
        self.num = len(functions)
        self._casts_obs = rules.casts_obs
        self._setter = setter
        wrap = partial(_VerbatimAdapter, rules=rules, is_in_worker=placement.use_subproc)
        self._batch = launch(_DropInBatch, self.num, functions, None, placement, wrap=wrap)
        close_with(self, self._batch)
        self.ob, self.ac = self._batch.ob, self._batch.ac
        self._observes_ints = self.ob.is_leaf and self.ob.leaves[0].is_int
        self._processes: list[_WorkerHandle] = []
        self.processes()
        self._rew_shape: tuple[int, ...] = ()  # as the envs last gave it
        self._envs = None
        if not placement.use_subproc:
            self._envs = tuple(self.ask("envs", lambda env: env, range(self.num)))

    def envs(self) -> tuple[Any, ...]:
        """A tuple, because an env that was assigned to a list's entry would never be stepped."""
        if self._envs is None:
            raise AttributeError(
                "there is no `envs`, because the envs are in workers: use get_attr(name) and "
                "set_attr(name, value), or pass use_subproc=False to keep them in this process"
            )
        return self._envs

    def take_actions(self, per_env: Callable[[Any], Any], *, as_batches: bool) -> None:
        """Set how `begin_step` reads its actions.

        :param per_env: turns them into a sequence with each env's action
        :param as_batches: whether they may also be a tree with the rows in each leaf
        """
        self._per_env = per_env
        self._takes_batches = as_batches

    @with_original_types
    def defer_resets(self) -> None:
        self._batch.defer_resets(enabled=True)

    @with_original_types
    def begin_reset(self, keywords: Mapping[int, Info]) -> None:
        rows = range(self.num)
        self._batch.begin_reset(
            arguments.ResetArguments(
                arguments.row_seeds([keywords.get(row, {}).get("seed") for row in rows], self.num),
                [_ResetKeywords(keywords.get(row, {})) for row in rows],
                [row in keywords for row in rows],
            )
        )

    def finish_reset(self, timeout: float | None = None) -> StepResult:
        self.finish_call(timeout)
        return self.finish_step()

    # These three run at every step, so they do without the decorator's call.

    def begin_step(self, actions: object) -> None:
        try:
            self._batch.begin_step(actions, self._per_env, is_batched=self._takes_batches)
        except SubprocError as error:
            raise also_original_type(error) from None

    def finish_step(self, timeout: float | None = None) -> StepResult:
        return self.finish_step_with_tables(timeout, keeps_tables=False)[0]

    def finish_step_with_tables(
        self, timeout: float | None = None, *, keeps_tables: bool = True
    ) -> tuple[StepResult, list[Table]]:
        """Like `finish_step`, but if all infos fit in tables, they stay there."""
        try:
            if timeout is not None:
                self._wait_at_most(timeout)
            result, tables = self._batch.read_latest()
        except SubprocError as error:
            raise also_original_type(error) from None
        if self._observes_ints:  # as the envs gave them, or else they are among the raw values
            result.final_obs = {row: int(ob) for row, ob in result.final_obs.items()}
        has_dicts = result.infos or result.reset_infos
        if has_dicts:
            self._use_raw_values(result)
        if tables and (has_dicts or not keeps_tables):
            info_tables.unpack(tables, result.infos, result.reset_infos)
            tables = []
        if self._rew_shape and result.rew.ndim == 1:  # every env has just been reset
            result.rew = np.zeros((self.num, *self._rew_shape))
        return result, tables

    def _wait_at_most(self, timeout: float) -> None:
        if not self._batch.has_finished(timeout):
            raise multiprocessing.TimeoutError(f"the envs did not finish within {timeout} s")

    def _use_raw_values(self, result: StepResult) -> None:
        """Take the values that the arrays could not hold out of the infos."""
        obs = {}
        rewards = {}
        for row, info in result.infos.items():
            if not (raw := info.pop(_RAW_VALUES, None)):
                continue
            if "rew" in raw:
                rewards[row] = raw["rew"]
            if "ob" in raw and row in result.final_obs:
                result.final_obs[row] = raw["ob"]
            elif "ob" in raw and not self._casts_obs:
                obs[row] = raw["ob"]
        for row, info in result.reset_infos.items():
            if _RAW_VALUES in info:
                obs[row] = info.pop(_RAW_VALUES)["ob"]
        if rewards:
            result.rew = self._vector_rewards(result.rew, rewards)
        if obs:
            result.ob = self._stacked(result.ob, obs)

    def _vector_rewards(self, numbers: NDArray[np.float64], vectors: Mapping[int, Any]) -> Any:
        """Stack the rewards. A row with no vector has taken no step, so it gets zeros."""
        self._rew_shape = shape = next(iter(vectors.values())).shape
        rows = [vectors.get(row, number or np.zeros(shape)) for row, number in enumerate(numbers)]
        if any(np.shape(reward) != shape for reward in rows):
            raise ValueError(f"the envs' rewards differ in shape: {rows}")
        return np.array(rows, np.float64)

    def _stacked(self, batch: object, raw_obs: Mapping[int, object]) -> object:
        leaves = self.ob.flatten(batch)
        rows = [
            self.ob.flatten(raw_obs[row], lenient=True)
            if row in raw_obs
            else [leaf[row] for leaf in leaves]
            for row in range(self.num)
        ]
        return self.ob.unflatten([np.stack(parts) for parts in zip(*rows, strict=True)])

    @with_original_types
    def begin_call(self, name: str, functions: Mapping[int, EnvVisitor]) -> None:
        self._batch.begin_call(name, [functions.get(row) for row in range(self.num)])

    @with_original_types
    def finish_call(self, timeout: float | None = None) -> list[Any]:
        """Wait for what was begun last. After `begin_call`, return each env's result."""
        if timeout is not None:
            self._wait_at_most(timeout)
        return self._batch.finish()

    def apply(self, name: str, functions: Mapping[int, EnvVisitor]) -> list[Any]:
        self.begin_call(name, functions)
        return self.finish_call()

    def set_attribute(self, name: str, values: Mapping[int, object]) -> None:
        setters = {row: partial(_set, self._setter, name, value) for row, value in values.items()}
        self.apply(f"set_attr({name!r})", setters)

    @with_original_types
    def get_state(self) -> list[bytes]:
        return self._batch.get_state()

    @with_original_types
    def set_state(self, states: Sequence[bytes]) -> StepResult:
        self._batch.set_state(arguments.row_states(states, self.num))
        return self.finish_step()

    def processes(self) -> list[_WorkerHandle]:
        """Each env's worker. After a failure or a close, the last workers that it had."""
        with ignoring(Exception):
            self._processes = self._batch.workers()
        return self._processes

    @with_original_types
    def close(self, *, hurry: bool = False) -> None:
        self._batch.close(hurry=hurry)
