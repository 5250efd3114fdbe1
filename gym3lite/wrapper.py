"""The base classes for changing an Env from outside."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gym3lite import types_np
from gym3lite._values import arguments, kinds, masks, wrapper_rule, wrapper_taps
from gym3lite._values.aliases import (
    Array,
    EnvFn,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    RowOptions,
    Seed,
)
from gym3lite._values.leaves import Leaf, Tree
from gym3lite._values.results import FINAL_OB_REMEDY, StepResult, info_dicts, tells_of_an_ending
from gym3lite._values.rows import RowSpec, Settable, games_in, is_customised, mask_for
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, decode_step, read_step, why_not
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

__all__ = ["ObservationWrapper", "Wrapper", "unwrap"]

_READING = "observe", "get_info"


class Wrapper(Env):
    """Forwards every call to `env`. The spaces default to those of `env`.

    To change observations, subclass ObservationWrapper. To see every step, subclass StepWatcher.

    A subclass that overrides `observe`, `act` or `get_info` sees only gym3's stream of steps. It
    passes on resets, states and final observations where that must be right, and otherwise raises
    NotSupportedError with the line to add. docs/writing-envs.md has the rule.
    """

    stateless = False  # True declares that nothing in it depends on earlier steps
    keeps_final_ob = False  # True declares that the `final_ob` in its infos is right

    def __init__(
        self, env: Env, ob_space: ValType | None = None, ac_space: ValType | None = None
    ) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        super().__init__(
            env.ob_space if ob_space is None else ob_space,
            env.ac_space if ac_space is None else ac_space,
            env.num,
        )
        self.env = env
        self.rew_shape = env.rew_shape

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        adds_nothing = len(cls.__bases__) == 1 and vars(cls).keys().isdisjoint(_READING)
        if kinds.is_overridden(cls.observe) and not adds_nothing:
            cls.get_info = _checking_final_obs(cls)  # type: ignore[method-assign,assignment]

    def observe(self) -> Observed:
        return self.env.observe()

    def act(self, ac: Any) -> None:
        self.env.act(ac)

    def get_info(self) -> list[Info]:
        return self.env.get_info()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.env.callmethod(method, *args, **kwargs)

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        if self.num != self.env.num:  # only the subclass knows which row is which
            return super().call_on_envs(functions)
        return self.env.call_on_envs(functions)

    @Settable
    def ob_mask(self) -> Any:
        return self._carry_mask("ob")

    @Settable
    def ac_mask(self) -> Any:
        return self._carry_mask("ac")

    @property
    def awaits_first_reset(self) -> bool:
        return self.env.awaits_first_reset

    @property
    def can_reset(self) -> bool:
        if self._refusal_of(Ability.RESET):
            return False
        # A `reset` from outside this library may well work without that of `env`.
        return self.env.can_reset or kinds.is_overridden(type(self).reset)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._require_ability(Ability.RESET)
        differ = arguments.is_list(options) and any(own is not options[0] for own in options)
        if differ or (mask is not None and not np.all(mask)):
            self._require_ability(Ability.CHOSEN_ROWS)
        self.env.reset(seed=seed, options=options, mask=mask)

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        if self.num != self.env.num:  # only the subclass knows which row is which
            return super().replace(row, env_fn, env_kwargs, name=name)
        if not kinds.is_overridden(self.replace):
            self._require_ability(Ability.CHOSEN_ROWS)
        self.env.replace(row, env_fn, env_kwargs, name=name)

    @property
    def can_defer_resets(self) -> bool:
        return not (
            self._refusal_of(Ability.DEFERRED_RESETS) or why_not(self.env, Ability.DEFERRED_RESETS)
        )

    @property
    def resets_deferred(self) -> bool:
        return self.env.resets_deferred

    def defer_resets(self, *, enabled: bool = True) -> None:
        if enabled and (reason := why_not(self, Ability.DEFERRED_RESETS)):
            raise NotSupportedError(reason)
        self.env.defer_resets(enabled=enabled)

    def get_state(self) -> list[bytes]:
        self._require_ability(Ability.STATES)
        return self.env.get_state()

    def set_state(self, states: Sequence[bytes]) -> None:
        self._require_ability(Ability.STATES)
        self.env.set_state(states)

    def begin_close(self) -> None:
        if type(self).close is Wrapper.close:  # another close() may still need the env
            self.env.begin_close()

    def close(self) -> None:
        self.env.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"

    def _inner_envs_by_row(self) -> list[tuple[int, Env]]:
        return [(0, self.env)]

    def _refusal_of(self, ability: Ability) -> str:
        if ability is Ability.CHOSEN_ROWS and self.num == self.env.num == 1:
            return ""
        return wrapper_rule.refusal(self, ability)

    def _require_ability(self, ability: Ability) -> None:
        if reason := self._refusal_of(ability):
            raise NotSupportedError(reason)

    # Rows

    def _describe_rows(self) -> list[RowSpec]:
        specs = self.env.row_specs
        if self.num != self.env.num:
            names = {spec.name for spec in specs}
            name = names.pop() if len(names) == 1 else type(self).__name__
            return [spec._replace(name=name) for spec in super()._describe_rows()]
        if self.ob_space is not self.env.ob_space:
            specs = [spec._replace(ob_space=self._own_space(spec, "ob")) for spec in specs]
        if self.ac_space is not self.env.ac_space:
            specs = [spec._replace(ac_space=self._own_space(spec, "ac")) for spec in specs]
        return specs

    def _own_space(self, inner: RowSpec, side: masks.Side) -> ValType:
        """A row's space above this wrapper. If that changes spaces, all rows have the new one."""
        outer = masks.space_of(self, side)
        return masks.space_of(inner, side) if outer == masks.space_of(self.env, side) else outer

    def _carry_mask(self, side: masks.Side) -> Any:
        inner, outer = masks.space_of(self.env, side), masks.space_of(self, side)
        if is_customised(self, "row_specs"):
            return mask_for(self.row_specs, outer, side)
        if self.env._has_masks():
            mask = masks.mask_of(self.env, side)
            if self.num == self.env.num:
                with suppress(masks.UnknownMaskError):
                    return masks.carry_mask(mask, inner, outer, self.num, side)
            if not masks.is_full(mask, inner, side):
                return self._reshape_mask(mask, side)
        return masks.full_mask(outer, self.num, side)

    def _reshape_mask(self, mask: Any, side: masks.Side) -> Any:
        raise NotSupportedError(
            f"{type(self).__name__} changes the shape of a padded batch, so only it knows where "
            f"the padding goes: give it an {side}_mask property, made from self.env.{side}_mask"
        )

    # Steps

    def _read_step_result(self) -> StepResult:
        return read_step(self.env)

    def _decode_step_result(self, observed: Observed | None) -> StepResult:
        """The user's methods give the stream, and the layers below tell how episodes ended."""
        if self.num != self.env.num:
            return super()._decode_step_result(observed)
        inner = self._read_step_result()
        if inner.final_obs and self._refusal_of(Ability.FINAL_OB):
            observed, keeps_obs = wrapper_taps.observe_and_compare(self)
        else:
            observed, keeps_obs = observed or self.observe(), True
        if not keeps_obs:
            inner.final_obs = {}
        first = np.asarray(observed[2], bool)
        if kinds.is_overridden(self.get_info):
            result = decode_step(self, observed, _rows_with_misleading_keys(inner))
            has_dropped_keys = not result.ended.any() and np.array_equal(first, inner.first)
        else:
            result = StepResult.without_endings(observed)
            result = replace(result, alive=inner.alive, infos=inner.infos, is_borrowed=True)
            result.reset_infos = {
                row: info for row, info in inner.reset_infos.items() if first[row]
            }
            has_dropped_keys = True
        if has_dropped_keys:  # but the wrapper may have hidden an ending, by clearing `first`
            for row in (inner.ended & (first | inner.waiting)).nonzero()[0].tolist():
                result.copy_ending(row, inner)
        if not keeps_obs:
            for row in result.waiting.nonzero()[0].tolist():
                result.final_obs[row] = _row_of(observed[1], self, row)
        if kinds.is_overridden(self.get_info) and (inner.first & inner.ended).any():
            _pass_reset_infos(self, inner, result)
        return result


