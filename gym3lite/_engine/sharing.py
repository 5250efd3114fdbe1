"""Which envs may share a process: those whose layers are all known or declared to be safe.

Anything else could keep state in its class, its module or a global generator, and nothing that we
could look at would prove that it does not. `gym3lite check` lets a user find out.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine.layers import layers_of

# These keep all their state in their instances. tests/simulators/test_sharing.py checks each.
SAFE_MODULES = (
    "ale_py.env",
    "dm_control.rl.control",
    "dm_control.suite",
    "gym3lite.interop.single_env",
    "gym3lite.testing",
    "gym3lite.wrapper",
    "gym3lite.wrappers.episode_stats",
    "gym3lite.wrappers.observation",
    "gymnasium.core",
    "gymnasium.envs",
    "gymnasium.wrappers",
    "minigrid",
    "mpe2",  # it draws global noise only for an agent that asks, which none of its own does
    "pettingzoo.utils.conversions",
    "pettingzoo.utils.wrappers",
    "shimmy.dm_control_compatibility",
    "stable_baselines3.common.atari_wrappers",
    "stable_baselines3.common.monitor",
)
_SAFE_PREFIXES = tuple(f"{module}." for module in SAFE_MODULES)
# pygame has one window per process, and older MiniGrids draw from numpy's global generator here.
_UNSAFE_CLASSES = "HumanRendering", "StochasticActionWrapper"
# Listed classes that call a function of the user's, and the attributes that hold it.
_CALLBACKS = {
    "RecordVideo": ["episode_trigger", "step_trigger"],
    "TransformAction": ["func"],
    "TransformObservation": ["func"],
    "TransformReward": ["func"],
}
_HELD_BY_ADAPTERS = "gym_env", "dm_env", "game", "env"
_ONE_PER_PROCESS = {"retro.retro_env", "stable_retro.retro_env"}


class Obstacle(NamedTuple):
    """The layer that keeps an env from sharing a process.

    :param is_certain: it is known or declared to need a process, and not merely unknown
    :param held_object: what its env_fn holds, if that is the obstacle and the layer is not
    """

    class_name: str
    is_certain: bool
    held_object: str = ""


def obstacle_to_sharing(env: object) -> Obstacle | None:
    unknown: Obstacle | None = None
    for layer in _all_layers(env):
        name = type(layer).__name__
        declared = _declaration(layer)
        if declared:  # which stands for the layers below too
            break
        modules = {kind.__module__ for kind in type(layer).__mro__}
        if declared is not None or modules & _ONE_PER_PROCESS:
            return Obstacle(name, is_certain=True)
        if unknown is None and not _is_known_to_be_safe(layer):
            unknown = Obstacle(name, is_certain=False)
    return unknown


def is_known(env: object) -> bool:
    """Whether none of its layers is the user's, or from a library that is not listed here."""
    return all(map(_is_known_to_be_safe, _all_layers(env)))


def _all_layers(env: object) -> Iterator[object]:
    """Also through our adapters, shimmy and dm_control, down to the task."""
    *wrappers, base = layers_of(env)
    yield from (*wrappers, base)
    module = type(base).__module__
    if module == "shimmy.dm_control_compatibility":  # it has no public name for what it wraps
        yield from _all_layers(getattr(base, "_env", None))
    elif module == "gym3lite.interop.single_env":
        inner = next(getattr(base, name) for name in _HELD_BY_ADAPTERS if hasattr(base, name))
        yield from _all_layers(inner)
    elif module == "dm_control.rl.control":
        yield base.task


def _declaration(layer: object) -> bool | None:
    metadata = getattr(layer, "metadata", None)
    declared = metadata.get("shares_process") if isinstance(metadata, Mapping) else None
    if declared is None:
        return None
    kind = type(layer)
    class_metadata = getattr(kind, "metadata", None)
    if isinstance(class_metadata, Mapping) and class_metadata.get("shares_process") == declared:
        # A subclass may add any state, so it does not inherit the promise that there is none.
        return None if declared and "metadata" not in vars(kind) else declared
    # A wrapper shows or copies the metadata of what it wraps, which does not speak for it.
    _, *below = (getattr(inner, "metadata", None) or {} for inner in _all_layers(layer))
    if kind.__name__ in _CALLBACKS:  # these copy nothing
        return None if metadata is below[0] else declared
    return None if any(inner.get("shares_process") == declared for inner in below) else declared


def _is_known_to_be_safe(layer: object) -> bool:
    kind = type(layer)
    if not _is_listed(kind) or kind.__name__ in _UNSAFE_CLASSES:
        return False
    callbacks = [getattr(layer, name, None) for name in _CALLBACKS.get(kind.__name__, [])]
    has_window = getattr(layer, "render_mode", None) == "human"
    return not has_window and all(map(_is_known_callback, callbacks))


def _is_listed(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_SAFE_PREFIXES)


def _is_known_callback(function: Any) -> bool:
    if isinstance(function, np.ufunc):  # such as np.sign, but not one from np.frompyfunc
        return getattr(np, function.__name__, None) is function
    return function is None or getattr(function, "__module__", "") == "gymnasium.utils.save_video"
