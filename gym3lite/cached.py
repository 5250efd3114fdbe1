"""Hide slow resets behind spare instances."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from functools import partial
from typing import Any, SupportsFloat, TypeAlias

import gymnasium
from gymnasium.utils.env_checker import data_equivalence

from gym3lite._engine.batch_env import LockstepEnv, batches_in
from gym3lite._engine.launch import check_room, close_with, launch
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.background import Background, wait_for
from gym3lite._interrupts.closing import CLOSE_TIMEOUT, close_all
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFn, Info
from gym3lite._values.copying import copy_containers
from gym3lite._values.spaces import space_to_type
from gym3lite.interop.single_env import ToGymEnv

__all__ = ["CachedEnvWrapper"]

Gym: TypeAlias = gymnasium.Env[Any, Any]
_Reset: TypeAlias = Future[tuple[object, Info]]


class CachedEnvWrapper(Gym):
    """One env over several interchangeable instances, which take turns and reset in the background.

    `reset(seed=s)` makes all later episodes reproducible. A reset with a seed, or with other
    `options` than the last one had, cannot use a prepared instance and so takes the full time.
    """

    def __init__(
        self, envs: Sequence[Gym], num_threads: int = 2, executor: Executor | None = None
    ) -> None:
        if not isinstance(envs, Iterable):
            raise TypeError(f"CachedEnvWrapper needs a list of envs, got {type(envs).__name__}")
        self.envs = list(envs)
        _check_instances(self.envs)
        arguments.whole_number(num_threads, "num_threads")
        if "ProcessPool" in type(executor).__name__:
            raise TypeError("a process pool would reset copies: use CachedEnvWrapper.in_processes")
        first = self.envs[0]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.metadata = first.metadata
        self.render_mode = first.render_mode
        self._executor = executor or Background(num_threads)
        self._resets: list[_Reset | None] = [None] * len(self.envs)
        self._options: Info | None = None
        self._current: int | None = None
        self._running = self._closed = False

    @classmethod
    def in_processes(
        cls, env_fn: EnvFn | None, size: int, env_kwargs: dict[str, Any] | None = None
    ) -> "CachedEnvWrapper":
        """Keep `size` instances in a worker each: for resets that hold the GIL, and for Retro."""
        check_room(arguments.whole_number(size, "size"), in_own_workers=True)
        builders = Background(size)
        builds = [builders.submit(_in_worker, env_fn, env_kwargs) for _ in range(size)]
        with ExitStack() as on_error:
            wait_for(builds)
            builders.stop(patience=1.0)
            for build in builds:
                if not build.exception():
                    on_error.callback(build.result().close)
            cached = cls([build.result() for build in builds], num_threads=size)
            on_error.pop_all()
        return cached

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        self._check_open()
        super().reset(seed=seed)
        size = len(self.envs)
        options = options or None
        self._running = False
        if (
            self._current is None
            or seed is not None
            or not _are_same_options(options, self._options)
        ):
            wait_for([reset for reset in self._resets if reset])
            with HeldInterrupts():
                self._current = 0
                self._options = copy_containers(options)
                for index in range(size):
                    # The first gets the seed itself, so that episode 1 is that of a lone instance.
                    self._prepare(index, seed if index == 0 else self._draw_seed())
        elif self._resets[self._current] is None:  # else the last reset() was interrupted
            with HeldInterrupts():
                self._prepare(self._current, None)
                self._current = (self._current + 1) % size
        reset = self._resets[self._current]
        wait_for([reset])  # type: ignore[list-item]
        with HeldInterrupts():
            self._resets[self._current] = None
            ob, info = reset.result()  # type: ignore[union-attr]
            self._running = True
        return ob, info

    def step(self, action: object) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        return self._instance().step(action)

    def render(self) -> Any:
        return self._instance().render()

    def close(self) -> None:
        with HeldInterrupts():
            if not self._closed:
                self._closed = True
                self._close_instances()

    def _close_instances(self) -> None:
        running = [reset for reset in self._resets if reset and not reset.cancel()]
        for env, reset in zip(self.envs, self._resets, strict=True):
            if isinstance(env, ToGymEnv):
                for _, batch in batches_in(env.env) if reset else ():
                    batch.give_up_calls()
                env.env.begin_close()
        closers = [
            partial(_close_after, *pair) for pair in zip(self._resets, self.envs, strict=True)
        ]
        if isinstance(self._executor, Background):  # the user's executor stays theirs
            closers.append(partial(self._executor.stop, 0.2))
        close_all([partial(wait_for, running, CLOSE_TIMEOUT), *closers])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.envs)} instances of {self.envs[0]})"

    def _prepare(self, index: int, seed: int | None) -> None:
        self._resets[index] = self._executor.submit(_reset, self.envs[index], seed, self._options)

    def _draw_seed(self) -> int:
        return int(self.np_random.integers(2**31))

    def _instance(self) -> Gym:
        self._check_open()
        if not self._running or self._current is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        return self.envs[self._current]

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the env is closed")


class _InstanceBatch(LockstepBatch):
    """Its rewards become Python floats, so none is rounded on the way."""

    _REW_DTYPE = "float64"


def _close_after(reset: _Reset | None, env: Gym) -> None:
    if reset and not reset.done():  # closing it now would pull it from under its reset
        reset.add_done_callback(lambda _: env.close())
        raise TimeoutError(f"{env} is still in its reset(), and is closed only if that ends")
    env.close()


def _in_worker(env_fn: EnvFn | None, env_kwargs: dict[str, object] | None) -> ToGymEnv:
    batch = launch(_InstanceBatch, 1, env_fn, env_kwargs, Placement({}, use_subproc=True))
    env = LockstepEnv(batch)
    close_with(env, batch)
    return ToGymEnv(env)


def _reset(env: Gym, seed: int | None, options: Info | None) -> tuple[object, Info]:
    return env.reset(seed=seed, options=copy_containers(options))


def _are_same_options(options: Info | None, others: Info | None) -> bool:
    return data_equivalence(options, others, exact=True)


def _check_instances(envs: list[Gym]) -> None:
    if not envs:
        raise ValueError("CachedEnvWrapper needs at least one env")
    for index, env in enumerate(envs):
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"instance {index} is a {type(env).__name__}, not a gymnasium.Env")
        if any(env.unwrapped is other.unwrapped for other in envs[:index]):
            raise ValueError(f"instance {index} is in the list twice")
        for name in "observation_space", "action_space":
            if space_to_type(getattr(env, name)) != space_to_type(getattr(envs[0], name)):
                raise ValueError(f"instance {index} has another {name} than instance 0")
