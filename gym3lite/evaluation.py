"""Score a policy on exactly one episode for each seed."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine import limits, renewal
from gym3lite._engine.buffers import Buffers, Numbers
from gym3lite._engine.descriptions import Description
from gym3lite._engine.launch import Envs, check_room, hint_at_sharing
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.protocol import RUNNING_SLOT, Operation, Request
from gym3lite._engine.setup import Blueprint, CannotShareError
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot, Successor
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, EnvFns, EnvKwargs, Info, Pad, RowNames
from gym3lite._values.arguments import ResetArguments
from gym3lite._values.padding import Padding
from gym3lite._values.policies import Policy, parameters_of
from gym3lite._values.rows import checked_names
from gym3lite._values.wrapper_rule import Ability
from gym3lite.errors import NotSupportedError, SubprocError

__all__ = ["Evaluation", "evaluate"]

_ROWS_PER_WORKER = 16
_SEEDS_AT_ONCE = 100_000
_LEAST_BYTES_PER_EPISODE = 1024  # its seed, its place in the plan, its score and its info
_INSTALL = Operation("the start of evaluate()", fatal=True, is_setup=True)
_FETCH = Operation("sending an episode's last info")
_SECONDS_BETWEEN_FETCHES = 0.2
# A row's `task` is the number of the episode that it plays, or this if it has none.
_IDLE = -1


class Evaluation(NamedTuple):
    """Each field has an entry for each seed, in their order. It prints as a table of the tasks."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    infos: list[Info]
    names: list[str]

    def __repr__(self) -> str:
        table = [["Task", "Episodes", "Mean return", "Standard error", "Mean length"]]
        names = np.array(self.names)
        for name in dict.fromkeys(self.names):
            returns = self.returns[names == name]
            lengths = self.lengths[names == name]
            count = len(returns)
            error = _rounded(returns.std(0, ddof=1) / count**0.5) if count > 1 else "-"
            table.append(
                [name, str(count), _rounded(returns.mean(0)), error, f"{lengths.mean():.1f}"]
            )
        name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
            for name, *cells in table
        )


def _rounded(values: Array) -> str:
    return ", ".join(
        f"{value:.3g}" if abs(value) < 1 else f"{value:.2f}" for value in np.ravel(values)
    )


@takes_worker_options
def evaluate(
    policy: Policy,
    env_fn: EnvFns = None,
    env_kwargs: EnvKwargs = None,
    *,
    seeds: Iterable[int],
    num: int | None = None,
    pad: Pad = False,
    row_names: RowNames = None,
    use_subproc: bool = True,
    render_mode: str | None = None,
    **options: Unpack[WorkerOptions],
) -> Evaluation:
    """Play one episode from `reset(seed=seed)` for each of `seeds`, `num` at a time.

    `policy(ob, first)` runs in this process, and always gets `num` rows. A row that has nothing
    left to play keeps its last observation, and its action is ignored. If the policy has a
    parameter `ac_mask` too, that gets the rows' masks.

    `env_fn`, `env_kwargs` and `row_names` may be lists with an entry for each seed. The other
    arguments are as in `vectorize_gym`.

    :param num: defaults to 16 for each worker, or to fewer if there are fewer seeds. If envs need
        a process each, it defaults to no more than 16, or than the number of cores.
    """
    from tqdm import tqdm  # only here, since every worker imports this module

    if not callable(policy):
        raise TypeError(f"policy must be a function of (ob, first), got {policy!r}")
    checked = _checked_seeds(seeds)
    names = None if row_names is None else checked_names(row_names, len(checked))
    placement = Placement(options, use_subproc=use_subproc)
    launch = partial(
        _launch,
        checked,
        env_fn,
        env_kwargs,
        names=names,
        render_mode=render_mode,
        pad=Padding.of(pad),
    )
    if num is not None:
        batch, plan = launch(placement, arguments.whole_number(num, "num"))
    else:
        workers = min(len(checked), placement.num_workers or placement.default_workers())
        placement.num_workers = placement.num_workers and workers
        num = workers if placement.recycle_after else min(len(checked), _ROWS_PER_WORKER * workers)
        most_processes = max(workers, _ROWS_PER_WORKER)
        try:
            batch, plan = launch(placement, num, must_share=num > most_processes)
        except CannotShareError:
            batch, plan = launch(placement, most_processes)
    # With disable=None the bar appears only on a terminal.
    with closing(batch), tqdm(total=len(checked), unit="episode", leave=False, disable=None) as bar:
        played = batch.play(policy, plan, bar.update)
    return Evaluation(
        np.array([score.total for _, score in played], np.float64),
        np.array([score.length for _, score in played], np.int64),
        [score.info for _, score in played],
        [name for name, _ in played],
    )


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise TypeError(
            f"seeds must hold one int for each episode, as range(100) does, got {seeds!r}"
        )
    listed: list[int] = []
    remaining = iter(seeds)
    while more := list(islice(remaining, _SEEDS_AT_ONCE)):  # it may have no end
        listed += more
        count = len(listed) + length_hint(remaining)
        limits.check_memory(count * _LEAST_BYTES_PER_EPISODE, f"{count} or more episodes")
    if not listed:
        raise ValueError("seeds is empty")
    return [arguments.whole_number(seed, "a seed", least=0) for seed in listed]


