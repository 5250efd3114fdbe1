"""What the caller has registered with gymnasium, gym and Retro, for use in a worker."""

import copy
import pickle
import sys
from collections.abc import Callable, MutableMapping
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

from gym3lite._engine.import_hooks import when_imported
from gym3lite._engine.pickling import dumps
from gym3lite._interrupts import ignoring
from gym3lite._process.script import importing

_T = TypeVar("_T")

_GYMS = "gymnasium", "gym"
_RETROS = "stable_retro.data", "retro.data"


class Registries:
    """Made in the caller. In a worker it imports no library that an env does not."""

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
        """After the recipe's imports: the caller may have given one of their ids a new meaning."""
        for name in self._specs:
            when_imported(name, self._override)

    def _override(self, gym: ModuleType) -> None:
        self._register(gym, [one for one in self._specs[gym.__name__] if one in _registry(gym)])

    def call(self, make: Callable[[], _T]) -> _T:
        """Add the other ids only on a miss, because loading a spec can import a whole simulator."""
        try:
            return make()
        except Exception as error:
            if not any(self._mend(gym, error) for gym in _imported(tuple(self._specs))):
                raise
        return self.call(make)

    def _mend(self, gym: ModuleType, error: Exception) -> bool:
        if not isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv):
            return False
        missing = [one for one in self._specs[gym.__name__] if one not in _registry(gym)]
        self._register(gym, missing)
        return any(one in _registry(gym) for one in missing)

    def _register(self, gym: ModuleType, ids: list[str]) -> None:
        with importing():
            for env_id in ids:
                with ignoring(Exception):  # most of them are not the one that is needed
                    _registry(gym)[env_id] = pickle.loads(self._specs[gym.__name__][env_id])


def portable(spec: _T) -> _T:
    """A worker has no script, so an entry point like "__main__:MyEnv" goes as the class itself."""
    module, _, name = str(getattr(spec, "entry_point", "")).partition(":")
    if module == "__main__" and hasattr(sys.modules[module], name):
        spec = copy.copy(spec)
        vars(spec)["entry_point"] = getattr(sys.modules[module], name)
    return spec


def _imported(names: tuple[str, ...]) -> list[ModuleType]:
    """Not those that are only another's alias."""
    modules = [sys.modules.get(name) for name in names]
    return [one for one, name in zip(modules, names, strict=True) if one and one.__name__ == name]


def _registry(gym: ModuleType) -> MutableMapping[str, Any]:
    registry = gym.envs.registration.registry
    is_old = not isinstance(registry, dict)  # before gym 0.24
    return registry.env_specs if is_old else registry  # type: ignore[no-any-return]


def _pickled_specs(gym: ModuleType) -> dict[str, bytes]:
    pickled = {}
    for env_id, spec in list(_registry(gym).items()):
        with ignoring(Exception):  # an unrelated entry must not stop this batch
            pickled[env_id] = dumps(portable(spec))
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
