"""What every front end tells about its rows."""

from typing import Any

from gym3lite._engine.batch import Batch
from gym3lite._values.rows import Settable


class RowsOfBatch:
    """The names and the masks of an `Env`, for a class that has a `_batch`."""

    _batch: Batch

    @Settable
    def row_names(self) -> list[str]:
        """Which task each row is: by default its env's id, or the name of its class."""
        return self._batch.row_names

    @Settable
    def ob_mask(self) -> Any:
        """Bools shaped like an observation batch: true for real entries, false for padding."""
        return self._batch.mask("ob")

    @Settable
    def ac_mask(self) -> Any:
        """Like `ob_mask`, for actions. A discrete leaf has one more axis: a bool per choice."""
        return self._batch.mask("ac")
