"""An env in the spaces of a padded batch, so that what steps it need not know of padding."""

from collections.abc import Callable
from typing import Any

from gym3lite._engine.slots import BadResultError, SingleEnv
from gym3lite._values.aliases import Info, Options, SingleStep
from gym3lite._values.padding import RowPadding
from gym3lite.env import Env
from gym3lite.types import ValType
from gym3lite.wrapper import ObservationWrapper


class Padded(ObservationWrapper):
    """Zero-pads an Env's observations up to `ob_space`, and cuts actions down from `ac_space`."""

    def __init__(self, env: Env, ob_space: ValType, ac_space: ValType) -> None:
        super().__init__(env, ob_space, ac_space)
        self._ob = RowPadding(env.ob_space, ob_space, "ob")
        self._ac = RowPadding(env.ac_space, ac_space, "ac")

    def observation(self, ob: Any) -> Any:
        return self._ob.pad_batch(ob)

    def act(self, ac: Any) -> None:
        self.env.act(self._ac.cut_batch(ac))


class PaddedSingleEnv:
    """Pads a single env. Its states hold no padding, so they fit that env in any batch."""

    def __init__(self, inner: SingleEnv, ob_space: ValType, ac_space: ValType) -> None:
        self.ob_space, self.ac_space = ob_space, ac_space
        self.env = inner.env
        self.rew_shape = inner.rew_shape
        self.autoresets = inner.autoresets
        self.is_verbatim = inner.is_verbatim
        self.before_casts = inner.before_casts
        self._inner = inner
        self._inner_step = inner.step
        self._ob = RowPadding(inner.ob_space, ob_space, "ob")
        self._pad = self._ob.padder()
        self._cut = RowPadding(inner.ac_space, ac_space, "ac").cut
        self.step: Callable[[object], SingleStep] = self._step

    def _step(self, action: object) -> SingleStep:
        ob, rew, terminated, truncated, info = self._inner_step(self._cut(action))
        return self._checked_pad(ob), rew, terminated, truncated, info

    def reset(self, seed: int | None, options: Options) -> tuple[object, Info | None]:
        ob, info = self._inner.reset(seed, options)
        return self._checked_pad(ob), info

    def _checked_pad(self, ob: object) -> object:
        try:
            return self._pad(ob)
        except ValueError as error:
            raise BadResultError(error) from None

    def method(self, name: str) -> Callable[..., object]:
        return self._inner.method(name)

    def save(self, result: Info) -> bytes:
        return self._inner.save(_with_obs(result, self._ob.unpad))

    def check_saveable(self) -> None:
        self._inner.check_saveable()

    def check(self, state: bytes) -> None:
        self._inner.check(state)

    def load(self, state: bytes) -> Info:
        return _with_obs(self._inner.load(state), self._ob.pad_anew)

    def close(self) -> None:
        self._inner.close()


def _with_obs(result: Info, change: Callable[[object], object]) -> Info:
    """A slot's saved result, with `change` applied to its observation and any final one."""
    return {**result, **{key: change(result[key]) for key in ("ob", "final_ob") if key in result}}
