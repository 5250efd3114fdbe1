"""Record episodes as videos."""

import os
from collections.abc import Mapping
from typing import Any

from gym3lite._values import arguments
from gym3lite._values.aliases import Array, Bools
from gym3lite.env import Env
from gym3lite.wrappers._files import NumberedFiles
from gym3lite.wrappers._frames import FrameSource
from gym3lite.wrappers._recorder import Recorder
from gym3lite.wrappers._video import VideoFile, require_encoder
from gym3lite.wrappers._window import Window
from gym3lite.wrappers.step_watcher import Step

__all__ = ["VideoRecorderWrapper"]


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
        self._fps, self._writer_kwargs = arguments.positive_number(fps, "fps"), writer_kwargs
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
        video, self._video = self._video, None
        if video:
            video.close()

    def _finish(self) -> None:
        if self._window:
            self._window.close()
        self._end_video()
