"""Join several envs into one batch."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from threading import get_ident
from typing import Any, NoReturn, TypeVar

import numpy as np

from gym3lite import types_np
from gym3lite._engine import all_or_none
from gym3lite._engine.batch_env import LockstepEnv, batches_in
from gym3lite._engine.membership import MemberFailed, Membership, shifted
from gym3lite._engine.padded import Padded
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._interrupts.closing import close_all
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import (
    Array,
    EnvFn,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    Pad,
    RowNames,
    RowOptions,
    Seed,
)
from gym3lite._values.kinds import is_overridden
from gym3lite._values.leaves import Tree, as_float32
from gym3lite._values.masks import Side, full_mask, mask_of, pad_mask, space_of
from gym3lite._values.padding import Padding, join_rew_shapes
from gym3lite._values.results import StepResult, join_results
from gym3lite._values.rows import (
    RowSpec,
    Settable,
    checked_names,
    games_in,
    is_customised,
    join_specs,
)
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, observe_without_copies, read_step, why_not
from gym3lite.errors import NotSupportedError, SubprocError
from gym3lite.wrapper import unwrap
from gym3lite.wrappers.asynchronous import AsynchronousWrapper

__all__ = ["ConcatEnv"]


_T = TypeVar("_T")

_MEMBERS_ARE_FIXED = "the members of a ConcatEnv cannot change: make a new ConcatEnv of them"


class ConcatEnv(Env):
    """The rows of `envs`, one member after another. Members in workers step concurrently.

    The bounds of real observations may differ; the batch reports their envelope. With `pad=True`
    so may those of actions, and shapes, dtypes, discrete counts and dict keys. `ob_mask` and
    `ac_mask` then show what is real. `row_names` renames the members' rows.
    """

    def __init__(
        self, envs: Sequence[Env], *, pad: Pad = False, row_names: RowNames = None
    ) -> None:
        if not isinstance(envs, Iterable) or isinstance(envs, str):
            raise TypeError(f"ConcatEnv needs a list of Envs, got {type(envs).__name__}")
        self.envs: list[Env] = _MemberList(envs)
        _check_members(self.envs)
        named = {f"member {index}": env for index, env in enumerate(self.envs)}
        padding = Padding.of(pad)
        ob_space = padding.join({name: env.ob_space for name, env in named.items()}, "ob")
        ac_space = padding.join({name: env.ac_space for name, env in named.items()}, "ac")
        edges = [0, *accumulate(env.num for env in self.envs)]
        super().__init__(ob_space, ac_space, edges[-1])
        self.rew_shape = join_rew_shapes({name: env.rew_shape for name, env in named.items()})
        self._spans = [slice(*pair) for pair in pairwise(edges)]
        self._pads = padding.is_on
        self._ob, self._ac = Tree(ob_space, "ob"), Tree(ac_space, "ac")
        self._out_of_step: str | None = None  # why some members have moved and others not
        self._closed = False
        if row_names is not None:
            _name_rows(self, checked_names(row_names, self.num))
        self._enroll_members()

    @cached_property
    def _members(self) -> list[Env]:
        """The Envs that get the calls: each of `envs`, inside any padding wrapper."""
        if not self._pads:
            return list(self.envs)
        return [Padded(env, self.ob_space, self.ac_space) for env in self.envs]

    def _enroll_members(self) -> None:
        """Let the members number rows as we do, and notice each other's failures in a wait."""
        self._membership = Membership()
        for first_row, env in self._inner_envs_by_row():
            _enroll(env, Membership(first_row, self._membership))

    def _inner_envs_by_row(self) -> list[tuple[int, Env]]:
        return [(rows.start, env) for env, rows in zip(self.envs, self._spans, strict=True)]

    def _read_step_result(self) -> StepResult:
        parts = self._each(lambda env, rows: read_step(env))
        self._check_in_step()
        obs = [
            self._leaves_of(part.ob, rows) for part, rows in zip(parts, self._spans, strict=True)
        ]
        return join_results(parts, self._join_obs(obs))

    def observe(self) -> Observed:
        if self._out_of_step:
            self._each(lambda env, rows: env.observe())  # a member's own error comes first
            self._check_in_step()
        rews, obs, firsts = zip(*self._each(self._observe_member), strict=True)
        rew = as_float32(np.concatenate(rews))
        first = np.concatenate(firsts, dtype=bool)
        return rew, self._join_obs(obs), first

    def _observe_member(self, env: Env, rows: slice) -> tuple[Array, list[Array], Array]:
        rew, ob, first = observe_without_copies(env)
        return rew, self._leaves_of(ob, rows), np.asarray(first, bool)

    def _leaves_of(self, ob: object, rows: slice) -> list[Array]:
        try:
            return self._ob.observations(ob, rows.stop - rows.start)
        except ValueError as error:
            raise ValueError(f"member {self._spans.index(rows)}: {error}") from None

    def _join_obs(self, obs: Iterable[list[Array]]) -> object:
        return self._ob.unflatten([np.concatenate(parts) for parts in zip(*obs, strict=True)])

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
            member_call = next(calls)
            results = env.callmethod(method, *member_call.args, **member_call.kwargs)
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
            with HeldInterrupts():
                self.begin_close()
                self._closed = True
                close_all(env.close for env in self.envs)

    def __repr__(self) -> str:
        members = [repr(env) for env in self.envs[:3]]
        if len(self.envs) > 3:
            members.append("...")
        return f"{type(self).__name__}([{', '.join(members)}], num={self.num})"

    # Resets, replacements and states

    @property
    def awaits_first_reset(self) -> bool:
        return any(env.awaits_first_reset for env in self.envs)

    @property
    def can_reset(self) -> bool:
        return all(env.can_reset for env in self.envs)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        reset_args = arguments.reset_arguments(
            seed, options, mask, self.num, games_in(self.row_specs)
        )
        for index, (env, rows) in enumerate(zip(self.envs, self._spans, strict=True)):
            if reset_args.concerns(rows) and (reason := _why_not_reset(env, reset_args.mask[rows])):
                raise NotSupportedError(f"member {index}: {reason}")

        def reset_member(env: Env, rows: slice, *, may_refuse: bool) -> None:
            seeds, options, mask = reset_args.of_rows(rows)
            if any(mask) and unwrap(env).can_reset != may_refuse:
                env.reset(seed=seeds, options=options, mask=mask)

        with HeldInterrupts(on_break_in=partial(self._fall_out_of_step, "reset() stopped partway")):
            # A wrapper's own reset() may only forward to an env that has none, so those go first.
            self._each(partial(reset_member, may_refuse=True))
            self._each(partial(reset_member, may_refuse=False))
            if all(reset_args.mask):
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
        return not any(why_not(env, Ability.DEFERRED_RESETS) for env in self.envs)

    @property
    def resets_deferred(self) -> bool:
        return any(env.resets_deferred for env in self.envs)

    def defer_resets(self, *, enabled: bool = True) -> None:
        for index, env in enumerate(self.envs):
            if enabled and (reason := why_not(env, Ability.DEFERRED_RESETS)):
                raise NotSupportedError(f"member {index}: {reason}")
        with HeldInterrupts():
            self._each(lambda env, rows: env.defer_resets(enabled=enabled))

    def get_state(self) -> list[bytes]:
        return self._join(lambda env, rows: env.get_state())

    def set_state(self, states: Sequence[bytes]) -> None:
        checked = arguments.row_states(states, self.num)

        def part(env: Env, rows: slice) -> all_or_none.Part:
            restore = partial(self._call_member, env, rows, env.set_state)
            states_now = all_or_none.states_if_any(env.get_state)
            return all_or_none.Part(restore, checked[rows], states_now, all_or_nothing=True)

        parts = self._each(part)
        with HeldInterrupts():
            cause = "set_state() was refused partway"
            all_or_none.set_states(parts, cannot_undo=lambda _: self._fall_out_of_step(cause))
            self._out_of_step = None

    # What tells the rows apart

    def _describe_rows(self) -> list[RowSpec]:
        return join_specs(env.row_specs for env in self.envs)

    @Settable
    def ob_mask(self) -> Any:
        return self._join_masks("ob")

    @Settable
    def ac_mask(self) -> Any:
        return self._join_masks("ac")

    def _join_masks(self, side: Side) -> Any:
        return types_np.concat([self._member_mask(index, side) for index in range(len(self.envs))])

    def _member_mask(self, index: int, side: Side) -> Any:
        env = self.envs[index]
        joined = space_of(self, side)
        space = space_of(env, side)
        if env._has_masks():
            mask = mask_of(env, side)
            try:
                return pad_mask(mask, space, joined, env.num, side)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(f"member {index}'s {side}_mask does not fit: {error}") from None
        return pad_mask(full_mask(space, env.num, side), space, joined, env.num, side)

    def _has_masks(self) -> bool:
        return self._pads or super()._has_masks()

    # Calling the members, and their failures

    def _each(
        self, call: Callable[[Env, slice], _T], members: Iterable[tuple[Env, slice]] = ()
    ) -> list[_T]:
        """The result of `call(member, its rows)` for these members, by default all.

        While one waits for its workers it runs our entry in `checks`, to notice another's failure.
        """
        if self._closed:
            raise RuntimeError("the env is closed")
        results = []
        checks = self._membership.checks
        thread = get_ident()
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

    def _raise_if_failed(self) -> None:
        for first_row, batch in batches_in(self):
            try:
                batch.raise_if_failed()
            except SubprocError as error:
                raise shifted(error, first_row) from None

    def _fall_out_of_step(self, cause: str) -> None:
        self._out_of_step = cause

    def _check_in_step(self) -> None:
        if self._out_of_step:
            raise RuntimeError(f"an earlier {self._out_of_step}: reset() all rows")

    # Keeping `envs` fixed, also through pickling

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "envs" or not hasattr(self, "_spans") or type(value) is _MemberList:
            super().__setattr__(name, value)
        elif list(value) != self.envs:
            raise TypeError(_MEMBERS_ARE_FIXED)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_members", "_membership")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, envs=_MemberList(state["envs"]))
        self._membership = Membership()


