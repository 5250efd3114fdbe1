"""The arrays of a batch, in one block of memory."""

import math
import mmap
from collections.abc import Callable
from functools import partial

import numpy as np

from gym3lite._engine import limits
from gym3lite._values.leaves import Leaf, Tree
from gym3lite.types import Discrete, Real, TensorType, ValType

_CACHE_LINE = 64


class Layout:
    """Which arrays a batch has, and where. Raises MemoryError if the machine cannot hold them."""

    def __init__(
        self,
        ob_space: ValType,
        ac_space: ValType,
        num: int,
        rew_dtype: str = "float32",
        rew_shape: tuple[int, ...] = (),
        *,
        must_fit_here: bool = True,
    ) -> None:
        self.ob, self.ac, self.num = Tree(ob_space, "ob"), Tree(ac_space, "ac"), num
        self.rew = Leaf(TensorType(Real(rew_dtype), rew_shape), "reward")
        self.first = Leaf(TensorType(Discrete(2, "bool"), ()), "first")
        task = Leaf(TensorType(Discrete(2**31), ()), "task")
        self.leaves = [self.rew, self.first, task, *self.ob.leaves, *self.ac.leaves]
        self.offsets, self.unpadded_size = [0], 0
        for leaf in self.leaves:
            size = 0 if leaf.opaque else num * math.prod(leaf.shape) * leaf.dtype.itemsize
            self.unpadded_size += size
            self.offsets.append(self.offsets[-1] + math.ceil(size / _CACHE_LINE) * _CACHE_LINE)
        self.size = self.offsets[-1]
        if must_fit_here:
            limits.check_memory(self.size, f"the observations and actions of {num} envs")

    def with_rows(self, num: int) -> "Layout":
        return Layout(self.ob.type, self.ac.type, num, self.rew.dtype.name, self.rew.shape)

    def __reduce__(self) -> tuple[object, ...]:
        # Unpickled dtypes are copies, and the fast paths compare dtypes by identity.
        rebuild = partial(Layout, must_fit_here=False)  # another machine holds only some rows
        return rebuild, (self.ob.type, self.ac.type, self.num, self.rew.dtype.name, self.rew.shape)


class Buffers:
    """One side's view of a batch's arrays, in `memory` or else in memory of its own.

    `results` are those that envs write: `rew`, `first`, `task` and each leaf of `ob`. `task` is
    the caller's number for what a row has gone on to, and 0 until it does. The arrays for which
    `is_pickled` is true are not shared with the other side, and go into messages.
    """

    def __init__(
        self, layout: Layout, memory: mmap.mmap | None, is_pickled: Callable[[Leaf], bool]
    ) -> None:
        self.layout = layout
        block = np.zeros(layout.size, np.uint8) if memory is None else np.frombuffer(memory, "u1")
        arrays = [
            np.empty(layout.num, object)
            if leaf.opaque
            else np.ndarray((layout.num, *leaf.shape), leaf.dtype, block, offset)
            for leaf, offset in zip(layout.leaves, layout.offsets, strict=False)
        ]
        first_action = 3 + len(layout.ob.leaves)
        self.results, self.ac = arrays[:first_action], arrays[first_action:]
        self.rew, self.first, self.task, *self.ob = self.results
        pickled = [index for index, leaf in enumerate(layout.leaves) if is_pickled(leaf)]
        self.pickled_results = [arrays[index] for index in pickled if index < first_action]
        self.pickled_actions = [arrays[index] for index in pickled if index >= first_action]


def is_opaque(leaf: Leaf) -> bool:
    return leaf.opaque
