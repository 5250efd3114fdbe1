"""The slot of a single env, with the hot loop that steps many of them."""

import struct
from collections.abc import Callable, Iterable, MutableSequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from gym3lite._engine.buffers import FIRST, HAS_FINAL_OB, TERMINATED, TRUNCATED, Buffers
from gym3lite._engine.info_tables import OF_LAST_STEP, OF_RESET, OF_STEP, Entry, Tables, flat_schema
from gym3lite._engine.slots import FROM_ROWS, BadResultError, RowInfos, SingleEnv, Slot
from gym3lite._values.aliases import EnvVisitor, Info, Options
from gym3lite._values.arguments import MethodArguments, ResetArguments, split_call
from gym3lite._values.copying import IMMUTABLE, detach_info
from gym3lite._values.leaves import as_reward
from gym3lite._values.results import StepResult

_NUMBER_TYPES = IMMUTABLE - {str, bytes, type(None)}
_NO_FLAGS = bytes(4)


class SingleEnvSlot(Slot):
    """Steps a single env, checks what it returns, and resets it when its episode ends."""

    def __init__(self, index: int, env: SingleEnv) -> None:
        super().__init__(index, env, 1)
        self.adapter = env  # with any padding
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
        rew_shape = self.adapter.rew_shape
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
                if type(rew) is float and -3e38 < rew < 3e38:  # it fits, and this is quicker
                    slot._rew[slot._row] = rew
                else:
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
        rew, info = self.adapter.before_casts(ob, rew, info, has_ended=has_ended)
        # A drop-in passes that on in the info, and shows the next episode's observation.
        if not (ob is None and has_ended and self.adapter.is_verbatim and not self.resets_deferred):
            self._write_ob(ob)
        if self.adapter.rew_shape or type(rew) in _NUMBER_TYPES:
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
            is_stepped_again = self.resets_deferred and not self.adapter.autoresets
            self._pending_reset = None if is_stepped_again else self._start_episode
            return
        self._flags[FIRST] = True
        self._reset_info = self._reset_env(None, None)

    def _reset_env(self, seed: int | None, options: Options) -> Info:
        ob, info = self.adapter.reset(self._next_seed if seed is None else seed, options)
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
        result = self.adapter.method(name)(
            *[values[0] for values in args], **{key: values[0] for key, values in kwargs.items()}
        )
        return [result]

    def call_on_envs(self, functions: list[EnvVisitor | None]) -> list[object]:
        return [function(self.adapter.env) if function else None for function in functions]

    def get_state(self) -> list[bytes]:
        """docs/checkpoints.md specifies these keys."""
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
        return [self.adapter.save(result)]

    def check_saveable(self) -> None:
        self.adapter.check_saveable()

    def check_state(self, states: list[bytes]) -> None:
        self.adapter.check(states[0])

    def set_state(self, states: list[bytes]) -> None:
        result = self.adapter.load(states[0])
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
        is_waiting = (terminated or truncated) and not first and self.adapter.autoresets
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
