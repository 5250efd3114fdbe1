"""A slot runs one env of a shard, and writes what it returns into its rows of the batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableSequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from gym3lite._engine.buffers import Buffers
from gym3lite._values.aliases import Array, EnvVisitor, Info, Options, StepResult
from gym3lite._values.arguments import MethodArguments, ResetArguments, one_per_row, split_call
from gym3lite._values.copying import KeptObjects, detach_info
from gym3lite._values.leaves import as_reward, write_rows
from gym3lite._values.padding import RowPadding
from gym3lite._values.results import make_room_for_ending, waiting_rows
from gym3lite._values.rows import is_idle
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType


class BadResultError(ValueError):
    """What an env returned does not fit its rows."""


class Described(Protocol):
    """Tells what one row's values look like."""

    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]


class Successor(NamedTuple):
    """What takes a slot's place when its episode ends.

    :param slot: None if its env can be built only once the old one is closed
    """

    task: int
    recipe: object
    seed: int | None
    slot: "Slot | None"


class Slot(ABC):
    """One env, and its `num` rows. Every list here has one entry for each of those rows.

    :param index: its place among the slots of the whole batch
    :ivar env: as the factory built it, with no padding
    :ivar games: which of its rows are those of each multi-agent game
    :ivar candidate: has been built to succeed it, but the caller has not agreed yet
    """

    def __init__(self, index: int, env: Described, num: int) -> None:
        self.index, self.num, self.rew_shape = index, num, env.rew_shape
        self.env: Any = env
        self.games: list[slice] = []
        self.awaits_first_reset = True
        self.successor: Successor | None = None
        self.candidate: Slot | None = None
        self._resets_deferred = self._is_closed = False
        # What the next step does in place of taking its action.
        self._pending_reset: Callable[[], None] | None = None
        # In a replacement, until a step has reported the loss: its cause, and the last infos.
        self._loss_cause: str | None = None
        self._infos_before_loss: list[Info] = []

    def attach(self, buffers: Buffers, first_row: int) -> None:
        self.rows = slice(first_row, first_row + self.num)
        self._buffers, self._ob, self._ac = buffers, buffers.layout.ob, buffers.layout.ac

    def take_over(self, cause: str, infos: list[Info]) -> None:
        """Stand in for an env that was lost: show what it showed, and truncate at the next step."""
        self._loss_cause, self._infos_before_loss = cause, infos
        self._pending_reset = self._report_loss

    def defer_resets(self, *, enabled: bool) -> None:
        self._resets_deferred = enabled

    def waits_for_reset(self) -> bool:
        """Whether its next step would only begin an episode."""
        return not self._loss_cause and self.episode_is_over()

    def begin(self, seed: int | None) -> None:
        """Begin the first episode now."""
        self.start(seed, after_loss=False)
        self.ensure_reset()

    def close(self) -> None:
        with ExitStack() as closing:
            for spare in self.candidate, self.successor and self.successor.slot:
                if spare:
                    closing.callback(spare.close)
            self.close_env()

    def close_env(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.env.close()

    def _refuse_if_lost(self) -> None:
        if self._loss_cause:
            raise RuntimeError("its state was lost in a restart: act() or reset() first")

    @abstractmethod
    def _report_loss(self) -> None:
        """End the lost episodes as truncated."""

    @abstractmethod
    def start(self, seed: int | None, *, after_loss: bool) -> None:
        """Begin the first episode, unless that can wait: there is no seed, and no env was lost."""

    @abstractmethod
    def ensure_reset(self) -> None:
        """Begin the first episode, if nothing has yet."""

    @abstractmethod
    def step(self) -> None:
        """Take the actions that are in the buffers."""

    @abstractmethod
    def step_without_reset(self) -> bool:
        """`step`, but with no reset after it, if that can be helped. Return whether it ended."""

    @abstractmethod
    def show_ending(self, rew: Array, infos: list[Info]) -> None:
        """Show the episode that has just begun as the one after another env's last step."""

    @abstractmethod
    def episode_is_over(self) -> bool:
        """Whether the first row shows an episode's last step, and waits for its reset."""

    @abstractmethod
    def infos(self) -> list[Info]: ...

    @abstractmethod
    def reset(self, given: ResetArguments) -> None: ...

    @abstractmethod
    def callmethod(self, name: str, given: MethodArguments) -> Any: ...

    @abstractmethod
    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]: ...

    @abstractmethod
    def get_state(self) -> list[bytes]: ...

    @abstractmethod
    def check_saveable(self) -> None:
        """Raise what `get_state` would, as far as that can be told before the first reset."""

    @abstractmethod
    def check_state(self, states: list[bytes]) -> None:
        """Raise ValueError for a state that `set_state` would refuse, if that is easy to tell."""

    @abstractmethod
    def set_state(self, states: list[bytes]) -> None: ...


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


