"""A slot runs one env of a shard, and writes each of its results into its rows of the batch."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableSequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy import ndarray

from gym3lite._engine.buffers import FIRST, HAS_FINAL_OB, TERMINATED, TRUNCATED, Buffers
from gym3lite._engine.info_tables import OF_LAST_STEP, OF_RESET, OF_STEP, Entry, Tables, flat_schema
from gym3lite._values.aliases import EnvVisitor, Info, Options, SingleStep
from gym3lite._values.arguments import MethodArguments, ResetArguments, one_per_row, split_call
from gym3lite._values.copying import IMMUTABLE, detach_info
from gym3lite._values.leaves import Tree, as_reward, write_rows
from gym3lite._values.results import FINAL_OB_REMEDY, SAME_GAME, StepResult
from gym3lite._values.rows import games_in
from gym3lite.env import Env, observe_without_copies, read_step
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

# The info of each of some rows; and by place among those, the infos of their automatic resets.
RowInfos: TypeAlias = tuple[list[Info], dict[int, Info]]
_NUMBER_TYPES = IMMUTABLE - {str, bytes, type(None)}
_NO_FLAGS = bytes(4)
FROM_ROWS = object()  # in place of an action: take the one in the buffers


class BadResultError(ValueError):
    """What an env returned does not fit its rows."""


class SingleEnv(Protocol):
    """An env with gymnasium's `step` and `reset`, whichever library it comes from.

    :ivar autoresets: if not, it is simply stepped again after its episode has ended
    :ivar is_verbatim: `before_casts` keeps what the arrays would change, as for a drop-in
    """

    env: Any
    ob_space: ValType
    ac_space: ValType
    rew_shape: tuple[int, ...]
    autoresets: bool
    is_verbatim: bool
    step: Callable[[object], SingleStep]

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]: ...
    def before_casts(
        self, ob: object, rew: object, info: Info | None, *, has_ended: bool
    ) -> tuple[object, Info | None]: ...
    def method(self, name: str) -> Callable[..., object]: ...
    def save(self, result: Info) -> bytes: ...
    def check_saveable(self) -> None: ...
    def check(self, state: bytes) -> None: ...
    def load(self, state: bytes) -> Info: ...
    def close(self) -> None: ...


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
    :ivar candidate: has been built to succeed it, but the caller has not agreed yet
    """

    def __init__(self, index: int, env: SingleEnv | Env, num: int) -> None:
        self.index = index
        self.num = num
        self.env: Any = env
        self.awaits_first_reset = True
        self.successor: Successor | None = None
        self.candidate: Slot | None = None
        self.resets_deferred = False
        self._is_closed = False
        # What the next step does in place of taking its action.
        self._pending_reset: Callable[[], None] | None = None
        self._loss_cause: str | None = None  # after a restart, until a step has reported it
        self._had_ended = False  # so that the restart has cut off no episode

    def attach(self, buffers: Buffers, first_row: int) -> None:
        self.rows = slice(first_row, first_row + self.num)
        self._buffers = buffers
        self._ob, self._ac = buffers.layout.ob, buffers.layout.ac

    def read(self) -> StepResult:
        """What its rows show, but for the observations."""
        result = self._buffers.read(self.rows)
        infos, reset_infos = self.infos()
        result.infos, result.reset_infos = dict(enumerate(infos)), dict(reset_infos)
        return result

    def take_over(self, cause: str, infos: RowInfos) -> None:
        """Stand in for an env that was lost: show what it showed, and truncate at the next step."""
        self._had_ended = self._all_rows_wait()
        self._loss_cause = cause
        self._pending_reset = self._begin_after_loss if self._had_ended else self._report_loss
        self._show_infos(infos)

    def _begin_after_loss(self) -> None:
        cause = self._loss_cause or ""
        self._show_new_episode()
        self.show_restart(cause)

    def show_restart(self, cause: str) -> None:
        infos, reset_infos = self.infos()
        self._show_infos(([{**info, "restarted": cause} for info in infos], reset_infos))

    @property
    def is_lost(self) -> bool:
        return self._loss_cause is not None

    def shows_first(self) -> bool:
        return bool(self._buffers.first[self.rows].all())

    def _all_rows_wait(self) -> bool:
        flags = self._buffers.flags[self.rows].tolist()
        return all((terminated or cut) and not first for first, terminated, cut, _ in flags)

    def defer_resets(self, *, enabled: bool) -> None:
        self.resets_deferred = enabled

    def episode_is_over(self) -> bool:
        """Whether its rows show an episode's last step, and wait for their reset."""
        return self.is_lost or self._all_rows_wait()

    def waits_for_reset(self) -> bool:
        """Whether its next step would only begin an episode."""
        return self._had_ended if self.is_lost else self._all_rows_wait()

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

    def check_saveable(self) -> None:  # noqa: B027
        """Raise what `get_state` would, as far as that can be told before the first reset."""

    def check_state(self, states: list[bytes]) -> None:  # noqa: B027
        """Raise ValueError for a state that `set_state` would refuse, if that is easy to tell."""

    def save_old_envs_rows(self) -> Info | None:
        """What its rows show of an earlier env, unless `get_state` holds that."""
        return None

    def restore_old_envs_rows(self, saved: Info) -> None:  # noqa: B027
        """Call this after `set_state`."""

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
    def step_without_reset(self, action: object = FROM_ROWS) -> bool:
        """`step`, but with no reset after it, if that can be helped. Return whether it ended."""

    @abstractmethod
    def show_ending(self, ending: StepResult) -> None:
        """Show the episode that has just begun as the one after another env's last step."""

    @abstractmethod
    def infos(self) -> RowInfos: ...

    @abstractmethod
    def reset(self, given: ResetArguments) -> None: ...

    @abstractmethod
    def callmethod(self, name: str, given: MethodArguments) -> Any: ...

    @abstractmethod
    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]: ...

    @abstractmethod
    def get_state(self) -> list[bytes]: ...

    @abstractmethod
    def set_state(self, states: list[bytes]) -> None: ...

    @abstractmethod
    def _show_infos(self, infos: RowInfos) -> None: ...

    @abstractmethod
    def _show_new_episode(self) -> None:
        """Go on from an episode's last step, which a lost env has taken."""

    @abstractmethod
    def _report_loss(self) -> None:
        """End the lost episodes as truncated."""


