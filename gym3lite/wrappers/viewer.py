"""Watch an env live. The window also reports keys, by GLFW's names as in gym3."""

import os
import time
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from gym3lite._values import arguments
from gym3lite._values.aliases import Array
from gym3lite.env import Env
from gym3lite.util import require
from gym3lite.wrapper import Wrapper
from gym3lite.wrappers._frames import FrameSource

__all__ = ["ViewerWrapper"]

_MARGIN = 8
_LINE_HEIGHT = 20
_HELP = "p: pause   s: one step   f: fast   o: hide this"
_FAST_FRAME_SECONDS = 0.25
_PAUSED_FRAME_SECONDS = 0.02

# Where GLFW's name is not pygame's in capitals.
_KEY_NAMES = {
    "return": "ENTER",
    "enter": "KP_ENTER",
    "left ctrl": "LEFT_CONTROL",
    "right ctrl": "RIGHT_CONTROL",
    "'": "APOSTROPHE",
    ",": "COMMA",
    "-": "MINUS",
    ".": "PERIOD",
    "/": "SLASH",
    ";": "SEMICOLON",
    "=": "EQUAL",
    "[": "LEFT_BRACKET",
    "\\": "BACKSLASH",
    "]": "RIGHT_BRACKET",
    "`": "GRAVE_ACCENT",
    **{f"[{digit}]": f"KP_{digit}" for digit in range(10)},
}


def _import_pygame() -> ModuleType:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # else SIGTERM only closes the window
    return require("pygame", extra="viewer")


def key_name(code: int) -> str:
    """GLFW's name for a pygame key code, which for most keys is that of their character."""
    name: str = _import_pygame().key.name(code)
    return _KEY_NAMES.get(name, name.upper().replace(" ", "_"))


class Window:
    """The one window of this process, drawn by pygame.

    :ivar held_keys: the keys that were down at the last call of `new_keys`
    """

    def __init__(self, width: int, height: int) -> None:
        self._pygame = pygame = _import_pygame()
        try:
            pygame.display.init()
            driver = pygame.display.get_driver()
            # With no display, SDL quietly falls back to a driver that shows nothing.
            if driver in ("offscreen", "dummy") and driver != os.environ.get("SDL_VIDEODRIVER"):
                raise pygame.error(f"SDL has only its {driver} driver")
            self._screen = pygame.display.set_mode((width, height), pygame.RESIZABLE)
        except pygame.error as error:
            pygame.display.quit()
            text = "there is no display to open a window on: record a video instead"
            raise RuntimeError(text) from error
        pygame.font.init()
        pygame.display.set_caption("gym3lite")
        self._font = pygame.font.Font(None, 24)
        self.held_keys: set[str] = set()
        self.is_open = True

    def new_keys(self) -> list[str]:
        """The keys pressed since the last call. Escape closes the window, as its button does."""
        pygame = self._pygame
        events = pygame.event.get() if self.is_open else []
        pressed = []
        for event in events:
            if event.type == pygame.KEYDOWN:
                pressed.append(key_name(event.key))
                self.held_keys.add(pressed[-1])
            elif event.type == pygame.KEYUP:
                self.held_keys.discard(key_name(event.key))
        if "ESCAPE" in pressed or any(event.type == pygame.QUIT for event in events):
            self.close()
        return pressed

    def draw(self, frame: Array, lines: list[str], footer: Sequence[str] = ()) -> None:
        """The lines go over the picture, and the footer's items below it."""
        if not self.is_open:
            return
        pygame = self._pygame
        screen = self._screen
        below = self._fill_lines(footer)
        room = screen.get_rect()
        footer_height = _LINE_HEIGHT * len(below) + _MARGIN if below else 0
        room.height = max(1, room.height - footer_height)
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        place = picture.get_rect().fit(room)
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        self._write(lines, _MARGIN)
        self._write(below, room.bottom + _MARGIN // 2)
        pygame.display.flip()

    def _fill_lines(self, items: Sequence[str]) -> list[str]:
        lines: list[str] = []
        for item in items:
            longer = f"{lines[-1]}     {item}" if lines else ""
            if longer and self._font.size(longer)[0] < self._screen.get_width() - 3 * _MARGIN:
                lines[-1] = longer
            else:
                lines.append(item)
        return lines

    def _write(self, lines: list[str], top: int) -> None:
        for index, line in enumerate(lines):
            text = self._font.render(f" {line} ", True, "white", "black")  # noqa: FBT003
            self._screen.blit(text, (_MARGIN, top + _LINE_HEIGHT * index))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._pygame.display.quit()
            del self._font  # it keeps its file open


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
        if paused:
            time.sleep(max(0, _PAUSED_FRAME_SECONDS - since))
        elif not fast:
            time.sleep(max(0, self._period - since))
        self._drawn_at = time.perf_counter()
        labels = (_HELP, helping), ("PAUSED", paused), ("FAST", fast)
        self._window.draw(self._source.frame(), [text for text, is_on in labels if is_on])

    def close(self) -> None:
        self._window.close()
        super().close()
