"""Wrappers. Import them from `gym3lite`."""

from gym3lite.wrappers.observation import ExtractDictObWrapper as ExtractDictOb  # gym3's old name

__all__ = ["ExtractDictOb"]
