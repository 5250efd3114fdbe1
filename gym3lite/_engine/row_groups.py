"""The caller's record of rows that step together."""

from gym3lite._engine import protocol
from gym3lite._engine.buffers import Buffers, Numbers, as_index
from gym3lite._engine.info_tables import Packed, unpack
from gym3lite._engine.remote import unpickle
from gym3lite._values.aliases import Array, Info
from gym3lite._values.leaves import read_rows, write_rows


class RowGroup:
    """A whole shard in lockstep, or one slot in a pool. It takes in what these rows show.

    :ivar infos: empty until they are fetched, and then pickled until the user asks for them
    :ivar last_good: a copy of the results, or None if no restart can come to need one
    """

    def __init__(
        self, buffers: Buffers, shard: int, slot: int, rows: Numbers, ready: "ReadySlots | None"
    ) -> None:
        self.shard, self.slot, self.rows = shard, slot, as_index(rows)
        self.infos: bytes | Packed | list[Info] = b""
        self.no_infos: list[Info] = [{}] * len(rows)
        self.last_good: list[Array] | None = None
        self._buffers, self.row_numbers, self._ready = buffers, rows, ready

    def accept(self, reply: bytes) -> None:
        buffers = self._buffers
        if buffers.pickled_results:
            results, reply = unpickle(reply, self.row_numbers, "an observation")
            write_rows(buffers.pickled_results, self.rows, results)
        self.accept_infos(reply)

    def accept_infos(self, infos: bytes) -> None:
        """Once the rows are in the caller's arrays."""
        self.infos = infos
        if self.last_good is not None:  # a worker that dies leaves its rows half written
            self.last_good = read_rows(self._buffers.results, self.rows)
        if self._ready:
            self._ready.waiting[self.slot] = None

    def load_packed_infos(self) -> Packed | list[Info]:
        """The infos that have been fetched. They are ours: the user gets copies."""
        if not self.infos or self.infos == protocol.NO_INFOS:
            return self.no_infos
        if isinstance(self.infos, bytes):
            loaded: Packed | list[Info] = unpickle(self.infos, self.row_numbers, "an info")
            self.infos = loaded
        return self.infos

    def load_infos(self) -> list[Info]:
        infos = self.load_packed_infos()
        if isinstance(infos, tuple):
            self.infos = infos = unpack(infos)
        return infos

    def release(self) -> None:
        """Let go of the shared memory, since a traceback may keep this object alive."""
        del self._buffers


class ReadySlots:
    """In a pool, each slot is in turn stepping, `waiting` to be received, and `received`."""

    def __init__(self, num: int) -> None:
        self._num = num
        self.waiting: dict[int, None] = {}  # oldest first
        self.received: set[int] = set()

    @property
    def outstanding(self) -> int:
        return self._num - len(self.received)

    def hand_out(self, slots: list[int]) -> None:
        self.received.update(slots)
        for slot in slots:
            del self.waiting[slot]

    def take_back(self, slots: list[int]) -> None:
        """They are the first to be received again."""
        self.waiting = {slot: None for slot in slots if slot in self.received} | self.waiting
        self.received.difference_update(slots)

    def check_received(self, slots: list[int]) -> None:
        if len(self.received.intersection(slots)) == len(slots):
            return
        for place, slot in enumerate(slots):
            if not 0 <= slot < self._num:
                raise ValueError(f"there is no env {slot}: ids go from 0 to {self._num - 1}")
            if slot in slots[:place]:
                raise ValueError(f"env {slot} is repeated in ids")
            if slot not in self.received:
                raise ValueError(f"env {slot} is still busy: recv() has not returned it yet")
