"""Step many actions from saved states, for planners."""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine import limits
from gym3lite._engine.launch import close_with, launch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.simulation import STEP_PARTS, Job, JobResults, ReplayPaths, SimulatorBatch
from gym3lite._interrupts.background import Background
from gym3lite._snapshots import reseed
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, Bools, EnvFn, Info, Options, Seed
from gym3lite._values.arguments import is_list
from gym3lite._values.leaves import Tree, write_rows
from gym3lite.env import Closing
from gym3lite.errors import NotSupportedError

__all__ = ["BatchSimulator", "BatchStep", "Rollout"]

_LEAST_BYTES_PER_PAIR = 1024  # its job, its outcome and its state


class BatchStep(NamedTuple):
    """The result of each pair of an action and a state. `rew` is float64."""

    states: list[bytes]
    ob: Any
    rew: NDArray[np.float64]
    terminated: Bools
    truncated: Bools
    infos: list[Info]


class Rollout(NamedTuple):
    """The result of each sequence. `rew` is float64 of shape (batch, time), and 0 past `lengths`.

    For each name in `keep`, `steps` has a list with each sequence's values after each of its steps.
    """

    states: list[bytes]
    ob: Any
    rew: NDArray[np.float64]
    lengths: NDArray[np.int64]
    terminated: Bools
    truncated: Bools
    infos: list[Info]
    steps: dict[str, list[Any]]


