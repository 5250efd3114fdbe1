"""Tell from an env's layers whether it can share a process."""

import dis
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, ModuleType

import gymnasium
import numpy as np

from gym3lite._engine.layers import layers_of
from gym3lite._engine.process_state import Sharing, uses_default_pybullet_world

# These keep all their state in their instances. tests/simulators/test_sharing.py checks each.
SAFE_MODULES = (
    "ale_py.env",
    "dm_control.rl.control",
    "dm_control.suite",
    "gymnasium.core",
    "gymnasium.envs",
    "gymnasium.wrappers",
    "minigrid",
    "shimmy.dm_control_compatibility",
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.monitor",
)
# pygame has one window per process, and older MiniGrids draw from numpy's global generator here.
_UNSAFE_CLASSES = "HumanRendering", "StochasticActionWrapper"
_ONE_PER_PROCESS = "retro.retro_env", "stable_retro.retro_env"


def sharing_of(env: object) -> Sharing:
    layers = list(_all_layers(env))
    for layer in layers:
        declared = _declaration(layer)  # it stands for the layers below too
        if declared is not None:
            return Sharing.SAFE if declared else Sharing.NEVER
        if not _is_known_to_be_safe(layer):
            break
    else:
        return Sharing.SAFE
    declarations = [one for one in map(_declaration, layers) if one is not None]
    if declarations:
        return Sharing.UNKNOWN if declarations[0] else Sharing.NEVER
    modules = {kind.__module__ for layer in layers for kind in type(layer).__mro__}
    is_alone = not modules.isdisjoint(_ONE_PER_PROCESS) or uses_default_pybullet_world()
    return Sharing.NEVER if is_alone else Sharing.UNKNOWN


def _all_layers(env: object) -> Iterator[object]:
    """Also through shimmy and dm_control, down to the task."""
    *wrappers, base = layers_of(env)
    yield from (*wrappers, base)
    # Not through vars(): asking for an object's __dict__ makes its attributes slower for good.
    for name in ("_env", "_task") if _is_listed(base) else ():
        if (inner := getattr(base, name, None)) is not None:
            yield from _all_layers(inner)


def _declaration(layer: object) -> bool | None:
    metadata = getattr(layer, "metadata", None)
    declared = metadata.get("shares_process") if isinstance(metadata, Mapping) else None
    if isinstance(layer, gymnasium.Wrapper) and not isinstance(type(layer).metadata, Mapping):
        is_passed_on = declared == (layer.env.metadata or {}).get("shares_process")
        return None if is_passed_on else declared
    return declared


def _is_listed(layer: object) -> bool:
    return f"{type(layer).__module__}.".startswith(tuple(f"{one}." for one in SAFE_MODULES))


def _is_known_to_be_safe(layer: object) -> bool:
    if not _is_listed(layer) or type(layer).__name__ in _UNSAFE_CLASSES:
        return False
    # TransformObservation and its kin run a function of the user's.
    function = getattr(layer, "func", None)
    return getattr(layer, "render_mode", None) != "human" and _is_plain_arithmetic(function)


def _is_plain_arithmetic(value: object) -> bool:
    """Whether a function, like `lambda ob: np.clip(ob, -10, 10)`, can reach no shared state."""
    if isinstance(value, partial):
        return all(map(_is_plain_arithmetic, (value.func, *value.args, *value.keywords.values())))
    if isinstance(value, ModuleType):
        return value.__name__ in ("math", "numpy")
    if value is None or isinstance(value, str | Number | np.generic | np.ndarray | np.ufunc):
        return True
    module = getattr(value, "__module__", None) or ""
    if module.partition(".")[0] in ("builtins", "gymnasium", "math", "numpy"):
        return "random" not in module and callable(value) and not hasattr(value, "__func__")
    if not isinstance(value, FunctionType):
        return False
    code, known = value.__code__, value.__globals__
    if "random" in code.co_names or any(isinstance(one, CodeType) for one in code.co_consts):
        return False
    if any(one.opname == "IMPORT_NAME" for one in dis.get_instructions(code)):
        return False
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    used = [*cells, *(value.__defaults__ or ()), *(known.get(name) for name in code.co_names)]
    return all(not isinstance(one, FunctionType) and _is_plain_arithmetic(one) for one in used)
