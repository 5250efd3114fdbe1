"""gym3's import path for VideoRecorderWrapper."""

from gym3lite.wrappers.video_recorder import VideoRecorderWrapper

__all__ = ["VideoRecorderWrapper"]
