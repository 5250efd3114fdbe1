"""Play single episodes in a shard, for `evaluate`. The caller says which slot plays what."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine import renewal
from gym3lite._engine.buffers import RowsCopy
from gym3lite._engine.protocol import PROGRESS, RUNNING_SLOT
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot, Successor
from gym3lite._snapshots import global_generators
from gym3lite._values.aliases import Array, Info, Options
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.leaves import write_rows
from gym3lite._values.results import SAME_GAME
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError


class Score(NamedTuple):
    """The result of a finished episode. A game's `info` has each agent's last one, by its id."""

    name: str
    total: Any
    length: int
    info: Info


class Start(NamedTuple):
    """How a slot is to begin an episode.

    :param is_other_task: the slot's present env has another recipe
    :param may_reuse: the user says that a seeded reset makes the env forget its earlier episodes
    """

    seed: int
    options: Options
    recipe: object
    is_other_task: bool
    may_reuse: bool


class Played(NamedTuple):
    """What some slots have done.

    :param rows: their results, as far as those are not in shared memory
    :param ended: by slot. None stands for an episode that was lost with its env.
    """

    rows: RowsCopy | None
    ended: dict[int, Score | None]


@dataclass
class _Tally:
    """The episodes under way. It has an entry for each row of the buffers.

    :param last_infos: by each slot that plays. For a game, those of the agents that have left.
    """

    totals: Array
    lengths: Array
    last_infos: dict[int, dict[Any, Info]] = field(default_factory=dict)


def _tally_of(shard: Shard) -> _Tally:
    if "tally" not in shard.memory:
        rew = shard.buffers.rew
        shard.memory["tally"] = _Tally(np.zeros_like(rew), np.zeros(len(rew), int))
    tally: _Tally = shard.memory["tally"]
    return tally


def begin(shard: Shard, index: int, start: Start) -> Played:
    shard.status[RUNNING_SLOT] = index
    slot = shard.slot(index)
    renewal.retire_if_due(shard, slot, None)
    is_used = not slot.awaits_first_reset
    if start.is_other_task or (
        is_used and not shard.factory.can_reuse(slot.env, may_reuse=start.may_reuse)
    ):
        slot = shard.hand_over(slot, Successor(0, start.recipe, None, None))
        slot.start(None, after_loss=False)
    if global_generators.belong_to_env:  # else its draws would depend on the episodes before
        global_generators.reseed(start.seed)
    given = ResetArguments([start.seed] * slot.num, [start.options] * slot.num, [True] * slot.num)
    renewal.reset(shard, slot, given)
    slot = shard.slot(index)
    shard.lineages[index].was_restarted = False
    # An env that cannot defer its resets begins an extra episode, which nobody plays.
    with suppress(NotSupportedError):
        slot.defer_resets(enabled=True)
    tally = _tally_of(shard)
    tally.totals[slot.rows] = tally.lengths[slot.rows] = 0
    tally.last_infos[index] = {}
    return Played(_unshared_rows(shard, [index]), {})


def play(shard: Shard, indices: list[int], actions: list[Array]) -> Played:
    """:param actions: each leaf is shaped (rows, steps, ...). A slot stops at its episode's end."""
    tally = _tally_of(shard)
    buffers = shard.buffers
    ended: dict[int, Score | None] = {i: None for i in indices if i not in tally.last_infos}
    playing = indices
    rows = shard.rows_of_several(indices)
    for time in range(actions[0].shape[1]):
        if len(playing) + len(ended) > len(indices):
            playing = [index for index in indices if index not in ended]
            if not playing:
                break
            goes_on = np.isin(rows, shard.rows_of_several(playing))
            rows = rows[goes_on]
            actions = [leaf[goes_on] for leaf in actions]
        shard.status[PROGRESS] += 1
        write_rows(buffers.ac, rows, [leaf[:, time] for leaf in actions])
        shard.step_several(playing, rows)
        tally.totals[rows] += buffers.rew[rows]
        tally.lengths[rows] += 1
        flags = buffers.flags[rows]
        if 1 in flags.tobytes():
            for place in np.flatnonzero(flags.reshape(len(playing), -1).any(1)).tolist():
                _look_for_ending(shard, shard.slot(playing[place]), tally, ended)
    shard.task = "sending an episode's last info" if ended else ""
    return Played(_unshared_rows(shard, indices), ended)


def _look_for_ending(
    shard: Shard, slot: Slot, tally: _Tally, ended: dict[int, Score | None]
) -> None:
    buffers = shard.buffers
    shard.status[RUNNING_SLOT] = slot.index
    infos, reset_infos = slot.infos()
    agents = [spec.agent for spec in slot.env.row_specs] if isinstance(slot.env, Env) else [None]
    last_infos = tally.last_infos[slot.index]
    has_ended = (buffers.terminated[slot.rows] | buffers.truncated[slot.rows]).tolist()
    for agent, info, has_left in zip(agents, infos, has_ended, strict=True):
        if agent is None or (has_left and (info or agent not in last_infos)):
            last_infos[agent] = {**info}
    goes_on = any(SAME_GAME in info for info in reset_infos.values())
    has_reset_itself = not slot.resets_deferred and slot.shows_first() and not goes_on
    if not (slot.episode_is_over() or has_reset_itself):
        return
    del tally.last_infos[slot.index]
    totals = tally.totals[slot.rows].copy()
    length = tally.lengths.item(slot.rows.start)
    if shard.lineages[slot.index].was_restarted:
        ended[slot.index] = None
    elif agents == [None]:
        ended[slot.index] = Score("", totals[0], length, last_infos[None])
    else:
        by_agent = {agent: last_infos.get(agent, {}) for agent in agents}
        ended[slot.index] = Score(_name_of_game(slot.env), totals, length, by_agent)  # type: ignore[arg-type]


def _name_of_game(env: object) -> str:
    game = getattr(env, "game", env)
    metadata = getattr(game, "metadata", None) or {}
    return str(metadata.get("name") or type(getattr(game, "unwrapped", game)).__name__)


def _unshared_rows(shard: Shard, indices: list[int]) -> RowsCopy | None:
    if not shard.buffers.pickled_results:
        return None
    return shard.buffers.copy_rows(shard.rows_of_several(indices), only_pickled=True)
