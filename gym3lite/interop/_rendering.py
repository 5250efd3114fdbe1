"""What an adapter declares about rendering, and where its frames come from."""

from functools import cached_property
from types import CodeType
from typing import Any

from gym3lite._engine.layers import layers_of
from gym3lite._values import kinds
from gym3lite._values.aliases import Info
from gym3lite.env import Env
from gym3lite.interop import _attributes
from gym3lite.wrapper import Wrapper


class Rendering:
    """Frames are in each `info["rgb"]`, or else come from each env's `render()`."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self._own_mode: str | None
        ((self._own_mode, self._metadata),) = _attributes.apply(env, _describe, [0])

    @property
    def is_known(self) -> bool:
        """False if only a reset would show whether one of the user's wrappers adds frames."""
        wrappers = [layer for layer in layers_of(self._env) if isinstance(layer, Wrapper)]
        may_add_frames = any(map(_may_add_frames, wrappers))
        is_open = may_add_frames and self._own_mode != "rgb_array"
        return not (is_open and self._env.awaits_first_reset)

    @cached_property
    def mode(self) -> str | None:
        if self._env.awaits_first_reset and self.is_known:
            return self._own_mode
        return "rgb_array" if "rgb" in self._env.get_info()[0] else self._own_mode

    @property
    def mode_if_known(self) -> str | None:
        return self.mode if self.is_known else self._own_mode

    @property
    def metadata(self) -> Info:
        """The env's own, with the mode among its `render_modes`."""
        modes, mode = list(self._metadata.get("render_modes") or []), self.mode_if_known
        return {**self._metadata, "render_modes": modes + [mode] * (mode not in [*modes, None])}


def _may_add_frames(wrapper: Wrapper) -> bool:
    """Whether its own `get_info`, or some other method of that class, names the key "rgb"."""
    owners = [kind for kind in type(wrapper).__mro__ if "get_info" in vars(kind)]
    methods = [one for kind in owners for one in vars(kind).values() if kinds.is_overridden(one)]
    return any(_holds_rgb(getattr(method, "__code__", None)) for method in methods)


def _holds_rgb(constant: object) -> bool:
    if isinstance(constant, CodeType):
        return _holds_rgb(constant.co_consts)
    return any(map(_holds_rgb, constant)) if isinstance(constant, tuple) else constant == "rgb"


def render(env: Env, mode: str | None) -> list[Any]:
    infos = env.get_info()
    if all("rgb" in info for info in infos):
        return [info.get("reset_info", info).get("rgb", info["rgb"]) for info in infos]
    if mode is None:
        return [None] * env.num
    return _attributes.call_method(env, "render", range(env.num), (), {})


def _describe(env: Any) -> tuple[str | None, Info]:
    mode = getattr(env, "render_mode", None)
    is_batch = hasattr(env, "ob_space") and hasattr(env, "get_info")
    if is_batch and not getattr(env, "awaits_first_reset", False) and "rgb" in env.get_info()[0]:
        mode = "rgb_array"
    return mode, dict(getattr(env, "metadata", None) or {})
