"""Choose the modules that a template imports for all of a batch's workers.

That is earlier than a worker would import them, so it is done only where no code of the user's
could have run in between. torch is the exception: it is slow to import, and all that can prepare
its import is an environment variable.
"""

import contextlib
import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import gymnasium

_DEPTH = 4  # as in: a lambda, a factory, a class, a helper
_SETS_VARIABLES = {"environ", "putenv", "load_dotenv"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_EFFECTS = "CALL", "STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "DELETE_"


def modules_to_share(
    named: Iterable[str], recipes: Iterable[tuple[object, Mapping[str, object]]], init: object
) -> list[str]:
    """
    :param named: the modules that loading the recipes imports
    :param init: the `worker_init`, which has to come before the user's modules
    """
    modules = [name for name in dict.fromkeys(named) if name in sys.modules and name != "__main__"]
    first, *others = [_imports_of(*recipe) for recipe in recipes]
    # Two simulators may be imported inside functions because they cannot be in one process.
    modules += [name for name in first if all(name in other for other in others)]
    if init is None:
        return list(dict.fromkeys(modules))
    needs_torch = any(map(_uses_torch, modules)) and not _sets_variables(_reach(init))
    return ["torch"] if needs_torch else []


def _uses_torch(name: str) -> bool:
    values = getattr(sys.modules.get(name), "__dict__", {}).values()
    used = [one.__name__ for one in values if type(one) is ModuleType]
    return any(one.partition(".")[0] == "torch" for one in (name, *used))


def _imports_of(function: object, kwargs: Mapping[str, object]) -> list[str]:
    """Those that a recipe makes when it is called."""
    entry_point = getattr(kwargs.get("id"), "entry_point", None)
    if function is gymnasium.make and isinstance(entry_point, str):
        return [entry_point.partition(":")[0]]
    reached = _reach(function)
    may_take_torch = not _sets_variables(reached)
    return [
        name
        for code, runs_first in reached.items()
        for name, is_first in _summary(code).imports
        if (runs_first and is_first) or (name == "torch" and may_take_torch)
    ]


def _sets_variables(codes: Iterable[CodeType]) -> bool:
    return any(_SETS_VARIABLES.intersection(code.co_names) for code in codes)


def _reach(value: object, depth: int = 0, *, runs_first: bool = True) -> dict[CodeType, bool]:
    """The code that calling `value` may run, as far as names show, and whether it runs first."""
    while type(value) is partial:
        value = value.func
    if isinstance(value, type):
        value = value.__init__  # type: ignore[misc]
    if type(value) is not FunctionType or depth == _DEPTH:
        return {}
    if (value.__module__ or "").partition(".")[0] in ("gymnasium", "gym3lite"):
        return {}
    reached = {value.__code__: runs_first}
    callees = {id(one): one for one in _named_by(value) if callable(one)}
    is_next = runs_first and len(callees) == 1 and _summary(value.__code__).is_one_call
    for one in callees.values():
        reached = _reach(one, depth + 1, runs_first=is_next) | reached
    return reached


def _named_by(function: FunctionType) -> Iterator[object]:
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents


class _Summary(NamedTuple):
    """What a function does.

    :param imports: the absolute ones before any branch, each with whether it precedes all else
    :param is_one_call: as in `lambda: MyEnv(level)`
    """

    imports: list[tuple[str, bool]]
    is_one_call: bool


@lru_cache(256)
def _summary(code: CodeType) -> _Summary:
    instructions, effects = list(dis.get_instructions(code)), 0
    imports: list[tuple[str, bool]] = []
    for place, one in enumerate(instructions):
        if one.opcode in _JUMPS:
            return _Summary(imports, is_one_call=False)
        if one.opname == "IMPORT_NAME" and instructions[place - 2].argval == 0:
            imports.append((one.argval, effects == 0))
        effects += one.opname.startswith(_EFFECTS)
    return _Summary(imports, effects == 1)
