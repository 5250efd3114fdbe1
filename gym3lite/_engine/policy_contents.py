"""Find all that a policy depends on: what it holds, and the data that the user's code names."""

import dis
import enum
import functools
import importlib
import importlib.util
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gym3lite._engine import classes, shared_memory
from gym3lite._engine.fingerprints import Fingerprinter, fingerprint
from gym3lite._engine.pickling import CACHED_FUNCTION
from gym3lite._process.script import settings
from gym3lite._process.script.settings import Place
from gym3lite._snapshots.reseeding import GENERATORS

_SPACES = "gymnasium.spaces.space", "gym.spaces.space"
_SCRIPT = "__main__", "__mp_main__"
# A policy overwrites the objects of these modules at each call, before it reads them.
_SCRATCH = (
    "sb3_contrib.common.maskable.distributions",
    "stable_baselines3.common.distributions",
    "torch.distributions.distribution",
)
# Their objects may have no pickle, but hold nothing that decides an action.
_PLUMBING = frozenset("_abc _io _thread builtins multiprocessing threading weakref".split())
_MOST_ATTRIBUTES = 256  # a larger dict is a table


class Contents(Fingerprinter):
    """One look at a value in the caller.

    :ivar digest: of all but the generators' states. It is the same in any process.
    :ivar generators: random generators, and the spaces that sample with one
    :ivar places: the data that a pickle would leave behind, because its code goes by name
    """

    def __init__(self, value: object) -> None:
        super().__init__()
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
        if issubclass(cls, GENERATORS) or (cls.__name__, cls.__module__) == (
            "Generator",
            "torch._C",
        ):
            self.generators.append(value)
            return []
        if _is_from(value, _SPACES):
            self.generators.append(value)
            return super()._parts({**vars(value), "_np_random": None})
        if cls is FunctionType:
            return self._each(self._parts_of_function(value))
        if issubclass(cls, type):
            return self._each(self._parts_of_class(value))
        if cls is ModuleType and self._follows_code(vars(value)):
            return self._each(self._variables(value, vars(value)))
        if (original := _without_cache(value)) is not value:
            return self._each([original])
        return super()._parts(value)

    def _follows_code(self, variables: dict[str, Any]) -> bool:
        """Whether to look into the code that has these globals."""
        name = variables.get("__name__", "")
        return name in _SCRIPT or settings.is_own(name, variables.get("__file__") or "")

    def _follows_class(self, cls: type) -> bool:
        return self._follows_code(getattr(sys.modules.get(cls.__module__), "__dict__", {}))

    def _module(self, name: str) -> ModuleType | None:
        """One that the user's code imports."""
        return sys.modules.get(name)

    def _parts_of_function(self, function: FunctionType) -> Iterator[object]:
        yield _full_name(function)
        home = sys.modules.get(function.__module__)
        is_followed = self._follows_code(function.__globals__)
        is_wrapper = "__wrapped__" in vars(function)
        if is_followed or ("<" in function.__qualname__ and not is_wrapper):
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # the variable is not set yet
                    yield cell.cell_contents
            yield from (function.__defaults__, function.__kwdefaults__)
        if is_followed or (home and self._follows_code(vars(home))):
            yield vars(function).get("__wrapped__")
            if "registry" in vars(function):  # of `singledispatch`, whose other attributes are code
                yield from function.registry.values()  # type: ignore[attr-defined]
            else:
                yield from self._variables(function, vars(function))
        if is_followed:
            yield from self._parts_of_code(function)

    def _parts_of_code(self, function: FunctionType) -> Iterator[object]:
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
        package = function.__globals__.get("__package__")
        imported = [self._module(name) for code in codes for name in _imports(code, package)]
        # A word may be a global, or an attribute of a module.
        scopes = [function.__globals__]
        for scope in scopes:  # the list grows as we go
            found = [*imported, *map(scope.get, words)]
            for variables in (vars(module) for module in found if type(module) is ModuleType):
                if self._follows_code(variables) and all(variables is not seen for seen in scopes):
                    scopes.append(variables)
            is_by_value = scope is function.__globals__ and "<" in function.__qualname__
            module = None if is_by_value else sys.modules.get(scope["__name__"])
            named = {word: scope[word] for word in words if word in scope}
            yield from self._variables(module, named)

    def _variables(self, owner: object, variables: dict[str, Any]) -> Iterator[object]:
        for name, value in list(variables.items()):
            if not name.startswith("__") and not isinstance(value, ModuleType):
                self._note(owner, name, value)
                yield from (name, value)

    def _parts_of_class(self, cls: type) -> Iterator[object]:
        yield _full_name(cls)
        if not self._follows_class(cls) or issubclass(cls, enum.Enum):
            return
        yield from cls.__bases__
        for name, value in list(vars(cls).items()):
            function = value.func if type(value) is functools.cached_property else value
            if inspect.isfunction(function := _without_cache(settings.function_in(function))):
                yield function
            elif not hasattr(type(value), "__get__") and not name.startswith("__"):
                self._attributes.append((cls, name))

    def _note(self, owner: Any, name: str, value: Any) -> None:
        code = _without_cache(value)
        if owner is None or (settings.is_code(code) and code.__name__ == name):
            return
        if isinstance(owner, ModuleType):
            place = Place(owner.__name__, (name,))
        else:
            place = Place(owner.__module__, (*owner.__qualname__.split("."), name))
        if place.module not in _SCRIPT and place.get(None) is value and place.has_owner():
            self.places[place] = value


