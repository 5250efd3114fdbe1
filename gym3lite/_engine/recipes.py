"""Turn `env_fn` and `env_kwargs` into recipes, which build the same envs in any process."""

import contextlib
import copy
import importlib
import inspect
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import cached_property, partial
from types import ModuleType
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import gymnasium
from gymnasium.envs import registration

from gym3lite import _snapshots
from gym3lite._engine import earlier_files, simulator_fixes, single_envs
from gym3lite._engine.forked_recipes import ForkedRecipe
from gym3lite._engine.games import GameEnv, is_game
from gym3lite._engine.import_hooks import when_imported
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.layers import layers_of
from gym3lite._engine.pickling import Pickling, dumps
from gym3lite._engine.sharing import Obstacle, is_known, obstacle_to_sharing
from gym3lite._interrupts import ignoring
from gym3lite._process import script
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFn, EnvFns, EnvKwargs
from gym3lite.env import Env

SingleEnvWrap: TypeAlias = Callable[[single_envs.SingleEnvAdapter], single_envs.SingleEnvAdapter]
Recipe: TypeAlias = tuple[EnvFn, dict[str, object]]
_T = TypeVar("_T")

_GYMS = "gymnasium", "gym"
_RETROS = "stable_retro.data", "retro.data"
# Wrappers of gymnasium and stable-baselines3 that a seeded reset does not start afresh.
_REMEMBERING = frozenset({"EpisodicLifeEnv", "NormalizeObservation", "NormalizeReward"})


def make_recipes(
    num: int, env_fn: EnvFns, env_kwargs: EnvKwargs, render_mode: str | None
) -> list[Recipe]:
    """One recipe per env. Envs with the same function and kwargs have the same object."""
    by_identity: dict[tuple[int, int], Recipe] = {}
    functions = arguments.spread(env_fn, num, "env_fn")
    pairs = list(zip(functions, arguments.spread(env_kwargs, num, "env_kwargs"), strict=True))
    for function, kwargs in pairs:
        if (id(function), id(kwargs)) not in by_identity:
            by_identity[id(function), id(kwargs)] = _recipe(function, kwargs, render_mode)
    return [by_identity[id(function), id(kwargs)] for function, kwargs in pairs]


def _recipe(function: object, kwargs: object, render_mode: str | None) -> Recipe:
    function = gymnasium.make if function is None else function
    if not callable(function):
        raise TypeError(
            f"env_fn must be callable, got {function!r}; an id goes in env_kwargs['id']"
        )
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"env_kwargs must be a dict or a list of dicts, got {kwargs!r}")
    kwargs = dict(kwargs or {})
    if function is gymnasium.make:
        if "id" not in kwargs:
            raise ValueError("pass an env_fn, or an id as in env_kwargs={'id': 'CartPole-v1'}")
        kwargs["id"] = _portable(find_spec(kwargs["id"]))
    if render_mode is not None and (function is gymnasium.make or _takes_render_mode(function)):
        kwargs.setdefault("render_mode", render_mode)
    return function, kwargs


def _takes_render_mode(function: EnvFn) -> bool:
    try:
        return "render_mode" in inspect.signature(function).parameters
    except ValueError:  # a builtin with no signature
        return False


def find_spec(env_id: object) -> registration.EnvSpec:
    if isinstance(env_id, registration.EnvSpec):
        return env_id
    if not isinstance(env_id, str):
        raise TypeError(f"an env id must be a string, got {env_id!r}")
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        namespace, base, version = registration.parse_env_id(name)
        if version is None:
            version = registration.find_highest_version(namespace, base)
        return gymnasium.spec(registration.get_env_id(namespace, base, version))
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise ValueError(f"unknown env id {env_id!r}: {error}") from None


def pickle_recipes(recipes: list[Recipe], pickling: Pickling) -> tuple[list[bytes], list[str]]:
    """Pickle each recipe separately, so that envs in one worker share no state.

    Also return the modules that the envs need.
    """
    distinct = {id(recipe): recipe for recipe in recipes}
    refusal = "env_fn and env_kwargs must be picklable"
    pickles = {key: pickling.dumps(recipe, refusal) for key, recipe in distinct.items()}
    modules = _modules_of(list(distinct.values()), pickling)
    return [pickles[id(recipe)] for recipe in recipes], modules


