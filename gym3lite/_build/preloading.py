"""Find modules that a recipe does not name, but that its env will import when it is built.

A template can import those once for all workers. That is earlier than the user's code would, so it
is done only where that cannot matter.
"""

import contextlib
import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType

import gymnasium

from gym3lite._engine.batch import HEAVY_LIBRARIES

_DEPTH = 4  # as in: a lambda, a factory, a class, a helper
_SETS_VARIABLES = {"environ", "putenv", "load_dotenv"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ONLY_IMPORTING = (
    "IMPORT_",
    "LOAD_",
    "STORE_FAST",
    "STORE_DEREF",
    "POP_TOP",
    "RESUME",
    "MAKE_CELL",
    "COPY_FREE_VARS",
)


def later_imports(
    recipes: Iterable[tuple[object, Mapping[str, object]]], *, has_init: bool
) -> list[str]:
    """:param has_init: a `worker_init` runs first, and may be there to prepare an import"""
    depths: dict[CodeType, int] = {}
    seen: set[int] = set()
    found: dict[str, bool] = {}  # each with whether it is harmless even if the caller lacks it
    for function, kwargs in recipes:
        _collect(function, 0, depths, seen)
        entry_point = getattr(kwargs.get("id"), "entry_point", None)
        if function is gymnasium.make and isinstance(entry_point, str):
            found[entry_point.partition(":")[0]] = True
    if any(_SETS_VARIABLES.intersection(code.co_names) for code in depths):
        return []
    for code, depth in depths.items():
        for name, is_first in _sure_imports(code):
            found[name] = found.get(name) or name in HEAVY_LIBRARIES or (is_first and not depth)
    return [name for name in found if name in sys.modules or (found[name] and not has_init)]


def _collect(value: object, depth: int, depths: dict[CodeType, int], seen: set[int]) -> None:
    """The code that calling `value` may run, as far as names show it."""
    while type(value) is partial:
        value = value.func
    if isinstance(value, type):
        value = value.__init__  # type: ignore[misc]
    if type(value) is not FunctionType or id(value) in seen or depth == _DEPTH:
        return
    if (value.__module__ or "").partition(".")[0] in ("gymnasium", "gym3lite"):
        return
    seen.add(id(value))
    depths.setdefault(value.__code__, depth)
    used = [value.__globals__.get(name) for name in value.__code__.co_names]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            used.append(cell.cell_contents)
    for one in used:
        _collect(one, depth + 1, depths, seen)


def _sure_imports(code: CodeType) -> Iterator[tuple[str, bool]]:
    """The absolute imports before any branch, each with whether only imports come before it."""
    instructions, is_first = list(dis.get_instructions(code)), True
    for place, one in enumerate(instructions):
        if one.opcode in _JUMPS:
            return
        if one.opname == "IMPORT_NAME" and instructions[place - 2].argval == 0:
            yield one.argval, is_first
        is_first &= one.opname.startswith(_ONLY_IMPORTING)
