"""gym3's import path for TrajectoryRecorderWrapper."""

from gym3lite.wrappers.trajectory_recorder import TrajectoryRecorderWrapper

__all__ = ["TrajectoryRecorderWrapper"]