# In the caller


class _Episode(NamedTuple):
    """An episode to be played. Episodes with the same `recipe_id` can use the same env."""

    number: int  # from 1
    seed: int
    recipe_id: int


class _Score(NamedTuple):
    """The result of a finished episode."""

    number: int
    total: Any
    length: int
    info: Info


class _Plan(NamedTuple):
    """What to play. Row `i` was built from the recipe of episode `i`, if there is one.

    :param recipes, descriptions: by recipe id
    :param names: one for each episode, in place of those of its env
    """

    episodes: list[_Episode]
    row_recipe_ids: list[int]
    recipes: Mapping[int, object]
    descriptions: dict[int, Description]
    names: Sequence[str] | None
    keeps: object  # what the recipes refer to


def _launch(
    seeds: list[int],
    env_fn: EnvFns,
    env_kwargs: EnvKwargs,
    placement: Placement,
    num: int,
    *,
    names: list[str] | None,
    render_mode: str | None,
    pad: Padding,
    must_share: bool = False,
) -> tuple["_EvaluationBatch", _Plan]:
    check_room(num)
    # Rows beyond the last seed get an env too, which is never reset.
    places = [place % len(seeds) for place in range(max(num, len(seeds)))]
    functions = arguments.spread(env_fn, len(seeds), "env_fn")
    kwargs = arguments.spread(env_kwargs, len(seeds), "env_kwargs")
    envs = Envs(
        len(places),
        [functions[place] for place in places],
        [kwargs[place] for place in places],
        placement,
        render_mode,
    )
    # A recipe's id is the place of the first seed that has it.
    first_places: dict[Hashable, int] = {}
    recipe_ids = [
        first_places.setdefault(recipe if isinstance(recipe, bytes) else id(recipe), place)
        for place, recipe in enumerate(envs.recipes)
    ]
    distinct = [*first_places.values()]
    descriptions = {}
    if len(distinct) > 1 and len(seeds) > num:  # any row may come to use any recipe
        surveyed = envs.survey(distinct)
        descriptions = dict(zip(distinct, surveyed, strict=True))
        obstacles = [description.obstacle for description in surveyed if description.obstacle]
        if placement.isolates and obstacles:
            if must_share:
                raise CannotShareError
            if (planned := placement.workers_for(num)) < num:
                hint_at_sharing(obstacles, num, num, planned)
            placement.num_workers = num
    blueprint = Blueprint(
        envs.factory,
        envs.recipes[:num],
        [None] * num,
        placement,
        pad=pad,
        later_envs=dict(descriptions),
    )
    blueprint.must_share = must_share
    episodes = [_Episode(place + 1, seed, recipe_ids[place]) for place, seed in enumerate(seeds)]
    recipes = {recipe_id: envs.recipes[recipe_id] for recipe_id in distinct}
    plan = _Plan(episodes, recipe_ids[:num], recipes, descriptions, names, envs)
    return envs.start(_EvaluationBatch, blueprint), plan


