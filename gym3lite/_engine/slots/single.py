"""The slot of a single env, which has one row and does not reset itself."""

from collections.abc import Callable, Iterable, MutableSequence
from typing import Any, Protocol

import numpy as np
from numpy import ndarray

from gym3lite._engine.buffers import Buffers
from gym3lite._engine.slots.base import BadResultError, Described, Slot
from gym3lite._values.aliases import Array, EnvVisitor, Info, Options, StepResult
from gym3lite._values.arguments import MethodArguments, ResetArguments, split_call
from gym3lite._values.copying import KeptObjects, detach_info
from gym3lite._values.leaves import as_reward
from gym3lite._values.results import make_room_for_ending

_NO_INFO: Info = {}  # one object pickles once, and the caller copies each info anyway


class SingleEnv(Described, Protocol):
    """An env with gymnasium's `step` and `reset`, whichever library it comes from."""

    env: Any
    step: Callable[[object], StepResult]

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]: ...
    def method(self, name: str) -> Callable[..., object]: ...
    def save(self, shown: Info) -> bytes: ...
    def check_saveable(self) -> None: ...
    def check(self, state: bytes) -> None: ...
    def load(self, state: bytes) -> Info: ...
    def close(self) -> None: ...


class SingleEnvSlot(Slot):
    """Steps a single env, checks what it returns, and resets it when its episode ends."""

    def __init__(self, index: int, env: SingleEnv) -> None:
        super().__init__(index, env, 1)
        self._env, self._step_env = env, env.step
        self._info: Info | None = None
        self._next_seed: int | None = None

    def attach(self, buffers: Buffers, first_row: int) -> None:
        super().attach(buffers, first_row)
        self._row = first_row
        # For one value, a memoryview is quicker than numpy.
        self._rew: Any = _VectorRewards(buffers) if self.rew_shape else buffers.rew.data
        self._no_rew = np.zeros(self.rew_shape) if self.rew_shape else 0.0
        self._first: Any = buffers.first.data
        self._ob_leaves = list(zip(self._ob.leaves, buffers.ob, strict=True))
        # An observation that is one array of exactly this dtype and shape needs no other check.
        self._ob_row: Any = None
        self._dtype = self._shape = None
        if self._ob.is_leaf and not self._ob.leaves[0].opaque:
            self._ob_row = buffers.ob[0][first_row, ...]
            self._dtype, self._shape = self._ob_row.dtype, self._ob_row.shape

    def start(self, seed: int | None, *, after_loss: bool) -> None:
        if after_loss or seed is not None:
            self._start_episode(seed)
        self._next_seed = seed if after_loss else None  # reporting the loss resets it again

    def ensure_reset(self) -> None:
        if self.awaits_first_reset:
            self._start_episode()

    def step(self) -> None:
        self.step_with(self._ac.take(self._buffers.ac, self._row))

    def step_without_reset(self) -> bool:
        was_deferred, self._resets_deferred = self._resets_deferred, True
        try:
            self.step()
        finally:
            self._resets_deferred = was_deferred
        return self.episode_is_over()

    def show_ending(self, rew: Array, infos: list[Info]) -> None:
        self._buffers.rew[self.rows] = rew
        self._info = {**infos[0], "reset_info": self._info}

    def step_with(self, action: object) -> None:
        self._first[self._row] = False
        self.step_all([self], [action], [0])

    @staticmethod
    def step_all(
        slots: Iterable["SingleEnvSlot"], actions: Iterable[object], status: MutableSequence[int]
    ) -> None:
        """The hot loop, so it makes few calls. `first` must already be false in these rows."""
        for slot, action in zip(slots, actions):  # noqa: B905
            status[0] = slot.index  # the RUNNING_SLOT cell
            if slot._pending_reset:
                slot._pending_reset()
                continue
            ob, rew, terminated, truncated, info = slot._step_env(action)
            if type(ob) is ndarray and ob.dtype is slot._dtype and ob.shape == slot._shape:
                slot._ob_row[...] = ob
            else:
                slot._write_ob(ob)
            try:
                slot._rew[slot._row] = rew
            except TypeError:
                slot._rew[slot._row] = _as_reward(rew)
            if terminated or truncated:
                slot._end_episode(info, terminated=bool(terminated), truncated=bool(truncated))
            elif info or slot._info:
                slot._info = detach_info(info) if info else None  # the next env may reuse it

    @staticmethod
    def infos_of_all(slots: Iterable["SingleEnvSlot"]) -> list[Info]:
        """A quicker `infos`, for slots that stand in for no lost env."""
        return [slot._info or _NO_INFO for slot in slots]

    def _write_ob(self, ob: object) -> None:
        """Checks as `Tree.observations` does, but makes no array for a scalar that always fits."""
        if type(ob) is ndarray and ob.dtype is self._dtype and ob.shape == self._shape:
            self._ob_row[...] = ob
            return
        try:
            parts = [ob] if self._ob.is_leaf else self._ob.flatten(ob, lenient=True)
            for part, (leaf, array) in zip(parts, self._ob_leaves):  # noqa: B905
                fits = type(part) in leaf.scalar_types
                array[self._row] = part if fits else leaf.convert(part, ())
        except ValueError as error:
            raise BadResultError(error) from None

    def _read_ob(self) -> object:
        return self._ob_row.copy() if self._shape else self._ob.take(self._buffers.ob, self._row)

    def _end_episode(self, info: Info | None, *, terminated: bool, truncated: bool) -> None:
        self._first[self._row] = not self._resets_deferred
        self._info = ending = detach_info(make_room_for_ending(info)) if info else {}
        kept = KeptObjects(ending) if info and not self._resets_deferred else None
        ending["terminated"], ending["truncated"] = terminated, truncated
        ending["final_ob"] = self._read_ob()
        if self._resets_deferred:
            self._pending_reset = self._start_episode
        else:
            ending["reset_info"] = self._reset_env(None, None)
            if kept:
                kept.undo_changes()

    def _reset_env(self, seed: int | None, options: Options) -> Info:
        ob, info = self._env.reset(self._next_seed if seed is None else seed, options)
        self._next_seed = None
        self._write_ob(ob)
        return detach_info(info) if info else {}

    def _start_episode(self, seed: int | None = None, options: Options = None) -> None:
        self._info = self._reset_env(seed, options)
        self._rew[self._row], self._first[self._row] = self._no_rew, True
        self._pending_reset = self._loss_cause = None
        self.awaits_first_reset = False

    def _report_loss(self) -> None:
        cause, self._loss_cause, self._pending_reset = self._loss_cause, None, None
        self._rew[self._row] = self._no_rew
        self._end_episode({"restarted": cause}, terminated=False, truncated=True)

    def episode_is_over(self) -> bool:
        return self._pending_reset is not None

    def infos(self) -> list[Info]:
        return self._infos_before_loss if self._loss_cause else [self._info or {}]

    def reset(self, given: ResetArguments) -> None:
        self._start_episode(given.seeds[0], given.options[0])

    def callmethod(self, name: str, given: MethodArguments) -> list[object]:
        ((args, kwargs),) = split_call(given, [slice(0, 1)])
        result = self._env.method(name)(
            *[values[0] for values in args], **{key: values[0] for key, values in kwargs.items()}
        )
        return [result]

    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]:
        return [function(self._env.env) if function else None for function in functions]

    def get_state(self) -> list[bytes]:
        self._refuse_if_lost()
        shown = {
            "ob": self._read_ob(),
            "rew": self._rew[self._row],
            "first": self._first[self._row],
            "info": self._info,
            "ended": self.episode_is_over(),
        }
        return [self._env.save(shown)]

    def check_saveable(self) -> None:
        self._env.check_saveable()

    def check_state(self, states: list[bytes]) -> None:
        self._env.check(states[0])

    def set_state(self, states: list[bytes]) -> None:
        shown = self._env.load(states[0])
        try:
            self._write_ob(shown["ob"])
            self._rew[self._row] = shown["rew"]
            self._first[self._row] = shown["first"] and not shown["ended"]  # older ones have both
            self._info = shown["info"] and {**shown["info"]}
            has_ended = shown["ended"]
        except (KeyError, TypeError) as error:
            raise ValueError(f"the state is corrupt: {error!r}") from error
        self._pending_reset = self._start_episode if has_ended else None
        self._loss_cause = self._next_seed = None


class _VectorRewards:
    """The batch's rewards by row. A write is checked, since numpy would broadcast one number."""

    def __init__(self, buffers: Buffers) -> None:
        self._array, self._leaf = buffers.rew, buffers.layout.rew

    def __getitem__(self, row: int) -> object:
        return self._array[row].copy()

    def __setitem__(self, row: int, value: object) -> None:
        try:
            self._array[row] = self._leaf.convert(value, ())
        except ValueError as error:
            raise BadResultError(f"{error}: for one number, set its reward_space to None") from None


def _as_reward(value: object) -> float:
    try:
        return as_reward(value)
    except ValueError as error:
        remedy = ": for a vector, set reward_space in the outermost class that changes steps"
        raise BadResultError(f"{error}{remedy if np.size(value) > 1 else ''}") from None  # type: ignore[arg-type]
