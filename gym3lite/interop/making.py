"""A drop-in for gymnasium's make_vec."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode
from gymnasium.vector import VectorEnv

from gym3lite._engine.launch import check_room
from gym3lite._engine.recipes import find_spec
from gym3lite.interop.gymnasium_vector import AsyncVectorEnv

__all__ = ["make_vec"]

_Wrappers = Sequence[Callable[[Any], Any]]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    wrappers: _Wrappers | None = None,
    *,
    num_workers: int | None = None,
    use_subproc: bool = True,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """`gymnasium.make_vec` with gym3lite's AsyncVectorEnv, which is the default mode here.

    The modes "sync" and "vector_entry_point" are left to gymnasium.

    :param vector_kwargs: for AsyncVectorEnv, which takes all the worker options
    :param wrappers: applied to each env, in order
    :param kwargs: for each env's constructor
    """
    spec = copy.deepcopy(_find(id))
    # The spec of a vector env holds these too, so that it can be made again.
    num_envs = spec.kwargs.pop("num_envs", num_envs)
    mode = VectorizeMode(spec.kwargs.pop("vectorization_mode", vectorization_mode) or "async")
    vector_kwargs = dict(spec.kwargs.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = spec.kwargs.pop("wrappers", wrappers) or []
    if num_workers is not None:
        vector_kwargs["num_workers"] = num_workers
    if not use_subproc:
        vector_kwargs["use_subproc"] = False
    if mode is not VectorizeMode.ASYNC or (spec.entry_point is None and not vectorization_mode):
        delegated_mode = None if spec.entry_point is None else mode
        return gymnasium.make_vec(spec, num_envs, delegated_mode, vector_kwargs, wrappers, **kwargs)
    check_room(num_envs)
    env_kwargs = {**spec.kwargs, **kwargs}
    spec.kwargs = {}
    env = AsyncVectorEnv([partial(_make, spec, env_kwargs, wrappers)] * num_envs, **vector_kwargs)
    optional = {
        "num_envs": None if num_envs == 1 else num_envs,
        "vector_kwargs": vector_kwargs,
        "vectorization_mode": mode.value,
        "wrappers": wrappers,
    }
    env.spec = copy.deepcopy(spec)
    env.spec.kwargs = env_kwargs | {name: value for name, value in optional.items() if value}
    return env


def _find(env_id: object) -> EnvSpec:
    try:
        return find_spec(env_id)
    except (TypeError, ValueError) as error:
        if isinstance(cause := error.__context__, gymnasium.error.Error | ModuleNotFoundError):
            raise cause from None  # as gymnasium would
        raise gymnasium.error.Error(error) from None


def _make(spec: EnvSpec, kwargs: dict[str, Any], wrappers: _Wrappers) -> object:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
