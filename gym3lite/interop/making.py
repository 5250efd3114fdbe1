"""A drop-in for gymnasium's make_vec."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode
from gymnasium.vector import SyncVectorEnv, VectorEnv

from gym3lite._engine.launch import check_room
from gym3lite._engine.recipes import find_spec
from gym3lite._interrupts import log
from gym3lite.interop.gymnasium_vector import AsyncVectorEnv
from gym3lite.interop.patching import OPTION_NAMES, patched_in_this_thread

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

    The mode "sync" is left to gymnasium. So is a vector entry point, but if that builds an
    AsyncVectorEnv, it gets ours.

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
    if mode is VectorizeMode.VECTOR_ENTRY_POINT or spec.entry_point is None:
        return _from_vector_entry_point(spec, num_envs, vector_kwargs, wrappers, kwargs)
    if mode is VectorizeMode.SYNC:
        return gymnasium.make_vec(spec, num_envs, mode, vector_kwargs, wrappers, **kwargs)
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


def _from_vector_entry_point(
    spec: EnvSpec,
    num_envs: int,
    vector_kwargs: dict[str, Any],
    wrappers: _Wrappers,
    kwargs: dict[str, Any],
) -> VectorEnv[Any, Any, Any]:
    options = {name: value for name, value in vector_kwargs.items() if name in OPTION_NAMES}
    others = {name: value for name, value in vector_kwargs.items() if name not in OPTION_NAMES}
    mode = VectorizeMode.VECTOR_ENTRY_POINT
    with patched_in_this_thread(options) as patch:
        env = gymnasium.make_vec(spec, num_envs, mode, others, wrappers, **kwargs)
    built = f"the entry point of {spec.id} has built a {type(env.unwrapped).__name__}"
    remedy = "see if it has an argument that makes it build gymnasium's AsyncVectorEnv"
    if options and not patch.was_used:
        env.close()
        raise ValueError(f"{built}, which cannot be given {', '.join(options)}: {remedy}")
    if isinstance(env.unwrapped, SyncVectorEnv):
        log.warn(f"{built}, which gym3lite does not replace: {remedy}")
    if options and env.unwrapped.spec:
        env.unwrapped.spec.kwargs["vector_kwargs"] = options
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