def _modules_of(recipes: list[Recipe], pickling: Pickling) -> list[str]:
    """The modules that loading the recipes imports, and their entry point's if it is shared."""
    modules = [name for name in pickling.modules if name in sys.modules and name != "__main__"]
    entry_points = [getattr(kwargs.get("id"), "entry_point", None) for _, kwargs in recipes]
    # Two simulators may be unable to be in one process.
    first, *others = [
        name.partition(":")[0] if isinstance(name, str) else "" for name in entry_points
    ]
    if first and all(other == first for other in others):
        modules.append(first)
    return list(dict.fromkeys(modules))


# Building envs, wherever they run


class Factory:
    """Builds envs from recipes, with what the caller's process has registered."""

    def __init__(
        self,
        render_mode: str | None,
        max_rows: int | None,
        wrap: SingleEnvWrap | None,
        worker_init: Callable[[int], object] | None,
        packing: Pickling | Inheritance | None,
        *,
        pad: bool,
    ) -> None:
        if render_mode is not None and not isinstance(render_mode, str):
            raise TypeError(f"render_mode must be a string or None, got {render_mode!r}")
        self._render_mode = render_mode
        self._max_rows = max_rows
        self._wrap = wrap
        self._snapshot_hooks = {}
        self._registries = None
        self._init = None
        self._is_for_workers = packing is not None
        if isinstance(packing, Inheritance):
            self._init = packing.add(worker_init)
        elif packing:
            self._snapshot_hooks = dict(_snapshots.hooks)
            self._registries = _Registries()
            self._init = packing.dumps(worker_init, "worker_init must be picklable")
        self._uncopyable = ""  # what the latest recipe holds
        self._pad = pad
        self._has_built = False

    def set_up_worker(self, index: int) -> None:
        _snapshots.hooks.update(self._snapshot_hooks)
        if self._is_for_workers:
            simulator_fixes.apply_in_worker()
        if self._registries:
            self._registries.install()
            script.applied().start_worker(index)

    def run_worker_init(self, index: int) -> None:
        if self._init and (worker_init := _load(self._init)):
            worker_init(index)

    def load(self, pickled: bytes) -> Any:
        return _load(pickled)

    def prepare(
        self, recipe: Recipe | bytes, *, is_rebuild: bool
    ) -> Callable[[], single_envs.SingleEnvAdapter | Env]:
        if self._registries:
            script.applied().import_script()
        loaded = _load(recipe) if isinstance(recipe, bytes) else recipe
        if isinstance(loaded, ForkedRecipe):
            self._uncopyable = loaded.uncopyable
            loaded = _load(loaded.copy) if self._has_built and loaded.copy else loaded.original
        function, kwargs = loaded
        if self._registries and not self._has_built:
            self._registries.override_ids()
        make = partial(function, **kwargs)
        return partial(
            self._build, partial(earlier_files.build_beside, make) if is_rebuild else make
        )

    def obstacle_to_sharing(self, env: single_envs.SingleEnvAdapter | Env) -> Obstacle | None:
        obstacle = obstacle_to_sharing(_users_env(env))
        if obstacle is None and self._uncopyable:
            return Obstacle(type(env).__name__, is_certain=False, held_object=self._uncopyable)
        return obstacle

    def can_reuse(self, env: single_envs.SingleEnvAdapter | Env, *, may_reuse: bool) -> bool:
        users_env = _users_env(env)
        classes = {base.__name__ for layer in layers_of(users_env) for base in type(layer).__mro__}
        return classes.isdisjoint(_REMEMBERING) and (may_reuse or is_known(users_env))

    def _build(self, make: Callable[[], object]) -> single_envs.SingleEnvAdapter | Env:
        env = self._registries.call(make) if self._registries else make()
        self._has_built = True
        self._refuse_if_seen(layers_of(env)[-1])
        try:
            if self._wrap:
                return self._wrap(single_envs.adapt(env, None))
            if is_game(env):
                env = GameEnv(env, self._render_mode, pad=self._pad)
            if not isinstance(env, Env):
                return single_envs.adapt(env, self._render_mode)
            if self._max_rows and env.num > self._max_rows:
                raise ValueError(
                    f"env_fn must return one env here, but {env} has {env.num} rows: "
                    "vectorize_gym, EnvPool and Collector take those"
                )
            return env
        except BaseException:
            with contextlib.suppress(Exception):
                env.close()  # type: ignore[attr-defined]
            raise

    @cached_property
    def _built(self) -> "WeakValueDictionary[int, object]":
        """Weak, because the id of an env that has been closed and dropped may go to a new one."""
        return WeakValueDictionary()

    def _refuse_if_seen(self, env: object) -> None:
        if id(env) in self._built:
            raise ValueError("env_fn returned the same object twice: it must build a new env")
        with contextlib.suppress(TypeError):  # it is no env, which is refused next
            self._built[id(env)] = env


