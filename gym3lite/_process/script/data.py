"""Give workers the data that the script has changed in the user's own modules.

Nothing tells the caller what a module held just after its import. A worker has just that. So the
caller describes every value, and a worker takes those that differ from its own. It keeps a value
that the source computes for each process, such as a temporary folder, unless code assigns to it.
A value is bound anew and never changed in place, since its old object may have other names.
"""

import inspect
import linecache
import pickle
import random
import sys
from collections.abc import Hashable, Iterable
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from gym3lite._engine import generators
from gym3lite._engine.exact_pickling import ExactPickling
from gym3lite._engine.fingerprints import TooLargeError, fingerprint
from gym3lite._engine.import_hooks import when_any_is_imported
from gym3lite._interrupts import pass_on_interrupt
from gym3lite._process.script import main, settings, sources
from gym3lite._process.script.settings import Place

_LARGEST = 256 << 20  # in bytes. Each value is copied once, whether or not it has changed.
_LARGEST_ELSEWHERE = 4 << 10  # in a module that no code of the envs or the script names
_DATA_PACKAGES = frozenset("argparse builtins collections enum numpy pathlib types".split())
_ABSENT = object()


class _Value(NamedTuple):
    """One object of the caller's.

    :param places: all that hold it
    :param problem: why there is no pickle. The fingerprint then passes over libraries' objects.
    """

    places: list[Place]
    fingerprint: bytes
    pickled: bytes
    problem: str


class ModuleData:
    """Made in the caller. A worker calls `install`.

    :param needed: modules that the envs are known to use
    """

    def __init__(
        self,
        script: main.Script | None,
        needed: Iterable[str],
        *,
        sets_variables: bool,
        is_local: bool,
    ) -> None:
        modules = settings.own_modules(script)
        self._sources = sources.Sources(
            {
                name: script.path if script and name == "__main__" else str(module.__file__)
                for name, module in modules.items()
            },
            _notebook_cells(),
        )
        self._sets_variables = sets_variables
        self._is_local = is_local
        self._own_modules = {*modules, "__main__", main.NAME}
        objects: dict[int, tuple[object, list[Place]]] = {}
        for place, value in settings.find(modules, script):
            objects.setdefault(id(value), (value, []))[1].append(place)
        self._needed = settings.used_by(needed, objects.values())
        named = self._sources.named_from(self._needed, main.text_of_script())
        objects = {
            key: (value, places)
            for key, (value, places) in objects.items()
            if any(place.module in named for place in places) or _is_small_data(value, places)
        }
        pickling = _DataPickling(objects.keys(), self._own_modules, is_local=is_local)
        self._values = {key: self._describe(*entry, pickling) for key, entry in objects.items()}
        self.array_file = pickling.array_file
        self._by_module: dict[str, list[tuple[Place, int]]] = {name: [] for name in modules}
        for key, described in self._values.items():
            for place in described.places:
                self._by_module[place.module].append((place, key))
        self._differs: dict[Place, bool] = {}
        self._loaded: dict[int, object] = {}
        self.worker_index = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "array_file": None}

    def _describe(self, value: object, places: list[Place], pickling: "_DataPickling") -> _Value:
        try:
            whole = fingerprint(value, most_bytes=_LARGEST)
            return _Value(places, whole, pickling.dumps_whole(value), "")
        except TooLargeError:
            problem = f"it is larger than {_LARGEST >> 20} MiB"
        except Exception as error:
            pass_on_interrupt(error)
            problem = str(error)
        return _Value(places, fingerprint(value, self._is_data), b"", problem)

    def _is_data(self, cls: type) -> bool:
        return cls.__module__ in self._own_modules or cls.__module__ in _DATA_PACKAGES

    # In a worker

    def compare(self) -> None:
        """A template can do this once for all of its forks."""
        for module in self._imported():
            for place, key in self._by_module[module]:
                self._differs_from_callers(place, key)

    def install(self, worker_index: int) -> None:
        """Update the modules that are imported, and the others if and when they are."""
        global _installed
        _installed = self
        self.worker_index = worker_index
        when_any_is_imported(self._by_module.keys() - sys.modules.keys(), self._after_import)
        self.update()

    def _after_import(self, module: ModuleType) -> None:
        """Wait for the outermost import, which may change this module as it did in the caller."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            is_module = frame.f_code.co_name == "<module>" and frame.f_globals.get("__file__")
            name = frame.f_globals.get("__name__")
            if is_module and name != "__main__" and name in self._own_modules:
                return
        self.update()

    def _imported(self) -> list[str]:
        """Those that are not yet updated. A worker may find another module by the same name."""
        return [
            name
            for name in self._by_module
            if Place(name, ("",)).has_owner()
            and (not self._is_local or self._sources.is_file_of(name, sys.modules[name]))
        ]

    def update(self) -> None:
        while imported := self._imported():  # loading a value may import more
            for place, key in self._by_module.pop(imported[0]):
                if self._differs_from_callers(place, key) and not self._is_workers_own(place, key):
                    self._take(place, key)

    def _differs_from_callers(self, place: Place, key: int) -> bool:
        if place not in self._differs:
            own = place.get(_ABSENT)
            described = self._values[key]
            looks_into = self._is_data if described.problem else None
            self._differs[place] = (
                own is _ABSENT or fingerprint(own, looks_into) != described.fingerprint
            )
        return self._differs[place]

    def _is_workers_own(self, place: Place, key: int) -> bool:
        own = place.get(_ABSENT)
        if own is _ABSENT:
            return not place.has_owner()
        if type(own) is random.Random or generators.has_no_seed(own):  # see `_DataPickling`
            return False
        module, scope, name = place.in_source()
        behind = self._sources.names_behind(module, scope, name)
        # What can change in place may have been changed in ways that no source shows.
        is_fixed = _is_fixed(own)
        is_own = (
            (not scope and self._sources.is_from_library(module, name))
            or (self._sets_variables and behind & sources.VARIABLES)
            or ((is_fixed or self._values[key].problem) and behind & sources.PER_PROCESS)
        )
        return bool(is_own) and not self._sources.may_assign(module, scope, name)

    def _take(self, place: Place, key: int) -> None:
        try:
            place.set(self.load(key))
        except Exception as error:
            message = (
                f"{place} is not as its import left it, and cannot be sent to a worker: {error}. "
                'Set it in env_fn or worker_init, or pass start_method="fork"'
            )
            if place.module in self._needed:
                raise ValueError(message) from None
            place.set(Missing(message))

    def load(self, key: int) -> object:
        """Our own equal object, if the caller's is in some other place too, or else a copy."""
        if key not in self._loaded:
            described = self._values[key]
            for place in described.places:
                if place.has_owner() and not self._differs_from_callers(place, key):
                    return place.get(None)
            if described.problem:
                raise TypeError(described.problem)
            self._loaded[key] = pickle.loads(described.pickled)
        return self._loaded[key]


