"""Save and restore a batch: each env's state, and a record of what else its future depends on.

The record follows the state of the env's first row. docs/checkpoints.md specifies its keys.
"""

import math
from collections.abc import Sequence
from functools import partial

from gym3lite._engine.all_or_none import Part, set_states, states_if_any
from gym3lite._engine.buffers import pick
from gym3lite._engine.descriptions import Description
from gym3lite._engine.protocol import Operation
from gym3lite._engine.replace import Offer, ReplacingBatch
from gym3lite._engine.shard import Shard
from gym3lite._interrupts import HeldInterrupts, pass_on_interrupt
from gym3lite._snapshots import envelope, records
from gym3lite._values.aliases import Info

_SET_STATE = Operation("set_state()")
_OF_ANY_ENV = {"env", "rows", "seed"}


# In the shard


def _save(shard: Shard) -> list[tuple[list[bytes], Info]]:
    saved = []
    for slot, states in zip(shard.slots, shard.get_state(), strict=True):
        record: Info = {}
        if shard.care.restart_on or shard.care.recycle_after:
            lineage = shard.lineages[slot.index]
            record["lineage"] = lineage.seed, lineage.episodes
        if rows := slot.save_old_envs_rows():
            record["old_rows"] = records.pack(rows)
        saved.append((states, record))
    return saved


def _restore(shard: Shard, states: list[bytes], slot_records: list[Info]) -> None:
    shard.set_state(states)
    for slot, record in zip(shard.slots, slot_records, strict=True):
        if record:
            lineage = shard.lineages[slot.index]
            lineage.seed, lineage.episodes = record.get("lineage", (record.get("seed"), 0))
        if "old_rows" in record:
            slot.restore_old_envs_rows(records.unpack(record["old_rows"]))


# In the caller


