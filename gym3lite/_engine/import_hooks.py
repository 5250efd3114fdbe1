"""Set up a module if and when something imports it."""

import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(
    name: str, callback: Callable[[ModuleType], object], before: Callable[[], object] = lambda: None
) -> None:
    """:param before: is called just before the module runs, unless it has already"""
    if module := sys.modules.get(name):
        callback(module)
    else:
        sys.meta_path.insert(0, _Hook({name}, callback, before))


def when_any_is_imported(names: Collection[str], callback: Callable[[ModuleType], object]) -> None:
    """For modules that have not been imported yet."""
    sys.meta_path.insert(0, _Hook(names, callback, lambda: None))


class _Hook:
    """An import finder that lets the later ones find its modules, and calls back after each."""

    def __init__(
        self,
        names: Collection[str],
        callback: Callable[[ModuleType], object],
        before: Callable[[], object],
    ) -> None:
        self._names = names
        self._before = before
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    self._patch_loader(spec.loader)
                return spec
        return None

    def _patch_loader(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            if module.__name__ in self._names:
                self._before()
            execute(module)
            if module.__name__ in self._names:  # a loader may serve many modules
                self._callback(module)

        loader.exec_module = execute_and_call_back