def _pass_reset_infos(wrapper: Wrapper, inner: StepResult, result: StepResult) -> None:
    """A stateless wrapper does to the infos of automatic resets what it does to the first one's."""
    if not wrapper_rule.is_stateless(wrapper):
        return
    starts = inner.copy()
    for row in (inner.first & inner.ended).nonzero()[0].tolist():
        starts.start_episode(row, inner.current_info(row))
    infos = partial(info_dicts, starts, games_in(wrapper.env.row_specs))
    with wrapper_taps.tapped(wrapper, get_info=infos):
        passed = decode_step(wrapper, (result.rew, result.ob, result.first)).infos
    for row in (result.first & result.ended).nonzero()[0].tolist():
        by_itself = result.reset_infos.get(row, {}).items()  # it may know the key "reset_info"
        added = {key: value for key, value in by_itself if key not in inner.current_info(row)}
        result.reset_infos[row] = {**added, **passed.get(row, {})}


def _rows_with_misleading_keys(result: StepResult) -> list[int]:
    ended = result.ended
    return [
        row
        for row, info in result.infos.items()
        if not ended[row] and tells_of_an_ending(info, first=result.first[row])
    ]


def _row_of(ob: object, env: Env, row: int) -> object:
    tree = Tree(env.ob_space, "ob")
    return tree.take(tree.observations(ob, env.num), row)


