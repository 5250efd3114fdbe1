"""Retro's .bk2 movies, which must hold the path that an env is on, and no abandoned branch."""

import warnings
import weakref
from functools import partial
from typing import Any


class Movie:
    """Passes calls on to a movie that is being recorded, and keeps its inputs for a state."""

    def __init__(self, env: Any, path: str) -> None:
        self._movie, self._buttons = env.movie, env.num_buttons
        self.path, self.start = path, env.initial_state
        self.inputs = bytearray()  # for each frame, a byte for each button of each player
        self._pressed = bytearray(env.players * env.num_buttons)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_movie"), name)

    def set_key(self, button: int, pressed: object, player: int) -> None:
        self._pressed[player * self._buttons + button] = bool(pressed)
        self._movie.set_key(button, pressed, player)

    def step(self) -> object:
        self.inputs += self._pressed
        return self._movie.step()

    def enter(self, inputs: bytes) -> None:
        for index, pressed in enumerate(inputs):
            player, button = divmod(index % len(self._pressed), self._buttons)
            self.set_key(button, pressed, player)
            if (index + 1) % len(self._pressed) == 0:
                self.step()


def follow_movies(env: Any) -> None:
    """Retro cannot read a movie while it records it, so we must watch from the first frame."""
    env.record_movie = partial(_record_movie, weakref.proxy(env))  # a cycle would hold the emulator


def _record_movie(env: Any, path: str) -> None:
    env.__class__.record_movie(env, path)
    env.movie = Movie(env, path)


def inputs_so_far(env: Any) -> bytes | None:
    is_known = isinstance(env.movie, Movie) and env.movie.start == env.initial_state
    return bytes(env.movie.inputs) if is_known else None


def rewind(env: Any, inputs: bytes | None) -> None:
    """Make the open movie that of the restored state's episode."""
    movie, env.movie = env.movie, None
    if not movie:
        return
    movie.close()
    if inputs is not None and isinstance(movie, Movie):
        _record_movie(env, movie.path)
        env.movie.enter(inputs)
    else:
        warnings.warn(
            "the restored state was not saved while recording, so the .bk2 movie ends here. "
            "With record=, the next episode starts a new one",
            stacklevel=1,
        )
