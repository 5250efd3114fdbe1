"""Where each row of a batch lives."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from gym3lite._engine.protocol import WHOLE_SHARD


class RowMap:
    """Each shard has some slots, each slot holds one env, and each env fills some rows.

    Only a built env can tell how many rows it has. Until then, each slot counts as one.
    """

    def __init__(self, num_slots: int, num_shards: int) -> None:
        edges = (num_slots * shard // num_shards for shard in range(num_shards + 1))
        self.shard_slots = [range(*pair) for pair in pairwise(edges)]
        self._first_rows: Sequence[int] = range(num_slots + 1)

    def set_sizes(self, rows_per_slot: Iterable[int]) -> None:
        self._first_rows = [0, *accumulate(rows_per_slot)]

    @property
    def num_slots(self) -> int:
        return self.shard_slots[-1].stop

    @property
    def num_rows(self) -> int:
        return self._first_rows[-1]

    def of_each_slot(self) -> list[slice]:
        return [slice(*pair) for pair in pairwise(self._first_rows)]

    def rows(self, shard: int, slot: int = WHOLE_SHARD) -> range:
        """The rows of a slot or, given anything in place of one, of its whole shard."""
        slots = self.shard_slots[shard] if slot < 0 else range(slot, slot + 1)
        return range(self._first_rows[slots.start], self._first_rows[slots.stop])


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def name_envs(rows: range) -> str:
    return f"env {rows[0]}" if len(rows) == 1 else f"envs {rows[0]} to {rows[-1]}"