class BatchSimulator(Closing):
    """One simulator per worker, any of which can continue from any state.

    Nothing resets by itself: from a state whose episode is over, every action leads to that same
    state with reward 0. The arguments are as in `vectorize_gym`.

    :param check_replay: replay some of the first steps, and refuse an env that restores inexactly
    """

    @takes_worker_options
    def __init__(
        self,
        env_fn: EnvFn | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        *,
        use_subproc: bool = True,
        render_mode: str | None = None,
        check_replay: bool = True,
        **options: Unpack[WorkerOptions],
    ) -> None:
        placement = Placement(options, use_subproc=use_subproc)
        if placement.recycle_after:
            raise ValueError("recycle_after counts episodes, and BatchSimulator plays only parts")
        self.num_workers = (use_subproc and placement.num_workers) or placement.default_workers()
        placement.num_workers = self.num_workers
        self._batch = launch(
            SimulatorBatch, self.num_workers, env_fn, env_kwargs, placement, render_mode=render_mode
        )
        close_with(self, self._batch)
        self._ob, self._ac = self._batch.ob, self._batch.ac
        self.ob_space, self.ac_space = self._ob.type, self._ac.type
        self._state = b""
        self._state_lock = threading.RLock()
        self._batch.replay_paths = ReplayPaths() if check_replay else None
        try:
            if self._batch.rew_shape:
                raise NotSupportedError("BatchSimulator needs one reward per step: scalarise it")
            self._batch.defer_resets(enabled=True)
            self._batch.check_saveable()
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int | None = None, options: Options = None) -> tuple[bytes, Any]:
        """Begin an episode. Return its state, which becomes the current one, and observation."""
        (seed,), (options,), _ = arguments.reset_arguments(seed, options, None, 1)
        with self._changing_state():
            # Going on from the current state's generator keeps the result the same on any worker.
            (outcome,), ob = self._batch.begin_episode(self._state, seed, options)
            self._state = outcome.state
        return outcome.state, self._ob.take(ob, 0)

    def get_state(self) -> bytes:
        """The current state. If there is none yet, `reset()` makes one."""
        if not self._state:
            with self._changing_state():
                if not self._state:
                    self.reset()
        return self._state

    def set_state(self, state: bytes) -> None:
        """Make `state` the current one."""
        with self._changing_state():
            self._batch.play("set_state()", [Job(0, self._states([state], 1)[0], [])])
            self._state = state

    def step(
        self, action: object, state: bytes | None = None, n_repeat_action: int = 1
    ) -> tuple[bytes, Any, float, bool, bool, Info]:
        """Take one action and make the result current. Return BatchStep's fields, unbatched."""
        actions = self._ac.unflatten(self._ac.stack([action]))
        with self._changing_state():
            result = self.step_batch(actions, None if state is None else [state], n_repeat_action)
            self._state = result.states[0]
        ob = self._ob.take(self._ob.flatten(result.ob), 0)
        flags = bool(result.terminated[0]), bool(result.truncated[0])
        return result.states[0], ob, float(result.rew[0]), *flags, result.infos[0]

    @overload
    def step_batch(
        self,
        actions: object,
        states: Sequence[bytes] | None = None,
        n_repeat_action: int | Sequence[int] | Array = 1,
        blocking: Literal[True] = True,
        *,
        seeds: Seed = None,
    ) -> BatchStep: ...

    @overload
    def step_batch(
        self,
        actions: object,
        states: Sequence[bytes] | None = None,
        n_repeat_action: int | Sequence[int] | Array = 1,
        *,
        blocking: Literal[False],
        seeds: Seed = None,
    ) -> Future[BatchStep]: ...

    @overload
    def step_batch(
        self,
        actions: object,
        states: Sequence[bytes] | None = None,
        n_repeat_action: int | Sequence[int] | Array = 1,
        blocking: bool = True,
        *,
        seeds: Seed = None,
    ) -> BatchStep | Future[BatchStep]: ...

    def step_batch(
        self,
        actions: object,
        states: Sequence[bytes] | None = None,
        n_repeat_action: int | Sequence[int] | Array = 1,
        blocking: bool = True,
        *,
        seeds: Seed = None,
    ) -> BatchStep | Future[BatchStep]:
        """Take `actions[i]` from `states[i]` (default: the current state), and return a BatchStep.

        Each action is repeated `n_repeat_action` times or until its episode ends, and the rewards
        add up. With `blocking=False` the result is a `concurrent.futures.Future`.

        :param seeds: one for each pair, or an int that counts up. Each reseeds the env after its
            restore, so that pairs from one state get different random outcomes.
        """
        size = _batch_size(self._ac, actions)
        self._check_room(size, horizon=1)
        leaves = self._ac.actions(actions, size)
        sequences = [[leaf[index : index + 1] for leaf in leaves] for index in range(size)]
        jobs = self._jobs(sequences, states, seeds, n_repeat_action)
        if blocking:
            return self._step_batch(jobs)
        return self._background.submit(self._step_batch, jobs)

    def rollout(
        self,
        action_sequences: object,
        states: Sequence[bytes] | None = None,
        *,
        seeds: Seed = None,
        keep: Collection[str] = (),
    ) -> Rollout:
        """Play each sequence until it or its episode ends.

        :param action_sequences: shaped (batch, time, ...), or a list of sequences of any lengths
        :param seeds: as in `step_batch`
        :param keep: any of "ob", "infos" and "states", for every step in the result's `steps`
        """
        keep = _step_parts(keep)
        first_leaf = self._ac.flatten(action_sequences)[0]
        if size := _length(first_leaf, "batch and time axes"):
            self._check_room(size, _length(first_leaf[0], "batch and time axes"))
        sequences, horizon = _split_sequences(self._ac, action_sequences)
        results = self._batch.play("rollout()", self._jobs(sequences, states, seeds, keep=keep))
        result = self._gather(results, horizon)
        for name in keep:
            result.steps[name] = [outcome.steps[name] for outcome in results.outcomes]
        if "ob" in keep:
            result.steps["ob"] = list(map(self._stack_obs, result.steps["ob"]))
        return result

    def callmethod(
        self, method: str, /, *args: Any, states: Sequence[bytes] | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the env in each of `states`. Each argument has one entry per state.

        The default is the current state alone, which then keeps any change that the method makes.
        """
        if not isinstance(method, str):
            raise TypeError(f"method must be a name, got {method!r}")
        with self._changing_state():
            starts = self._states(states, len(states) if arguments.is_list(states) else 1)
            spans = [slice(index, index + 1) for index in range(len(starts))]
            method_args = arguments.MethodArguments(args, kwargs)
            calls = arguments.split_call(method_args, spans) if spans else []
            jobs = [
                Job(index, state, [], call=(method, calls[index]))
                for index, state in enumerate(starts)
            ]
            outcomes = self._batch.play(f"callmethod({method!r})", jobs).outcomes
            if states is None:
                self._state = outcomes[0].state
        return [arguments.method_results(outcome.result, 1, method)[0] for outcome in outcomes]

    def close(self) -> None:
        try:
            self._batch.close()
        finally:
            if "_background" in vars(self):
                self._background.stop(patience=1.0)

    def __repr__(self) -> str:
        spaces = f"ob_space={self.ob_space}, ac_space={self.ac_space}"
        return f"{type(self).__name__}(num_workers={self.num_workers}, {spaces})"

    def _changing_state(self) -> AbstractContextManager[object]:
        """Makes threads take turns with the current state."""
        self._batch.check()  # in a fork, nobody would ever release the lock
        return self._state_lock

    @cached_property
    def _background(self) -> Background:
        return Background(1)

    def _check_room(self, size: int, horizon: int) -> None:
        ob_bytes, ac_bytes = (
            sum(array.nbytes for array in tree.empty(1)) for tree in (self._ob, self._ac)
        )
        bytes_each = _LEAST_BYTES_PER_PAIR + ob_bytes + horizon * (ac_bytes + 8)
        limits.check_memory(size * bytes_each, f"{size} sequences of {horizon} actions")

    def _step_batch(self, jobs: list[Job]) -> BatchStep:
        step = self._gather(self._batch.play("step_batch()", jobs), 1)
        return BatchStep(
            step.states, step.ob, step.rew[:, 0], step.terminated, step.truncated, step.infos
        )

    def _states(self, states: Sequence[bytes] | None, size: int) -> list[bytes]:
        current = self.get_state()  # the workers' envs need their first reset in any case
        if states is None:
            return [current] * size
        if arguments.is_list(states) and len(states) != size:
            lacks = "state" if len(states) < size else "action"
            raise ValueError(
                f"got {size} actions and {len(states)} states: "
                f"index {min(size, len(states))} has no {lacks}"
            )
        return arguments.row_states(states, size)

    def _jobs(
        self,
        sequences: list[list[Array]],
        states: Sequence[bytes] | None,
        seeds: Seed,
        repeats: object = 1,
        keep: Collection[str] = (),
    ) -> list[Job]:
        size = len(sequences)
        counts = arguments.spread(repeats, size, "n_repeat_action")
        job_seeds = arguments.row_seeds(seeds, size)
        starts = self._states(states, size)
        return [
            Job(
                index,
                state,
                [leaf.copy() for leaf in sequences[index]],
                arguments.whole_number(counts[index], f"n_repeat_action at index {index}"),
                keep,
                None if seed is None else partial(reseed, seed=seed),
            )
            for index, (state, seed) in enumerate(zip(starts, job_seeds, strict=True))
        ]

    def _stack_obs(self, per_step: list[list[Array]]) -> Any:
        obs = self._ob.empty(len(per_step))
        for index, ob in enumerate(per_step):
            write_rows(obs, slice(index, index + 1), ob)
        return self._ob.unflatten(obs)

    def _gather(self, results: JobResults, horizon: int) -> Rollout:
        outcomes = results.outcomes
        rew = np.zeros((len(outcomes), horizon))
        for index, outcome in enumerate(outcomes):
            rew[index, : len(outcome.rewards)] = outcome.rewards
        return Rollout(
            [outcome.state for outcome in outcomes],
            self._ob.unflatten(results.ob),
            rew,
            np.array([len(outcome.rewards) for outcome in outcomes], np.int64),
            np.array([outcome.terminated for outcome in outcomes], bool),
            np.array([outcome.truncated for outcome in outcomes], bool),
            [outcome.info for outcome in outcomes],
            {},
        )


def _step_parts(keep: Any) -> list[str]:
    names = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    if unknown := [name for name in names if name not in STEP_PARTS]:
        raise ValueError(f"keep takes any of {STEP_PARTS}, got {unknown[0]!r}")
    return names


def _batch_size(ac: Tree, actions: object) -> int:
    return _length(ac.flatten(actions)[0], "a batch axis")


def _split_sequences(ac: Tree, sequences: object) -> tuple[list[list[Array]], int]:
    """Each sequence's checked leaves, and the longest length."""
    parts = ac.flatten(sequences)
    size = _length(parts[0], "batch and time axes")
    lengths = [_length(sequence, "batch and time axes") for sequence in parts[0]]
    shape: Any = getattr(parts[0], "shape", ())  # only this tells an empty batch's horizon
    horizon: int = max(lengths, default=shape[1] if len(shape) > 1 else 0)
    if (horizon or not size) and all(length == horizon for length in lengths):
        leaves = ac.actions(sequences, size, horizon)
        return [[leaf[index] for leaf in leaves] for index in range(size)], horizon
    for leaf, part in zip(ac.leaves, parts, strict=True):
        if _length(part, "batch and time axes") != size:
            raise ValueError(f"{leaf.name} has {len(part)} sequences, not {size}")
    ragged = [_one_sequence(ac, parts, index, length) for index, length in enumerate(lengths)]
    return ragged, horizon


def _one_sequence(ac: Tree, parts: list[Any], index: int, length: int) -> list[Array]:
    if not length and not any(_length(part[index], "batch and time axes") for part in parts):
        return ac.stack([])
    try:
        return ac.actions(ac.unflatten([part[index] for part in parts]), length)
    except ValueError as error:
        raise ValueError(f"sequence {index}: {error}") from None


def _length(part: Any, needed: str) -> int:
    if not is_list(part) and not getattr(part, "ndim", 0):
        raise ValueError(f"actions need {needed}")
    return len(part)
