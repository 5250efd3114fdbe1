"""Let a blocking env step while the caller does something else."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

from gym3lite._engine.membership import Membership
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.background import Background, wait_for
from gym3lite._values.aliases import (
    EnvFn,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    RowOptions,
    Seed,
)
from gym3lite._values.leaves import Tree
from gym3lite._values.masks import Side
from gym3lite._values.results import StepResult
from gym3lite._values.rows import RowSpec
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper

__all__ = ["AsynchronousWrapper"]


class AsynchronousWrapper(Wrapper):
    """Runs `act` on a thread, in order. If one raises, the next call raises that exception.

    Actions that were queued behind the failed one are dropped.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._ac = Tree(env.ac_space, "ac")
        self._background = Background(1)
        self._last: Future[None] | None = None
        self._membership = Membership()

    def act(self, ac: Any) -> None:
        actions = self._ac.take(self._ac.actions(ac, self.num), ...)
        with HeldInterrupts():
            if self._last and self._last.done():
                self._finish()
            self._last = self._background.submit(_act_after, self._last, self.env, actions)

    def _finish(self) -> None:
        if last := self._last:
            wait_for(
                [last], meanwhile=partial(self._membership.check_other_members, perf_counter())
            )
            with HeldInterrupts():
                self._last = None
                last.result()

    def observe(self) -> Observed:
        self._finish()
        return super().observe()

    def get_info(self) -> list[Info]:
        self._finish()
        return super().get_info()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._finish()
        return super().callmethod(method, *args, **kwargs)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._finish()
        super().reset(seed, options, mask)

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        self._finish()
        super().replace(row, env_fn, env_kwargs, name=name)

    def _read_step_result(self) -> StepResult:
        self._finish()
        return super()._read_step_result()

    def _describe_rows(self) -> list[RowSpec]:
        self._finish()
        return super()._describe_rows()

    def _carry_mask(self, side: Side) -> Any:
        self._finish()
        return super()._carry_mask(side)

    def get_state(self) -> list[bytes]:
        self._finish()
        return super().get_state()

    def set_state(self, states: Sequence[bytes]) -> None:
        self._finish()
        super().set_state(states)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        self._finish()
        return super().call_on_envs(functions)

    def defer_resets(self, *, enabled: bool = True) -> None:
        self._finish()
        super().defer_resets(enabled=enabled)

    def close(self) -> None:
        with HeldInterrupts():
            self._background.stop(patience=1.0)
            self._last = None
            super().close()


def _act_after(previous: Future[None] | None, env: Env, ac: object) -> None:
    if previous:
        previous.result()
    env.act(ac)
