"""Import the script for its workers, if it has a `__main__` guard that makes that safe.

As under `multiprocessing`, it then runs by the name `__mp_main__`. That module would leave the
script's functions with globals that cannot be reached to change them, so we run the file ourselves.
"""

import ast
import math
import sys
import threading
import traceback
from importlib.machinery import ModuleSpec
from multiprocessing import process
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gym3lite._process import system
from gym3lite._process.script import sources

NAME = "__mp_main__"
_LAST_LINE = "__gym3lite_last_line__"
_STARTING_FOLDER: str = getattr(process, "ORIGINAL_DIR", None) or ""

_replaced: list[ModuleType] = []  # kept, because its code is running
_has_built_unguarded = False  # then an import would build that batch again


class Script(NamedTuple):
    """A script that can be imported.

    :param last_line: how far it has run in the caller. What follows its guard is left out.
    :param module: its name, if it was run with `python -m`
    :param folder: the working directory that it started in
    :param names: those that an import defines
    """

    path: str
    text: str
    last_line: float
    module: str | None
    folder: str
    names: frozenset[str]

    def run(self) -> None:
        """Import it, unless this process has."""
        if is_imported():
            return
        script = ModuleType(NAME)
        script.__file__ = self.path
        vars(script)[_LAST_LINE] = self.last_line  # for a batch that a worker builds
        if self.module:
            script.__spec__ = ModuleSpec(self.module, None, origin=self.path)
            script.__package__ = self.module.rpartition(".")[0]
        _replaced.append(sys.modules["__main__"])
        sys.modules["__main__"] = sys.modules[NAME] = script
        tree = ast.parse(self.text, self.path)
        tree.body = [statement for statement in tree.body if statement.lineno <= self.last_line]
        # It begins where the caller did. What the caller has set since then must hold afterwards.
        with system.restoring_surroundings(self.folder):
            exec(compile(tree, self.path, "exec", dont_inherit=True), vars(script))


def is_imported() -> bool:
    return getattr(sys.modules["__main__"], "__name__", None) == NAME


def text_of_script() -> str:
    """Whether or not it has a guard."""
    path = vars(sys.modules["__main__"]).get("__file__")
    return sources.read(str(Path(_STARTING_FOLDER, path))) if path else ""


def find_script() -> Script | None:
    """The script, if the batch that is being built now is under its guard."""
    global _has_built_unguarded
    variables = vars(sys.modules["__main__"])
    module = getattr(variables.get("__spec__"), "name", None)
    if not variables.get("__file__") or f".{module}".endswith(".__main__"):
        return None  # `multiprocessing` too leaves a package's `__main__.py` alone
    path = str(Path(_STARTING_FOLDER, variables["__file__"]))
    text = text_of_script()
    tree = sources.parse(text)
    line = _running_line(variables)
    if line < math.inf:
        _has_built_unguarded |= not sources.is_under_guard(tree, line)
    elif not is_imported():  # it has ended, but for a thread or an interactive prompt
        return None
    if _has_built_unguarded:
        return None
    names = frozenset().union(*map(sources.names_bound_by, sources.statements(tree.body)))
    last_line = min(line, variables.get(_LAST_LINE, math.inf))
    return Script(path, text, last_line, module, _STARTING_FOLDER, names)


def _running_line(variables: dict[str, object]) -> float:
    """Where the script's top level is. Another thread may be asking, which it has started."""
    frames = sys._current_frames()  # noqa: SLF001
    lines = [
        line
        for frame, line in traceback.walk_stack(frames[threading.main_thread().ident or 0])
        if frame.f_globals is variables and frame.f_code.co_name == "<module>"
    ]
    return lines[-1] if lines else math.inf
