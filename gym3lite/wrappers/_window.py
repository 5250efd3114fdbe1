"""A desktop window that shows pictures and reports keys."""

import os

from gym3lite._util.aliases import Array
from gym3lite._util.extras import require


class Window:
    """The one window of this process, drawn by pygame."""

    def __init__(self, width: int, height: int) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # else SIGTERM only closes the window
        self._pygame = pygame = require("pygame", extra="viewer")
        try:
            pygame.display.init()
            driver = pygame.display.get_driver()
        except pygame.error:
            driver = None
        # With no display, SDL quietly falls back to a driver that shows nothing.
        if driver in (None, "offscreen", "dummy") and driver != os.environ.get(
            "SDL_VIDEODRIVER", ""
        ):
            pygame.display.quit()
            raise RuntimeError("there is no display to open a window on: record a video instead")
        pygame.font.init()
        pygame.display.set_caption("gym3lite")
        self._screen = pygame.display.set_mode((width, height), pygame.RESIZABLE)
        self._font = pygame.font.Font(None, 24)
        self.is_open = True

    def keys(self) -> list[str]:
        """The keys pressed since the last call. Escape closes the window, as its button does."""
        pygame = self._pygame
        events = pygame.event.get() if self.is_open else []
        pressed = [pygame.key.name(event.key) for event in events if event.type == pygame.KEYDOWN]
        if "escape" in pressed or any(event.type == pygame.QUIT for event in events):
            self.close()
        return pressed

    def draw(self, frame: Array, lines: list[str]) -> None:
        if not self.is_open:
            return
        pygame, screen = self._pygame, self._screen
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        place = picture.get_rect().fit(screen.get_rect())
        screen.fill("black")
        screen.blit(pygame.transform.scale(picture, place.size), place)
        for index, line in enumerate(lines):
            text = self._font.render(f" {line} ", True, "white", "black")  # noqa: FBT003
            screen.blit(text, (8, 8 + 20 * index))
        pygame.display.flip()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._pygame.display.quit()
            del self._font  # it keeps its file open