class EnvSlot(Slot):
    """Passes each call on to an Env, and then copies what that shows into the batch."""

    def __init__(self, index: int, env: Env) -> None:
        super().__init__(index, env, env.num)
        self._env, self.games = env, env._rows_of_games()
        if env.resets_deferred:  # the batch decides that
            env.defer_resets(enabled=False)
        # Those of the step that ended the episodes of a lost or replaced Env, until the next.
        self._ending_infos: list[Info] | None = None
        self._ending_rew: Array | None = None

    def start(self, seed: int | None, *, after_loss: bool) -> None:
        try:
            if seed is not None:
                self._env.reset(seed=seed)
        except NotSupportedError as error:
            if not after_loss:
                raise NotSupportedError(f"{error}, so it cannot be given a seed") from None
        self.awaits_first_reset = not after_loss
        self._publish()

    def ensure_reset(self) -> None:
        self.awaits_first_reset = False
        self._publish()  # the Env resets itself when it is observed

    def step(self) -> None:
        self._ending_infos = self._ending_rew = None
        if self._pending_reset:
            self._pending_reset()
        else:
            self._env.act(self._ac.take(self._buffers.ac, self.rows))
            self._publish()

    def step_without_reset(self) -> bool:
        self.step()
        return bool(self._buffers.first[self.rows].all()) or self.episode_is_over()

    def show_ending(self, rew: Array, infos: list[Info]) -> None:
        pairs = zip(infos, self.infos(), strict=True)
        self._ending_infos = [{**ending, "reset_info": start} for ending, start in pairs]
        self._buffers.rew[self.rows] = self._ending_rew = rew

    def _publish(self) -> None:
        if self._pending_reset:  # the rows go on showing the lost Env
            return
        if self.awaits_first_reset and self._env.awaits_first_reset:
            return
        self.awaits_first_reset = False
        rew, ob, first = self._env._observe_without_copies()
        rew = rew if self._ending_rew is None else self._ending_rew
        buffers, size = self._buffers, (self.num,)
        try:
            buffers.rew[self.rows] = buffers.layout.rew.convert(rew, size)
            buffers.first[self.rows] = buffers.layout.first.convert(first, size)
            write_rows(buffers.ob, self.rows, self._ob.observations(ob, self.num))
        except ValueError as error:
            raise BadResultError(error) from None

    def _report_loss(self) -> None:
        ending = {"restarted": self._loss_cause, "terminated": False, "truncated": True}
        self._ending_infos = [
            {**ending, "final_ob": self._ob.take(self._buffers.ob, row)}
            for row in range(self.rows.start, self.rows.stop)
        ]
        self._loss_cause, self._pending_reset = None, self._publish_new_env
        if not self._resets_deferred:
            for info, reset_info in zip(self._ending_infos, self._env.get_info(), strict=True):
                info["reset_info"] = reset_info
            self._publish_new_env()
        self._report_agents(self._ending_infos)
        self._buffers.rew[self.rows] = 0.0
        self._buffers.first[self.rows] = not self._resets_deferred

    def _report_agents(self, infos: list[Info]) -> None:
        """In the report of a loss: tell which are alive. An idle row has lost no episode."""
        was_idle = is_idle(self._infos_before_loss, self.games)
        for row in (row for rows in self.games for row in range(rows.start, rows.stop)):
            infos[row]["alive"] = infos[row].get("reset_info", {}).get("alive", False)
            if was_idle[row] and not self._resets_deferred:
                del infos[row]["terminated"], infos[row]["truncated"], infos[row]["final_ob"]

    def _publish_new_env(self) -> None:
        self._pending_reset = None
        self._publish()

    def episode_is_over(self) -> bool:
        return bool(waiting_rows(self._buffers.first[self.rows], self.infos()[:1]))

    def infos(self) -> list[Info]:
        if self._loss_cause:
            return self._infos_before_loss
        if self.awaits_first_reset:
            return [{} for _ in range(self.num)]
        infos = self._ending_infos or self._env.get_info()
        return [detach_info(info) for info in one_per_row(infos, self.num, "get_info()'s result")]

    def reset(self, given: ResetArguments) -> None:
        seeds, options, mask = given
        if self._pending_reset and not all(mask):
            raise NotSupportedError(
                "all its rows were lost in a restart: act(), or reset() them all"
            )
        self._env.reset(seed=seeds, options=options, mask=mask)
        if all(mask):
            self._forget_loss()
        elif self._ending_infos:
            rows = zip(self._env.get_info(), self._ending_infos, mask, strict=True)
            self._ending_infos = [new if chosen else old for new, old, chosen in rows]
        self._publish()

    def _forget_loss(self) -> None:
        self._loss_cause = self._pending_reset = self._ending_infos = self._ending_rew = None

    def callmethod(self, name: str, given: MethodArguments) -> Any:
        try:
            return self._env.callmethod(name, *given.args, **given.kwargs)
        finally:
            self._publish()

    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]:
        try:
            return self._env.call_on_envs(functions)
        finally:
            self._publish()

    def defer_resets(self, *, enabled: bool) -> None:
        self._env.defer_resets(enabled=enabled)
        super().defer_resets(enabled=enabled)

    def get_state(self) -> list[bytes]:
        self._refuse_if_lost()
        return self._env.get_state()

    def check_saveable(self) -> None:
        if not self.awaits_first_reset:
            self._env.get_state()

    def check_state(self, states: list[bytes]) -> None:
        """Only the Env knows its format. If it refuses a state, the batch is rolled back."""

    def set_state(self, states: list[bytes]) -> None:
        self._env.set_state(states)
        self._forget_loss()
        self._publish()


