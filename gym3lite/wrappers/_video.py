"""Write frames to one MP4 file."""

import os
import weakref
from collections.abc import Mapping
from types import ModuleType

import numpy as np

from gym3lite._util.aliases import Array
from gym3lite._util.extras import require


def require_encoder() -> ModuleType:
    require("imageio_ffmpeg", extra="video")
    return require("imageio.v2", extra="video")


class VideoFile:
    """An MP4 that is being written."""

    def __init__(
        self, path: str | os.PathLike[str], fps: float, options: Mapping[str, object] | None = None
    ) -> None:
        options = {"format": "FFMPEG", "fps": fps, "macro_block_size": 1, **(options or {})}
        self._writer = require_encoder().get_writer(os.fspath(path), **options)
        self.close = weakref.finalize(self, self._writer.close)  # playable even if never closed

    def append(self, frame: Array) -> None:
        odd = [(0, size % 2) for size in frame.shape[:2]]  # H.264 needs even sizes
        self._writer.append_data(np.pad(frame, odd + [(0, 0)] * (frame.ndim - 2), mode="edge"))
