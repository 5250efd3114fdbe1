"""Pickle what envs are built from. It arrives as it is in the caller, or it is refused."""

from functools import partial
from typing import Any

from gym3lite._engine import shared_memory
from gym3lite._engine.fingerprints import attributes_of, fingerprint
from gym3lite._engine.inheritance import Inheritance
from gym3lite._engine.pickling import Pickling
from gym3lite._snapshots.pickling import rebuilds_itself

_FORK_REMEDY = 'pass start_method="fork"'


class ExactPickling(Pickling):
    """Reopens a memmap. Refuses shared memory, and a built env whose changes would be lost.

    :param is_local: whether the pickles are for this machine
    """

    PURPOSE = "env"

    def __init__(
        self, *, is_local: bool, maps_arrays: bool, inheritance: Inheritance | None = None
    ) -> None:
        super().__init__(maps_arrays=maps_arrays, inheritance=inheritance)
        self._is_local = is_local

    def reduce(self, value: Any) -> tuple[Any, ...] | None:
        if self._is_local and (reopening := shared_memory.reduce_memmap(value)):
            return reopening
        if shared_memory.is_shared(value):
            raise TypeError(
                f"a {type(value).__name__} in shared memory would arrive as a copy. To share it, "
                f"{_FORK_REMEDY}, or give the env a SharedMemory block to make the array from"
            )
        if rebuilds_itself(value):
            return _reduce_built_env(value)
        return super().reduce(value)


def _reduce_built_env(env: Any) -> tuple[Any, ...]:
    """An EzPickle sends only its constructor's arguments. The worker compares what they build."""
    make, arguments, *state = env.__reduce_ex__(4)
    restore = partial(_restore, _fingerprints(env))
    return make, arguments, (state[:1], getattr(env, "spec", None)), None, None, restore


def _fingerprints(env: object) -> dict[str, bytes]:
    attributes = attributes_of(vars(env))
    ignored = ["spec", "_ezpickle_args", "_ezpickle_kwargs"]
    seed = attributes.get("_np_random_seed")
    if seed is None or seed >= 2**64:  # gymnasium has picked it
        ignored.append("_np_random_seed")
    if "ale" in attributes:  # its constructor picks a small seed
        ignored.append("_np_random")
    return {name: fingerprint(value) for name, value in attributes.items() if name not in ignored}


def _restore(expected: dict[str, bytes], env: Any, state: tuple[list[object], object]) -> None:
    own_state, spec = state
    if own_state:
        env.__setstate__(*own_state)
    if spec is not None:  # `gymnasium.make` sets it after the constructor
        env.spec = spec
    found = _fingerprints(env)
    if changed := [name for name in {**expected, **found} if found.get(name) != expected.get(name)]:
        raise ValueError(
            f"this {type(env).__name__} was built in your process, and a copy of it would lack "
            f"what has changed since: {', '.join(changed)}. Build and change it inside env_fn, "
            f"or {_FORK_REMEDY}"
        )