class PaddedSingleEnv:
    """Its saved states hold no padding, so they fit the same env in any batch."""

    def __init__(self, inner: SingleEnv, ob_space: ValType, ac_space: ValType) -> None:
        self.ob_space, self.ac_space, self.rew_shape = ob_space, ac_space, inner.rew_shape
        self.env, self._inner, self._inner_step = inner.env, inner, inner.step
        self._ob = RowPadding(inner.ob_space, ob_space, "ob")
        self._pad, self._cut = self._ob.padder(), RowPadding(inner.ac_space, ac_space, "ac").cut
        self.step: Callable[[object], StepResult] = self._step

    def _step(self, action: object) -> StepResult:
        ob, rew, terminated, truncated, info = self._inner_step(self._cut(action))
        return self._checked_pad(ob), rew, terminated, truncated, info

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        ob, info = self._inner.reset(seed, options)
        return self._checked_pad(ob), info

    def _checked_pad(self, ob: object) -> object:
        try:
            return self._pad(ob)
        except ValueError as error:
            raise BadResultError(error) from None

    def method(self, name: str) -> Callable[..., object]:
        return self._inner.method(name)

    def save(self, shown: Info) -> bytes:
        return self._inner.save(_with_obs(shown, self._ob.unpad))

    def check_saveable(self) -> None:
        self._inner.check_saveable()

    def check(self, state: bytes) -> None:
        self._inner.check(state)

    def load(self, state: bytes) -> Info:
        return _with_obs(self._inner.load(state), self._ob.pad_anew)

    def close(self) -> None:
        self._inner.close()


def _with_obs(shown: Info, change: Callable[[object], object]) -> Info:
    """What a slot shows, with its observation and any final one changed."""
    changed = {**shown, "ob": change(shown.get("ob"))}
    info = shown.get("info")
    if info and "final_ob" in info and (shown.get("first") or shown.get("ended")):
        changed["info"] = {**info, "final_ob": change(info["final_ob"])}
    return changed
