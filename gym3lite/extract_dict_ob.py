"""gym3's import path for ExtractDictObWrapper."""

from gym3lite.wrappers.observation import ExtractDictObWrapper

__all__ = ["ExtractDictObWrapper"]