class _EvaluationBatch(LockstepBatch):
    """A batch whose shards each own some episodes, and begin them without the caller."""

    _REW_DTYPE = "float64"
    _plan: _Plan | None = None

    def play(
        self, policy: Policy, plan: _Plan, on_scores: Callable[[int], object]
    ) -> list[tuple[str, _Score]]:
        """Return each episode's name and score. `on_scores` is told how many more have come in."""
        with self._transport.lock:
            self._begin(plan)
            seen = self._buffers.task.copy()
            next_fetch = 0.0
            is_masked = "ac_mask" in parameters_of(policy)
            self._step(self._groups)  # which begins the first episodes
            while True:
                self._wait_for_rows()
                if self._buffers.task.tobytes() != seen.tobytes():
                    self._note_changes(plan, seen)
                    # With restarts, fetch at once: episodes whose scores are lost are played again.
                    is_due = self._setup.restarts_left or perf_counter() > next_fetch
                    if is_due or seen.max() == _IDLE:
                        on_scores(self._fetch_scores())
                        next_fetch = perf_counter() + _SECONDS_BETWEEN_FETCHES
                    if len(self._scores) == len(plan.episodes):
                        return [
                            (self._name(plan, episode), self._scores[episode.number])
                            for episode in plan.episodes
                        ]
                masks = {"ac_mask": self.mask("ac")} if is_masked else {}
                self.act(policy(self._copy_ob(), self._buffers.first.copy(), **masks))

    def _begin(self, plan: _Plan) -> None:
        for recipe_id, description in zip(
            plan.row_recipe_ids, self._tasks.descriptions, strict=True
        ):
            plan.descriptions.setdefault(recipe_id, description)
        for description in plan.descriptions.values():
            if reason := description.lacking.get(Ability.RESET):
                raise NotSupportedError(f"{reason}, so it cannot take a seed")
        self._plan = plan
        self.awaits_first_reset = False
        self._scores: dict[int, _Score] = {}
        self._transport.names_of = partial(self._names_of, plan)
        self._submit([self._install(plan, shard) for shard in self._shards])
        self._transport.wait()  # a restart drops these requests, and so they have no results

    def _install(self, plan: _Plan, shard: int) -> Request:
        """The request that gives a shard those of its episodes that have no score yet."""
        slots = self._transport.row_map.shard_slots[shard]
        recipe_ids = {slot: plan.row_recipe_ids[slot] for slot in slots}
        episodes = [
            episode
            for index, episode in enumerate(plan.episodes)
            if index % self.num in recipe_ids and episode.number not in self._scores
        ]
        recipes = {episode.recipe_id: plan.recipes[episode.recipe_id] for episode in episodes}
        runner = _EpisodeRunner(episodes, recipes, recipe_ids)
        return self._transport.call(shard, _INSTALL, partial(_install_runner, runner=runner))

    def _note_changes(self, plan: _Plan, seen: Array) -> None:
        task = self._buffers.task
        for row in (task != seen).nonzero()[0].tolist():
            if task[row] > 0 and len(plan.descriptions) > 1:
                self._tasks.change(row, plan.descriptions[plan.episodes[task[row] - 1].recipe_id])
        seen[:] = task

    def _fetch_scores(self) -> int:
        per_shard = self._call_shards(_FETCH, lambda *_: _take_finished)
        self._scores.update({score.number: score for scores in per_shard for score in scores})
        return sum(map(len, per_shard))

    def _name(self, plan: _Plan, episode: _Episode) -> str:
        if plan.names:
            return plan.names[episode.number - 1]
        return plan.descriptions[episode.recipe_id].name

    def _names_of(self, plan: _Plan, rows: Numbers) -> list[str]:
        numbers = self._buffers.task[list(rows)]
        episodes = [plan.episodes[number - 1] for number in numbers if number > 0]
        return [f"{self._name(plan, episode)} with seed {episode.seed}" for episode in episodes]

    def _restart(self, shard: int, error: SubprocError) -> list[Request] | None:
        setup = super()._restart(shard, error)
        return [*setup, self._install(self._plan, shard)] if setup and self._plan else setup


# In the worker


