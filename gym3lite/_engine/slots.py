"""One env of a shard, writing straight into its rows of the batch."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from numpy import ndarray

from gym3lite._engine.buffers import Buffers
from gym3lite._spaces.values import write_rows
from gym3lite._util import arguments
from gym3lite._util.copying import detach
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

Info = dict[str, Any]


class BadResultError(ValueError):
    """What an env returned does not fit its rows."""


class SingleEnv(Protocol):
    """A single simulator that does not reset itself, whichever library it comes from."""

    ob_space: ValType
    ac_space: ValType
    step: Callable[[Any], tuple[Any, Any, Any, Any, Any]]

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Any]: ...
    def method(self, name: str) -> Any: ...
    def save(self, shown: Info) -> bytes: ...
    def check(self, state: bytes) -> None: ...
    def load(self, state: bytes) -> Info: ...
    def close(self) -> None: ...


class Slot:
    """What the two kinds of member share. Arguments and results are lists of one per row."""

    def __init__(self, source: Any, row: int, num: int) -> None:
        self.source = source
        self.row, self.num, self.rows = row, num, slice(row, row + num)
        self._autoreset = True
        # What the next step does in place of taking its action.
        self._pending_reset: Callable[[], None] | None = None
        # Why the last worker was lost, and the infos that it left, until a step has reported it.
        self._loss: tuple[str, list[Info]] | None = None

    def attach(self, buffers: Buffers) -> None:
        self._buffers, self._ob, self._ac = buffers, buffers.layout.ob, buffers.layout.ac

    def take_over(self, cause: str, infos: list[Info]) -> None:
        """Stand in for a lost env: show what it showed, and truncate at the next step."""
        self._loss, self._pending_reset = (cause, infos), self._report_loss

    def _report_loss(self) -> None:
        raise NotImplementedError

    def _refuse_if_lost(self) -> None:
        if self._loss:
            raise RuntimeError("its state was lost in a restart: act() or reset() first")

    def close(self) -> None:
        self.source.close()


class SingleEnvSlot(Slot):
    source: SingleEnv

    def __init__(self, single: SingleEnv, row: int) -> None:
        super().__init__(single, row, 1)
        self._step = single.step
        self._info: Info | None = None
        self._next_seed: int | None = None

    def attach(self, buffers: Buffers) -> None:
        super().attach(buffers)
        self._rew, self._first = buffers.rew.data, buffers.first.data  # quicker than numpy for one
        leaf = self._ob.leaves[0] if self._ob.is_leaf else None
        self._view: Any = buffers.ob[0][self.row, ...] if leaf and not leaf.opaque else None
        # An observation that is one array of exactly this form needs no further checks.
        self._dtype = None if self._view is None else self._view.dtype
        self._shape = None if self._view is None else self._view.shape

    def start(self, seed: int | None, replacing: bool) -> None:
        self._start_episode(seed)
        self._next_seed = seed if replacing else None

    def action(self) -> Any:
        return self._ac.take(self._buffers.ac, self.row)

    def step(self, action: Any) -> None:
        self._first[self.row] = False
        step_single_envs([self], [action], [0])

    def _write(self, ob: Any) -> None:
        if type(ob) is ndarray and ob.dtype is self._dtype and ob.shape == self._shape:
            self._view[...] = ob
            return
        try:
            write_rows(self._buffers.ob, self.row, self._ob.observations(ob))
        except ValueError as error:
            raise BadResultError(error) from None

    def _published_ob(self) -> Any:
        return self._view.copy() if self._shape else self._ob.take(self._buffers.ob, self.row)

    def _end_episode(self, terminated: bool, truncated: bool, info: Any) -> None:
        self._first[self.row] = True
        self._info = info = detach({**info}) if info else {}
        info["terminated"], info["truncated"] = terminated, truncated
        info["final_ob"] = self._published_ob()
        if self._autoreset:
            info["reset_info"] = self._reset(None, None)
        else:
            self._pending_reset = self._start_episode

    def _reset(self, seed: int | None, options: Any) -> Info:
        ob, info = self.source.reset(self._next_seed if seed is None else seed, options)
        self._next_seed = None
        self._write(ob)
        return {**info} if info else {}

    def _start_episode(self, seed: int | None = None, options: Any = None) -> None:
        self._info = self._reset(seed, options)
        self._rew[self.row], self._first[self.row] = 0.0, True  # type: ignore[call-overload]
        self._pending_reset = self._loss = None

    def _report_loss(self) -> None:
        cause, self._loss, self._pending_reset = self._loss and self._loss[0], None, None
        self._buffers.rew[self.row] = 0.0
        self._end_episode(False, True, {"restarted": cause})

    def infos(self) -> list[Info]:
        return self._loss[1] if self._loss else [self._info or {}]

    def reset(self, seeds: list[Any], options: list[Any], mask: list[bool]) -> None:
        if mask[0]:
            self._start_episode(seeds[0], options[0])

    def callmethod(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        ((args, kwargs),) = arguments.split_call(args, kwargs, [slice(0, 1)])
        self._info = detach(self._info)
        result = self.source.method(name)(
            *[values[0] for values in args], **{key: values[0] for key, values in kwargs.items()}
        )
        return [result]

    def get_state(self) -> list[bytes]:
        self._refuse_if_lost()
        shown = {
            "ob": self._published_ob(),
            "rew": self._rew[self.row],
            "first": self._first[self.row],
            "info": self._info,
            "ended": self._pending_reset is not None,
        }
        return [self.source.save(shown)]

    def check_state(self, states: list[bytes]) -> None:
        self.source.check(states[0])

    def set_state(self, states: list[bytes]) -> None:
        shown = self.source.load(states[0])
        self._write(shown["ob"])
        self._rew[self.row], self._first[self.row] = shown["rew"], shown["first"]
        self._info = shown["info"]
        self._pending_reset = self._start_episode if shown["ended"] else None
        self._loss = self._next_seed = None

    def set_autoreset(self, enabled: bool) -> None:
        self._autoreset = enabled


def step_single_envs(slots: Iterable[SingleEnvSlot], actions: Iterable[Any], status: Any) -> None:
    """The hot loop. `first` must already be false in these rows."""
    for slot, action in zip(slots, actions):  # noqa: B905
        status[0] = row = slot.row
        if slot._pending_reset:
            slot._pending_reset()
            continue
        ob, rew, terminated, truncated, info = slot._step(action)
        if type(ob) is ndarray and ob.dtype is slot._dtype and ob.shape == slot._shape:
            slot._view[...] = ob
        else:
            slot._write(ob)
        try:
            slot._rew[row] = rew
        except TypeError:
            slot._rew[row] = _as_reward(rew)
        if terminated or truncated:
            slot._end_episode(bool(terminated), bool(truncated), info)
        elif info or slot._info:
            slot._info = {**info} if info else None  # envs in one process may share a dict


class EnvSlot(Slot):
    """An Env, which resets itself and may have many rows."""

    source: Env

    def __init__(self, env: Env, row: int) -> None:
        super().__init__(env, row, env.num)
        self._endings: list[Info] | None = None

    def start(self, seed: int | None, replacing: bool) -> None:
        try:
            if seed is not None:
                self.source.reset(seed=seed)
        except NotSupportedError as error:
            if not replacing:
                raise NotSupportedError(f"{error}, so it cannot be given a seed") from None
        self._publish()

    def action(self) -> Any:
        return self._ac.take(self._buffers.ac, self.rows)

    def step(self, action: Any) -> None:
        self._endings = None
        if self._pending_reset:
            return self._pending_reset()
        self.source.act(action)
        return self._publish()

    def _publish(self) -> None:
        if self._loss:
            return
        rew, ob, first = self.source.observe()
        buffers, size = self._buffers, (self.num,)
        rew_leaf, first_leaf = buffers.layout.leaves[:2]
        try:
            buffers.rew[self.rows] = rew_leaf.convert(rew, size)
            buffers.first[self.rows] = first_leaf.convert(first, size)
            write_rows(buffers.ob, self.rows, self._ob.observations(ob, self.num))
        except ValueError as error:
            raise BadResultError(error) from None

    def _report_loss(self) -> None:
        ending = {"restarted": self._loss and self._loss[0], "terminated": False, "truncated": True}
        self._endings = [
            {**ending, "final_ob": self._ob.take(self._buffers.ob, self.row + index)}
            for index in range(self.num)
        ]
        self._loss, self._pending_reset = None, self._publish_start
        if self._autoreset:
            for info, reset_info in zip(self._endings, self.source.get_info(), strict=True):
                info["reset_info"] = reset_info
            self._publish_start()
        self._buffers.rew[self.rows], self._buffers.first[self.rows] = 0.0, True

    def _publish_start(self) -> None:
        self._pending_reset = None
        self._publish()

    def infos(self) -> list[Info]:
        infos = self._loss[1] if self._loss else self._endings or self.source.get_info()
        return [{**info} for info in arguments.one_per_row(infos, self.num, "get_info()'s result")]

    def reset(self, seeds: list[Any], options: list[Any], mask: list[bool]) -> None:
        if self._loss and any(mask) and not all(mask):
            raise NotSupportedError(
                "all its rows were lost in a restart: act(), or reset() them all"
            )
        self.source.reset(seed=seeds, options=options, mask=mask)
        if all(mask):
            self._loss = self._pending_reset = self._endings = None
        elif any(mask) and self._endings:
            pairs = zip(self.source.get_info(), self._endings, mask, strict=True)
            self._endings = [new if chosen else old for new, old, chosen in pairs]
        self._publish()

    def callmethod(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self.source.callmethod(name, *args, **kwargs)
        finally:
            self._publish()

    def get_state(self) -> list[bytes]:
        self._refuse_if_lost()
        return self.source.get_state()

    def check_state(self, states: list[bytes]) -> None:
        """Only the Env knows its format. If it refuses a state, the batch is rolled back."""

    def set_state(self, states: list[bytes]) -> None:
        self.source.set_state(states)
        self._loss = self._pending_reset = self._endings = None
        self._publish()

    def set_autoreset(self, enabled: bool) -> None:
        self.source._set_autoreset(enabled)
        self._autoreset = enabled


def _as_reward(value: Any) -> Any:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise BadResultError(f"the reward must be one number, got {value!r}")
    return float(array.item())
