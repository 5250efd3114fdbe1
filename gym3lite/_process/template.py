"""Import modules once, in the supervisor, for all the workers that are forked from it.

Envs must not notice: forks may share nothing that each worker would otherwise have for itself. So
after an import that starts a thread, opens a file or a GPU, or makes something random, this process
gives up. The caller starts another without that module, which each worker then imports.
"""

import contextlib
import gc
import inspect
import multiprocessing
import os
import random
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import numpy as np

from gym3lite._engine import generators
from gym3lite._engine.import_hooks import when_imported
from gym3lite._process import script, system
from gym3lite._process.script import main
from gym3lite._process.system import exiting

# Large, and used with forks every day. What they make at random while they import does no harm.
_LIBRARIES = "torch", "scipy", "pandas", "matplotlib", "stable_baselines3"
_HARMLESS = {
    *_LIBRARIES,
    *sys.stdlib_module_names,
    "fsspec",  # tensorboard imports it
    "numpy",
    "more_itertools",
    "psutil",
    "sympy",
}
LIBRARIES_THAT_NEED_NO_END = {*_HARMLESS, "ale_py", "gym3lite", "gymnasium", "mujoco"}
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
# numpy's generators get their entropy through the private alias that `random` has for `os.urandom`.
_URANDOM_ALIASES = [
    name for name, value in vars(random).items() if getattr(value, "__name__", None) == "urandom"
]
# What gives each process another value.
_WATCHED = (
    (multiprocessing, "current_process"),
    (os, "urandom"),
    (os, "getpid"),
    *((random, name) for name in _URANDOM_ALIASES),
    (random.Random, "seed"),
    (socket.socket, "bind"),
    (time, "time"),
    (time, "time_ns"),
)


def prepare(
    modules: list[str],
    own_descriptors: Collection[int],
    report: Callable[[list[str] | None], None],
) -> bool:
    """Return whether workers can be forked from this process.

    :param report: gets the modules that were harmless, and None before this process gives up
    """
    if not system.is_safe_to_fork(own_descriptors):
        return False
    _spare_workers_torchs_exit()
    watch = _RandomnessWatch()
    for name in modules:
        if name not in sys.modules or name == main.NAME:
            before = set(sys.modules)
            environment = dict(os.environ)
            path = sys.path[:]
            if not (watch.can_import(name) and system.is_safe_to_fork(own_descriptors)):
                brought = sys.modules.keys() - before - {_package(name)}
                # The module may have set variables or paths that they read when they are imported.
                is_unchanged = environment == dict(os.environ) and path == sys.path
                report([library for library in _LIBRARIES if library in brought and is_unchanged])
                report(None)  # a thread may keep us from exiting
                sys.exit()
        report([name])
    if "torch" in sys.modules:
        exiting.skip_finalizers_for("torch.library")
    script.applied().finish_template()
    gc.freeze()  # a collection would write to, and so copy, the pages of all these objects
    return True


def _spare_workers_torchs_exit() -> None:
    """At exit torch undoes its registrations, for which each worker would copy 70 MB.

    Its native handlers can be skipped only with all earlier ones, so those must be known too.
    """
    at_start = system.native_libraries()
    loaded_before_torch: set[str] = set()

    def skip_if_all_are_known(torch: object) -> None:
        packages = [sys.modules.get(name) for name in LIBRARIES_THAT_NEED_NO_END]
        folders = [folder for package in packages for folder in getattr(package, "__path__", ())]
        known = [f"{folder}{end}" for folder in folders for end in ("/", ".libs/")]
        known.append(f"{Path(random.__file__).parent}/lib-dynload/")  # the standard library's
        if all(path.startswith(tuple(known)) for path in loaded_before_torch - at_start):
            exiting.skip_native_handlers_so_far()

    when_imported(
        "torch",
        skip_if_all_are_known,
        before=lambda: loaded_before_torch.update(system.native_libraries()),
    )


class _RandomnessWatch:
    """Notices an import that draws at random, or asks for the time, a port or the process's id.

    What is drawn after a seed would be the same in each worker too.
    """

    def __init__(self) -> None:
        self._was_used = False
        self._random_state = random.getstate()
        self._random_is_seeded = False
        for name in _LIBRARIES:
            when_imported(name, self._forget_draws)

    def _forget_draws(self, library: object) -> None:
        self._random_state = random.getstate()

    def can_import(self, name: str) -> bool:
        before = set(sys.modules)
        numpy_state = generators.numpy_state()
        try:
            with script.importing(), self._watching():
                module = script.applied().import_module(name)
        except BaseException:  # the workers will say why
            return False
        new_modules = [module, *(sys.modules[new] for new in sys.modules.keys() - before)]
        namespaces = [getattr(module, "__dict__", {}) for module in new_modules]
        self._unwatch(namespaces)
        return not (
            self._was_used
            or (random.getstate() != self._random_state and not self._random_is_seeded)
            or (generators.numpy_state() != numpy_state and not generators.is_numpy_seeded())
            or _torch_generator_was_used()
            or any(map(_holds_a_generator, namespaces))
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as restoring:
            notes = dict.fromkeys(_WATCHED, self._note_use) | {(random, "seed"): self._note_seed}
            for (owner, name), note in notes.items():
                function = getattr(owner, name)
                bind = partialmethod if isinstance(owner, type) else partial
                stand_in = bind(_noting, function=function, note=note)
                restoring.callback(self._restore, owner, name, function, stand_in)
                setattr(owner, name, stand_in)
            yield

    def _restore(self, owner: object, name: str, function: object, stand_in: object) -> None:
        if vars(owner).get(name) is not stand_in:  # the module has replaced it
            self._was_used = True
        setattr(owner, name, function)

    def _unwatch(self, namespaces: list[dict[str, Any]]) -> None:
        """After `from time import time`, a module would keep our slower stand-in."""
        for names in namespaces:
            for name, value in list(names.items()):
                if type(value) is partial and value.func is _noting:
                    names[name] = value.keywords["function"]

    def _note_seed(self, *args: object) -> None:
        if args and args[0] is not None:
            self._random_is_seeded = True
        else:
            self._note_use()

    def _note_use(self, *args: object) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            if frame.f_globals.get("__name__") == "logging":  # each record notes the time
                return
            frame = frame.f_back
        if frame and _package(frame.f_globals.get("__name__", "")) not in _HARMLESS:
            self._was_used = True


def _noting(
    *args: Any, function: Callable[..., object], note: Callable[..., None], **kwargs: Any
) -> Any:
    note(*args)
    return function(*args, **kwargs)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _torch_generator_was_used() -> bool:
    """It does not exist before torch is imported, so there is no earlier state to compare."""
    if not (torch := sys.modules.get("torch")) or generators.is_torch_seeded(torch):
        return False
    untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    return not torch.equal(torch.get_rng_state(), untouched)


def _holds_a_generator(names: dict[str, Any]) -> bool:
    """Whether a module's globals or its classes hold a generator, however it was seeded."""
    module = str(names.get("__name__"))
    if _package(module) in _HARMLESS:
        return False
    values = list(names.values())
    for value in list(values):
        if issubclass(type(value), type) and value.__module__ == module:
            values += vars(value).values()
    kinds = *_GENERATORS, getattr(sys.modules.get("torch"), "Generator", random.Random)
    return any(issubclass(type(value), kinds) for value in values)
