"""Make up for what a wrapper written for gym3 does not know.

Such a wrapper has `observe`, `act` and `get_info`, and has never heard of `final_ob`, deferred
resets or `reset()`. So wherever gym3lite reads an Env that a user may have wrapped, it reads it
through `guarded(env)`. The guards mend what can be mended exactly, and warn once about the rest.
"""

from collections.abc import Sequence
from typing import Any

from gym3lite._values.aliases import Info, Mask, Observed, RowOptions, Seed
from gym3lite._values.kinds import is_overridden
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper
from gym3lite.wrappers._guards.final_ob import FinalObGuard
from gym3lite.wrappers._guards.resets import ResetGuard


def guarded(env: Env) -> Env:
    """`env` itself, or with guards on top if the user's wrappers are there."""
    kinds, below = _unguarded_wrappers(env)
    if below.num != env.num:
        return env
    if any(is_overridden(kind.observe) or is_overridden(kind.get_info) for kind in kinds):
        env = FinalObGuard(env, kinds, below)
    if any(is_overridden(kind.act) and not is_overridden(kind.reset) for kind in kinds):
        env = ResetGuard(env, kinds, below)
    return env


def _unguarded_wrappers(env: Env) -> tuple[list[type[Wrapper]], Env]:
    """The classes of the wrappers on top that nothing guards yet, and the Env below them."""
    kinds: list[type[Wrapper]] = []
    while isinstance(env, Wrapper) and not isinstance(
        env, FinalObMapper | FinalObGuard | ResetGuard
    ):
        if isinstance(env, GuardingWrapper):
            # It guards what it wraps, but a user's subclass may change observations itself.
            is_changed = is_overridden(type(env).observe)
            return ([*kinds, type(env)], env.env) if is_changed else (kinds, env)
        kinds.append(type(env))
        env = env.env
    return kinds, env


class GuardingWrapper(Wrapper):
    """The base of our wrappers that a guard cannot see past: each guards what it wraps."""

    _env_and_guard: tuple[Env, Env] | None = None

    @property
    def _guarded_env(self) -> Env:
        if self._env_and_guard is None or self._env_and_guard[0] is not self.env:
            self._env_and_guard = self.env, guarded(self.env)
        return self._env_and_guard[1]

    def observe(self) -> Observed:
        return self._guarded_env.observe()

    def act(self, ac: Any) -> None:
        self._guarded_env.act(ac)

    def get_info(self) -> list[Info]:
        return self._guarded_env.get_info()

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._guarded_env.reset(seed=seed, options=options, mask=mask)

    def set_state(self, states: Sequence[bytes]) -> None:
        self._guarded_env.set_state(states)


class FinalObMapper(GuardingWrapper):
    """The base of a wrapper that is known to change `final_ob` along with its observations."""