class SingleEnvSlot(Slot):
    """Steps a single env, checks what it returns, and resets it when its episode ends."""

    def __init__(self, index: int, env: SingleEnv) -> None:
        super().__init__(index, env, 1)
        self._env = env
        self._step_env = env.step
        # `_info` is not None while there is a `_reset_info`, so the hot loop tests only the one.
        self._info: Info | None = None
        self._reset_info: Info | None = None
        # The last info that was nothing but numbers, and its schema while it is still `_info`.
        self._flat_info: Info = {}
        self._schema: Any = None
        self._next_seed: int | None = None
        self._holds_reset = False

    def attach(self, buffers: Buffers, first_row: int) -> None:
        super().attach(buffers, first_row)
        self._row = first_row
        # For one value, a memoryview is quicker than numpy.
        rew_shape = self._env.rew_shape
        self._rew: Any = _VectorRewards(buffers) if rew_shape else buffers.rew.data
        # Unlike a memoryview, `struct` refuses a number that would become infinite.
        self._write_rew: Callable[[Any], None] = partial(self._rew.__setitem__, first_row)
        if not rew_shape:
            pack_into = struct.Struct(f"={buffers.rew.dtype.char}").pack_into
            self._write_rew = partial(pack_into, buffers.rew.data, first_row * buffers.rew.itemsize)
        self._no_rew = np.zeros(rew_shape) if rew_shape else 0.0
        self._flags: Any = buffers.flags[first_row].view(np.uint8).data
        self._ob_leaves = list(zip(self._ob.leaves, buffers.ob, strict=True))
        self._final_leaves = list(zip(buffers.ob, buffers.final_ob, strict=True))
        self._number_types = frozenset() if rew_shape else _NUMBER_TYPES
        # An array of exactly this dtype and shape, or else an int, needs no other check.
        self._ob_row: Any = None
        self._dtype = self._shape = self._int_type = None
        leaf = self._ob.leaves[0] if self._ob.is_leaf else None
        if leaf and leaf.shape and not leaf.opaque:
            self._ob_row = buffers.ob[0][first_row]
            self._dtype, self._shape = self._ob_row.dtype, leaf.shape
        elif leaf and leaf.is_int:
            self._ob_row = buffers.ob[0][self.rows].data
            self._int_type = int

    def start(self, seed: int | None, *, after_loss: bool) -> None:
        if after_loss or seed is not None:
            self._start_episode(seed)
        self._next_seed = seed if after_loss else None  # reporting the loss resets it again

    def ensure_reset(self) -> None:
        if self.awaits_first_reset:
            self._start_episode()

    def step(self) -> None:
        self.step_with(self._ac.take(self._buffers.ac, self._row))

    def step_with(self, action: object) -> None:
        self._flags[:] = _NO_FLAGS
        self.step_all([self], [action], [0])

    def step_without_reset(self, action: object = FROM_ROWS) -> bool:
        self._holds_reset = True
        try:
            self.step() if action is FROM_ROWS else self.step_with(action)
        finally:
            self._holds_reset = False
        return self.episode_is_over()

    def waits_for_reset(self) -> bool:
        return self._pending_reset is not None and super().waits_for_reset()

    @staticmethod
    def step_all(
        slots: Iterable["SingleEnvSlot"], actions: Iterable[object], status: MutableSequence[int]
    ) -> None:
        """The hot loop, so it makes few calls. The flags of these rows must already be cleared."""
        for slot, action in zip(slots, actions):  # noqa: B905
            status[0] = slot.index  # the RUNNING_SLOT cell
            if slot._pending_reset:
                slot._pending_reset()
                continue
            ob, rew, terminated, truncated, info = slot._step_env(action)
            if type(rew) not in slot._number_types:
                rew, info = slot._write_unusual(ob, rew, info, has_ended=terminated or truncated)
            elif type(ob) is ndarray and ob.dtype is slot._dtype and ob.shape == slot._shape:
                slot._ob_row[...] = ob
            elif type(ob) is slot._int_type and -(2**63) <= ob < 2**63:
                slot._ob_row[0] = ob
            else:
                rew, info = slot._write_unusual(ob, rew, info, has_ended=terminated or truncated)
            try:
                slot._write_rew(rew)
            except (OverflowError, struct.error):
                text = f"the reward is {rew}, which {slot._buffers.rew.dtype} cannot hold"
                raise BadResultError(text) from None
            if terminated or truncated:
                slot._end_episode(info, terminated=bool(terminated), truncated=bool(truncated))
            elif info:  # which is copied, since the next env may reuse it
                slot._schema = flat_schema(OF_STEP, *info, *map(type, info.values()))
                if slot._schema:
                    slot._info = slot._flat_info = {**info}
                else:
                    slot._info = detach_info(info)
                slot._reset_info = None
            elif slot._info is not None:
                slot._info = slot._reset_info = None

    def _write_unusual(
        self, ob: object, rew: object, info: Info | None, *, has_ended: bool
    ) -> tuple[Any, Info | None]:
        """Write an observation that needs checks or casts. Return the reward and the info."""
        rew, info = self._env.before_casts(ob, rew, info, has_ended=has_ended)
        # A drop-in passes that on in the info, and shows the next episode's observation.
        if not (ob is None and has_ended and self._env.is_verbatim and not self.resets_deferred):
            self._write_ob(ob)
        if self._env.rew_shape or type(rew) in _NUMBER_TYPES:
            return rew, info
        if not isinstance(rew, ndarray) and hasattr(rew, "__float__"):  # numpy 1 would warn
            with suppress(TypeError):
                return float(rew), info
        return _as_reward(rew), info

    @staticmethod
    def infos_of_all(
        slots: list["SingleEnvSlot"], rows: Iterable[int], tables: Tables | None
    ) -> list[Entry]:
        """A quicker `Shard.infos`."""
        entries = []
        schema: Any = None
        for slot, row in zip(slots, rows):  # noqa: B905
            info = slot._info
            if info is None:
                continue
            if info is slot._flat_info and tables is not None:
                if slot._schema is not schema:
                    schema = slot._schema
                    records = tables.setdefault(schema.pickled, bytearray())
                records += schema.pack(row, *info.values())
                continue
            if info:
                entries.append((OF_LAST_STEP if slot._flags[HAS_FINAL_OB] else OF_STEP, row, info))
            if slot._reset_info:
                entries.append((OF_RESET, row, slot._reset_info))
        return entries

    def infos(self) -> RowInfos:
        return [self._info or {}], {0: self._reset_info} if self._reset_info else {}

    def _show_infos(self, infos: RowInfos) -> None:
        self._info, self._reset_info = infos[0][0], infos[1].get(0)

    def show_ending(self, ending: StepResult) -> None:
        self._buffers.rew[self.rows] = ending.rew
        self._buffers.flags[self._row] = (
            True,
            ending.terminated[0],
            ending.truncated[0],
            bool(ending.final_obs),
        )
        self._info, self._reset_info = ending.infos[0], self._info

    def _write_ob(self, ob: object) -> None:
        """Checks as `Tree.observations` does, but makes no array for a scalar that always fits."""
        if type(ob) is ndarray and ob.dtype is self._dtype and ob.shape == self._shape:
            self._ob_row[...] = ob
            return
        if type(ob) is self._int_type and -(2**63) <= ob < 2**63:
            self._ob_row[0] = ob
            return
        try:
            parts = [ob] if self._ob.is_leaf else self._ob.flatten(ob, lenient=True)
            for part, (leaf, array) in zip(parts, self._ob_leaves):  # noqa: B905
                fits = type(part) in leaf.scalar_types
                array[self._row] = part if fits else leaf.convert(part, ())
        except ValueError as error:
            raise BadResultError(error) from None

    def _keep_ob_as_final(self) -> None:
        for ob, final_ob in self._final_leaves:
            final_ob[self._row] = ob[self._row]
        self._flags[HAS_FINAL_OB] = True

    def _end_episode(self, info: Info | None, *, terminated: bool, truncated: bool) -> None:
        self._flags[TERMINATED], self._flags[TRUNCATED] = terminated, truncated
        self._keep_ob_as_final()
        self._info = detach_info(info) if info else {}
        self._reset_info = None
        if self.resets_deferred or self._holds_reset:
            is_stepped_again = self.resets_deferred and not self._env.autoresets
            self._pending_reset = None if is_stepped_again else self._start_episode
            return
        self._flags[FIRST] = True
        self._reset_info = self._reset_env(None, None)

    def _reset_env(self, seed: int | None, options: Options) -> Info:
        ob, info = self._env.reset(self._next_seed if seed is None else seed, options)
        self._next_seed = None
        self._write_ob(ob)
        return detach_info(info) if info else {}

    def _start_episode(self, seed: int | None = None, options: Options = None) -> None:
        self._info = self._reset_env(seed, options)
        self._rew[self._row] = self._no_rew
        self._flags[:] = _NO_FLAGS
        self._flags[FIRST] = True
        self._reset_info = self._pending_reset = self._loss_cause = None
        self.awaits_first_reset = False

    def _show_new_episode(self) -> None:
        self._start_episode()

    def _report_loss(self) -> None:
        cause = self._loss_cause
        self._loss_cause = self._pending_reset = None
        self._rew[self._row] = self._no_rew
        self._end_episode({"restarted": cause}, terminated=False, truncated=True)
        if self.resets_deferred:  # even an env that does not reset itself is a new one now
            self._pending_reset = self._start_episode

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
        """docs/snapshots.md specifies these keys."""
        first, terminated, truncated, has_final_ob = map(bool, self._flags)
        result = {
            "ob": self._ob.take(self._buffers.ob, self._row),
            "rew": self._rew[self._row],
            "first": first,
            "terminated": terminated,
            "truncated": truncated,
            "info": self._info,
            "reset_info": self._reset_info,
        }
        if has_final_ob and first:  # else it is `ob`
            result["final_ob"] = self._ob.take(self._buffers.final_ob, self._row)
        if self.is_lost or self._next_seed is not None:
            result["lost"], result["next_seed"] = self._loss_cause, self._next_seed
        return [self._env.save(result)]

    def check_saveable(self) -> None:
        self._env.check_saveable()

    def check_state(self, states: list[bytes]) -> None:
        self._env.check(states[0])

    def set_state(self, states: list[bytes]) -> None:
        result = self._env.load(states[0])
        try:
            first = result["first"]
            terminated, truncated = result["terminated"], result["truncated"]
            self._flags[:] = bytes([first, terminated, truncated, False])
            if terminated or truncated:
                self._write_ob(result.get("final_ob", result["ob"]))
                self._keep_ob_as_final()
            self._write_ob(result["ob"])
            self._rew[self._row] = result["rew"]
            self._info = {**(result["info"] or {})}
            self._reset_info = {**(result["reset_info"] or {})}
        except (KeyError, TypeError) as error:
            raise ValueError(f"the state is corrupt: {error!r}") from error
        is_waiting = (terminated or truncated) and not first and self._env.autoresets
        self._pending_reset = self._start_episode if is_waiting else None
        self._loss_cause, self._next_seed = None, result.get("next_seed")
        if cause := result.get("lost"):
            self.take_over(cause, self.infos())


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