def _why_not_reset(member: Env, mask: Sequence[bool]) -> str:
    """What would make a member refuse to reset these rows, as far as that can be told before."""
    if not member.can_reset:
        return why_not(member, Ability.RESET) or f"{member} does not implement reset()"
    if all(mask) or is_overridden(member.reset):
        return ""
    return why_not(member, Ability.CHOSEN_ROWS)


def _enroll(env: Env, membership: Membership) -> None:
    if isinstance(env, ConcatEnv):
        env._membership.outer = membership
        return
    if isinstance(env, LockstepEnv):
        env._batch.become_member(membership)
    elif isinstance(env, AsynchronousWrapper):
        env._membership = membership
    for _, part in env._inner_envs_by_row():
        _enroll(part, membership)


def _name_rows(env: Env, names: list[str]) -> None:
    """Set the names on the innermost Envs possible, so that their errors have them too."""
    parts = [] if is_customised(env, "row_names") else env._inner_envs_by_row()
    if sum(part.num for _, part in parts) != env.num:
        env.row_names = names
        return
    for first_row, part in parts:
        _name_rows(part, names[first_row : first_row + part.num])


def _check_members(envs: list[Env]) -> None:
    if not envs:
        raise ValueError("ConcatEnv needs at least one env")
    seen: dict[int, int] = {}
    for index, env in enumerate(envs):
        kinds.require_instance(env, Env, f"member {index} of ConcatEnv")
        if seen.setdefault(id(env), index) != index:
            raise ValueError(f"members {seen[id(env)]} and {index} are the same object")


class _MemberList(list[Env]):
    """The public `envs` must be a list, but a change to it would have no effect, so it refuses."""

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_MEMBERS_ARE_FIXED)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = refuse
    append = clear = extend = insert = pop = remove = reverse = sort = refuse

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is a plain list, which the user may change."""
        return list, (list(self),)
