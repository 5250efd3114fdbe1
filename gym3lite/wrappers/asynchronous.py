"""Let a blocking env step while the caller does something else."""

import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import Any

from gym3lite._engine.batch_env import batches_in
from gym3lite._engine.membership import Membership
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.background import Background, wait_for
from gym3lite._interrupts.closing import CLOSE_TIMEOUT, close_all
from gym3lite._values import arguments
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

    :param close_timeout: the seconds that `close` waits for each queued action. The default is
        that of the batch inside, or else 30.
    """

    def __init__(self, env: Env, *, close_timeout: float | None = None) -> None:
        super().__init__(env)
        if close_timeout is None:
            own_timeouts = (batch.close_timeout for _, batch in batches_in(env))
            close_timeout = max(own_timeouts, default=CLOSE_TIMEOUT)
        self._close_timeout = arguments.positive_number(close_timeout, "close_timeout")
        self._ac = Tree(env.ac_space, "ac")
        self._background = Background(1)
        self._queued: deque[Future[None]] = deque()
        self._membership = Membership()

    def act(self, ac: Any) -> None:
        actions = self._ac.take(self._ac.actions(ac, self.num), ...)
        with HeldInterrupts():
            queued = self._queued
            while len(queued) > 1 and queued[0].done():  # the last one gets any error too
                queued.popleft()
            if queued and queued[-1].done():
                self._finish()
            last = queued[-1] if queued else None
            queued.append(self._background.submit(_act_after, last, self.env, actions))

    def _finish(self) -> None:
        if self._queued:
            last = self._queued[-1]
            wait_for(
                [last], meanwhile=partial(self._membership.check_other_members, perf_counter())
            )
            with HeldInterrupts():
                self._queued.clear()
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
        close_all([self._apply_queued, self._drop_queued, super().close])

    def _apply_queued(self) -> None:
        if isinstance(sys.exc_info()[1], KeyboardInterrupt):
            return
        for place, action in enumerate(self._queued):
            wait_for([action], self._close_timeout)
            if not action.done():
                raise TimeoutError(
                    f"an act() took over {self._close_timeout:g} s, so close() has dropped "
                    f"{len(self._queued) - place} actions: raise close_timeout"
                )
        self._finish()

    def _drop_queued(self) -> None:
        with HeldInterrupts():
            while self._queued:
                self._queued.pop().cancel()
            self._background.stop(patience=1.0)


def _act_after(previous: Future[None] | None, env: Env, ac: object) -> None:
    if previous:
        previous.result()
    env.act(ac)
