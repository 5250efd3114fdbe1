"""Give a slot a new env: a successor, the same env after an exception, or one in a new process.

While any of those may happen, a shard takes each step in two parts, so that it can act in between:
the step itself, and the reset after it.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from gym3lite._engine.buffers import RowsCopy
from gym3lite._engine.failure_reports import describe_failure
from gym3lite._engine.generators import CallersStreams
from gym3lite._engine.protocol import PROGRESS, RUNNING_SLOT, Refusal
from gym3lite._engine.slots import BadResultError, Slot, Successor
from gym3lite._interrupts import log
from gym3lite._snapshots import global_generators
from gym3lite._values.arguments import ResetArguments, row_seeds
from gym3lite._values.results import StepResult
from gym3lite.errors import NotSupportedError

if TYPE_CHECKING:
    from gym3lite._engine.shard import Shard

_T = TypeVar("_T")
_OUR_OWN = BadResultError, NotSupportedError, Refusal  # a new env would give them again


@dataclass
class Care:
    """The worker options that a shard acts on by itself.

    :param pickled_classes: `restart_on`, which can be loaded only after the envs' imports
    :param restarts_left: at most. The caller also counts those of other shards.
    """

    pickled_classes: bytes = b""
    restarts_left: int = 0
    recycle_after: int | None = None
    restart_on: tuple[type[Exception], ...] = ()


@dataclass
class Lineage:
    """What a slot passes on from each of its envs to the next.

    :param recipe: of its present env
    :param seed: the latest that it was given
    :param episodes: those begun in this process, if it is to be recycled
    :param was_restarted: after an exception, since a front end last cleared this
    """

    recipe: object
    seed: int | None = None
    episodes: int = 0
    was_restarted: bool = False


class Handover(NamedTuple):
    """What a worker that is recycled leaves to the next one.

    :param entropies: for the global generators, from those of the old process
    :param ending: the step that has just ended the episode, if its reset belongs to that step
    """

    lineage: Lineage
    entropies: list[int]
    rows: RowsCopy
    ending: StepResult | None
    memory: dict[str, Any]


class Retire(BaseException):
    """Ends a request, so that the caller repeats it in a new process."""

    def __init__(self, handover: Handover) -> None:
        self.handover = handover


def derive_seed(seed: int | None, *counts: int) -> int | None:
    if seed is None:
        return None
    return int(np.random.SeedSequence([seed, *counts]).generate_state(1)[0] >> 1)


# Steps and resets


def step(shard: "Shard", slot: Slot, action: object) -> None:
    index = shard.status[RUNNING_SLOT] = slot.index
    if arrival := shard.arrival:
        shard.arrival = None
        seed = arrival.lineage.seed
        _begin_episode(shard, slot, lambda slot: slot.begin(seed), arrival.ending)
    elif slot.waits_for_reset():
        _go_on(shard, slot, None)
    else:
        if shard.care.recycle_after and slot.shows_first():
            shard.lineages[index].episodes += 1
        take_step = partial(type(slot).step_without_reset, action=action)
        has_ended = surviving(shard, slot, take_step, partial(_end_lost_episode, shard))
        slot = shard.slot(index)
        if has_ended and not slot.resets_deferred:
            _go_on(shard, slot, slot.read())


def _go_on(shard: "Shard", slot: Slot, ending: StepResult | None) -> None:
    """Begin the episode after the one that has ended, in whichever env is to play it."""
    retire_if_due(shard, slot, ending)
    if successor := slot.successor:
        seed = successor.seed
        _begin_episode(shard, slot, lambda old: shard.hand_over(old, successor).begin(seed), ending)
    elif slot.waits_for_reset():  # else it is an Env that has reset itself
        _begin_episode(shard, slot, lambda slot: slot.step(), ending)


def _begin_episode(
    shard: "Shard", slot: Slot, begin: Callable[[Slot], None], ending: StepResult | None
) -> None:
    def begin_again(new: Slot, seed: int | None, cause: str) -> str:
        new.begin(seed)
        return cause

    cause = surviving(shard, slot, begin, begin_again)
    slot = shard.slot(slot.index)
    if ending:
        slot.show_ending(ending)
    if cause:
        slot.show_restart(cause)


def _end_lost_episode(shard: "Shard", new: Slot, seed: int | None, cause: str) -> bool:
    shown = shard.buffers.copy_rows(new.rows, only_pickled=False)
    try:
        new.start(seed, after_loss=True)
    finally:
        shard.buffers.paste_rows(new.rows, shown, only_pickled=False)
    new.take_over(cause, ([{} for _ in range(new.num)], {}))
    return new.step_without_reset()


def reset(shard: "Shard", slot: Slot, given: ResetArguments) -> None:
    shard.status[RUNNING_SLOT] = slot.index
    lineage = shard.lineages[slot.index]
    if not all(given.mask):  # the other rows play on
        slot.reset(given)
        return

    def reset_new(new: Slot, seed: int | None) -> None:
        is_seeded = any(own is not None for own in given.seeds)
        new.start(None, after_loss=False)
        new.reset(given if is_seeded else given._replace(seeds=row_seeds(seed, new.num)))

    def reset_again(new: Slot, seed: int | None, cause: str) -> None:
        reset_new(new, seed)
        new.show_restart(cause)

    def attempt(old: Slot) -> None:
        if successor := old.successor:
            reset_new(shard.hand_over(old, successor), successor.seed)
        elif shard.arrival:
            shard.arrival = None
            reset_new(old, lineage.seed)
        else:
            old.reset(given)

    retire_if_due(shard, slot, None)
    surviving(shard, slot, attempt, reset_again)
    if given.seeds[0] is not None:
        lineage.seed = given.seeds[0]


# After an exception


def surviving(
    shard: "Shard",
    slot: Slot,
    attempt: Callable[[Slot], _T],
    again: Callable[[Slot, int | None, str], _T],
) -> _T:
    """Call `attempt(slot)`. After each exception of `restart_on`, call `again` with a new slot.

    :param again: also gets a seed and the cause. The slot is in place, but has not started.
    """
    index = slot.index
    cause = ""
    while True:
        try:
            return again(*_rebuild(shard, shard.slot(index)), cause) if cause else attempt(slot)
        except shard.care.restart_on as error:
            if not (cause := spend_restart(shard, index, error)):
                raise


def spend_restart(shard: "Shard", index: int, error: Exception) -> str:
    """If the slot is to get a new env for this exception, count that and return the cause."""
    care = shard.care
    is_listed = isinstance(error, care.restart_on) and not isinstance(error, _OUR_OWN)
    if not (is_listed and care.restarts_left and os.getpid() == shard.pid):
        return ""
    care.restarts_left -= 1
    shard.lineages[index].was_restarted = True
    failure = describe_failure(error, index, shard.task)
    shard.survived.append(failure)
    return failure.text.partition("\n")[0]


def _rebuild(shard: "Shard", slot: Slot) -> tuple[Slot, int | None]:
    shard.status[PROGRESS] += 1
    successor = _successor_of(shard, slot)
    close_and_log(slot)
    shard.status[PROGRESS] += 1
    generators = global_generators.save()  # a constructor that seeds them would repeat episodes
    try:
        return shard.hand_over(slot, successor), successor.seed
    finally:
        global_generators.restore(generators)


def close_and_log(slot: Slot) -> None:
    try:
        slot.close_env()
    except Exception as error:  # as is likely, in an env that has just failed
        log.warning("an env that is built again raised in close(): %r", error)


def _successor_of(shard: "Shard", slot: Slot) -> Successor:
    """The one that it has been given, or else one that is built as it was."""
    if slot.successor:
        return slot.successor
    lineage = shard.lineages[slot.index]
    seed = derive_seed(lineage.seed, 0, 0, 1)
    # An env_fn may seed the env itself, and the new env must not repeat the old one's episodes.
    inner = getattr(getattr(slot.env, "env", None), "unwrapped", None)
    generator = getattr(inner, "_np_random", None)
    if seed is None and isinstance(generator, np.random.Generator):
        seed = int(generator.integers(2**31))
    return Successor(shard.buffers.task.item(slot.rows.start), lineage.recipe, seed, None)


# After some episodes


def retire_if_due(shard: "Shard", slot: Slot, ending: StepResult | None) -> None:
    most, lineage = shard.care.recycle_after, shard.lineages[slot.index]
    if not most or lineage.episodes < most:
        return
    task, recipe, seed, _ = _successor_of(shard, slot)
    if shard.is_on_a_cluster:  # a worker process closes its envs as it ends, but an actor does not
        close_and_log(slot)
    shard.buffers.task[slot.rows] = task
    rows = shard.buffers.copy_rows(slot.rows, only_pickled=False)
    entropies = CallersStreams().entropies
    lineage = Lineage(recipe, seed, 0, lineage.was_restarted)
    raise Retire(Handover(lineage, entropies, rows, ending, shard.memory))


def arrive(shard: "Shard", handover: Handover) -> None:
    """Go on where the old process stopped. The request that it left unfinished comes next."""
    (slot,) = shard.slots
    shard.lineages[slot.index] = handover.lineage
    shard.buffers.paste_rows(slot.rows, handover.rows, only_pickled=False)
    shard.memory = handover.memory
    shard.arrival = handover
    shard.choose_way_of_stepping()
