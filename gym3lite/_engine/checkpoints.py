"""Save and restore all the envs of a batch."""

from functools import partial

from gym3lite._engine.all_or_none import Part, set_states, states_if_any
from gym3lite._engine.buffers import pick
from gym3lite._engine.protocol import Operation
from gym3lite._engine.replace import ReplacingBatch
from gym3lite._engine.shard import Shard


class CheckpointBatch(ReplacingBatch):
    """A batch that has `get_state` and `set_state`."""

    def get_state(self) -> list[bytes]:
        with self._transport.lock:
            self._ensure_reset()
            per_shard = self._call_shards(Operation("get_state()"), lambda *_: Shard.get_state)
        return self._by_row(per_shard)

    def set_state(self, states: list[bytes]) -> None:
        operation = Operation("set_state()")

        def restore(states: list[bytes]) -> None:
            self._call_shards(
                operation,
                lambda rows, slots: partial(Shard.set_state, states=pick(states, rows)),
                changes=self._groups,
            )

        with self._transport.lock:
            self._ensure_reset()  # an env's set_state may well count on what its reset sets up
            self._call_shards(
                operation, lambda rows, slots: partial(Shard.check_state, states=pick(states, rows))
            )
            states_now = states_if_any(self.get_state)
            whole = Part(restore, states, states_now, all_or_nothing=False)
            set_states([whole], cannot_undo=self._transport.fail)
