"""gym3's import path for ViewerWrapper."""

from gym3lite.wrappers.viewer import ViewerWrapper

__all__ = ["ViewerWrapper"]
