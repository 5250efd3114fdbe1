"""A batch whose rows all step together."""

import zlib
from functools import partial

from gym3lite._engine.buffers import ALL_ROWS, pick
from gym3lite._engine.checkpoints import CheckpointBatch
from gym3lite._engine.membership import Membership
from gym3lite._engine.pickling import SeparateCopies
from gym3lite._engine.protocol import NO_INFOS, Operation
from gym3lite._engine.shard import Shard
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values.aliases import Array, Info, Observed
from gym3lite._values.arguments import AdapterCall, MethodArguments
from gym3lite._values.copying import IMMUTABLE
from gym3lite._values.leaves import write_rows
from gym3lite._values.results import StepResult, info_dicts
from gym3lite.errors import SubprocError

# After a get_info(), this many steps bring their infos along, which saves a round trip.
_STEPS_WITH_INFOS = 3


class LockstepBatch(CheckpointBatch):
    """A batch whose rows all step together."""

    _seeds_itself = False

    def _start(self) -> None:
        super()._start()
        if not self._buffers.pickled_actions:
            self._transport.allow_fast_steps(self._groups)
        self._ob_has_objects = any(leaf.opaque for leaf in self.ob.leaves)
        self._ob_is_one_array = self.ob.is_leaf and not self._ob_has_objects

    def derive_restart_seed_from_first_ob(self) -> None:
        """Keep an env that seeds itself from repeating its episodes after a restart."""
        self._seeds_itself = True
        if not self.awaits_first_reset:
            self._note_first_ob()

    def _ensure_reset(self) -> None:
        if self.awaits_first_reset:
            super()._ensure_reset()
            if self._seeds_itself:
                self._note_first_ob()

    def _note_first_ob(self) -> None:
        content = b"".join(array.tobytes() for array in self._buffers.ob if array.dtype != object)
        self._setup.note_seeds([None if self._setup.has_seeds else zlib.crc32(content)])

    def become_member(self, membership: Membership) -> None:
        self._transport.membership = membership

    def give_up_calls(self) -> None:
        """Nobody wants the results of those under way, so `close` does not raise their errors."""
        self._transport.membership.outermost.has_failed = True

    def raise_if_failed(self) -> None:
        transport = self._transport
        if transport.failure and not isinstance(transport.failure, SubprocError):
            return
        with HeldInterrupts():
            if transport.lock.acquire(blocking=False):  # else its thread will find the failure
                try:
                    transport.wait(lambda: True)
                finally:
                    transport.lock.release()

    def observe(self) -> Observed:
        with self._transport.lock:
            self._wait_for_rows()
            return self._buffers.rew.copy(), self._copy_ob(), self._buffers.first.copy()

    def _copy_ob(self) -> object:
        arrays = self._buffers.ob
        return arrays[0].copy() if self._ob_is_one_array else self.ob.take(arrays, ...)

    def observe_without_copies(self) -> Observed:
        """Return the batch's own arrays, for a reader that copies them at once.

        Objects are copied here, because a copy of their array would still share them.
        """
        with self._transport.lock:
            self._wait_for_rows()
            buffers = self._buffers
            if self._ob_is_one_array:
                return buffers.rew, buffers.ob[0], buffers.first
            ob = (
                self.ob.take(buffers.ob, ...)
                if self._ob_has_objects
                else self.ob.unflatten(buffers.ob)
            )
            return buffers.rew, ob, buffers.first

    def observe_views(self) -> Observed:
        """Like `observe`, but read-only, and valid only until the next step."""
        with self._transport.lock:
            self._wait_for_rows()
            buffers = self._buffers
            ob = self.ob.unflatten([_read_only(array) for array in buffers.ob])
            return _read_only(buffers.rew.copy()), ob, _read_only(buffers.first)

    def _wait_for_rows(self) -> None:
        if self.awaits_first_reset:
            self._ensure_reset()
        self._transport.wait()

    def act(self, ac: object) -> None:
        with self._transport.lock:
            if self.awaits_first_reset:
                self._ensure_reset()
            self._transport.wait()
            if self.ac.is_leaf:
                self._buffers.ac[0][...] = self.ac.leaves[0].convert_actions(ac, (self.num,))
            else:
                write_rows(self._buffers.ac, ..., self.ac.actions(ac, self.num))
            self._step(self._groups)

    def read(self) -> StepResult:
        with self._transport.lock:
            self._wait_for_rows()
            self._steps_with_infos = max(self._steps_with_infos, _STEPS_WITH_INFOS)
            return self._read(self._groups, ALL_ROWS, self._copy_ob())

    def get_info(self) -> list[Info]:
        with self._transport.lock:
            self._wait_for_rows()
            self._steps_with_infos = _STEPS_WITH_INFOS
            if self._all_infos_are_empty():
                return [{} for _ in range(self.num)]
            result = self._read(self._groups, ALL_ROWS)
        return info_dicts(result, self.games)

    def _all_infos_are_empty(self) -> bool:
        """This is so after most steps of many envs, and makes `get_info` quick."""
        for group in self._groups:
            if group.infos != NO_INFOS:
                return False
        return not self.games and 1 not in self._buffers.flags.tobytes()

    def callmethod(self, name: str, per_slot: list[MethodArguments]) -> list[object]:
        """Call a method of each slot's env, and return the results by slot."""
        if not isinstance(name, str):
            raise TypeError(f"method must be a name, got {name!r}")
        with self._transport.lock:
            if not isinstance(name, AdapterCall):
                self._ensure_reset()
            per_shard = self._call_shards(
                Operation(f"callmethod({name!r})"),
                lambda rows, slots: partial(
                    Shard.callmethod, name=name, per_slot=_separate_arguments(pick(per_slot, slots))
                ),
                changes=self._groups,
            )
        return self._transport.row_map.by_slot(per_shard)


class CurriculumBatch(LockstepBatch):
    """A lockstep batch that has `replace`."""

    REPLACES_ENVS = True


def _separate_arguments(calls: list[MethodArguments]) -> list[MethodArguments]:
    """Give each env its own copy of a mutable argument, even if they share a worker."""

    def entries(call: MethodArguments) -> list[object]:
        flat: list[object] = []
        for values in (*call.args, *call.kwargs.values()):
            flat += values if type(values) is list else [values]
        return flat

    if len(calls) == 1:
        return calls
    if all(type(entry) in IMMUTABLE for call in calls for entry in entries(call)):
        return calls
    return SeparateCopies(calls, key=lambda call: tuple(map(id, entries(call))))


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
