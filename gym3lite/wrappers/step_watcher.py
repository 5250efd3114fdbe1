"""The base class for wrappers that must see every step."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gym3lite._interrupts import WholeCalls
from gym3lite._values import arguments
from gym3lite._values.aliases import (
    Bools,
    EnvFn,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    RowOptions,
    Seed,
)
from gym3lite._values.kinds import is_overridden
from gym3lite._values.results import StepResult
from gym3lite._values.rows import games_in
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, read_step
from gym3lite.wrapper import Wrapper

__all__ = ["Step", "StepWatcher"]


class Step(NamedTuple):
    """The wrapped env's result after one `act`, and what that means for each row.

    :param stepped: the row took its action. It did not if this `act` was its deferred reset, or if
        it was idle in a multi-agent game.
    :param ended: this was the last step of the row's episode, whether or not it has been reset
    """

    rew: NDArray[np.float32]
    ob: Any
    first: Bools
    stepped: Bools
    ended: Bools


class StepWatcher(Wrapper, WholeCalls):
    """Calls `on_step` once for each step, and `on_reset` after each `reset` and `set_state`.

    It looks at a step only on the next call, so `act` still does not wait for workers. A subclass
    that overrides another method should therefore call that of `super()` first.
    """

    _idle: Bools | None = None  # before the latest `act`, or None if that has to be asked again

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._unseen = False
        self._waiting = np.zeros(env.num, bool)  # rows whose next `act` is their reset

    def on_step(self, step: Step) -> None:
        """Called for each step, while `self.env` still holds that step's result."""

    def on_reset(self, rows: Bools) -> None:
        """The rows that are true have left their episodes. `self.env` holds where they are now."""

    def _catch_up(self) -> None:
        """Call `on_step` for the latest `act`, if that has not been done yet."""
        self._refuse_if_cut_short()
        if self._unseen:
            if self.resets_deferred or self._games:
                result = read_step(self.env)
                rew = result.rew
                ob = result.ob
                first = result.first
                waiting = result.waiting
                idle = ~result.alive
            else:  # with no need for infos
                rew, ob, first = self.env.observe()
                first = np.asarray(first, bool)
                waiting = np.zeros(self.num, bool)
                idle = None
            stepped = ~self._sitting_out()
            with self._whole("on_step()"):
                self._unseen = False
                self._waiting = waiting
                self._idle = idle
                self.on_step(Step(rew, ob, first, stepped, (first | waiting) & stepped))

    @cached_property
    def _games(self) -> list[slice]:
        return games_in(self.env.row_specs)

    def _sitting_out(self) -> Bools:
        """The rows whose action is ignored. Ask before the `act`."""
        if not self._games:
            return self._waiting
        if self._idle is None:
            self._idle = ~read_step(self.env).alive
        return self._waiting | self._idle

    def _read_step_result(self) -> StepResult:
        self._catch_up()
        return super()._read_step_result()

    def _refusal_of(self, ability: Ability) -> str:
        """A watcher sees every reset. A restore may skip its counts, unless it alters steps."""
        changes_steps = is_overridden(self.observe) or is_overridden(self.act)
        if ability is Ability.FINAL_OB or (ability is Ability.STATES and changes_steps):
            return super()._refusal_of(ability)
        return ""

    def act(self, ac: Any) -> None:
        self._catch_up()
        self._sitting_out()
        with self._whole("act()"):
            super().act(ac)
            self._unseen = True

    def observe(self) -> Observed:
        self._catch_up()
        return super().observe()

    def get_info(self) -> list[Info]:
        self._catch_up()
        return super().get_info()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return super().callmethod(method, *args, **kwargs)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        self._catch_up()
        return super().call_on_envs(functions)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        rows = np.array(arguments.row_mask(mask, self.num))
        if not (self._cut_short and rows.all()):
            self._catch_up()
        with self._whole("reset()"):
            super().reset(seed, options, mask)
            self._waiting = self._waiting & ~rows
            self._cut_short = None
            self._idle = None
            self.on_reset(rows)

    def defer_resets(self, *, enabled: bool = True) -> None:
        self._catch_up()
        super().defer_resets(enabled=enabled)

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        self._catch_up()
        super().replace(row, env_fn, env_kwargs, name=name)

    def get_state(self) -> list[bytes]:
        self._catch_up()
        return super().get_state()

    def set_state(self, states: Sequence[bytes]) -> None:
        self._catch_up()
        with self._whole("set_state()"):
            super().set_state(states)
            self._waiting = read_step(self.env).waiting
            self._idle = None
            self.on_reset(np.ones(self.num, bool))
