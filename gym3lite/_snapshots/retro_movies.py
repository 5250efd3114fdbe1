"""Retro's .bk2 movies: give each a file of its own, and keep its inputs for a state."""

import os
import warnings
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any


class Movie:
    """Passes calls on to a movie that is being recorded, and keeps its inputs for a state."""

    def __init__(self, env: Any, path: str, claim: Path | None) -> None:
        self._movie = env.movie
        self.close = weakref.finalize(self, _finish, env.movie, claim)
        self._buttons = env.num_buttons
        self.path = path
        self.start = env.initial_state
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

    def replay(self, inputs: bytes) -> None:
        for index, pressed in enumerate(inputs):
            player, button = divmod(index % len(self._pressed), self._buttons)
            self.set_key(button, pressed, player)
            if (index + 1) % len(self._pressed) == 0:
                self.step()


def _finish(native_movie: Any, claim: Path | None) -> None:
    native_movie.close()
    if claim:
        claim.unlink(missing_ok=True)


@cache
def follow_movies(env_class: Any) -> None:
    """Retro cannot read a movie while it records it, so we must watch from the first frame."""
    original = env_class.record_movie

    def record_movie(env: Any, path: str) -> None:
        claim = None
        if env.movie_path is not None and str(path).endswith(_ending(env)):
            path, claim = _claim_file(env, str(path))
        original(env, path)
        env.movie = Movie(env, path, claim)

    env_class.record_movie = record_movie


def _ending(env: Any) -> str:
    return f"-{env.movie_id:06d}.bk2"


def _claim_file(env: Any, wanted: str) -> tuple[str, Path]:
    """Every env counts its movies from 0, so skip the numbers that are taken.

    Retro writes a movie only at its end. Until then, a hidden file keeps its name for it.
    """
    start = os.path.abspath(os.path.expanduser(wanted.removesuffix(_ending(env))))
    Path(start).parent.mkdir(parents=True, exist_ok=True)
    while True:
        path = Path(start + _ending(env))
        claim = path.with_name(f".{path.stem}.recording")
        with suppress(FileExistsError):
            claim.touch(exist_ok=False)
            if not path.exists():
                return str(path), claim
            claim.unlink()
        env.movie_id += 1


def inputs_so_far(env: Any) -> bytes | None:
    is_known = isinstance(env.movie, Movie) and env.movie.start == env.initial_state
    return bytes(env.movie.inputs) if is_known else None


def rewind_movie(env: Any, inputs: bytes | None) -> None:
    """Make the open movie that of the restored state's episode."""
    movie = env.movie
    env.movie = None
    if not movie:
        return
    movie.close()
    if inputs is not None and isinstance(movie, Movie):
        env.record_movie(movie.path)
        env.movie.replay(inputs)
    else:
        warnings.warn(
            "the restored state was not saved while recording, so the .bk2 movie ends here. "
            "With record=, the next episode starts a new one",
            stacklevel=1,
        )