class CheckpointBatch(ReplacingBatch):
    """A batch that has `get_state` and `set_state`."""

    def get_state(self, notes: Sequence[Info] = ()) -> list[bytes]:
        """:param notes: what a front end adds to each slot's record"""
        with self._transport.lock:
            self._ensure_reset()
            restarts_left = None
            while restarts_left != self._setup.restarts_left:  # else some states are outdated
                restarts_left = self._setup.restarts_left
                per_shard = self._call_shards(Operation("get_state()"), lambda *_: _save)
                own_notes = self._notes()
            all_states = []
            for slot, (states, record) in enumerate(self._transport.row_map.by_slot(per_shard)):
                for more in own_notes, notes:
                    record.update(more[slot] if more else {})
                all_states += [_with_record(states[0], self._record(slot) | record), *states[1:]]
        return all_states

    def _notes(self) -> list[Info]:
        """What a subclass adds to each slot's record."""
        return []

    def _take_notes(self, slot_records: list[Info]) -> None:
        """Restore what `_notes` gave. A state from another kind of batch lacks it."""

    def _record(self, slot: int) -> Info:
        present = self._tasks.descriptions[slot]
        record = {"env": present.own_name, "rows": len(present.rows)}
        record |= {key: value for key, value in self._setup.seeds_of(slot).items() if value}
        record["seed"] = self._setup.blueprint.seeds[slot]
        if present.source.stored:
            record["replaced_by"] = _record_of_replacement(present)
        if expected := self._tasks.expected_in(slot):
            record["next"] = _record_of_replacement(expected)
        return record

    def set_state(self, states: list[bytes]) -> list[Info]:
        """Return each slot's record."""
        with self._transport.lock:
            self._ensure_reset()  # an env's set_state may well count on what its reset sets up
            self._transport.wait()
            bare, slot_records = self._split(states)
            self._check(bare, slot_records)
            states_now = states_if_any(self.get_state)
            # Going back must not depend on whether their recipes pickle.
            known = [
                env
                for slot in self._first_envs
                for env in self._tasks.present_and_expected(slot)
                if env.source.stored
            ]
            whole = Part(partial(self._restore, known), states, states_now, all_or_nothing=False)
            with HeldInterrupts():
                set_states([whole], cannot_undo=self._transport.fail)
                self._take_notes(slot_records)
        return slot_records

    def _split(self, states: list[bytes]) -> tuple[list[bytes], list[Info]]:
        """Each batch or adapter adds a record, and so the last may not be for our slot."""
        bare, slot_records = [*states], []
        for rows in self.slot_rows:
            size = rows.stop - rows.start
            state, record = records.split(states[rows.start])
            while record and record.get("rows", math.inf) > size:
                state, record = records.split(state)
            is_ours = record.get("rows", size) == size
            bare[rows.start] = state if is_ours else states[rows.start]
            slot_records.append(record if is_ours else {})
        return bare, slot_records

    def _check(self, states: list[bytes], slot_records: list[Info]) -> None:
        """Refuse early what the envs that stay can tell to be wrong."""
        checked: list[bytes | None] = [*states]
        for slot, record in enumerate(slot_records):
            if self._needs_another_env(slot, record):
                checked[self.slot_rows[slot].start] = None
        self._call_shards(
            _SET_STATE, lambda rows, slots: partial(Shard.check_state, states=pick(checked, rows))
        )

    def _needs_another_env(self, slot: int, record: Info) -> bool:
        present = self._tasks.descriptions[slot]
        if not (record and self.REPLACES_ENVS and present.is_single_row):
            return False
        if "replaced_by" in record:
            return bool(record["replaced_by"]["recipe"] != present.source.stored)
        return bool(present.source.stored) and record["env"] == self._first_envs[slot].own_name

    def _restore(self, known: list[Description], states: list[bytes]) -> None:
        bare, slot_records = self._split(states)
        for slot, record in enumerate(slot_records):
            if record:
                self._cancel_successor(slot)
            if self._needs_another_env(slot, record):
                self._bring_back(slot, record.get("replaced_by"), known, at_once=True)
        self._call_shards(
            _SET_STATE,
            lambda rows, slots: partial(
                _restore, states=pick(bare, rows), slot_records=pick(slot_records, slots)
            ),
            changes=self._groups,
        )
        for slot, record in enumerate(slot_records):
            if record:
                self._setup.restore_seeds(slot, record)
            if "next" in record and self.REPLACES_ENVS:
                self._bring_back(slot, record["next"], known, at_once=False)

    def _bring_back(
        self, slot: int, saved: Info | None, known: list[Description], *, at_once: bool
    ) -> None:
        """:param saved: the record of a replacement, or None for the slot's first env"""
        if saved is None:
            first = self._first_envs[slot]
            self._admit(
                slot, Offer(first.source, lambda: first), first.name, _no_seed, at_once=True
            )
        elif offer := self._offer_for(slot, saved, known, at_once=at_once):
            self._admit(slot, offer, saved["name"], lambda: saved["seed"], at_once=at_once)

    def _offer_for(
        self, slot: int, saved: Info, known: list[Description], *, at_once: bool
    ) -> Offer | None:
        """If its recipe cannot be loaded, the user may have given an env of its kind."""
        row = self.slot_rows[slot].start
        alike = next((env for env in known if env.source.stored == saved["recipe"]), None)
        if alike is None:
            try:
                return self._offer(row, *records.unpack_recipe(saved["recipe"]), saved["recipe"])
            except Exception as error:
                pass_on_interrupt(error)
                if at_once and self._tasks.descriptions[slot].own_name == saved["env"]:
                    return None
                alike = next((env for env in known if env.own_name == saved["env"]), None)
                if alike is None:
                    raise ValueError(
                        f"env {row}: the state needs the {saved['env']} that replace() was given, "
                        f"but its env_fn cannot be loaded: {error}. Call replace() with it first"
                    ) from None
        return Offer(alike.source, lambda: alike)


def _no_seed() -> None:
    return None


def _record_of_replacement(env: Description) -> Info:
    source = env.source
    return {"env": env.own_name, "name": env.name, "recipe": source.stored, "seed": source.seed}


def _with_record(state: bytes, record: Info) -> bytes:
    """A user's Env has a format of its own, which stays as it is while nothing needs a record."""
    is_needed = envelope.is_ours(state) or record.keys() - _OF_ANY_ENV or records.has_any(state)
    return records.append(state, record) if is_needed else state
