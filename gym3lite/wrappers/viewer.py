"""Watch an env live."""

import time
from typing import Any

from gym3lite._values import arguments
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper
from gym3lite.wrappers._frames import FrameSource
from gym3lite.wrappers._window import Window

__all__ = ["ViewerWrapper"]

_HELP = "p: pause   s: one step   f: fast   o: hide this"
_FAST_FRAME_SECONDS = 0.25


class ViewerWrapper(Wrapper):
    """Shows each step in a window, at `tps` steps per second. The env goes on if it is closed.

    Keys: p pauses, s takes one step, f runs at full speed, o hides the help. The picture is chosen
    as for VideoRecorderWrapper.
    """

    def __init__(
        self,
        env: Env,
        env_index: int | None = 0,
        ob_key: str | None = None,
        info_key: str | None = None,
        width: int = 768,
        height: int = 768,
        tps: float = 15,
    ) -> None:
        super().__init__(env)
        self._period = 1 / arguments.positive_number(tps, "tps")
        self._source = FrameSource(env, env_index, ob_key, info_key)
        size = arguments.whole_number(width, "width"), arguments.whole_number(height, "height")
        self._window = Window(*size)
        self._toggles = {"P": False, "F": False, "O": True}
        self._drawn_at = 0.0

    def act(self, ac: Any) -> None:
        self.env.act(ac)
        while self._window.is_open:
            keys = self._window.new_keys()
            for key in keys:
                if key in self._toggles:
                    self._toggles[key] = not self._toggles[key]
            self._draw()
            if not self._toggles["P"] or "S" in keys:
                return

    def _draw(self) -> None:
        paused, fast, helping = self._toggles.values()
        since = time.perf_counter() - self._drawn_at
        if fast and not paused and since < _FAST_FRAME_SECONDS:
            return
        time.sleep(max(0, (0.02 if paused else 0 if fast else self._period) - since))
        self._drawn_at = time.perf_counter()
        labels = (_HELP, helping), ("PAUSED", paused), ("FAST", fast)
        self._window.draw(self._source.frame(), [text for text, shown in labels if shown])

    def close(self) -> None:
        self._window.close()
        super().close()
