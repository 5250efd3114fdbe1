"""Lockstep over a list of episodes, whose rows fall idle as it runs out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from gym3lite._engine import playlist
from gym3lite._engine.batch.lockstep import LockstepBatch
from gym3lite._engine.building import Description
from gym3lite._engine.collecting import Policy, takes_ac_mask
from gym3lite._engine.playlist import IDLE, Episode, Playlist, Score
from gym3lite._engine.protocol import SETUP, Operation, Request
from gym3lite._engine.row_map import Numbers
from gym3lite._values.aliases import Array
from gym3lite.errors import NotSupportedError, SubprocError

_FETCH = Operation("sending an episode's last info")
_SECONDS_BETWEEN_FETCHES = 0.2


class Plan(NamedTuple):
    """What to play. Row `i` was built from the recipe of episode `i`, if there is one.

    :param recipes, descriptions: by kind
    :param names: one for each episode, in place of those of its env
    """

    episodes: list[Episode]
    row_kinds: list[int]
    recipes: Mapping[int, object]
    descriptions: dict[int, Description]
    names: Sequence[str] | None
    keeps: object  # what the recipes refer to


class EvaluationBatch(LockstepBatch):
    """Each shard has its own share of the episodes, so no step waits for a word from the caller."""

    _REW_DTYPE = "float64"
    _plan: Plan | None = None

    def play(
        self, policy: Policy, plan: Plan, on_scores: Callable[[int], object]
    ) -> list[tuple[str, Score]]:
        """Each episode's name and score. `on_scores` is told how many more have come in."""
        with self._transport.lock:
            self._begin(plan)
            seen, next_fetch, is_masked = self._buffers.task.copy(), 0.0, takes_ac_mask(policy)
            self._step(self._groups)  # which begins the first episodes
            while True:
                self._wait_for_rows()
                if self._buffers.task.tobytes() != seen.tobytes():
                    self._note_changes(plan, seen)
                    # What a lost worker had not sent would be played again.
                    if (
                        self._setup.restarts_left
                        or perf_counter() > next_fetch
                        or seen.max() == IDLE
                    ):
                        on_scores(self._fetch_scores())
                        next_fetch = perf_counter() + _SECONDS_BETWEEN_FETCHES
                    if len(scores := self._scores) == len(plan.episodes):
                        return [
                            (self._name(plan, one), scores[one.number]) for one in plan.episodes
                        ]
                masks = {"ac_mask": self.mask("ac")} if is_masked else {}
                self.act(policy(self._copy_ob(), self._buffers.first.copy(), **masks))

    def _begin(self, plan: Plan) -> None:
        for kind, description in zip(plan.row_kinds, self._tasks.descriptions, strict=True):
            plan.descriptions.setdefault(kind, description)
        for description in plan.descriptions.values():
            if description.cannot_reset:
                raise NotSupportedError(f"{description.cannot_reset} has no reset() to take a seed")
        self._plan, self.awaits_first_reset = plan, False
        self._scores: dict[int, Score] = {}
        self._transport.names_of = partial(self._names_of, plan)
        self._results(self._submit([self._install(plan, shard) for shard in self._shards]))

    def _install(self, plan: Plan, shard: int) -> Request:
        kinds = {slot: plan.row_kinds[slot] for slot in self._transport.row_map.shard_slots[shard]}
        episodes = [
            one
            for index, one in enumerate(plan.episodes)
            if index % self.num in kinds and one.number not in self._scores
        ]
        own = Playlist(episodes, {one.kind: plan.recipes[one.kind] for one in episodes}, kinds)
        return self._transport.call(shard, SETUP, partial(playlist.install, playlist=own))

    def _note_changes(self, plan: Plan, seen: Array) -> None:
        task = self._buffers.task
        for row in (task != seen).nonzero()[0].tolist():
            if task[row] > 0 and len(plan.descriptions) > 1:
                self._tasks.change(row, plan.descriptions[plan.episodes[task[row] - 1].kind])
        seen[:] = task

    def _fetch_scores(self) -> int:
        per_shard = self._call_shards(_FETCH, lambda *_: playlist.take_finished)
        self._scores.update({score.number: score for own in per_shard for score in own})
        return sum(map(len, per_shard))

    def _name(self, plan: Plan, episode: Episode) -> str:
        if plan.names:
            return plan.names[episode.number - 1]
        return plan.descriptions[episode.kind].names[0]

    def _names_of(self, plan: Plan, rows: Numbers) -> list[str]:
        episodes = [plan.episodes[one - 1] for one in self._buffers.task[list(rows)] if one > 0]
        return [f"{self._name(plan, one)} with seed {one.seed}" for one in episodes]

    def _restart(self, shard: int, error: SubprocError) -> list[Request] | None:
        setup = super()._restart(shard, error)
        return [*setup, self._install(self._plan, shard)] if setup and self._plan else setup
