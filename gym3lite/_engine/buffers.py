"""The arrays of a batch, in one block of memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gym3lite._engine import limits
from gym3lite._spaces.values import Leaf, Tree
from gym3lite.types import Discrete, Real, TensorType, ValType

_CACHE_LINE = 64


class Layout:
    """What a batch holds. Raises MemoryError if the machine cannot hold it."""

    def __init__(
        self, ob_space: ValType, ac_space: ValType, num: int, rew_dtype: str = "float32"
    ) -> None:
        self.ob, self.ac, self.num = Tree(ob_space, "ob"), Tree(ac_space, "ac"), num
        rew = Leaf(TensorType(Real(rew_dtype), ()), "reward")
        first = Leaf(TensorType(Discrete(2, "bool"), ()), "first")
        self.leaves = [rew, first, *self.ob.leaves, *self.ac.leaves]
        self.offsets = [0]
        for leaf in self.leaves:
            size = 0 if leaf.opaque else num * math.prod(leaf.shape) * leaf.dtype.itemsize
            self.offsets.append(self.offsets[-1] + -(-size // _CACHE_LINE) * _CACHE_LINE)
        self.size = self.offsets[-1]
        limits.check_memory(self.size, f"the observations and actions of {num} envs")

    def __reduce__(self) -> Any:
        # Unpickled dtypes are copies, and the fast paths compare dtypes by identity.
        return Layout, (self.ob.type, self.ac.type, self.num, self.leaves[0].dtype.name)


class Buffers:
    """One side's view of the arrays. Those that the other side cannot see travel in messages."""

    def __init__(self, layout: Layout, memory: Any, is_pickled: Callable[[Leaf], bool]) -> None:
        self.layout = layout
        block = np.zeros(layout.size, np.uint8) if memory is None else np.frombuffer(memory, "u1")
        arrays = [
            np.empty(layout.num, object)
            if leaf.opaque
            else np.ndarray((layout.num, *leaf.shape), leaf.dtype, block, offset)
            for leaf, offset in zip(layout.leaves, layout.offsets, strict=False)
        ]
        edge = 2 + len(layout.ob.leaves)
        self.rew, self.first, self.ob, self.ac = arrays[0], arrays[1], arrays[2:edge], arrays[edge:]
        self.results = arrays[:edge]
        moving = [index for index, leaf in enumerate(layout.leaves) if is_pickled(leaf)]
        self.pickled_results = [arrays[index] for index in moving if index < edge]
        self.pickled_actions = [arrays[index] for index in moving if index >= edge]


def is_opaque(leaf: Leaf) -> bool:
    return leaf.opaque
