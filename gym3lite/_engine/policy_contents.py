"""Find all that a policy depends on: what it holds, and the data that the user's code names."""

import enum
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gym3lite._engine import classes
from gym3lite._engine.fingerprints import Fingerprinter
from gym3lite._process.script import settings
from gym3lite._process.script.settings import Place

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_SPACES = "gymnasium.spaces.space", "gym.spaces.space"
# A policy overwrites these objects at each call, before it reads them.
_SCRATCH = (
    "sb3_contrib.common.maskable.distributions",
    "stable_baselines3.common.distributions",
    "torch.distributions.distribution",
)
_SCRIPT = "__main__", "__mp_main__"


class Contents(Fingerprinter):
    """One look at a value.

    :param is_copy: it has just been unpickled, so leave out the code that was found by its name
    :ivar digest: of all but the generators' states. It is the same in any process.
    :ivar generators: random generators, and the spaces that sample with one
    :ivar places: the data that a pickle would leave behind, because its code goes by name
    """

    def __init__(self, value: object, *, is_copy: bool) -> None:
        super().__init__()
        self._is_copy = is_copy
        self.generators: list[Any] = []
        self.places: dict[Place, object] = {}
        self._words: set[str] = set()
        self._attributes: list[tuple[type, str]] = []
        parts = [self.of(value)]
        # Which attributes of a class matter is known only once its users have been seen.
        while named := [entry for entry in self._attributes if entry[1] in self._words]:
            self._attributes = [entry for entry in self._attributes if entry[1] not in self._words]
            for cls, name in named:
                self._note(cls, name, vars(cls)[name])
                parts.append(self.of(vars(cls)[name]))
        self.digest = self._digest(b"".join(parts))

    def _parts(self, value: Any) -> list[bytes]:
        cls = type(value)
        modules = {base.__module__ for base in cls.__mro__}
        if issubclass(cls, _GENERATORS) or (cls.__name__ == "Generator" and "torch._C" in modules):
            self.generators.append(value)
            return []
        if not modules.isdisjoint(_SPACES):
            self.generators.append(value)
            return super()._parts({**vars(value), "_np_random": None})
        if not modules.isdisjoint(_SCRATCH):
            return []
        if cls is dict and "_parameters" in value:  # of a torch module, which `eval()` changes
            return super()._parts({**value, "training": None})
        if cls is FunctionType:
            return self._each(self._parts_of_function(value))
        if issubclass(cls, type):
            return self._each(self._parts_of_class(value))
        if cls is ModuleType and self._is_followed(vars(value)):
            return self._each(self._variables(value, vars(value)))
        if wrapped := _wrapped_by(value):  # a cache, or a compiled function
            return self._each([wrapped])
        return super()._parts(value)

    def _is_followed(self, variables: dict[str, Any]) -> bool:
        """Whether the code that has these globals is the user's, and not this worker's own."""
        name = variables.get("__name__", "")
        if self._is_copy:
            return getattr(sys.modules.get(name), "__dict__", None) is not variables
        return name in _SCRIPT or settings.is_own(name, variables.get("__file__") or "")

    def _parts_of_function(self, function: FunctionType) -> Iterator[object]:
        yield function.__qualname__
        yield _wrapped_by(function)
        is_followed = self._is_followed(function.__globals__)
        if is_followed or ("<" in function.__qualname__ and not _wrapped_by(function)):
            yield from (cell.cell_contents for cell in function.__closure__ or ())
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        if not is_followed:
            return
        for kind in "__defaults__", "__kwdefaults__":
            if defaults := getattr(function, kind):
                self._note(function, kind, defaults)
        codes = list(_nested(function.__code__))
        words = sorted({word for code in codes for word in code.co_names})
        self._words.update(words)
        for code in codes:
            yield code.co_code
            yield code.co_names
            yield [constant for constant in code.co_consts if type(constant) is not CodeType]
        # A word may be a global, an attribute of a module, or a module that the function imports.
        scopes = [function.__globals__]
        for scope in scopes:  # the list grows as we go
            found = [scope.get(word) for word in words]
            if scope is function.__globals__:
                found += [sys.modules.get(word) for word in words if word not in _SCRIPT]
            for variables in (vars(module) for module in found if type(module) is ModuleType):
                if self._is_followed(variables) and all(variables is not seen for seen in scopes):
                    scopes.append(variables)
            is_by_value = scope is function.__globals__ and "<" in function.__qualname__
            module = None if is_by_value else sys.modules.get(scope["__name__"])
            yield from self._variables(
                module, {word: scope[word] for word in words if word in scope}
            )

    def _variables(self, module: ModuleType | None, variables: dict[str, Any]) -> Iterator[object]:
        for name, value in list(variables.items()):
            if not name.startswith("__") and not isinstance(value, ModuleType):
                self._note(module, name, value)
                yield from (name, value)

    def _parts_of_class(self, cls: type) -> Iterator[object]:
        yield cls.__qualname__
        variables = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        is_followed = classes.is_copy(cls) if self._is_copy else self._is_followed(variables)
        if not is_followed or issubclass(cls, enum.Enum):
            return
        yield from cls.__bases__
        for name, value in list(vars(cls).items()):
            if inspect.isfunction(function := settings.function_in(value)):
                yield function
            elif not hasattr(type(value), "__get__") and not name.startswith("__"):
                self._attributes.append((cls, name))

    def _note(self, owner: Any, name: str, value: Any) -> None:
        is_code = settings.is_code(value) or _wrapped_by(value)
        if owner is None or (is_code and getattr(value, "__name__", None) == name):
            return
        if isinstance(owner, ModuleType):
            place = Place(owner.__name__, (name,))
        else:
            place = Place(owner.__module__, (*owner.__qualname__.split("."), name))
        if place.module not in _SCRIPT and place.get(None) is value and place.has_owner():
            self.places[place] = value


def _wrapped_by(value: object) -> object:
    return getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None


def _nested(code: CodeType) -> Iterable[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)