_installed: ModuleData


def _is_small_data(value: Any, places: list[Place]) -> bool:
    if settings.is_code(value):  # one that has another name was put there by an assignment
        return any(place.path[-1] != value.__name__.rpartition(".")[2] for place in places)
    return fingerprint_if_small(value) is not None


def fingerprint_if_small(value: object) -> bytes | None:
    """None for a value so large that it may not reach a worker as that starts."""
    try:
        return fingerprint(value, most_bytes=_LARGEST_ELSEWHERE)
    except TooLargeError:
        return None


def _is_fixed(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    package = type(value).__module__.partition(".")[0]
    is_standard = package in sys.stdlib_module_names or package == "numpy"
    return is_standard and isinstance(value, Hashable) and not callable(value)


def _notebook_cells() -> list[str]:
    entries: list[tuple[Any, ...]] = list(linecache.cache.values())
    return ["".join(entry[2]) for entry in entries if len(entry) == 4 and entry[1] is None]


class Missing:
    """Stands for a value that could not be sent, in a module that the envs may well not use."""

    def __init__(self, message: str) -> None:
        vars(self)["message"] = message

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(self.message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # code that looks through a module asks for these
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __contains__ = __enter__ = __eq__ = __float__ = _refuse
    __getitem__ = __hash__ = __index__ = __iter__ = __len__ = __str__ = _refuse
    __setattr__ = __setitem__ = __array__ = _refuse


class _DataPickling(ExactPickling):
    """Pickles one value at a time, and names the others where it holds them."""

    def __init__(self, keys: Iterable[int], own_modules: set[str], *, is_local: bool) -> None:
        super().__init__(is_local=is_local, maps_arrays=is_local)
        self._keys = set(keys)
        self._functions = settings.FunctionReducer(own_modules)
        self._whole: object = None

    def dumps_whole(self, value: object) -> bytes:
        self._whole = value
        return self.dumps(value)

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        if settings.is_code(value):
            return self._functions.reduce(value) or super().reduce(value)
        if value is not self._whole and id(value) in self._keys:
            return _load_other, (id(value),)
        if type(value) is random.Random and not generators.is_just_seeded(value.getstate()):
            return _own_stream, (value.getstate(),)
        if generators.has_no_seed(value):
            return generators.reduce_to_new(value)
        return super().reduce(value)


def _load_other(key: int) -> object:
    return _installed.load(key)


def _own_stream(state: object) -> random.Random:
    """Nothing tells whether such a generator was seeded, and workers must not draw alike."""
    return random.Random(f"{state} {_installed.worker_index}")
