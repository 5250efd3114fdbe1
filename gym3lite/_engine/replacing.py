"""In a shard: give a slot another env, from the end of its episode.

    caller                               shard
      CALL propose(recipe)  ───────────▶ builds the new env beside the old, as a candidate
      check that it fits    ◀─────────── its description
      CALL accept or reject ───────────▶ makes it the slot's successor, or closes it
      STEP, some time later ───────────▶ the episode ends: hands the rows over, and writes `task`

An env that cannot be built beside the old one is described by another process. It is then accepted
with no candidate, and built once the old one is closed.
"""

from gym3lite._engine.building import Description, describe
from gym3lite._engine.process_state import Sharing
from gym3lite._engine.protocol import RUNNING_SLOT
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots.base import Slot, Successor


def propose(shard: Shard, index: int, recipe: object) -> tuple[Description, Sharing] | None:
    """None if an env of this slot is known to allow no other beside it."""
    reject(shard, index)  # one that a Ctrl-C left undecided
    (slot,), sharing = shard.select(index), shard.factory.sharing
    present = slot, slot.successor and slot.successor.slot
    if len(shard.slots) == 1 and any(one and sharing(one.env) is Sharing.NEVER for one in present):
        return None
    slot.candidate = shard.build_slot(index, recipe)
    return describe(slot.candidate.env), sharing(slot.candidate.env)


def reject(shard: Shard, index: int) -> None:
    (slot,) = shard.select(index)
    shard.status[RUNNING_SLOT] = index
    candidate, slot.candidate = slot.candidate, None
    if candidate:
        candidate.close()


def accept(shard: Shard, index: int, task: int, recipe: object, seed: int | None) -> None:
    (slot,) = shard.select(index)
    shard.status[RUNNING_SLOT] = index
    earlier, slot.successor = slot.successor, Successor(task, recipe, seed, slot.candidate)
    slot.candidate, shard.stepper = None, _step
    if earlier and earlier.slot:
        earlier.slot.close()
    if slot.awaits_first_reset:  # it has no episode to finish
        shard.hand_over(slot, slot.successor).start(seed, after_loss=False)


def _step(shard: Shard) -> None:
    for slot in shard.slots:
        shard.status[RUNNING_SLOT] = slot.index
        _step_slot(shard, slot)
    if not any(slot.successor for slot in shard.slots):
        shard.stepper = None  # back to the hot loop


def _step_slot(shard: Shard, slot: Slot) -> None:
    successor = slot.successor
    if successor is None:
        slot.step()
    elif slot.waits_for_reset():
        shard.hand_over(slot, successor).begin(successor.seed)
    elif slot.step_without_reset() and not shard.resets_deferred:
        rew, infos = shard.buffers.rew[slot.rows].copy(), slot.infos()
        new = shard.hand_over(slot, successor)
        new.begin(successor.seed)
        new.show_ending(rew, infos)
