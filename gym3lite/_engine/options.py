"""The worker options, which every front end takes."""

import difflib
import functools
import inspect
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice, pairwise
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypeVar

from typing_extensions import TypedDict

from gym3lite._engine import limits, start_methods
from gym3lite._engine.buffers import RowMap
from gym3lite._engine.exact_pickling import ExactPickling
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.pickling import Pickling
from gym3lite._engine.ray import RayTransport
from gym3lite._engine.remote import RemoteOptions
from gym3lite._engine.transport import InlineTransport, Transport
from gym3lite._interrupts import HeldInterrupts
from gym3lite._interrupts.closing import CLOSE_TIMEOUT
from gym3lite._process.script import ScriptSettings
from gym3lite._process.transport import ProcessTransport
from gym3lite._values import arguments

_RECYCLING_NEEDS = "recycle_after needs a process for each env"
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., object])
_Variables: TypeAlias = Mapping[str, str | int | os.PathLike[str]]


class OtherWorkerOptions(TypedDict, total=False):
    """All but `start_method`, for a front end that has it as a parameter of its own."""

    num_workers: int | None
    timeout: float | None
    close_timeout: float
    max_restarts: int
    restart_on: tuple[type[Exception], ...]
    recycle_after: int | None
    worker_env: _Variables | Callable[[int], _Variables] | None
    worker_init: Callable[[int], object] | None
    backend: Literal["process", "ray"]
    ray_options: dict[str, Any] | None


class WorkerOptions(OtherWorkerOptions, total=False):
    """
    :param num_workers: defaults to one per env, or per core if the envs are known to share safely
    :param timeout: the seconds that one env may take over one call
    :param close_timeout: the seconds that `close` waits for a step, and for each env to close
    :param max_restarts: how many times in all a worker that dies or times out is replaced
    :param restart_on: exception classes. One in a step or a reset rebuilds that env, as a restart.
    :param recycle_after: the number of episodes after which an env is built again in a new process
    :param start_method: "fork" for workers that are forks of this process, or "spawn"
    :param worker_env: environment variables that are set before a worker imports anything, or a
        function from the worker's index to them
    :param worker_init: is called in each worker with its index, before its envs are built
    :param backend: "process", or "ray" to use the cluster that this program is connected to
    :param ray_options: passed to each Ray actor's `options()`, such as `num_cpus` or `resources`
    """

    start_method: str | None


_DEFAULTS = WorkerOptions(
    num_workers=None,
    timeout=None,
    close_timeout=CLOSE_TIMEOUT,
    max_restarts=0,
    restart_on=(),
    recycle_after=None,
    start_method=None,
    worker_env=None,
    worker_init=None,
    backend="process",
    ray_options=None,
)


