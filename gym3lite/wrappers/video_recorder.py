"""Record episodes as videos."""

import errno
import inspect
import os
import shutil
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from gym3lite._process import system
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, Bools
from gym3lite.env import Env
from gym3lite.util import require
from gym3lite.wrappers._frames import FrameSource, fitted
from gym3lite.wrappers._recorder import NumberedFiles, Recorder
from gym3lite.wrappers.step_watcher import Step
from gym3lite.wrappers.viewer import Window

__all__ = ["VideoRecorderWrapper"]

_NEARLY_FULL_BYTES = 1 << 20
_FFMPEG_WAS_SIGNALLED = 255

_open_files: "weakref.WeakSet[VideoFile]" = weakref.WeakSet()


def _leave_files_to_parent() -> None:
    for file in list(_open_files):
        file.leave_to_parent()


system.after_fork(_leave_files_to_parent)


def require_encoder() -> ModuleType:
    require("imageio_ffmpeg", extra="video")
    return require("imageio.v2", extra="video")


class VideoFile:
    """An MP4 that is being written. If that fails, `append` or `close` raises OSError, once."""

    def __init__(
        self, path: str | os.PathLike[str], fps: float, options: Mapping[str, object] | None = None
    ) -> None:
        options = {"format": "FFMPEG", "fps": fps, "macro_block_size": 1, **(options or {})}
        self._path = Path(path).absolute()
        self._frames = 0
        self._size: tuple[int, ...] = ()  # of the first frame
        self._may_drop_frames = any(name.endswith("_params") for name in options)
        self._writer = require_encoder().get_writer(os.fspath(path), **options)
        self._finish = weakref.finalize(self, self._writer.close)  # playable even if never closed
        _open_files.add(self)

    def append(self, frame: Array) -> None:
        if not self._finish.alive:
            return
        self._size = self._size or frame.shape[:2]
        frame = fitted(frame, *self._size)
        padding = [(0, size % 2) for size in frame.shape[:2]]  # H.264 needs even sizes
        try:
            self._writer.append_data(
                np.pad(frame, padding + [(0, 0)] * (frame.ndim - 2), mode="edge")
            )
        except OSError as error:
            self._finish()
            raise self._failure(self._count_written()) from error
        self._frames += 1

    def close(self) -> None:
        """Finish the file and read it back, because imageio ignores how ffmpeg ends."""
        if self._finish.alive:
            self._finish()
            least = min(self._frames, 1) if self._may_drop_frames else self._frames
            if least and (written := self._count_written()) < least:
                raise self._failure(written)

    def leave_to_parent(self) -> None:
        """In a fork: let go of ffmpeg's input, or that would not end when the parent closes it."""
        self._finish.detach()
        feeder = getattr(self._writer, "_write_gen", None)  # imageio has no public name for it
        for value in inspect.getgeneratorlocals(feeder).values() if feeder else ():
            if isinstance(value, subprocess.Popen) and value.stdin and not value.stdin.closed:
                system.point_at_nothing(value.stdin.fileno())

    def _count_written(self) -> int:
        """Count the file's frames. imageio's own count would read our stdin and get Ctrl-C."""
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


class VideoRecorderWrapper(Recorder):
    """Writes one MP4 per episode into `directory`, with a frame for each observation acted on.

    :param env_index: the row to record. None records a grid of all rows, cut at row 0's episodes.
    :param ob_key: the field that holds the picture, in a dict observation
    :param info_key: take the picture from the info instead, as with "rgb"
    :param writer_kwargs: passed to imageio's writer
    :param render: also show the frames in a window
    """

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        env_index: int | None = 0,
        ob_key: str | None = None,
        info_key: str | None = None,
        prefix: str = "",
        fps: float = 15,
        writer_kwargs: Mapping[str, object] | None = None,
        render: bool = False,
    ) -> None:
        super().__init__(env)
        require_encoder()
        self._fps = arguments.positive_number(fps, "fps")
        self._writer_kwargs = writer_kwargs
        self._source = FrameSource(env, env_index, ob_key, info_key)
        self._files = NumberedFiles(directory, prefix, 5, ".mp4")
        self._window = Window(768, 768) if render else None
        self._video: VideoFile | None = None
        self.videopath: str | None = None

    def _process_frame(self, frame: Array) -> Array:
        """Subclasses may change each frame here."""
        return frame

    def act(self, ac: Any) -> None:
        self._catch_up()
        opening = self._video is None and not self._sitting_out()[self._source.rows[0]]
        self._opening_frame = self._source.frame_if_any() if opening else None
        super().act(ac)

    def on_step(self, step: Step) -> None:
        row = self._source.rows[0]
        try:
            if self._opening_frame is not None:
                self._append(self._opening_frame)
            if step.stepped[row] and not step.ended[row]:
                self._append(self._source.frame())
        finally:
            if step.ended[row]:
                self._end_video()

    def on_reset(self, rows: Bools) -> None:
        if rows[self._source.rows[0]]:
            self._end_video()

    def _append(self, frame: Array) -> None:
        if self._video is None:
            self.videopath = str(self._files.claim())
            self._video = VideoFile(self.videopath, self._fps, self._writer_kwargs)
        frame = self._process_frame(frame)
        self._video.append(frame)
        if self._window:
            self._window.new_keys()
            self._window.draw(frame, [])

    def _end_video(self) -> None:
        video = self._video
        self._video = None
        if video:
            video.close()

    def _finish(self) -> None:
        if self._window:
            self._window.close()
        self._end_video()
