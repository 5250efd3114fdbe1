"""Join several envs into one batch."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from threading import get_ident
from typing import Any, NoReturn, TypeVar

import numpy as np

from gym3lite import types_np
from gym3lite._engine import rollback
from gym3lite._engine.membership import MemberFailed, Membership, shifted
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import (
    Array,
    EnvFn,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    RowNames,
    RowOptions,
    Seed,
)
from gym3lite._values.joining import join_rew_shapes, join_types
from gym3lite._values.leaves import Tree
from gym3lite._values.masks import Side, full_mask, mask_of, pad_mask, space_of
from gym3lite._values.padding import Padded
from gym3lite._values.rows import Settable, checked_names, shifted_games
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError, SubprocError
from gym3lite.types import ValType
from gym3lite.wrapper import unwrap
from gym3lite.wrappers._guards import guarded

__all__ = ["ConcatEnv"]


_T = TypeVar("_T")

_MEMBERS_ARE_FIXED = "the members of a ConcatEnv cannot change: make a new ConcatEnv of them"


class ConcatEnv(Env):
    """The rows of `envs`, one member after another. Members in workers step concurrently.

    Real-valued bounds may differ; the batch reports their envelope. With `pad=True` shapes, dtypes,
    discrete counts and dict keys may differ too, and `ob_mask` and `ac_mask` show what is real.
    `row_names` renames the members' rows.
    """

    def __init__(
        self, envs: Sequence[Env], *, pad: bool = False, row_names: RowNames = None
    ) -> None:
        if not isinstance(envs, Iterable) or isinstance(envs, str):
            raise TypeError(f"ConcatEnv needs a list of Envs, got {type(envs).__name__}")
        self.envs: list[Env] = FixedList(envs, _MEMBERS_ARE_FIXED)
        _check_members(self.envs)
        named = {f"member {index}": env for index, env in enumerate(self.envs)}
        ob_space = join_types({name: env.ob_space for name, env in named.items()}, "ob", pad=pad)
        ac_space = join_types({name: env.ac_space for name, env in named.items()}, "ac", pad=pad)
        edges = [0, *accumulate(env.num for env in self.envs)]
        super().__init__(ob_space, ac_space, edges[-1])
        self.rew_shape = join_rew_shapes({name: env.rew_shape for name, env in named.items()})
        self._spans = [slice(*pair) for pair in pairwise(edges)]
        # What gets the calls: each of `envs`, under any guards and padding.
        self._members = [
            Padded(env, ob_space, ac_space) if pad else env for env in map(guarded, self.envs)
        ]
        self._ob, self._ac = Tree(ob_space, "ob"), Tree(ac_space, "ac")
        self._out_of_step: str | None = None  # why some members have moved and others not
        self._closed = False
        self._last_masks: dict[Side, object] = {}
        if row_names is not None:
            self._name_rows(checked_names(row_names, self.num))
        self._membership = Membership()
        for env, rows in zip(self.envs, self._spans, strict=True):
            env._become_member(Membership(rows.start, self._membership))

    def observe(self) -> Observed:
        if self._out_of_step:
            self._each(lambda env, rows: env.observe())  # a member's own error comes first
            self._check_in_step()
        rews, obs, firsts = zip(*self._each(self._observe_member), strict=True)
        ob = self._ob.unflatten([np.concatenate(parts) for parts in zip(*obs, strict=True)])
        return np.concatenate(rews, dtype=np.float32), ob, np.concatenate(firsts, dtype=bool)

    def _observe_member(self, env: Env, rows: slice) -> tuple[Array, list[Array], Array]:
        rew, ob, first = env._observe_without_copies()
        try:
            return rew, self._ob.observations(ob, env.num), np.asarray(first, bool)
        except ValueError as error:
            raise ValueError(f"member {self._spans.index(rows)}: {error}") from None

    def act(self, ac: Any) -> None:
        actions = self._ac.actions(ac, self.num)
        if self._out_of_step:
            self.observe()  # raises: a member's own error if it has one
        with HeldInterrupts():
            try:
                self._each(lambda env, rows: env.act(self._ac.take(actions, rows)))
            except BaseException as error:
                self._fall_out_of_step(f"act() stopped partway with {error!r}")
                raise

    def get_info(self) -> list[Info]:
        infos = self._join(lambda env, rows: env.get_info())
        self._check_in_step()
        return infos

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        calls = iter(arguments.split_call(arguments.MethodArguments(args, kwargs), self._spans))

        def call(env: Env, rows: slice) -> list[object]:
            own = next(calls)
            results = env.callmethod(method, *own.args, **own.kwargs)
            return arguments.method_results(results, env.num, method)

        return self._join_despite_errors(call)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        functions = arguments.one_per_row(functions, self.num, "functions")
        return self._join_despite_errors(lambda env, rows: env.call_on_envs(functions[rows]))

    def begin_close(self) -> None:
        for env in self.envs:
            env.begin_close()

    def close(self) -> None:
        if not self._closed:
            with HeldInterrupts(), ExitStack() as closing:  # reaches each, even if one raises
                self.begin_close()
                self._closed = True
                for env in reversed(self.envs):
                    closing.callback(env.close)

    def __repr__(self) -> str:
        shown = [*map(repr, self.envs[:3]), *["..."] * (len(self.envs) > 3)]
        return f"{type(self).__name__}([{', '.join(shown)}], num={self.num})"

    # Resets, replacements and states

    @property
    def awaits_first_reset(self) -> bool:
        return any(env.awaits_first_reset for env in self.envs)

    @property
    def can_reset(self) -> bool:
        return all(env.can_reset for env in self.envs)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        given = arguments.reset_arguments(seed, options, mask, self.num, self._rows_of_games())
        for index, (env, rows) in enumerate(zip(self.envs, self._spans, strict=True)):
            if not env.can_reset and given.concerns(rows):
                raise NotSupportedError(f"member {index}: {env} does not implement reset()")

        def reset_member(env: Env, rows: slice, *, may_refuse: bool) -> None:
            seeds, options, mask = given.of_rows(rows)
            if any(mask) and unwrap(env).can_reset != may_refuse:
                env.reset(seed=seeds, options=options, mask=mask)

        with HeldInterrupts(on_break_in=partial(self._fall_out_of_step, "reset() stopped partway")):
            # A wrapper's own reset() may only forward to an env that has none, so those go first.
            self._each(partial(reset_member, may_refuse=True))
            self._each(partial(reset_member, may_refuse=False))
            if all(given.mask):
                self._out_of_step = None

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        """The new env must fit the spaces of the member that has this row."""
        row = arguments.whole_number(row, "row", 0, self.num - 1)
        pairs = zip(self._members, self._spans, strict=True)
        env, rows = next((env, rows) for env, rows in pairs if row < rows.stop)
        replace = partial(env.replace, name=name)
        self._call_member(env, rows, replace, row - rows.start, env_fn, env_kwargs)

    @property
    def can_defer_resets(self) -> bool:
        return all(env.can_defer_resets for env in self.envs)

    @property
    def resets_deferred(self) -> bool:
        return any(env.resets_deferred for env in self.envs)

    def defer_resets(self, *, enabled: bool = True) -> None:
        for index, env in enumerate(self.envs):
            if enabled and not env.can_defer_resets:
                raise NotSupportedError(f"member {index}: {env} cannot defer its resets")
        with HeldInterrupts():
            self._each(lambda env, rows: env.defer_resets(enabled=enabled))

    def get_state(self) -> list[bytes]:
        return self._join(lambda env, rows: env.get_state())

    def set_state(self, states: Sequence[bytes]) -> None:
        checked = arguments.row_states(states, self.num)

        def part(env: Env, rows: slice) -> rollback.Part:
            restore = partial(self._call_member, env, rows, env.set_state)
            now = rollback.states_unless_lost(env.get_state)
            return rollback.Part(restore, checked[rows], now, all_or_nothing=True)

        parts = self._each(part)
        with HeldInterrupts():
            cause = "set_state() was refused partway"
            rollback.set_states(parts, cannot_undo=lambda _: self._fall_out_of_step(cause))
            self._out_of_step = None

    # What tells the rows apart

    @Settable
    def row_names(self) -> list[str]:
        return [name for env in self.envs for name in env.row_names]

    @Settable
    def ob_mask(self) -> Any:
        return self._join_masks("ob")

    @Settable
    def ac_mask(self) -> Any:
        return self._join_masks("ac")

    def _join_masks(self, side: Side) -> Any:
        if side not in self._last_masks or any(env._has_masks() for env in self.envs):
            parts = [self._member_mask(index, side) for index in range(len(self.envs))]
            self._last_masks[side] = types_np.concat(parts)
        return self._last_masks[side]

    def _member_mask(self, index: int, side: Side) -> Any:
        env, joined = self.envs[index], space_of(self, side)
        own = space_of(env, side)
        if env._has_masks():
            mask = mask_of(env, side)
            try:
                return pad_mask(mask, own, joined, env.num, side)
            except (LookupError, TypeError, ValueError) as error:
                warnings.warn(f"member {index}'s {side}_mask is ignored: {error}", stacklevel=4)
        return pad_mask(full_mask(own, env.num, side), own, joined, env.num, side)

    def _has_masks(self) -> bool:
        is_padded = isinstance(self._members[0], Padded)
        return is_padded or super()._has_masks() or any(env._has_masks() for env in self.envs)

    def _own_ac_spaces(self) -> list[ValType]:
        return [space for env in self.envs for space in env._own_ac_spaces()]

    def _rows_of_games(self) -> list[slice]:
        pairs = zip(self.envs, self._spans, strict=True)
        return [
            one for env, rows in pairs for one in shifted_games(env._rows_of_games(), rows.start)
        ]

    def _rows_to_be_replaced(self) -> list[int]:
        pairs = zip(self.envs, self._spans, strict=True)
        return [rows.start + row for env, rows in pairs for row in env._rows_to_be_replaced()]

    def _name_rows(self, names: list[str]) -> None:
        for env, rows in zip(self.envs, self._spans, strict=True):
            env._name_rows(names[rows])

    # Calling the members, and their failures

    def _each(
        self, call: Callable[[Env, slice], _T], members: Iterable[tuple[Env, slice]] = ()
    ) -> list[_T]:
        """The result of `call(member, its rows)` for these members, by default all.

        While one waits for its workers it runs our entry in `checks`, to notice another's failure.
        """
        if self._closed:
            raise RuntimeError("the env is closed")
        results, checks, thread = [], self._membership.checks, get_ident()
        try:
            checks[thread] = self._raise_if_failed
            for env, rows in members or zip(self._members, self._spans, strict=True):
                results.append(call(env, rows))
            return results.copy()
        except SubprocError as error:
            raise shifted(error, rows.start) from None
        except MemberFailed as failed:
            if failed.membership is not self._membership:
                raise
            raise failed.error from None
        finally:
            checks.pop(thread, None)
            results.clear()  # a traceback must not keep the members' memory

    def _call_member(self, env: Env, rows: slice, method: Callable[..., None], *args: Any) -> None:
        """Call a method of one member, and name that member in a ValueError."""
        try:
            self._each(lambda env, rows: method(*args), [(env, rows)])
        except ValueError as error:
            raise ValueError(f"member {self._spans.index(rows)}: {error}") from error

    def _join(self, call: Callable[[Env, slice], list[_T]]) -> list[_T]:
        return [item for items in self._each(call) for item in items]

    def _join_despite_errors(self, call: Callable[[Env, slice], list[_T]]) -> list[_T]:
        """Every member gets the call, and only then is the first error raised."""
        errors: list[Exception] = []

        results: list[_T] = []
        for member in zip(self._members, self._spans, strict=True):
            try:
                results += self._each(call, [member])[0]
            except Exception as error:
                pass_on_interrupt(error)
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    def _become_member(self, membership: Membership) -> None:
        self._membership.outer = membership

    def _raise_if_failed(self) -> None:
        for env, rows in zip(self.envs, self._spans, strict=True):
            try:
                env._raise_if_failed()
            except SubprocError as error:
                raise shifted(error, rows.start) from None

    def _fall_out_of_step(self, cause: str) -> None:
        self._out_of_step = cause

    def _check_in_step(self) -> None:
        if self._out_of_step:
            raise RuntimeError(f"an earlier {self._out_of_step}: reset() all rows")

    # Keeping `envs` fixed, also through pickling

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "envs" or not hasattr(self, "_members") or type(value) is FixedList:
            super().__setattr__(name, value)
        elif list(value) != self.envs:
            raise TypeError(_MEMBERS_ARE_FIXED)

    def __getstate__(self) -> dict[str, Any]:
        """Under ToGymEnv, this goes into saved states."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_last_masks", "_membership")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, envs=FixedList(state["envs"], _MEMBERS_ARE_FIXED))
        self._membership, self._last_masks = Membership(), {}


def _check_members(envs: list[Env]) -> None:
    if not envs:
        raise ValueError("ConcatEnv needs at least one env")
    seen: dict[int, int] = {}
    for index, env in enumerate(envs):
        kinds.require_instance(env, Env, f"member {index} of ConcatEnv")
        if seen.setdefault(id(env), index) != index:
            raise ValueError(f"members {seen[id(env)]} and {index} are the same object")


class FixedList(list[_T]):
    """For a public attribute that must stay a list, where a change would have no effect."""

    def __init__(self, items: Iterable[_T], complaint: str) -> None:
        super().__init__(items)
        self._complaint = complaint

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(self._complaint)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse
    append = clear = extend = insert = pop = remove = reverse = sort = refuse

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is the user's to change."""
        return list, (list(self),)
