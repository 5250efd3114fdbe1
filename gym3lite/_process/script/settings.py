"""Find what the user's own modules hold: their globals, class attributes and default arguments."""

import enum
import os
import random
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gym3lite._process.script.main import Script, is_imported

_STANDARD_LIBRARY = str(Path(random.__file__).parent / "_")[:-1]
# These may be outside the folder of installed packages, but they are not the user's.
_LIBRARIES = frozenset({"debugpy", "gym", "gym3lite", "gymnasium", "numpy", "torch"})
_DEFAULTS = "__defaults__", "__kwdefaults__"


class Place(NamedTuple):
    """Where a value is: the names that lead to it from its module."""

    module: str
    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join([self.module, *self.path])

    def owner(self) -> Any:
        owner: Any = sys.modules.get(self.module)
        for name in self.path[:-1]:
            owner = function_in(getattr(owner, "__dict__", {}).get(name))
        return owner

    def has_owner(self) -> bool:
        if self.module == "__main__" and not is_imported():
            return False
        return issubclass(type(self.owner()), type | FunctionType | ModuleType)

    def get(self, default: object) -> Any:
        if not self.has_owner():
            return default
        name = self.path[-1]
        return (
            getattr(self.owner(), name)
            if name in _DEFAULTS
            else vars(self.owner()).get(name, default)
        )

    def set(self, value: object) -> None:
        setattr(self.owner(), self.path[-1], value)

    def in_source(self) -> tuple[str, str, str]:
        """The module, the class if any, and the name whose statement gives the value."""
        *scopes, name = (name for name in self.path if name not in _DEFAULTS)
        return self.module, "".join(scopes[-1:]), name


def own_modules(script: Script | None) -> dict[str, ModuleType]:
    """Those outside installed packages, and the script if workers will import it."""
    found = {}
    for name, module in list(sys.modules.items()):
        variables = vars(module) if type(module) is ModuleType else {}  # a lazy one would load
        path = variables.get("__file__")
        if isinstance(path, str) and variables.get("__name__") == name and is_own(name, path):
            found[name] = module
    return {**found, "__main__": sys.modules["__main__"]} if script else found


def is_own(name: str, path: str) -> bool:
    if "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY):
        return False
    is_library = name.partition(".")[0] in _LIBRARIES or name.lstrip("_").startswith("pydev")
    return path.endswith(".py") and not is_library and name not in ("__main__", "__mp_main__")


def find(modules: dict[str, ModuleType], script: Script | None) -> Iterator[tuple[Place, object]]:
    of_process = {id(os.environ), *map(id, vars(sys).values())}
    for module_name, module in modules.items():
        for path, value in _held_by(module, vars(module), ()):
            if script and module_name == "__main__" and path[0] not in script.names:
                continue
            is_submodule = value is sys.modules.get(f"{module_name}.{path[0]}", module)
            if not is_submodule and (
                isinstance(value, int | str | None) or id(value) not in of_process
            ):
                yield Place(module_name, path), value


def _held_by(
    owner: object, variables: dict[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], object]]:
    """The values of a module or a class, and those of the classes and functions that it defines."""
    for name, value in list(vars(owner).items()):
        if not isinstance(name, str) or not name.isidentifier():
            continue
        place = *path, name
        code = function_in(value)
        if _is_defined_at(code, variables, place):
            if type(code) is FunctionType:
                for kind in _DEFAULTS:
                    if defaults := getattr(code, kind):
                        yield (*place, kind), defaults
                yield from _held_by(code, variables, place)
            elif not issubclass(code, enum.Enum):
                yield from _held_by(code, variables, place)
        elif type(code) is FunctionType or not (
            name.startswith("__") or _is_descriptor(value, path)
        ):
            yield place, value


def function_in(value: Any) -> Any:
    """The function of a static method, a class method or a property. Any other value as it is."""
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.fget if type(value) is property else value


def _is_defined_at(value: Any, variables: dict[str, Any], path: tuple[str, ...]) -> bool:
    if type(value) is FunctionType:
        is_here = value.__globals__ is variables and not value.__dict__.get("__wrapped__")
    else:
        is_here = issubclass(type(value), type) and value.__module__ in _names_of(variables)
    return is_here and value.__qualname__ == ".".join(path)


def _names_of(variables: dict[str, Any]) -> tuple[str, ...]:
    name = variables["__name__"]
    return (name, "__main__") if name == "__mp_main__" else (name,)


def _is_descriptor(value: object, path: tuple[str, ...]) -> bool:
    return bool(path) and hasattr(type(value), "__get__")


def is_code(value: object) -> bool:
    return issubclass(type(value), type | FunctionType | ModuleType)


def used_by(modules: Iterable[str], objects: Iterable[tuple[Any, list[Place]]]) -> set[str]:
    """These modules, those whose code or objects they hold, and so on."""
    uses: dict[str, set[str]] = {}
    for value, places in objects:
        if issubclass(type(value), ModuleType):
            origin = vars(value).get("__name__")
        else:
            origin = (value if is_code(value) else type(value)).__module__
        for place in places:
            uses.setdefault(place.module, set()).add(str(origin))
    found = list(dict.fromkeys(modules))
    for name in found:  # the list grows as we go
        found += uses.pop(name, set()).difference(found)
    return set(found) - {"__main__"}


class FunctionReducer:
    """Pickles the functions of the user's modules that cloudpickle would get wrong.

    It would give a lambda a copy of its module's globals. And it would send a patch that has taken
    the name of the function that it replaces by that name.
    """

    def __init__(self, own_modules: Collection[str]) -> None:
        self._own_modules = own_modules
        self._renamed: dict[int, tuple[FunctionType, FunctionType]] = {}

    def reduce(self, function: Any) -> tuple[Any, ...] | None:
        if type(function) is not FunctionType:
            return None
        home = function.__globals__.get("__name__", "")
        if home not in self._own_modules:
            return None
        if home == "__main__":
            return self._reduce_patch(function) if function.__module__ != home else None
        path = tuple(function.__qualname__.split("."))
        is_wrapper = "__wrapped__" in vars(function)
        if not is_wrapper and function_in(Place(home, path).get(None)) is function:
            return None
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        new = _new_function, (function.__code__, home, len(cells))
        return *new, (_attributes(function), cells), None, None, _fill_function

    def _reduce_patch(self, function: FunctionType) -> tuple[Any, ...]:
        if id(function) not in self._renamed:
            copy = FunctionType(
                function.__code__, function.__globals__, closure=function.__closure__
            )
            _fill_function(copy, ({**_attributes(function), "__module__": "__main__"}, []))
            self._renamed[id(function)] = function, copy
        return _itself, (self._renamed[id(function)][1],)


def _attributes(function: FunctionType) -> dict[str, object]:
    names = "__name__", "__qualname__", "__module__", "__dict__", *_DEFAULTS
    return {name: getattr(function, name) for name in names}


def _new_function(code: CodeType, module: str, cells: int) -> FunctionType:
    __import__(module)
    closure = tuple(CellType() for _ in range(cells))
    return FunctionType(code, vars(sys.modules[module]), closure=closure)


def _fill_function(function: FunctionType, state: tuple[dict[str, object], list[object]]) -> None:
    attributes, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, content in zip(function.__closure__ or (), contents, strict=False):
        cell.cell_contents = content


def _itself(value: object) -> object:
    return value
