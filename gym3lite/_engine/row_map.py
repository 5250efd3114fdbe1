"""Where each row of a batch lives."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias, TypeVar

import numpy as np

from gym3lite._engine.protocol import WHOLE_SHARD
from gym3lite._values.aliases import Array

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
