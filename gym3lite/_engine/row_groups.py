"""The caller's record of rows that step together."""

import marshal
import pickle
from collections.abc import Callable

from gym3lite._engine import protocol
from gym3lite._engine.buffers import Buffers, Numbers, RowsCopy, as_index
from gym3lite._engine.info_tables import Packed
from gym3lite._engine.remote import unpickle

_NOTHING: Packed = {}, {}, {}


class RowGroup:
    """A whole shard in lockstep, or one slot in a pool. It receives the results of these rows.

    :param on_ready: called with the slot whenever a result has been received
    :ivar infos: empty until they are fetched, and then pickled until the user asks for them
    :ivar last_good: a copy of the results, if `keeps_copy`: a worker that dies leaves its rows
        half written
    """

    def __init__(
        self,
        buffers: Buffers,
        shard: int,
        slot: int,
        rows: Numbers,
        on_ready: Callable[[int], object] | None = None,
    ) -> None:
        self.shard = shard
        self.slot = slot
        self.row_numbers = rows
        self.rows = as_index(rows)
        self.infos: bytes | Packed = b""
        self.keeps_copy = False
        self.last_good: RowsCopy | None = None
        self._buffers = buffers
        self._on_ready = on_ready

    def accept(self, reply: bytes) -> None:
        if self._buffers.pickled_results:
            copied, reply = unpickle(reply, self.row_numbers, "an observation")
            self._buffers.paste_rows(self.rows, copied, only_pickled=True)
        if self.keeps_copy or self._on_ready:
            self.accept_infos(reply)
        else:
            self.infos = reply

    def accept_infos(self, infos: bytes) -> None:
        """Take the infos of a result whose arrays are already in the caller's buffers."""
        self.infos = infos
        if self.keeps_copy:
            self.last_good = self._buffers.copy_rows(self.rows, only_pickled=False)
        if self._on_ready:
            self._on_ready(self.slot)

    def load_infos(self) -> Packed:
        """The infos that have been fetched. They are ours: the user gets copies."""
        infos = self.infos
        if not isinstance(infos, bytes):
            return infos
        if not infos or infos == protocol.NO_INFOS:
            return _NOTHING
        if not infos.startswith(pickle.PROTO):  # it is only tables
            return marshal.loads(infos), {}, {}
        loaded: Packed = unpickle(infos, self.row_numbers, "an info")
        self.infos = loaded
        return loaded

    def release(self) -> None:
        """Let go of the shared memory, since a traceback may keep this object alive."""
        del self._buffers