def takes_worker_options(function: _FunctionT) -> _FunctionT:
    """Spell `**options` out in the function's signature and docstring, for `help()`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=WorkerOptions.__annotations__[name],
        )
        for name, default in _DEFAULTS.items()
        if name not in signature.parameters
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*parameters, *options])
    texts = (inspect.cleandoc(owner.__doc__ or "") for owner in (function, WorkerOptions))
    function.__doc__ = "\n".join(texts).strip()
    return function


class Placement:
    """Checked worker options: where envs run, and what happens when they fail."""

    def __init__(
        self,
        options: WorkerOptions,
        *,
        use_subproc: bool,
        most_by_default: int | None = None,
        conventions: start_methods.Conventions = start_methods.OUR_OWN,
    ) -> None:
        for name in options.keys() - _DEFAULTS.keys():
            guesses = difflib.get_close_matches(name, _DEFAULTS, n=1)
            hint = f": did you mean {guesses[0]!r}?" if guesses else ""
            raise TypeError(f"got an unexpected keyword argument {name!r}{hint}")
        chosen: WorkerOptions = {**_DEFAULTS, **options}
        self.use_subproc = use_subproc
        self._most_by_default = most_by_default
        self.num_workers = chosen["num_workers"]
        self._timeout = chosen["timeout"]
        self.max_restarts = arguments.whole_number(chosen["max_restarts"], "max_restarts", least=0)
        self._on_ray = chosen["backend"] == "ray"
        self._ray_options = chosen["ray_options"]
        if self.num_workers is not None:
            self.num_workers = arguments.whole_number(self.num_workers, "num_workers")
        if self._timeout is not None:
            self._timeout = arguments.positive_number(self._timeout, "timeout")
        self.close_timeout = arguments.positive_number(chosen["close_timeout"], "close_timeout")
        if chosen["backend"] not in ("process", "ray"):
            raise ValueError(f"backend must be 'process' or 'ray', got {chosen['backend']!r}")
        if self._ray_options is not None and not self._on_ray:
            raise ValueError("ray_options needs backend='ray'")
        self.worker_init = chosen["worker_init"]
        self._variables = _variables_by_worker(chosen["worker_env"])
        if not (self.worker_init is None or callable(self.worker_init)):
            raise TypeError(f"worker_init must be a function, got {self.worker_init!r}")
        self._sets_up_workers = bool(chosen["worker_env"] or self.worker_init)
        if not use_subproc and (
            self._timeout or self.max_restarts or self._sets_up_workers or self._on_ray
        ):
            raise ValueError(
                "timeout, max_restarts, worker_env, worker_init and backend need workers: "
                "they cannot go with use_subproc=False"
            )
        self.restart_on = _exception_classes(chosen["restart_on"])
        if self.restart_on and not self.max_restarts:
            raise ValueError("restart_on needs max_restarts, since each restart counts towards it")
        self.recycle_after = chosen["recycle_after"]
        if self.recycle_after is not None:
            self.recycle_after = arguments.whole_number(self.recycle_after, "recycle_after")
            if not use_subproc:
                raise ValueError(f"{_RECYCLING_NEEDS}: it cannot go with use_subproc=False")
        self.conventions = conventions
        self._forks = self._chooses_fork(chosen)

    def _chooses_fork(self, chosen: WorkerOptions) -> bool:
        start_method = chosen["start_method"]
        start_methods.check(start_method)
        if start_method == "fork" and self._on_ray:
            raise ValueError("start_method='fork' cannot go with backend='ray'")
        if start_method is None and self.conventions.follows_multiprocessing and not self._on_ray:
            return start_methods.forks_by_default(has_worker_env=bool(chosen["worker_env"]))
        return start_method == "fork"

    @property
    def isolates(self) -> bool:
        """Whether envs that may not share a process get one each. `num_workers` overrules that."""
        return self.use_subproc and not self.num_workers

    def workers_for(self, num: int) -> int:
        if self.recycle_after and (self.num_workers or num) < num:
            raise ValueError(
                f"{_RECYCLING_NEEDS}, but {num} envs would share {self.num_workers}: "
                "leave num_workers out"
            )
        by_default = num if self.recycle_after else min(num, self.default_workers())
        workers = self.num_workers or by_default
        return arguments.whole_number(workers, "num_workers", most=num)

    def default_workers(self) -> int:
        if not self.use_subproc:
            return 1
        room = RayTransport.capacity(self._ray_options) if self._on_ray else limits.usable_cores()
        return min(room, self._most_by_default or room)

    def bytes_here_per_env(self) -> int:
        """The least memory that an env takes on this machine."""
        return limits.CALLERS_BYTES_PER_ENV if self._on_ray else limits.LEAST_BYTES_PER_ENV

    def packing(self) -> Pickling | Inheritance | None:
        """What takes the recipes to the workers, or None if they stay in this process."""
        if not self.use_subproc:
            return None
        if self._forks:
            return Inheritance()
        return ExactPickling(is_local=not self._on_ray, maps_arrays=not self._on_ray)

    def transport(
        self,
        recipes: Sequence[object],
        num_workers: int,
        modules: Sequence[str],
        inheritance: Inheritance | None,
    ) -> Transport:
        """:param modules: the modules that the envs need"""
        if not self.use_subproc:
            return InlineTransport(len(recipes))
        row_map = RowMap(assign_to_workers(recipes, num_workers))
        script = None
        preloaded = []
        if not inheritance:
            with HeldInterrupts():  # it pickles, and takes locks of the standard library
                script = ScriptSettings(
                    modules, is_local=not self._on_ray, sets_variables=self._sets_up_workers
                )
            if len(recipes) > 1 and not self.worker_init:  # which must run before those imports
                preloaded = [*script.imports_first, *modules]
        timeouts = self._timeout or math.inf, self.close_timeout
        options = RemoteOptions(
            *timeouts, script, inheritance, self.conventions, self._variables, preloaded
        )
        if self._on_ray:
            return RayTransport(row_map, options, self._ray_options)
        return ProcessTransport(row_map, options)


def _exception_classes(given: object) -> tuple[type[Exception], ...]:
    classes = tuple(given) if isinstance(given, tuple | list | set) else (given,)
    if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
        raise TypeError(f"restart_on must be a tuple of subclasses of Exception, got {given!r}")
    return classes


def _variables_by_worker(worker_env: object) -> Callable[[int], dict[str, str]]:
    """The user's function is asked once for each worker, and not again after a restart."""
    if callable(worker_env):
        return functools.cache(
            lambda index: _checked_variables(worker_env(index), f"worker_env({index})")
        )
    variables = _checked_variables({} if worker_env is None else worker_env, "worker_env")
    return lambda index: variables


