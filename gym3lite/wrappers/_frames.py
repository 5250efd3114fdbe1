"""Pick pictures out of an env, for the viewer and the video recorder."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite._values import arguments
from gym3lite._values.aliases import Array
from gym3lite._values.results import StepResult
from gym3lite._values.rows import games_in, names_of
from gym3lite.env import Env, read_step

_LEAST_HEIGHT = 40  # a label would hide too much of a smaller picture
_HEIGHT_PER_SCALE = 200


class FrameSource:
    """One row's picture or, with `env_index=None`, a grid of all, with names, as RGB bytes."""

    _labels: Mapping[int, str] = {}  # by row, in place of its name

    def __init__(
        self, env: Env, env_index: int | None, ob_key: str | None, info_key: str | None
    ) -> None:
        if ob_key is not None and info_key is not None:
            raise ValueError("pass ob_key or info_key, not both")
        self._env = env
        self._ob_key = ob_key
        self._info_key = info_key
        self.rows = list(range(env.num))
        if env_index is not None:
            index = arguments.whole_number(env_index, "env_index", -env.num, env.num - 1)
            self.rows = [self.rows[index]]
        elif info_key == "rgb":  # all the rows of a game have the same frame
            games = games_in(env.row_specs)
            repeats = {row for rows in games for row in range(rows.start + 1, rows.stop)}
            self.rows = [row for row in self.rows if row not in repeats]
            self._labels = {rows.start: f"game {index}" for index, rows in enumerate(games)}
        # A wrong choice should fail now, but not at the price of a reset.
        if not env.awaits_first_reset:
            self.frame_if_any()
        elif info_key is None:
            _as_rgb(self._pick(types_np.zeros(env.ob_space, (1,)))[0])

    def frame_if_any(self) -> Array | None:
        """The frame, or None if an info lacks its picture, as many envs' first info does."""
        pictures = self._pictures()
        if any(picture is None for picture in pictures):
            return None
        names = names_of(self._env, self._env.num) if len(pictures) > 1 else []
        labels = [self._labels.get(row, names[row]) for row in self.rows] if names else []
        return _tile([_as_rgb(picture) for picture in pictures], labels)

    def frame(self) -> Array:
        if (frame := self.frame_if_any()) is not None:
            return frame
        hint = ": build the env with render_mode='rgb_array'" if self._info_key == "rgb" else ""
        raise ValueError(f"the info has no picture under {self._info_key!r}{hint}")

    def _pictures(self) -> list[object]:
        if self._info_key is None:
            batch = self._pick(self._env.observe()[1])
            return [batch[row] for row in self.rows]
        result = read_step(self._env)
        return [current_picture(result, row, self._info_key) for row in self.rows]

    def _pick(self, ob: object) -> Any:
        if isinstance(ob, dict) and self._ob_key in ob:
            return ob[self._ob_key]
        if isinstance(ob, dict | tuple) or self._ob_key is not None:
            raise ValueError(f"ob_key={self._ob_key!r} picks no picture from {self._env.ob_space}")
        return ob


def current_picture(result: StepResult, row: int, key: str) -> object:
    """The picture of the row's observation or, if a reset gave none, of the step before."""
    return result.current_info(row).get(key, result.infos.get(row, {}).get(key))


def _as_rgb(picture: object) -> Array:
    array = np.asarray(picture)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or array.dtype.kind not in "biuf":
        raise ValueError(
            f"a picture has shape (H, W), or (H, W, C) with C of 1, 3 or 4, got {array.shape}: "
            "for an env without pixels use render_mode='rgb_array' and info_key='rgb'"
        )
    if array.dtype != np.uint8:
        is_fraction = array.dtype.kind in "bf" and array.max() <= 1
        array = np.clip(array * 255.0 if is_fraction else array, 0, 255).astype(np.uint8)
    return np.repeat(array, 3, axis=2) if array.shape[2] == 1 else array[..., :3]


def fitted(frame: Array, height: int, width: int) -> Array:
    """The frame scaled to fit this size, with black bars where its proportions differ."""
    if frame.shape[:2] == (height, width):
        return frame
    scale = min(height / frame.shape[0], width / frame.shape[1])
    rows, columns = (
        np.linspace(0, size, max(1, int(size * scale)), endpoint=False).astype(int)
        for size in frame.shape[:2]
    )
    result = np.zeros((height, width, *frame.shape[2:]), frame.dtype)
    result[: len(rows), : len(columns)] = frame[rows][:, columns]
    return result


def _tile(pictures: list[Array], names: list[str]) -> Array:
    columns = math.ceil(math.sqrt(len(pictures)))
    height, width = (max(picture.shape[axis] for picture in pictures) for axis in (0, 1))
    grid = np.zeros((math.ceil(len(pictures) / columns) * height, columns * width, 3), np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        grid[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
        if names:
            _write_label(grid[top : top + height, left : left + width], names[index])
    return grid


def _write_label(picture: Array, text: str) -> None:
    """Write the text in the picture's top left corner, as far as it fits."""
    height, width, _ = picture.shape
    if height >= _LEAST_HEIGHT:
        label = _render_text(text, max(1, min(height, width) // _HEIGHT_PER_SCALE))[:height, :width]
        picture[: label.shape[0], : label.shape[1]] = label[..., None]


@lru_cache(maxsize=1024)
def _render_text(text: str, scale: int) -> Array:
    """The text as a grey image, white on black."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:  # the extras bring it, but a viewer can do without
        return np.zeros((0, 0), np.uint8)
    font = ImageFont.load_default()
    text = text.encode("latin-1", "replace").decode("latin-1")
    width, height = font.getbbox(text)[2], font.getbbox("Ag")[3]
    image = Image.new("L", (int(width) + 4, int(height) + 2))
    ImageDraw.Draw(image).text((2, 0), text, 255, font)
    return np.asarray(image).repeat(scale, 0).repeat(scale, 1)