def _checking_final_obs(cls: type[Wrapper]) -> Callable[[Wrapper], list[Info]]:
    """A `get_info` for a class that overrides `observe`, with no `final_ob` that is stale."""
    own_get_info = vars(cls).get("get_info")

    inherited = (vars(base).get("get_info", Wrapper.get_info) for base in cls.__mro__)

    # It counts as a user's method if it leads to one.
    @wraps(next(filter(kinds.is_overridden, inherited), Wrapper.get_info))
    def get_info(self: Wrapper) -> list[Info]:
        unchecked = partial(own_get_info, self) if own_get_info else super(cls, self).get_info
        is_outermost = type(self).get_info is get_info  # else a subclass may still change them
        return _without_stale_final_obs(self, unchecked) if is_outermost else unchecked()

    return get_info


def _without_stale_final_obs(wrapper: Wrapper, get_info: Callable[[], list[Info]]) -> list[Info]:
    infos, rows = wrapper_taps.infos_and_handed_on(wrapper, get_info)
    if not rows or not wrapper._refusal_of(Ability.FINAL_OB):
        return infos
    (_, ob, first), keeps_obs = wrapper_taps.observe_and_compare(wrapper)
    for row in () if keeps_obs else rows:
        if first[row]:
            infos[row] = {key: value for key, value in infos[row].items() if key != "final_ob"}
        elif wrapper.resets_deferred and tells_of_an_ending(infos[row], first=False):
            infos[row] = {**infos[row], "final_ob": _row_of(ob, wrapper, row)}
    return infos


class ObservationWrapper(Wrapper):
    """Applies `observation` to every observation, `info["final_ob"]` included."""

    def observation(self, ob: Any) -> Any:
        """Map a batch of any size to the new `ob_space`, without changing `ob` or keeping state."""
        raise NotImplementedError

    def observe(self) -> Observed:
        rew, ob, first = self.env.observe()
        return rew, self.observation(ob), first

    def get_info(self) -> list[Info]:
        infos = list(self.env.get_info())
        final_obs = {row: info["final_ob"] for row, info in enumerate(infos) if "final_ob" in info}
        for row, final_ob in self._map_final_obs(final_obs).items():
            infos[row] = {**infos[row], "final_ob": final_ob}
        return infos

    def _read_step_result(self) -> StepResult:
        result = read_step(self.env)
        result.ob = self.observation(result.ob)
        result.final_obs = self._map_final_obs(result.final_obs)
        return result

    def _refusal_of(self, ability: Ability) -> str:
        return "" if ability is Ability.FINAL_OB else super()._refusal_of(ability)

    def _map_final_obs(self, by_row: dict[int, object]) -> dict[int, object]:
        if not by_row:
            return {}
        inner, outer = self._final_ob_trees
        try:
            batch = inner.unflatten(inner.stack(list(by_row.values())))
        except ValueError as error:
            raise ValueError(f"{error}. {FINAL_OB_REMEDY}") from None
        mapped = outer.observations(self.observation(batch), len(by_row))
        return {row: outer.take(mapped, index) for index, row in enumerate(by_row)}

    def _reshape_mask(self, mask: Any, side: masks.Side) -> Any:
        """An entry is padding if it follows the observation, but not the real part of that."""
        if side == "ac":
            return super()._reshape_mask(mask, side)
        inner, outer = self._final_ob_trees
        sample = inner.flatten(types_np.sample(inner.type, (self.num,), np.random.default_rng(0)))

        def mapped(is_large: list[Any]) -> list[Array]:
            parts = map(_large_where, inner.leaves, sample, is_large)
            return outer.observations(self.observation(inner.unflatten([*parts])), self.num)

        from_zeros = mapped([False] * len(sample))
        from_all = mapped([True] * len(sample))
        from_real = mapped(inner.flatten(mask))
        leaves = zip(from_zeros, from_all, from_real, strict=True)
        return outer.unflatten([(real != zero) | (every == zero) for zero, every, real in leaves])

    @cached_property
    def _final_ob_trees(self) -> tuple[Tree, Tree]:
        return Tree(self.env.ob_space, "final_ob"), Tree(self.ob_space, "final_ob")


def _large_where(leaf: Leaf, sample: Array, is_large: ArrayLike) -> Array:
    """A batch with a large value where `is_large` is true, and else zeros."""
    if leaf.opaque:
        return sample
    value = 1 if leaf.dtype.kind == "f" else leaf.type.eltype.high
    return np.where(np.broadcast_to(is_large, sample.shape), value, 0).astype(leaf.dtype)


def unwrap(env: Env) -> Env:
    """Return the env under all of its wrappers."""
    while isinstance(env, Wrapper):
        env = env.env
    return env