def _checked_variables(variables: object, name: str) -> dict[str, str]:
    if not isinstance(variables, Mapping):
        raise TypeError(f"{name} must be a dict of environment variables, got {variables!r}")
    checked = {}
    for key, value in variables.items():
        if not isinstance(key, str) or not isinstance(value, str | Integral | os.PathLike):
            raise TypeError(f"{name} must map names to strings, got {key!r}: {value!r}")
        checked[key] = os.fspath(value) if isinstance(value, str | os.PathLike) else str(value)
        if not key or "=" in key or "\0" in key + checked[key]:
            raise ValueError(f"{name} holds {key!r}: {value!r}, which no environment can")
    return checked


def assign_to_workers(recipes: Sequence[Hashable], workers: int) -> list[Sequence[int]]:
    """List each worker's envs: consecutive blocks, unless they spread a recipe unevenly.

    Recipes that occur only once count as the same. They usually differ only in a seed.
    """
    edges = (len(recipes) * worker // workers for worker in range(workers + 1))
    blocks: list[Sequence[int]] = [range(*pair) for pair in pairwise(edges)]
    totals = Counter(recipes)
    recipes = [recipe if totals[recipe] > 1 else None for recipe in recipes]
    mixes = [Counter(recipes[env] for env in block) for block in blocks]
    envs_by_recipe: dict[Hashable, list[int]] = {}
    for env, recipe in enumerate(recipes):
        envs_by_recipe.setdefault(recipe, []).append(env)
    if all(_is_even([mix[recipe] for mix in mixes]) for recipe in envs_by_recipe):
        return blocks
    envs_by_worker: list[list[int]] = [[] for _ in range(workers)]
    assigned = 0
    for envs in envs_by_recipe.values():
        # Count as if each worker took one in turn, but give it neighbours, which share cache lines.
        counts = Counter(turn % workers for turn in range(assigned, assigned + len(envs)))
        remaining = iter(envs)
        for worker in sorted(counts):
            envs_by_worker[worker] += islice(remaining, counts[worker])
        assigned += len(envs)
    return [*sorted(map(sorted, envs_by_worker))]


def _is_even(counts: list[int]) -> bool:
    return max(counts) - min(counts) <= 1
