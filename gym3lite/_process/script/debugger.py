"""A worker has no terminal, so a debugger's prompt could only quit or hang."""

import sys
from functools import wraps
from types import FrameType, ModuleType
from typing import Any

from gym3lite._engine.import_hooks import when_imported
from gym3lite._process import system

_REMEDY = (
    "a worker has no terminal for a debugger's prompt. To debug an env, run it in your own process "
    "with vectorize_gym(..., use_subproc=False)"
)


def refuse_prompts() -> None:
    """A debugger that talks through a socket or another terminal still works."""
    when_imported("pdb", _guard)


def _guard(pdb: ModuleType) -> None:
    set_trace, interaction = pdb.Pdb.set_trace, pdb.Pdb.interaction

    @wraps(set_trace)
    def guarded_set_trace(debugger: Any, frame: FrameType | None = None, **options: Any) -> None:
        _require_input(debugger)
        set_trace(debugger, frame or sys._getframe(1), **options)  # noqa: SLF001

    @wraps(interaction)
    def guarded_interaction(debugger: Any, *args: Any, **kwargs: Any) -> None:
        _require_input(debugger)
        interaction(debugger, *args, **kwargs)

    pdb.Pdb.set_trace, pdb.Pdb.interaction = guarded_set_trace, guarded_interaction


def _require_input(debugger: Any) -> None:
    if debugger.stdin is sys.__stdin__ or system.is_callers_terminal(debugger.stdin):
        raise RuntimeError(_REMEDY)