class _EpisodeRunner:
    """Takes a shard's steps. A slot whose episode ends begins the next, or else idles.

    :param recipe_ids: for each slot, the recipe of the env that it has now
    """

    def __init__(
        self,
        episodes: Sequence[_Episode],
        recipes: Mapping[int, object],
        recipe_ids: dict[int, int],
    ) -> None:
        self._recipes = recipes
        self._recipe_ids = recipe_ids
        self._queues: dict[int, deque[_Episode]] = {}  # by recipe id; none is empty
        for episode in episodes:
            self._queues.setdefault(episode.recipe_id, deque()).append(episode)
        self._playing: dict[int, tuple[_Episode, int]] = {}  # by slot, with the time that it began
        self._rows = np.zeros(0, int)  # of those slots
        self._time = 0
        self.finished: list[_Score] = []

    def __call__(self, shard: Shard) -> None:
        buffers = shard.buffers
        if not self._time:
            self._totals = np.zeros_like(buffers.rew)
        if self._playing:
            shard.step_several([*self._playing], self._rows)
            self._totals[self._rows] += buffers.rew[self._rows]
        self._time += 1
        if free := [slot for slot in shard.slots if self._is_free(slot, buffers)]:
            for slot in free:
                shard.status[RUNNING_SLOT] = slot.index
                self._advance(shard, slot)
            self._playing = dict(sorted(self._playing.items()))
            self._rows = shard.rows_of_several([*self._playing])

    def _is_free(self, slot: Slot, buffers: Buffers) -> bool:
        if slot.index in self._playing:
            return slot.episode_is_over() or buffers.first.item(slot.rows.start)
        return self._time == 1 or bool(self._queues)  # its env may have just been recycled

    def _advance(self, shard: Shard, slot: Slot) -> None:
        row = slot.rows.start
        if slot.index in self._playing:
            episode, began = self._playing.pop(slot.index)
            info = {**slot.infos()[0][0]}
            if shard.lineages[slot.index].was_restarted:
                self._queues.setdefault(episode.recipe_id, deque()).appendleft(episode)
            else:
                total = self._totals[row].copy()
                self.finished.append(_Score(episode.number, total, self._time - began, info))
            self._totals[row] = 0
        if self._queues:
            renewal.retire_if_due(shard, slot, None)
            self._begin(shard, slot, self._next_for(slot))
        else:
            shard.buffers.task[row] = _IDLE
            shard.buffers.first[row] = False

    def _next_for(self, slot: Slot) -> _Episode:
        """Choose a slot's next episode.

        To build few envs, a slot stays with its recipe, and then takes one that no other slot has.
        """
        recipe_id = self._recipe_ids[slot.index]
        queues = self._queues
        if recipe_id not in queues:
            taken = set(self._recipe_ids.values())
            unused = next((other for other in queues if other not in taken), None)
            recipe_id = (
                max(queues, key=lambda other: len(queues[other])) if unused is None else unused
            )
        episode = queues[recipe_id].popleft()
        if not queues[recipe_id]:
            del queues[recipe_id]
        return episode

    def _begin(self, shard: Shard, slot: Slot, episode: _Episode) -> None:
        has_memory = not slot.awaits_first_reset and shard.factory.remembers_episodes(slot.env)
        if has_memory or episode.recipe_id != self._recipe_ids[slot.index]:
            successor = Successor(episode.number, self._recipes[episode.recipe_id], None, None)
            slot = shard.hand_over(slot, successor)
            self._recipe_ids[slot.index] = episode.recipe_id
            slot.start(None, after_loss=False)
        shard.buffers.task[slot.rows] = episode.number
        renewal.reset(shard, slot, ResetArguments([episode.seed], [None], [True]))
        slot = shard.slot(slot.index)
        shard.lineages[slot.index].was_restarted = False
        # An env that cannot defer its resets begins an extra episode, which nobody plays.
        with suppress(NotSupportedError):
            slot.defer_resets(enabled=True)
        self._playing[slot.index] = episode, self._time


def _install_runner(shard: Shard, runner: _EpisodeRunner) -> None:
    shard.memory["stepper"] = runner
    shard.choose_way_of_stepping()


def _take_finished(shard: Shard) -> list[_Score]:
    runner = shard.memory["stepper"]
    finished: list[_Score] = runner.finished
    runner.finished = []
    return finished
