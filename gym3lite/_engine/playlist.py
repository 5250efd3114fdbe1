"""In a shard: play a list of seeded episodes, each in whichever slot is free first."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gym3lite._engine.shard import Shard
from gym3lite._engine.slots.base import Slot, Successor
from gym3lite._util.aliases import Info
from gym3lite._util.arguments import ResetArguments
from gym3lite._util.endings import without_ending

# A row's `task` is the number of the episode that it plays, or this.
IDLE = -1


class Episode(NamedTuple):
    """One to be played. Episodes of one `kind` have the same recipe."""

    number: int  # from 1
    seed: int
    kind: int


@dataclass
class Score:
    """How an episode has gone."""

    number: int
    total: Any = 0.0
    length: int = 0
    info: Info | None = None


class Playlist:
    """Takes each slot's step. A slot with no episode begins the next, or else stays as it is.

    :param kinds: by slot, that of the env that it has now
    """

    def __init__(
        self, episodes: Sequence[Episode], recipes: Mapping[int, object], kinds: dict[int, int]
    ) -> None:
        self._recipes, self._kinds = recipes, kinds
        self._queues: dict[int, deque[Episode]] = {}  # by kind; none is empty
        for episode in episodes:
            self._queues.setdefault(episode.kind, deque()).append(episode)
        self._playing: dict[int, Score] = {}  # by slot
        self.finished: list[Score] = []

    def __call__(self, shard: Shard, slot: Slot) -> None:
        row, buffers = slot.rows.start, shard.buffers
        if score := self._playing.get(slot.index):
            has_ended = slot.step_without_reset()
            score.total, score.length = score.total + buffers.rew[row], score.length + 1
            if not has_ended:
                return
            score.info = without_ending(slot.infos()[0])
            self.finished.append(self._playing.pop(slot.index))
        if self._queues:
            self._begin(shard, slot, self._next_for(slot))
        else:
            buffers.task[row], buffers.first[row] = IDLE, False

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
            slot.start(None, replacing=False)
        shard.buffers.task[slot.rows] = episode.number
        slot.reset(ResetArguments([episode.seed], [None], [True]))
        self._playing[slot.index] = Score(episode.number)


def install(shard: Shard, playlist: Playlist) -> None:
    shard.step_slot = playlist


def take_finished(shard: Shard) -> list[Score]:
    playlist: Any = shard.step_slot
    finished: list[Score] = playlist.finished
    playlist.finished = []
    return finished
