"""Import modules once, in the supervisor, for all the workers that are forked from it.

That must not show: forks may share nothing that each worker would else have had for itself. So
after an import that starts a thread, opens a file or a GPU, or makes something random, this process
gives up. The caller starts another without that module, which each worker then imports.
"""

import contextlib
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from gym3lite._engine import script
from gym3lite._engine.process import posix
from gym3lite._util.import_hooks import when_imported

# Large, and used with forks every day. What they make at random while they import does no harm.
_LIBRARIES = "torch", "scipy", "pandas", "matplotlib", "stable_baselines3"
_HARMLESS = {
    *_LIBRARIES,
    *sys.stdlib_module_names,
    "numpy",
    "more_itertools",
    "psutil",
    "sympy",
}
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator


def prepare(
    modules: list[str],
    own_descriptors: Collection[int],
    report: Callable[[list[str] | None], None],
) -> bool:
    """Return whether workers can be forked from this process.

    :param report: is told of the modules that were harmless, and given None before we give up
    """
    if not posix.is_safe_to_fork(own_descriptors):
        return False
    watch = _RandomnessWatch()
    for name in modules:
        if name not in sys.modules:
            had_torch, surroundings = "torch" in sys.modules, (dict(os.environ), sys.path[:])
            if not (watch.can_import(name) and posix.is_safe_to_fork(own_descriptors)):
                brought_torch = "torch" in sys.modules and not had_torch
                is_unprepared = surroundings == (dict(os.environ), sys.path)
                report(["torch"] * (brought_torch and is_unprepared and _package(name) != "torch"))
                report(None)  # a thread may keep us from exiting
                sys.exit()
        report([name])
    gc.freeze()  # a collection would write to, and so copy, the pages of all these objects
    return True


def renew_generators() -> None:
    """Give a new fork its own global random streams. `random` does that by itself."""
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


class _RandomnessWatch:
    """Notices a module that seeds or draws as it is imported, or asks which process it is in."""

    def __init__(self) -> None:
        self._was_used = False
        self._random_state = random.getstate()
        for name in _LIBRARIES:
            when_imported(name, self._forget_draws)

    def _forget_draws(self, library: object) -> None:
        self._random_state = random.getstate()

    def can_import(self, name: str) -> bool:
        before, numpy_state = set(sys.modules), _numpy_state()
        try:
            with script.importing(), self._watching():
                importlib.import_module(name)
        except BaseException:  # the workers will say why
            return False
        return not (
            self._was_used
            or random.getstate() != self._random_state
            or _numpy_state() != numpy_state
            or _torch_generator_was_used()
            or _hold_a_generator(sys.modules.keys() - before)
        )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        # numpy's generators get their entropy from `random._urandom`.
        watched = [(os, "urandom"), (os, "getpid"), (random, "_urandom"), (random, "seed")]
        with contextlib.ExitStack() as restoring:
            for owner, name in watched:
                function = getattr(owner, name)
                restoring.callback(setattr, owner, name, function)
                setattr(owner, name, partial(self._note_use, function))
            restoring.callback(setattr, random.Random, "seed", seed := random.Random.seed)
            random.Random.seed = lambda *args, **kwargs: self._note_use(seed, *args, **kwargs)  # type: ignore[method-assign]
            yield

    def _note_use(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
        frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
        while frame and frame.f_code.co_name != "<module>":
            if frame.f_globals.get("__name__") == "logging":  # each record notes the process
                return function(*args, **kwargs)
            frame = frame.f_back
        if frame and _package(frame.f_globals.get("__name__", "")) not in _HARMLESS:
            self._was_used = True
        return function(*args, **kwargs)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _numpy_state() -> str:
    state: Any = np.random.get_state(legacy=False)
    return repr({**state, "state": [np.asarray(one).tobytes() for one in state["state"].values()]})


def _torch_generator_was_used() -> bool:
    """It does not exist before torch is imported, so there is no earlier state to compare."""
    if not (torch := sys.modules.get("torch")):
        return False
    seed = torch.initial_seed()
    untouched = torch.Generator().manual_seed(seed).get_state()
    return seed < 2**32 or not torch.equal(torch.get_rng_state(), untouched)  # its own has 64 bits


def _hold_a_generator(modules: Iterable[str]) -> bool:
    """One that was seeded from the clock, for example."""
    return any(
        issubclass(type(value), _GENERATORS)
        for name in modules
        if _package(name) not in _HARMLESS
        for value in list(getattr(sys.modules[name], "__dict__", {}).values())
    )