class ContentsOfCopy(Contents):
    """Of a value that a worker has unpickled. It leaves out known caches, and the worker's code."""

    def _follows_code(self, variables: dict[str, Any]) -> bool:
        module = sys.modules.get(variables.get("__name__", ""))
        return getattr(module, "__dict__", None) is not variables

    def _follows_class(self, cls: type) -> bool:
        return classes.is_copy(cls)

    def _parts(self, value: Any) -> list[bytes]:
        cls = type(value)
        if cls is defaultdict and value.default_factory:  # reading it adds entries
            default = fingerprint(value.default_factory())
            value = {key: entry for key, entry in value.items() if fingerprint(entry) != default}
        elif cls is dict and len(value) < _MOST_ATTRIBUTES:
            value = {
                key: entry
                for key, entry in value.items()
                if entry is not None and not _is_from(entry, _SCRATCH)
            }
            if "_parameters" in value:  # of a torch module, which `eval()` changes
                value.pop("training", None)
        elif cached := _cached_properties(cls):
            value = {name: entry for name, entry in vars(value).items() if name not in cached}
            return [self.of(cls), self.of(value)]
        return super()._parts(value)


class Identity(Contents):
    """Tells one evaluation from another, in any run.

    :ivar unseen: the classes of the objects that it cannot look into
    """

    def __init__(self, value: object) -> None:
        self.unseen: list[str] = []
        super().__init__(value)

    def _parts(self, value: Any) -> list[bytes]:
        if _is_from(value, ["stable_baselines3.common.base_class"]):  # the rest is for learning
            return self._each([value.policy, getattr(value, "exploration_rate", None)])
        if _is_from(value, ["stable_baselines3.common.policies"]):  # `predict` changes the rest
            spaces = value.observation_space, value.action_space
            return self._each([type(value), str(value), dict(value.state_dict()), spaces])
        if type(value).__name__ == "EnvSpec" and isinstance(value.entry_point, str):
            module, _, name = value.entry_point.partition(":")
            return self._each([vars(value), getattr(self._module(module), name, None)])
        return super()._parts(value)

    def _parts_of_opaque(self, value: object) -> list[bytes]:
        if type(value).__module__.partition(".")[0] not in _PLUMBING or inspect.isfunction(value):
            self.unseen.append(type(value).__name__)
        return super()._parts_of_opaque(value)

    def _array(self, array: Any) -> list[bytes]:
        parts = super()._array(array)
        place: Any = shared_memory.place_in_file(array)
        if place:  # the file may be too large to read
            (path, *_), *_ = place
            parts.append(self.of(Path(path).stat().st_mtime_ns))
        return parts

    def _module(self, name: str) -> ModuleType | None:
        """Only the user's own, so that it does not matter what has been imported so far."""
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name.partition(".")[0])
            paths = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            if any(
                settings.is_own(name, f"{path}.py")
                for path in paths
                if path and Path(path).exists()
            ):
                return importlib.import_module(name)
        return None


def _is_from(value: object, modules: Iterable[str]) -> bool:
    return any(base.__module__ in modules for base in type(value).__mro__)


def _full_name(code: Any) -> str:
    return f"{'' if code.__module__ in _SCRIPT else code.__module__}.{code.__qualname__}"


def _cached_properties(cls: type) -> set[str]:
    return {
        name
        for base in cls.__mro__[:-1]
        if base.__module__ != "builtins"
        for name, value in vars(base).items()
        if type(value) is functools.cached_property
    }


def _without_cache(value: Any) -> Any:
    """What a library has wrapped only to keep its results, or its compiled form."""
    cls = type(value)
    if cls is CACHED_FUNCTION or cls.__name__ == "PjitFunction":
        return getattr(value, "__wrapped__", value)
    if cls is np.vectorize:
        return value.pyfunc
    return value._orig_mod if cls.__name__ == "OptimizedModule" else value  # noqa: SLF001


def _nested(code: CodeType) -> Iterable[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The names of the modules that its import statements may load."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield module
                yield from (f"{module}.{name}" for name in names.argval or ())
