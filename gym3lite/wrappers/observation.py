"""Wrappers that change observations."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from gym3lite._values import kinds
from gym3lite._values.aliases import Array
from gym3lite._values.leaves import Tree
from gym3lite._values.masks import Side
from gym3lite._values.rows import RowSpec, Settable
from gym3lite._values.spaces import bounded_type, map_type
from gym3lite._values.trees import map_leaves
from gym3lite.env import Env
from gym3lite.types import DictType, TensorType, ValType
from gym3lite.wrapper import ObservationWrapper

__all__ = ["ChannelsFirstWrapper", "ExtractDictObWrapper"]

_MOST_COLOURS = 4


class ExtractDictObWrapper(ObservationWrapper):
    """Makes one field of a dict observation the whole observation."""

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

    def _own_space(self, inner: RowSpec, side: Side) -> ValType:
        space = inner.ob_space
        return space[self._key] if self._key in space.keys() else self.ob_space  # noqa: SIM118


class ChannelsFirstWrapper(ObservationWrapper):
    """Turns every leaf with three axes from (H, W, C) to (C, H, W)."""

    def __init__(self, env: Env) -> None:
        kinds.require_instance(env, Env, type(self).__name__)
        pictures = [leaf for leaf in Tree(env.ob_space, "ob").leaves if len(leaf.shape) == 3]
        if not pictures:
            raise ValueError(f"the observations have no leaf with three axes: {env.ob_space}")
        for leaf in pictures:
            if _looks_channels_first(*leaf.shape):
                raise ValueError(
                    f"{leaf.name} has shape {leaf.shape}, so its last axis does not look like "
                    "channels. A stack of frames has its channels first already, and needs no "
                    "wrapper. To move that axis all the same, subclass ObservationWrapper."
                )
        super().__init__(env, ob_space=map_type(_channels_first_type, env.ob_space))

    def observation(self, ob: Any) -> Any:
        return map_leaves(_channels_first, [ob])

    @Settable
    def ob_mask(self) -> Any:
        return map_leaves(_channels_first, [self.env.ob_mask])

    def _own_space(self, inner: RowSpec, side: Side) -> ValType:
        return map_type(_channels_first_type, inner.ob_space)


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
