"""Write frames to one MP4 file."""

import errno
import os
import shutil
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from gym3lite._values.aliases import Array
from gym3lite.util import require

_NEARLY_FULL_BYTES = 1 << 20
_FFMPEG_WAS_SIGNALLED = 255


def require_encoder() -> ModuleType:
    require("imageio_ffmpeg", extra="video")
    return require("imageio.v2", extra="video")


class VideoFile:
    """An MP4 that is being written. If that fails, `append` or `close` raises OSError, once."""

    def __init__(
        self, path: str | os.PathLike[str], fps: float, options: Mapping[str, object] | None = None
    ) -> None:
        options = {"format": "FFMPEG", "fps": fps, "macro_block_size": 1, **(options or {})}
        self._path, self._frames = Path(path).absolute(), 0
        self._may_drop_frames = any(name.endswith("_params") for name in options)
        self._writer = require_encoder().get_writer(os.fspath(path), **options)
        self._finish = weakref.finalize(self, self._writer.close)  # playable even if never closed

    def append(self, frame: Array) -> None:
        if not self._finish.alive:
            return
        odd = [(0, size % 2) for size in frame.shape[:2]]  # H.264 needs even sizes
        try:
            self._writer.append_data(np.pad(frame, odd + [(0, 0)] * (frame.ndim - 2), mode="edge"))
        except OSError as error:
            self._finish()
            raise self._failure(self._count_written()) from error
        self._frames += 1

    def close(self) -> None:
        """imageio ignores how ffmpeg ends, so only reading the file shows that it is whole."""
        if self._finish.alive:
            self._finish()
            least = min(self._frames, 1) if self._may_drop_frames else self._frames
            if least and (written := self._count_written()) < least:
                raise self._failure(written)

    def _count_written(self) -> int:
        """Not by imageio's count, whose ffmpeg reads our stdin and gets the terminal's Ctrl-C."""
        ffmpeg = require("imageio_ffmpeg", extra="video").get_ffmpeg_exe()
        list_frames = "-map", "0:v:0", "-c", "copy", "-f", "framecrc", "-"
        result = subprocess.run(
            [ffmpeg, "-nostdin", "-i", self._path, *list_frames],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # the same, on Windows
            check=False,
        )
        if result.returncode < 0 or result.returncode == _FFMPEG_WAS_SIGNALLED:
            return self._frames  # nothing is known against the file
        return sum(line.startswith(b"0,") for line in result.stdout.splitlines())

    def _failure(self, written: int) -> OSError:
        folder = self._path.parent
        is_full = folder.exists() and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES
        if not written and self._path.is_file():
            self._path.unlink()
        result = f"has only {written} of its {self._frames} frames" if written else "is lost"
        if is_full:
            return OSError(errno.ENOSPC, f"the disk is full, so the video {self._path} {result}")
        return OSError(f"ffmpeg failed, so the video {self._path} {result}")
