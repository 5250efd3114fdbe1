"""Join several envs into one batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite._spaces.joining import join_types
from gym3lite._spaces.padding import Padded, real_entries
from gym3lite._spaces.values import Tree
from gym3lite._util import arguments
from gym3lite._util.interrupts import HeldInterrupts
from gym3lite.env import Env
from gym3lite.errors import SubprocError

__all__ = ["ConcatEnv"]


class ConcatEnv(Env):
    """The rows of `envs`, one member after another. Members in workers step concurrently.

    Real-valued bounds may differ; the batch reports their envelope. With `pad=True` shapes, dtypes,
    discrete counts and dict keys may differ too, and `ob_mask` and `ac_mask` show what is real.
    """

    def __init__(self, envs: Sequence[Env], *, pad: bool = False) -> None:
        self.envs = list(envs)
        _check_members(self.envs)
        labelled = {f"member {index}": env for index, env in enumerate(self.envs)}
        ob_space = join_types({key: env.ob_space for key, env in labelled.items()}, "ob", pad)
        ac_space = join_types({key: env.ac_space for key, env in labelled.items()}, "ac", pad)
        edges = [0, *accumulate(env.num for env in self.envs)]
        super().__init__(ob_space, ac_space, edges[-1])
        self._spans = [slice(*pair) for pair in pairwise(edges)]
        self._members = [Padded(env, ob_space, ac_space) if pad else env for env in self.envs]
        self._ob, self._ac = Tree(ob_space, "ob"), Tree(ac_space, "ac")
        self._out_of_step: str | None = None
        self._closed = False

    @cached_property
    def ob_mask(self) -> Any:
        """Bools shaped like an observation batch: true for real entries, false for padding."""
        masks = [real_entries(env.ob_space, self.ob_space, env.num, False) for env in self.envs]
        return types_np.concat(masks)

    @cached_property
    def ac_mask(self) -> Any:
        """Like `ob_mask`, for actions. A discrete leaf has one more axis: a bool per choice."""
        masks = [real_entries(env.ac_space, self.ac_space, env.num, True) for env in self.envs]
        return types_np.concat(masks)

    def observe(self) -> tuple[Any, Any, Any]:
        rews, obs, firsts = zip(*self._each(self._observe_member), strict=True)
        self._check_in_step()
        ob = self._ob.unflatten([np.concatenate(parts) for parts in zip(*obs, strict=True)])
        return np.concatenate(rews, dtype=np.float32), ob, np.concatenate(firsts, dtype=bool)

    def _observe_member(self, env: Env, rows: slice) -> tuple[Any, Any, Any]:
        rew, ob, first = env.observe()
        try:
            return rew, self._ob.observations(ob, env.num), np.asarray(first, bool)
        except ValueError as error:
            raise ValueError(f"member {self._spans.index(rows)}: {error}") from None

    def get_info(self) -> list[dict[str, Any]]:
        infos = self._join(lambda env, rows: env.get_info())
        self._check_in_step()
        return infos

    def act(self, ac: Any) -> None:
        actions = self._ac.actions(ac, self.num)
        if self._out_of_step:
            self.observe()  # raises: a member's own error if it has one
        with HeldInterrupts():
            try:
                self._each(lambda env, rows: env.act(self._ac.take(actions, rows)))
            except BaseException as error:
                self._out_of_step = f"act() stopped partway with {error!r}"
                raise

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        calls = iter(arguments.split_call(args, kwargs, self._spans))

        results: list[Any] = []
        errors: list[Exception] = []

        def call(env: Env, rows: slice) -> None:
            own_args, own_kwargs = next(calls)
            try:
                returned = env.callmethod(method, *own_args, **own_kwargs)
                results.extend(arguments.method_results(returned, env.num, method))
            except Exception as error:  # the other members still get the call
                errors.append(
                    error._shifted(rows.start) if isinstance(error, SubprocError) else error
                )

        self._each(call)
        if errors:
            raise errors[0]
        return results

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        seeds, row_options, chosen = arguments.reset_arguments(seed, options, mask, self.num)

        def reset_member(mask: list[bool], env: Env, rows: slice) -> None:
            if any(chosen[rows]) or not any(chosen):
                env.reset(seed=seeds[rows], options=row_options[rows], mask=mask[rows])

        self._each(partial(reset_member, [False] * self.num))  # refuse before any row moves
        self._each(partial(reset_member, chosen))
        if all(chosen):
            self._out_of_step = None

    def get_state(self) -> list[bytes]:
        return self._join(lambda env, rows: env.get_state())

    def set_state(self, states: Sequence[bytes]) -> None:
        states = arguments.row_states(states, self.num)
        before = iter(self._each(_state_unless_lost))
        with HeldInterrupts(), ExitStack() as undo:

            def restore(env: Env, rows: slice) -> None:
                try:
                    env.set_state(states[rows])
                except ValueError as error:
                    raise ValueError(f"member {self._spans.index(rows)}: {error}") from error
                own = next(before)
                undo.callback(partial(env.set_state, own) if own else self._lose_step)

            self._each(restore)
            undo.pop_all()
        self._out_of_step = None

    def close(self) -> None:
        if not self._closed:
            self._begin_close()
            self._closed = True
            with ExitStack() as closing:  # reaches every member even if one raises
                for env in reversed(self.envs):
                    closing.callback(env.close)

    def _begin_close(self) -> None:
        for env in self.envs:
            env._begin_close()

    def _set_autoreset(self, enabled: bool) -> None:
        self._each(lambda env, rows: env._set_autoreset(True))  # refuse before any member changes
        self._each(lambda env, rows: env._set_autoreset(enabled))

    def _each(self, call: Callable[[Env, slice], Any]) -> list[Any]:
        if self._closed:
            raise RuntimeError("the env is closed")
        results = []
        for env, rows in zip(self._members, self._spans, strict=True):
            try:
                results.append(call(env, rows))
            except SubprocError as error:
                raise error._shifted(rows.start) from None
        return results

    def _join(self, call: Callable[[Env, slice], Any]) -> list[Any]:
        return [item for items in self._each(call) for item in items]

    def _lose_step(self) -> None:
        self._out_of_step = "set_state() was refused partway"

    def _check_in_step(self) -> None:
        if self._out_of_step:
            raise RuntimeError(f"an earlier {self._out_of_step}: reset() all rows")


def _state_unless_lost(env: Env, rows: slice) -> list[bytes] | None:
    try:
        return env.get_state()
    except SubprocError:  # a row that was just restarted has none
        return None


def _check_members(envs: list[Env]) -> None:
    if not envs:
        raise ValueError("ConcatEnv needs at least one env")
    seen: dict[int, int] = {}
    for index, env in enumerate(envs):
        if not isinstance(env, Env):
            raise TypeError(
                f"member {index} is a {type(env).__name__}, not an Env: "
                "adapt it with FromGymEnv, FromGym3Env or the like"
            )
        if seen.setdefault(id(env), index) != index:
            raise ValueError(f"members {seen[id(env)]} and {index} are the same object")