def _as_reward(value: Any) -> float:
    try:
        return as_reward(value)
    except ValueError as error:
        remedy = ": for a vector, set reward_space in the outermost class that changes steps"
        raise BadResultError(f"{error}{remedy if np.size(value) > 1 else ''}") from None


class EnvSlot(Slot):
    """Passes each call on to an Env, which resets itself, and then copies what that shows."""

    def __init__(self, index: int, env: Env) -> None:
        super().__init__(index, env, env.num)
        self._env = env
        self._games = games_in(env.row_specs)
        if env.resets_deferred:  # the batch decides that
            env.defer_resets(enabled=False)
        self._infos: RowInfos | None = None  # None until somebody wants them
        # The last step of a lost or replaced Env, which these rows show until their next step.
        self._ending: StepResult | None = None
        self._ending_rows: list[int] = []

    def attach(self, buffers: Buffers, first_row: int) -> None:
        super().attach(buffers, first_row)
        self._final_ob = Tree(self._ob.type, "info['final_ob']")
        self._first = buffers.first[self.rows]
        self._flags: Any = buffers.flags[self.rows].reshape(-1).view(np.uint8).data
        self._no_flags = bytes(len(self._flags))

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
        self._ending = None
        if self._pending_reset:
            self._pending_reset()
        else:
            self._env.act(self._ac.take(self._buffers.ac, self.rows))
            self._publish()

    def step_without_reset(self, action: object = FROM_ROWS) -> bool:
        self.step()
        if self.shows_first() and self._games:
            return not any(SAME_GAME in info for info in self.infos()[1].values())
        return self.shows_first() or self.episode_is_over()

    def show_ending(self, ending: StepResult) -> None:
        self._ending, self._ending_rows = ending, list(range(self.num))
        self._publish()

    def _publish(self) -> None:
        if self._pending_reset:  # the rows go on showing the lost Env
            return
        if self.awaits_first_reset and self._env.awaits_first_reset:
            return
        self.awaits_first_reset = False
        if self._games or self.resets_deferred or self._ending:
            self._write(self._with_ending(read_step(self._env)))
            return
        # Infos may be costly, and only those of a row that shows `first` can tell of an ending.
        observed = observe_without_copies(self._env)
        self._write_stream(*observed)
        self._infos = None
        if 1 in self._first.tobytes():
            self._write_details(read_step(self._env, observed))

    def _with_ending(self, result: StepResult) -> StepResult:
        if ending := self._ending:
            result = result.copy()
            for row in self._ending_rows:
                result.rew[row], result.first[row] = ending.rew[row], True
                result.copy_ending(row, ending)
                result.reset_infos[row] = result.infos.get(row, {})
                result.infos[row] = ending.infos[row]
        return result

    def _write_stream(self, rew: object, ob: object, first: object) -> None:
        buffers, rows, size = self._buffers, self.rows, (self.num,)
        self._flags[:] = self._no_flags
        try:
            buffers.rew[rows] = buffers.layout.rew.convert(rew, size)
            self._first[:] = buffers.layout.first.convert(first, size)
            write_rows(buffers.ob, rows, self._ob.observations(ob, self.num))
        except ValueError as error:
            raise BadResultError(error) from None

    def _write(self, result: StepResult) -> None:
        self._write_stream(result.rew, result.ob, result.first)
        self._write_details(result)

    def _write_details(self, result: StepResult) -> None:
        buffers, rows = self._buffers, self.rows
        buffers.terminated[rows], buffers.truncated[rows] = result.terminated, result.truncated
        buffers.alive[rows] = result.alive
        for place, final_ob in result.final_obs.items():
            try:
                leaves = self._final_ob.observations(final_ob)
            except ValueError as error:
                raise BadResultError(f"{error}. {FINAL_OB_REMEDY}") from None
            write_rows(buffers.final_ob, rows.start + place, leaves)
            buffers.has_final_ob[rows.start + place] = True
        infos = [detach_info(result.infos.get(place, {})) for place in range(self.num)]
        self._infos = (
            infos,
            {place: detach_info(info) for place, info in result.reset_infos.items()},
        )

    def _report_loss(self) -> None:
        ending = self._buffers.read(self.rows, self._ob.take(self._buffers.ob, self.rows))
        ending.rew[:] = 0
        ending.first[:] = ending.terminated[:] = False
        # An agent that was idle has lost no episode, but in next-step mode it waits as all do.
        ending.truncated = ending.alive | self.resets_deferred
        leaves = self._ob.flatten(ending.ob)
        lost_rows = ending.truncated.nonzero()[0].tolist()
        ending.final_obs = {place: self._ob.take(leaves, place) for place in lost_rows}
        ending.infos = {place: {"restarted": self._loss_cause} for place in range(self.num)}
        self._loss_cause = None
        if self.resets_deferred:
            for rows in self._games:
                ending.alive[rows] = False
            self._write(ending)
            self._pending_reset = self._show_new_episode
        else:
            self._pending_reset = None
            self.show_ending(ending)

    def _show_new_episode(self) -> None:
        self._loss_cause = self._pending_reset = None
        self._publish()

    def infos(self) -> RowInfos:
        if self._infos:
            return self._infos
        if self.awaits_first_reset:
            return [{} for _ in range(self.num)], {}
        infos = one_per_row(self._env.get_info(), self.num, "get_info()'s result")
        return list(map(detach_info, infos)), {}

    def _show_infos(self, infos: RowInfos) -> None:
        self._infos = infos

    def reset(self, given: ResetArguments) -> None:
        seeds, options, mask = given
        if self._pending_reset and not all(mask):
            raise NotSupportedError(
                "all its rows were lost in a restart: act(), or reset() them all"
            )
        self._env.reset(seed=seeds, options=options, mask=mask)
        self._ending_rows = [row for row in self._ending_rows if not mask[row]]
        self._loss_cause = self._pending_reset = None
        self._publish()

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
        return self._env.get_state()

    def save_old_envs_rows(self) -> Info | None:
        if not (self._pending_reset or self._ending):
            return None
        shown = self.read()
        shown.ob = self._ob.take(self._buffers.ob, self.rows)
        rows = None if self._pending_reset else self._ending_rows
        return {"shown": shown, "lost": self._loss_cause, "ending_rows": rows}

    def restore_old_envs_rows(self, saved: Info) -> None:
        self._write(saved["shown"])
        if saved["ending_rows"] is not None:
            self._ending, self._ending_rows = saved["shown"], saved["ending_rows"]
        elif saved["lost"]:
            self.take_over(saved["lost"], self.infos())
        else:
            self._pending_reset = self._show_new_episode

    def check_saveable(self) -> None:
        if not self.awaits_first_reset:
            self._env.get_state()

    def set_state(self, states: list[bytes]) -> None:
        """Only the Env knows its format. If it refuses a state, the batch is rolled back."""
        self._env.set_state(states)
        self._loss_cause = self._pending_reset = self._ending = None
        self._publish()
