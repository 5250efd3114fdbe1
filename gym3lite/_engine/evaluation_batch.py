"""The caller's half of `evaluate`: a pool that deals out episodes, and asks the policy."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from gym3lite._engine import episodes
from gym3lite._engine.buffers import Numbers
from gym3lite._engine.descriptions import Description
from gym3lite._engine.episodes import Played, Score, Start
from gym3lite._engine.pool_batch import PoolBatch
from gym3lite._engine.protocol import ACT, RESET, Operation, Request
from gym3lite._engine.transport import ShardFunction
from gym3lite._values.aliases import Array, Options
from gym3lite._values.leaves import Tree
from gym3lite._values.policies import Policy, parameters_of
from gym3lite._values.trees import map_leaves
from gym3lite._values.wrapper_rule import Ability
from gym3lite.errors import NotSupportedError


class Episode(NamedTuple):
    """An episode to be played.

    :param place: among the seeds
    :param name: in place of its env's
    """

    place: int
    seed: int
    options: Options
    name: str | None


class Plan(NamedTuple):
    """The envs of an evaluation, and how to step them.

    :param recipe_ids: by place. Equal ones can use the same env. Slot `i` begins with that of `i`.
    :param recipes, descriptions: by recipe id. Those of the first envs need no description.
    :param keeps: what the recipes refer to
    :param batch_size: with None, the policy gets every row once all have stepped
    """

    recipe_ids: list[int]
    recipes: Mapping[int, object]
    descriptions: dict[int, Description]
    keeps: object
    chunk: int | None = None
    batch_size: int | None = None
    may_reuse: bool = False


class _Queue:
    """The episodes that no slot plays. To build few envs, a slot stays with its recipe."""

    def __init__(self, waiting: Iterable[Episode], recipe_ids: list[int]) -> None:
        self._recipe_ids = recipe_ids
        self._by_recipe: dict[int, deque[Episode]] = {}  # none is empty
        for episode in waiting:
            self._by_recipe.setdefault(self._recipe_ids[episode.place], deque()).append(episode)

    def put_back(self, episode: Episode) -> None:
        self._by_recipe.setdefault(self._recipe_ids[episode.place], deque()).appendleft(episode)

    def take(self, recipe_id: int, in_use: Sequence[int]) -> Episode | None:
        """One of this recipe, or else of one that no slot has, or else of the commonest."""
        queues = self._by_recipe
        if not queues:
            return None
        if recipe_id not in queues:
            taken = set(in_use)
            unused = next((other for other in queues if other not in taken), None)
            recipe_id = (
                max(queues, key=lambda other: len(queues[other])) if unused is None else unused
            )
        episode = queues[recipe_id].popleft()
        if not queues[recipe_id]:
            del queues[recipe_id]
        return episode


class EvaluationBatch(PoolBatch):
    """Each slot plays one episode at a time. An episode that is lost is played again."""

    _REW_DTYPE = "float64"

    def play(
        self,
        policy: Policy,
        plan: Plan,
        waiting: Sequence[Episode],
        on_score: Callable[[int, Score], None],
    ) -> None:
        ask = _PolicyCaller(policy, waiting, self, plan.chunk)
        batch_size = plan.batch_size
        ready = self._ready.waiting
        with self._transport.lock:
            self._begin(plan, waiting)

            def enough() -> bool:
                return bool(self._ended) or len(ready) >= (batch_size or 0)

            while self._playing:
                self._transport.wait(enough if batch_size else None)
                self._check_requests()
                if self._ended:
                    self._take_endings(on_score)
                    continue
                slots = list(islice(ready, batch_size)) if batch_size else sorted(ready)
                self._ready.hand_out(slots)
                rows = np.array(self._rows_of(slots))
                shown = rows if batch_size else np.arange(self.num)
                actions = ask(shown, rows)
                if len(shown) > len(rows):
                    actions = [leaf[rows] for leaf in actions]
                self._send_actions(slots, actions)

    def _begin(self, plan: Plan, waiting: Sequence[Episode]) -> None:
        self._plan = plan
        self._recipe_ids = plan.recipe_ids[: len(self.slot_rows)]
        for recipe_id, env in zip(self._recipe_ids, self._tasks.descriptions, strict=True):
            plan.descriptions.setdefault(recipe_id, env)
        _refuse_unfit(list(plan.descriptions.values()))
        self._queue = _Queue(waiting, plan.recipe_ids)
        self._playing: dict[int, Episode] = {}
        self._ended: dict[int, Score | None] = {}
        self._requests: list[Request] = []
        self._ac_has_objects = any(leaf.opaque for leaf in self.ac.leaves)
        self.awaits_first_reset = False
        self._transport.names_of = self._names_in_errors
        self._ready.hand_out(list(self._ready.waiting))
        for slot in range(len(self.slot_rows)):
            self._begin_episode(slot)

    def _begin_episode(self, slot: int) -> None:
        episode = self._queue.take(self._recipe_ids[slot], self._recipe_ids)
        if episode is None:
            return
        recipe_id = self._plan.recipe_ids[episode.place]
        recipe = self._plan.recipes[recipe_id]
        is_other_task = recipe_id != self._recipe_ids[slot]
        if is_other_task:
            self._recipe_ids[slot] = recipe_id
            self._setup.change_recipe(slot, recipe)
            self._tasks.change(slot, self._plan.descriptions[recipe_id])
        self._playing[slot] = episode
        start = Start(episode.seed, episode.options, recipe, is_other_task, self._plan.may_reuse)
        self._run(
            [slot],
            RESET,
            partial(episodes.begin, index=slot, start=start),
            env_calls=3,
            is_plain=episode.options is None,
        )

    def _send_actions(self, slots: list[int], actions: list[Array]) -> None:
        size = self.num // len(self.slot_rows)
        places = {slot: place for place, slot in enumerate(slots)}
        by_slot = [leaf.reshape(len(slots), size, *leaf.shape[1:]) for leaf in actions]
        for part in self._by_shard(slots).values():
            chosen = [places[slot] for slot in part]
            leaves = [leaf[chosen].reshape(len(part) * size, *leaf.shape[2:]) for leaf in by_slot]
            play = partial(episodes.play, indices=part, actions=leaves)
            self._run(
                part,
                ACT,
                play,
                env_calls=len(part) * actions[0].shape[1],
                is_plain=not self._ac_has_objects,
            )

    def _run(
        self,
        slots: list[int],
        operation: Operation,
        function: ShardFunction,
        *,
        env_calls: int,
        is_plain: bool,
    ) -> None:
        shard = self._groups[slots[0]].shard
        request = self._call_then(
            shard, operation, function, partial(self._take, slots), is_plain=is_plain
        )
        request.env_calls = env_calls
        self._ready.received.difference_update(slots)
        self._requests.append(request)
        self._transport.submit([request])

    def _take(self, slots: list[int], played: Played) -> None:
        if played.rows:
            self._buffers.paste_rows(np.array(self._rows_of(slots)), played.rows, only_pickled=True)
        self._ended |= played.ended
        self._ready.received.update(played.ended)
        for slot in slots:
            self._groups[slot].accept_infos(b"")

    def _check_requests(self) -> None:
        """A request that has killed two workers has an error, though the batch has not failed."""
        for request in self._requests:
            if request.error:
                self._transport.result(request)
        self._requests = [request for request in self._requests if not request.finished]

    def _take_endings(self, on_score: Callable[[int, Score], None]) -> None:
        ended, self._ended = self._ended, {}
        for slot, score in sorted(ended.items()):
            episode = self._playing.pop(slot)
            if score is None:
                self._queue.put_back(episode)
            else:
                own_name = score.name or self._tasks.descriptions[slot].name
                on_score(episode.place, score._replace(name=episode.name or own_name))
            self._begin_episode(slot)

    def observe_rows(self, rows: Array, playing: Array) -> tuple[object, Array]:
        first = self._buffers.first[rows]
        if len(playing) < len(rows):
            first &= np.isin(rows, playing)
        return self.ob.take(self._buffers.ob, rows), first

    def names_of(self, rows: Numbers) -> list[str]:
        playing = (self._playing.get(self._slot_of_row[row]) for row in rows)
        return [
            (episode and episode.name) or name
            for episode, name in zip(playing, self._tasks.names_of(rows), strict=True)
        ]

    def _names_in_errors(self, rows: Numbers) -> list[str]:
        return [
            f"{name} with seed {episode.seed}"
            for row, name in zip(rows, self.names_of(rows), strict=True)
            if (episode := self._playing.get(self._slot_of_row[row]))
        ]


def _refuse_unfit(envs: list[Description]) -> None:
    for env in envs:
        if reason := env.lacking.get(Ability.RESET):
            raise NotSupportedError(f"{reason}, so it cannot take a seed")
        if env.rows[-1].env_index:
            raise ValueError(f"env_fn must return one env or one game, but {env.name} is a batch")
    if len({(len(env.rows), env.is_single_row) for env in envs}) > 1:
        raise ValueError("every task must be a single env, or else a game with as many agents")


class _PolicyCaller:
    """Gives the policy what it names, and checks its actions."""

    def __init__(
        self, policy: Policy, waiting: Sequence[Episode], batch: EvaluationBatch, chunk: int | None
    ) -> None:
        self._policy = policy
        self._batch = batch
        self._chunk = chunk
        self._ac = Tree(batch.ac.type, "the policy's action")
        seeds = np.random.SeedSequence(waiting[0].seed, spawn_key=(len(waiting), 2**31))
        rng = np.random.default_rng(seeds)
        memory: dict[object, object] = {}
        makers: dict[str, Callable[[Array], object]] = {
            "ac_mask": lambda rows: map_leaves(lambda leaf: leaf[rows], [batch.mask("ac")]),
            "extras": lambda rows: {},
            "memory": lambda rows: memory,
            "names": lambda rows: batch.names_of(rows.tolist()),
            "rng": lambda rows: rng,
            "rows": lambda rows: rows.astype(np.int64),
        }
        self._makers = {name: makers[name] for name in parameters_of(policy)}

    def __call__(self, rows: Array, playing: Array) -> list[Array]:
        """The leaves of the actions, shaped (rows, steps, ...)."""
        given = {name: make(rows) for name, make in self._makers.items()}
        ac = self._policy(*self._batch.observe_rows(rows, playing), **given)
        if self._chunk:
            return self._ac.actions(ac, len(rows), self._chunk)
        return [leaf[:, None] for leaf in self._ac.actions(ac, len(rows))]
