"""Wrappers that change observations."""

import warnings
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gym3lite import types_np
from gym3lite._values import kinds
from gym3lite._values.aliases import Array, Info, Observed
from gym3lite._values.leaves import Leaf, Tree
from gym3lite._values.masks import Side
from gym3lite._values.results import checking_final_ob
from gym3lite._values.rows import Settable
from gym3lite._values.spaces import bounded_type, map_type
from gym3lite._values.trees import map_leaves
from gym3lite.env import Env
from gym3lite.types import DictType, TensorType, ValType
from gym3lite.wrappers._guards import FinalObMapper

__all__ = ["ChannelsFirstWrapper", "ExtractDictObWrapper", "ObservationWrapper"]

_MOST_COLOURS = 4


class ObservationWrapper(FinalObMapper):
    """Applies `observation` to every observation, `info["final_ob"]` included."""

    def observation(self, ob: Any) -> Any:
        """Map a batch of any size to the new `ob_space`, without changing `ob` or keeping state."""
        raise NotImplementedError

    def observe(self) -> Observed:
        rew, ob, first = super().observe()
        return rew, self.observation(ob), first

    def get_info(self) -> list[Info]:
        infos = list(super().get_info())
        rows = [row for row, info in enumerate(infos) if "final_ob" in info]
        if rows:
            inner, outer = self._final_ob_trees
            with checking_final_ob():
                finals = inner.unflatten(inner.stack([infos[row]["final_ob"] for row in rows]))
            mapped = outer.observations(self.observation(finals), len(rows))
            for index, row in enumerate(rows):
                infos[row] = {**infos[row], "final_ob": outer.take(mapped, index)}
        return infos

    def _reshape_mask(self, mask: Any, side: Side) -> Any:
        """An entry is padding if it follows the observation, but not the real part of that."""
        if side == "ac":
            return super()._reshape_mask(mask, side)
        inner, outer = self._final_ob_trees
        some = inner.flatten(types_np.sample(inner.type, (self.num,), np.random.default_rng(0)))

        def shown(lit: list[Any]) -> list[Array]:
            parts = map(_lit_where, inner.leaves, some, lit)
            return outer.observations(self.observation(inner.unflatten([*parts])), self.num)

        dark, bright = (shown([lit] * len(some)) for lit in (False, True))
        rows = zip(dark, bright, shown(inner.flatten(mask)), strict=True)
        return outer.unflatten([(own != none) | (every == none) for none, every, own in rows])

    @cached_property
    def _final_ob_trees(self) -> tuple[Tree, Tree]:
        return Tree(self.env.ob_space, "final_ob"), Tree(self.ob_space, "final_ob")


def _lit_where(leaf: Leaf, sample: Array, lit: ArrayLike) -> Array:
    """A batch with a large value where `lit` is true, and else zeros."""
    if leaf.opaque:
        return sample
    value = 1 if leaf.dtype.kind == "f" else leaf.type.eltype.high
    return np.where(np.broadcast_to(lit, sample.shape), value, 0).astype(leaf.dtype)


class ExtractDictObWrapper(ObservationWrapper):
    """Shows one field of a dict observation."""

    def __init__(self, env: Env, key: Hashable) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        if not isinstance(env.ob_space, DictType) or key not in env.ob_space:
            raise ValueError(f"the observations have no key {key!r}: they are {env.ob_space}")
        super().__init__(env, ob_space=env.ob_space[key])
        self._key = key

    def observation(self, ob: Any) -> Any:
        return ob[self._key]

    @Settable
    def ob_mask(self) -> Any:
        return self.env.ob_mask[self._key]


class ChannelsFirstWrapper(ObservationWrapper):
    """Turns every leaf with three axes from (H, W, C) to (C, H, W)."""

    def __init__(self, env: Env) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        pictures = [leaf for leaf in Tree(env.ob_space, "ob").leaves if len(leaf.shape) == 3]
        if not pictures:
            raise ValueError(f"the observations have no leaf with three axes: {env.ob_space}")
        for leaf in pictures:
            if _looks_channels_first(*leaf.shape):
                warnings.warn(
                    f"{leaf.name} has shape {leaf.shape}, so its last axis does not look like "
                    "channels, but ChannelsFirstWrapper moves it to the front. A stack of frames "
                    "has its channels first already, and needs no wrapper.",
                    stacklevel=2,
                )
        super().__init__(env, ob_space=map_type(_channels_first_type, env.ob_space))

    def observation(self, ob: Any) -> Any:
        return map_leaves(_channels_first, [ob])

    @Settable
    def ob_mask(self) -> Any:
        return map_leaves(_channels_first, [self.env.ob_mask])


def _looks_channels_first(first: int, middle: int, last: int) -> bool:
    """A board may well have more planes than squares to a side, as chess's (8, 8, 111) does."""
    return last > _MOST_COLOURS and (2 * first <= min(middle, last) or first < middle == last)


def _channels_first(batch: Array) -> Array:
    return np.ascontiguousarray(batch.transpose(0, 3, 1, 2)) if batch.ndim == 4 else batch


def _channels_first_type(leaf: ValType) -> ValType:
    if not isinstance(leaf, TensorType) or leaf.ndim != 3:
        return leaf
    bounds = leaf.eltype.low, leaf.eltype.high
    low, high = (np.broadcast_to(bound, leaf.shape).transpose(2, 0, 1) for bound in bounds)
    return bounded_type(low, high, np.dtype(leaf.eltype.dtype_name), low.shape, leaf.origin)
