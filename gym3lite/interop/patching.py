"""Make gymnasium's AsyncVectorEnv and stable-baselines3's SubprocVecEnv build the drop-ins.

Rebinding their names would miss every reference that a library has already taken, in an import, a
table or a default argument. So the classes stay where they are, and get a constructor that turns
the new object into a drop-in. While no patch is in force, that constructor calls the original one.
"""

import inspect
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from types import ModuleType
from typing import Any

import gymnasium
from typing_extensions import Unpack

from gym3lite._engine.import_hooks import when_imported
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._interrupts import log
from gym3lite.interop.gymnasium_vector import AsyncVectorEnv
from gym3lite.interop.sb3 import SubprocVecEnv, with_vec_env_base

__all__ = ["patch"]

_Args = tuple[object, ...]
OPTION_NAMES = frozenset({"use_subproc", *WorkerOptions.__annotations__})


@dataclass(eq=False)
class Patch:
    """The options of one patch.

    :param only_in: the process and the thread that it is limited to, if it is
    """

    options: dict[str, Any]
    only_in: tuple[int, int] | None = None
    was_used: bool = False


_patches: list[Patch] = []  # the newest is last


@takes_worker_options
def patch(*, use_subproc: bool = True, **options: Unpack[WorkerOptions]) -> ExitStack:
    """From now on, gymnasium's `AsyncVectorEnv` and SB3's `SubprocVecEnv` build our drop-ins.

    These get the options, unless their own arguments say otherwise. To undo the patch, use it in a
    `with` statement or call the result's `close`.
    """
    chosen = _checked({**options, "use_subproc": use_subproc})
    _take_over_gymnasium()
    _take_over_sb3()
    added = Patch(chosen)
    _patches.append(added)
    undo = ExitStack()
    undo.callback(_patches.remove, added)
    return undo


@contextmanager
def patched_in_this_thread(options: Mapping[str, Any]) -> Iterator[Patch]:
    """Add options to the patch in force, if any. Workers that fork meanwhile do not see them."""
    outer = _patch_in_force()
    added = Patch(_checked(_overlay(outer.options if outer else {}, options)), _this_thread())
    _take_over_gymnasium()
    _patches.append(added)
    try:
        yield added
    finally:
        _patches.remove(added)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for_workers: Any = dict(options)
    use_subproc = for_workers.pop("use_subproc", True)
    Placement(for_workers, use_subproc=use_subproc)
    return options


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _patch_in_force() -> Patch | None:
    scopes = None, _this_thread()
    return next((added for added in _patches[::-1] if added.only_in in scopes), None)


def _overlay(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Envs that are told to stay in this process take no defaults, since those are for workers."""
    return {**defaults, **given} if given.get("use_subproc", True) else dict(given)


@cache
def _take_over_gymnasium() -> None:
    _take_over(gymnasium.vector.async_vector_env.AsyncVectorEnv, AsyncVectorEnv)


@cache
def _take_over_sb3() -> None:
    """Not before something imports it, since it imports torch."""

    def take_over(module: ModuleType) -> None:
        # An object can change its class only if the two have the same line of first bases.
        first_base = type("FirstBase", (module.VecEnv,), {})
        bases = first_base, with_vec_env_base(SubprocVecEnv)
        drop_in = type("SubprocVecEnv", bases, {"__module__": SubprocVecEnv.__module__})
        module.SubprocVecEnv.register(drop_in)  # what a class has built is an instance of it
        _take_over(module.SubprocVecEnv, drop_in)

    when_imported("stable_baselines3.common.vec_env", take_over)


def _take_over(original: Any, drop_in: Any) -> None:
    construct = original.__init__

    @wraps(construct)
    def construct_either(self: Any, *args: object, **kwargs: object) -> None:
        in_force = _patch_in_force()
        if in_force and (obstacle := _obstacle(original, self, args, kwargs)):
            log.warn(f"gym3lite does not replace this {original.__name__}, because {obstacle}")
            in_force = None
        if in_force is None:
            construct(self, *args, **kwargs)
            return
        given = _by_name(drop_in, args, kwargs)
        in_force.was_used = True
        self.__class__ = drop_in
        drop_in.__init__(self, **_arguments(in_force.options, given))

    original.__init__ = construct_either


def _obstacle(original: type, new: object, args: _Args, kwargs: Mapping[str, object]) -> str:
    """Why the new object needs the original's own workers, if it does."""
    if type(new) is not original:
        return (
            f"its subclass {type(new).__name__} may rely on its pipes: "
            f"if not, derive that from gym3lite.{original.__name__}"
        )
    if issubclass(AsyncVectorEnv, original) and _by_name(AsyncVectorEnv, args, kwargs).get(
        "worker"
    ):
        return "it was given a `worker` function"
    return ""


def _by_name(drop_in: Any, args: _Args, kwargs: Mapping[str, object]) -> dict[str, Any]:
    given = inspect.signature(drop_in.__init__).bind(None, *args, **kwargs).arguments
    del given["self"]
    return given


def _arguments(options: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The drop-in's arguments, from a patch's options and what the constructor was given."""
    defaults = dict(options)
    if given.get("start_method") is None:  # libraries pass that on when nobody has chosen one
        given.pop("start_method", None)
    if given.get("context"):
        defaults.pop("start_method", None)
    if defaults.get("num_workers") and isinstance(given["env_fns"], Iterable):
        # One patch serves batches of all sizes, such as a small one for evaluation.
        env_fns = given["env_fns"] = list(given["env_fns"])
        limits = [defaults["num_workers"], len(env_fns), given.get("max_concurrency")]
        defaults["num_workers"] = min(filter(None, limits))
    return _overlay(defaults, given)
