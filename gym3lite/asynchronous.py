"""gym3's import path for AsynchronousWrapper."""

from gym3lite.wrappers.asynchronous import AsynchronousWrapper

__all__ = ["AsynchronousWrapper"]
