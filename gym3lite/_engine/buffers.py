"""The arrays of a batch, in one block of memory, and where each row lives."""

import math
import mmap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TypeAlias, TypeVar

import numpy as np

from gym3lite._engine import limits
from gym3lite._engine.protocol import WHOLE_SHARD
from gym3lite._values.aliases import Array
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


_T = TypeVar("_T")

Numbers: TypeAlias = Sequence[int]  # of slots or of rows, rising
Index: TypeAlias = slice | Array


class RowMap:
    """Each shard has some slots, each slot holds one env, and each env fills some rows.

    Only a built env can tell how many rows it has. Until then, each slot counts as one.
    """

    def __init__(self, shard_slots: list[Numbers]) -> None:
        self.shard_slots = shard_slots
        self.num_slots = sum(map(len, shard_slots))
        self._first_rows: Numbers = range(self.num_slots + 1)

    def set_sizes(self, rows_per_slot: Iterable[int]) -> None:
        self._first_rows = [0, *accumulate(rows_per_slot)]

    @property
    def num_rows(self) -> int:
        return self._first_rows[-1]

    def of_each_slot(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self._first_rows)]

    def rows(self, shard: int, slot: int = WHOLE_SHARD) -> Numbers:
        """The rows of a slot or, given anything in place of one, of its whole shard."""
        return self.rows_of(self.shard_slots[shard] if slot < 0 else [slot])

    def rows_of(self, slots: Numbers) -> Numbers:
        first = self._first_rows
        if _has_no_gaps(slots):
            return range(first[slots[0]], first[slots[-1] + 1])
        return [row for slot in slots for row in range(first[slot], first[slot + 1])]

    def by_slot(self, per_shard: Iterable[Iterable[_T]]) -> list[_T]:
        """Join lists that have an entry for each slot of their shard."""
        entries: dict[int, _T] = {}
        for slots, own in zip(self.shard_slots, per_shard, strict=True):
            entries.update(zip(slots, own, strict=True))
        return [entries[slot] for slot in range(self.num_slots)]

    def row_order(self) -> list[int] | None:
        """Where each row is when the shards' rows are joined, unless that is its own place."""
        joined = [row for shard in range(len(self.shard_slots)) for row in self.rows(shard)]
        return None if joined == sorted(joined) else np.argsort(joined).tolist()


def as_index(rows: Numbers) -> Index:
    return slice(rows[0], rows[-1] + 1) if _has_no_gaps(rows) else np.array(rows)


def pick(values: Sequence[_T], numbers: Numbers) -> list[_T]:
    return [values[number] for number in numbers]


def _has_no_gaps(numbers: Numbers) -> bool:
    return numbers[-1] - numbers[0] == len(numbers) - 1
