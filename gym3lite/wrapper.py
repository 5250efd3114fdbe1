"""The base class for changing an Env from outside."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gym3lite._engine.membership import Membership
from gym3lite._values import kinds, masks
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
from gym3lite._values.rows import Settable, is_customised
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.types import ValType

__all__ = ["Wrapper", "unwrap"]


class Wrapper(Env):
    """Forwards every call to `env`. The spaces default to those of `env`.

    To change observations, subclass ObservationWrapper. To see every step, subclass StepWatcher.
    """

    def __init__(
        self, env: Env, ob_space: ValType | None = None, ac_space: ValType | None = None
    ) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        super().__init__(
            env.ob_space if ob_space is None else ob_space,
            env.ac_space if ac_space is None else ac_space,
            env.num,
        )
        self.env, self.rew_shape = env, env.rew_shape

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
    def row_names(self) -> list[str]:
        names = self.env.row_names
        if self.num == self.env.num:
            return names
        return [names[0] if len(set(names)) == 1 else type(self).__name__] * self.num

    @Settable
    def ob_mask(self) -> Any:
        return self._carry_mask("ob")

    @Settable
    def ac_mask(self) -> Any:
        return self._carry_mask("ac")

    def _carry_mask(self, side: masks.Side) -> Any:
        inner, outer = masks.space_of(self.env, side), masks.space_of(self, side)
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

    @property
    def awaits_first_reset(self) -> bool:
        return self.env.awaits_first_reset

    @property
    def can_reset(self) -> bool:
        """A `reset` from outside this library may well work without that of `env`."""
        return self.env.can_reset or kinds.is_overridden(type(self).reset)

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self.env.reset(seed=seed, options=options, mask=mask)

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options = None, *, name: str | None = None
    ) -> None:
        if self.num != self.env.num:  # only the subclass knows which row is which
            return super().replace(row, env_fn, env_kwargs, name=name)
        self.env.replace(row, env_fn, env_kwargs, name=name)

    @property
    def can_defer_resets(self) -> bool:
        return self.env.can_defer_resets

    @property
    def resets_deferred(self) -> bool:
        return self.env.resets_deferred

    def defer_resets(self, *, enabled: bool = True) -> None:
        super().defer_resets(enabled=enabled)  # a subclass may refuse what `env` can do
        self.env.defer_resets(enabled=enabled)

    def get_state(self) -> list[bytes]:
        return self.env.get_state()

    def set_state(self, states: Sequence[bytes]) -> None:
        self.env.set_state(states)

    def begin_close(self) -> None:
        if type(self).close is Wrapper.close:  # another close() may still need the env
            self.env.begin_close()

    def close(self) -> None:
        self.env.close()

    def _has_masks(self) -> bool:
        return super()._has_masks() or self.env._has_masks()

    def _own_ac_spaces(self) -> list[ValType]:
        is_alike = (self.num, self.ac_space) == (self.env.num, self.env.ac_space)
        if is_alike and not kinds.is_overridden(type(self).act):  # which may change the actions
            return self.env._own_ac_spaces()
        return super()._own_ac_spaces()

    def _rows_of_games(self) -> list[slice]:
        return self.env._rows_of_games() if self.num == self.env.num else []

    def _rows_to_be_replaced(self) -> list[int]:
        return self.env._rows_to_be_replaced() if self.num == self.env.num else []

    def _name_rows(self, names: list[str]) -> None:
        if self.num == self.env.num and not is_customised(self, "row_names"):
            self.env._name_rows(names)
        else:
            super()._name_rows(names)

    def _become_member(self, membership: Membership) -> None:
        self.env._become_member(membership)

    def _raise_if_failed(self) -> None:
        self.env._raise_if_failed()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r})"


def unwrap(env: Env) -> Env:
    """Return the env under all of its wrappers."""
    while isinstance(env, Wrapper):
        env = env.env
    return env
