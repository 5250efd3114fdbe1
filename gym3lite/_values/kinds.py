"""Recognise which library an object is from, and who wrote a method."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import gymnasium

_NOT_LOCKSTEP = "it does not step in lockstep, so wrap each env inside its env_fn"
# An attribute that identifies a kind of object, and the remedy for it. The first match wins.
_REMEDIES = {
    "single_observation_space": "adapt a gymnasium vector env with FromGymVectorEnv",
    "step_async": "adapt a stable-baselines3 VecEnv with FromBaselinesVecEnv",
    "agent_iter": (
        "its agents take turns. Use the game's parallel_env() if it has one, or else "
        "pettingzoo.utils.conversions.turn_based_aec_to_parallel(game)"
    ),
    "max_num_agents": "adapt a PettingZoo game with FromPettingZooEnv, or many with vectorize_gym",
    "observation_space": "adapt a single env with FromGymEnv, or several with vectorize_gym",
    "observation_spec": "adapt a dm_env env with FromDmEnv",
    "can_defer_resets": "it is an Env already",
    "collect": _NOT_LOCKSTEP,
    "recv": _NOT_LOCKSTEP,
    "ready_obs": _NOT_LOCKSTEP,
    "step_batch": _NOT_LOCKSTEP,
    "ob_space": "adapt an env of the original gym3 with FromGym3Env",
}


def wrong_kind(who: str, wanted: str, value: object) -> TypeError:
    """The error for an argument that is not what `who` takes, with the remedy if there is one."""
    text = f"{who} needs {wanted}, got {type(value).__name__}"
    if isinstance(value, str):
        return TypeError(f"{text}: build an id with vectorize_gym(num, env_kwargs={{'id': ...}})")
    if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, partial):
        return TypeError(f"{text}: call it first, or pass it to vectorize_gym as env_fn")
    names = dir(value)  # not hasattr, which would run a property such as ready_obs
    remedy = next((remedy for name, remedy in _REMEDIES.items() if name in names), None)
    return TypeError(f"{text}: {remedy}" if remedy else text)


def require_instance(value: object, cls: type, who: str) -> None:
    if not isinstance(value, cls):
        raise wrong_kind(who, f"a gym3lite.{cls.__name__}", value)


def require_attributes(value: object, names: Iterable[str], who: str, wanted: str) -> None:
    if inspect.isclass(value) or not all(hasattr(value, name) for name in names):
        raise wrong_kind(who, wanted, value)


def is_overridden(method: object) -> bool:
    """Whether this method of an Env or a Wrapper was written outside gym3lite."""
    return not (getattr(method, "__module__", None) or "").startswith("gym3lite.")


def pettingzoo_classes(value: object) -> set[str]:
    """The names of the PettingZoo classes that `value` is an instance of, found without an import.

    The set is empty for a single env that only builds on them, as one controller of a team does.
    """
    bases = type(value).__mro__
    names = {base.__name__ for base in bases if base.__module__.startswith("pettingzoo.")}
    if names and not isinstance(value, gymnasium.Env):
        return names if callable(getattr(value, "observation_space", None)) else set()
    return set()


def inner_game(layer: Any) -> object | None:
    """The game that a PettingZoo wrapper wraps, or None for anything else."""
    if any("wrapper" in name.lower() for name in pettingzoo_classes(layer)):
        attributes = vars(layer)
        inner: object = attributes.get("aec_env", attributes.get("env"))
        return inner
    return None