def _users_env(env: single_envs.SingleEnvAdapter | Env) -> object:
    if isinstance(env, GameEnv):
        return env.game
    return env if isinstance(env, Env) else env.env


def _load(pickled: bytes) -> Any:
    with script.importing():
        return pickle.loads(pickled)


# What the caller has registered


class _Registries:
    """The caller's env ids, log levels and Retro folders, to be set up in each worker.

    In a worker it imports no library that an env does not.
    """

    def __init__(self) -> None:
        self._specs = {gym.__name__: _pickled_specs(gym) for gym in _imported(_GYMS)}
        self._log_levels = {
            gym.__name__: vars(gym.logger).get("min_level") for gym in _imported(_GYMS)
        }
        self._integrations = {data.__name__: _integrations(data) for data in _imported(_RETROS)}

    def install(self) -> None:
        for name, integrations in self._integrations.items():
            when_imported(name, partial(_add_integrations, *integrations))
        for name, level in self._log_levels.items():
            if level is not None:
                when_imported(name, partial(_set_log_level, level))

    def override_ids(self) -> None:
        """Call this after the recipe's imports: the caller may have redefined one of their ids."""
        for name in self._specs:
            when_imported(name, self._override)

    def _override(self, gym: ModuleType) -> None:
        self._register(
            gym, [env_id for env_id in self._specs[gym.__name__] if env_id in _registry(gym)]
        )

    def call(self, make: Callable[[], _T]) -> _T:
        """Call `make`. Other ids are added only on a miss, as a spec can import a simulator."""
        try:
            return make()
        except Exception as error:
            if not any(self._register_missing(gym, error) for gym in _imported(tuple(self._specs))):
                raise
        return self.call(make)

    def _register_missing(self, gym: ModuleType, error: Exception) -> bool:
        if not isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv):
            return False
        missing = [env_id for env_id in self._specs[gym.__name__] if env_id not in _registry(gym)]
        self._register(gym, missing)
        # The import that registered them in the caller may follow, for an entry point.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        return any(env_id in _registry(gym) for env_id in missing)

    def _register(self, gym: ModuleType, ids: list[str]) -> None:
        with script.importing():
            for env_id in ids:
                with ignoring(Exception):  # most of them are not the one that is needed
                    _registry(gym)[env_id] = pickle.loads(self._specs[gym.__name__][env_id])


def _portable(spec: _T) -> _T:
    """A worker may lack the script, so an entry point like "__main__:MyEnv" goes as the class."""
    module, _, name = str(getattr(spec, "entry_point", "")).partition(":")
    if module == "__main__" and hasattr(sys.modules[module], name):
        spec = copy.copy(spec)
        vars(spec)["entry_point"] = getattr(sys.modules[module], name)
    return spec


def _imported(names: tuple[str, ...]) -> list[ModuleType]:
    """The modules of these names that are imported, without those that are only aliases."""
    modules = [sys.modules.get(name) for name in names]
    return [
        module
        for module, name in zip(modules, names, strict=True)
        if module and module.__name__ == name
    ]


def _registry(gym: ModuleType) -> MutableMapping[str, Any]:
    registry = gym.envs.registration.registry
    is_old = not isinstance(registry, dict)  # before gym 0.24
    return registry.env_specs if is_old else registry  # type: ignore[no-any-return]


def _pickled_specs(gym: ModuleType) -> dict[str, bytes]:
    pickled = {}
    for env_id, spec in list(_registry(gym).items()):
        with ignoring(Exception):  # an unrelated entry must not stop this batch
            pickled[env_id] = dumps(_portable(spec))
    return pickled


def _set_log_level(level: int, gym: ModuleType) -> None:
    gym.logger.min_level = level


def _integrations(data: ModuleType) -> tuple[list[str], int]:
    """Retro's custom folders, and which kinds of integration it searches by default."""
    default = getattr(data.DefaultIntegrations, "DEFAULT", data.Integrations.STABLE)
    return list(getattr(data.Integrations, "CUSTOM_PATHS", ())), default.value


def _add_integrations(paths: list[str], default: int, data: ModuleType) -> None:
    for path in paths:
        if path not in _integrations(data)[0]:
            data.Integrations.add_custom_path(path)
    data.add_integrations(data.Integrations(default))
