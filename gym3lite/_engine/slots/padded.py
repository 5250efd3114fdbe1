"""A single env in the spaces of a padded batch, so that its slot need not know of padding."""

from collections.abc import Callable

from gym3lite._engine.slots.base import BadResultError
from gym3lite._engine.slots.single import SingleEnv
from gym3lite._values.aliases import Info, Options, StepResult
from gym3lite._values.padding import RowPadding
from gym3lite.types import ValType


class PaddedSingleEnv:
    """Its saved states hold no padding, so they fit the same env in any batch."""

    def __init__(self, inner: SingleEnv, ob_space: ValType, ac_space: ValType) -> None:
        self.ob_space, self.ac_space, self.rew_shape = ob_space, ac_space, inner.rew_shape
        self.env, self._inner, self._inner_step = inner.env, inner, inner.step
        self._ob = RowPadding(inner.ob_space, ob_space, "ob")
        self._pad, self._cut = self._ob.padder(), RowPadding(inner.ac_space, ac_space, "ac").cut
        self.step: Callable[[object], StepResult] = self._step

    def _step(self, action: object) -> StepResult:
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

    def save(self, shown: Info) -> bytes:
        return self._inner.save(_with_obs(shown, self._ob.unpad))

    def check_saveable(self) -> None:
        self._inner.check_saveable()

    def check(self, state: bytes) -> None:
        self._inner.check(state)

    def load(self, state: bytes) -> Info:
        return _with_obs(self._inner.load(state), self._ob.pad_anew)

    def close(self) -> None:
        self._inner.close()


def _with_obs(shown: Info, change: Callable[[object], object]) -> Info:
    """What a slot shows, with its observation and any final one changed."""
    changed = {**shown, "ob": change(shown.get("ob"))}
    info = shown.get("info")
    if info and "final_ob" in info and (shown.get("first") or shown.get("ended")):
        changed["info"] = {**info, "final_ob": change(info["final_ob"])}
    return changed
