"""In a shard: play a list of seeded episodes, each in whichever slot is free first."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gym3lite._engine.buffers import Buffers
from gym3lite._engine.protocol import RUNNING_SLOT
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots.base import Slot, Successor
from gym3lite._values.aliases import Info
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.copying import KeptObjects
from gym3lite._values.results import without_ending
from gym3lite.errors import NotSupportedError

# A row's `task` is the number of the episode that it plays, or this.
IDLE = -1


class Episode(NamedTuple):
    """One to be played. Episodes of one `kind` have the same recipe."""

    number: int  # from 1
    seed: int
    kind: int


class Score(NamedTuple):
    """How an episode has gone."""

    number: int
    total: Any
    length: int
    info: Info


class Playlist:
    """Takes a shard's steps. A slot with no episode begins the next, or else stays as it is.

    :param kinds: by slot, that of the env that it has now
    """

    def __init__(
        self, episodes: Sequence[Episode], recipes: Mapping[int, object], kinds: dict[int, int]
    ) -> None:
        self._recipes, self._kinds = recipes, kinds
        self._queues: dict[int, deque[Episode]] = {}  # by kind; none is empty
        for episode in episodes:
            self._queues.setdefault(episode.kind, deque()).append(episode)
        self._playing: dict[int, tuple[int, int]] = {}  # by slot: its episode, and when it began
        self._rows = np.zeros(0, int)  # of those slots
        self._time = 0
        self.finished: list[Score] = []

    def __call__(self, shard: Shard) -> None:
        buffers = shard.buffers
        if not self._time:
            self._totals = np.zeros_like(buffers.rew)
        self._time += 1
        if self._playing:
            shard.step_several([*self._playing], self._rows)
            self._totals[self._rows] += buffers.rew[self._rows]
        if free := [slot for slot in shard.slots if self._is_free(slot, buffers)]:
            for slot in free:
                shard.status[RUNNING_SLOT] = slot.index
                self._go_on(shard, slot)
            self._playing = dict(sorted(self._playing.items()))
            self._rows = shard.rows_of_several([*self._playing])

    def _is_free(self, slot: Slot, buffers: Buffers) -> bool:
        if slot.index in self._playing:
            return slot.episode_is_over() or buffers.first.item(slot.rows.start)
        return self._time == 1

    def _go_on(self, shard: Shard, slot: Slot) -> None:
        row, kept = slot.rows.start, None
        if slot.index in self._playing:
            number, began = self._playing.pop(slot.index)
            total, info = self._totals[row].copy(), without_ending(slot.infos()[0])
            self.finished.append(Score(number, total, self._time - began, info))
            self._totals[row], kept = 0, KeptObjects(info)
        if self._queues:
            self._begin(shard, slot, self._next_for(slot))
        else:
            shard.buffers.task[row], shard.buffers.first[row] = IDLE, False
        if kept:
            kept.undo_changes()

    def _next_for(self, slot: Slot) -> Episode:
        """To build few envs, a slot stays with its kind, and then takes one that no other has."""
        kind, queues = self._kinds[slot.index], self._queues
        if kind not in queues:
            taken = set(self._kinds.values())
            free = next((one for one in queues if one not in taken), None)
            kind = max(queues, key=lambda one: len(queues[one])) if free is None else free
        episode = queues[kind].popleft()
        if not queues[kind]:
            del queues[kind]
        return episode

    def _begin(self, shard: Shard, slot: Slot, episode: Episode) -> None:
        is_spoilt = not slot.awaits_first_reset and shard.factory.remembers_episodes(slot.env)
        if is_spoilt or episode.kind != self._kinds[slot.index]:
            successor = Successor(episode.number, self._recipes[episode.kind], None, None)
            slot, self._kinds[slot.index] = shard.hand_over(slot, successor), episode.kind
            slot.start(None, after_loss=False)
        shard.buffers.task[slot.rows] = episode.number
        slot.reset(ResetArguments([episode.seed], [None], [True]))
        with suppress(NotSupportedError):  # then it begins an episode that nobody plays
            slot.defer_resets(enabled=True)
        self._playing[slot.index] = episode.number, self._time


def install(shard: Shard, playlist: Playlist) -> None:
    shard.stepper = playlist


def take_finished(shard: Shard) -> list[Score]:
    playlist: Any = shard.stepper
    finished: list[Score] = playlist.finished
    playlist.finished = []
    return finished
