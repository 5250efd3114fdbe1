"""Score a policy on exactly one episode for each seed."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine.buffers import Buffers, Numbers
from gym3lite._engine.descriptions import Description
from gym3lite._engine.launch import Envs, check_room
from gym3lite._engine.lockstep import LockstepBatch
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.protocol import RUNNING_SLOT, SETUP, Operation, Request
from gym3lite._engine.setup import Blueprint
from gym3lite._engine.shard import Shard
from gym3lite._engine.slots import Slot, Successor
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, EnvFns, EnvKwargs, Info, RowNames
from gym3lite._values.arguments import Policy, ResetArguments, takes_ac_mask
from gym3lite._values.copying import KeptObjects
from gym3lite._values.rows import checked_names
from gym3lite._values.wrapper_rule import Ability
from gym3lite.errors import NotSupportedError, SubprocError

__all__ = ["Evaluation", "evaluate"]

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
            total, info = self._totals[row].copy(), {**slot.infos()[0][0]}
            self.finished.append(Score(number, total, self._time - began, info))
            self._totals[row], kept = 0, KeptObjects(info)
        if self._queues:
            self._begin(shard, slot, self._next_for(slot))
        else:
            shard.buffers.task[row] = IDLE
            shard.buffers.first[row] = False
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
        has_memory = not slot.awaits_first_reset and shard.factory.remembers_episodes(slot.env)
        if has_memory or episode.kind != self._kinds[slot.index]:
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
    own: Any = shard.stepper
    finished: list[Score] = own.finished
    own.finished = []
    return finished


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
            if reason := description.lacking.get(Ability.RESET):
                raise NotSupportedError(f"{reason}, so it cannot take a seed")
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
        return self._transport.call(shard, SETUP, partial(install, playlist=own))

    def _note_changes(self, plan: Plan, seen: Array) -> None:
        task = self._buffers.task
        for row in (task != seen).nonzero()[0].tolist():
            if task[row] > 0 and len(plan.descriptions) > 1:
                self._tasks.change(row, plan.descriptions[plan.episodes[task[row] - 1].kind])
        seen[:] = task

    def _fetch_scores(self) -> int:
        per_shard = self._call_shards(_FETCH, lambda *_: take_finished)
        self._scores.update({score.number: score for own in per_shard for score in own})
        return sum(map(len, per_shard))

    def _name(self, plan: Plan, episode: Episode) -> str:
        if plan.names:
            return plan.names[episode.number - 1]
        return plan.descriptions[episode.kind].name

    def _names_of(self, plan: Plan, rows: Numbers) -> list[str]:
        episodes = [plan.episodes[one - 1] for one in self._buffers.task[list(rows)] if one > 0]
        return [f"{self._name(plan, one)} with seed {one.seed}" for one in episodes]

    def _restart(self, shard: int, error: SubprocError) -> list[Request] | None:
        setup = super()._restart(shard, error)
        return [*setup, self._install(self._plan, shard)] if setup and self._plan else setup


def launch_evaluation(
    seeds: list[int],
    num: int,
    env_fn: EnvFns,
    env_kwargs: EnvKwargs,
    placement: Placement,
    *,
    names: list[str] | None,
    render_mode: str | None,
    pad: bool,
) -> tuple[EvaluationBatch, Plan]:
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
    # A kind is the place of the first seed that has its recipe.
    first_places: dict[Hashable, int] = {}
    kinds = [
        first_places.setdefault(recipe if isinstance(recipe, bytes) else id(recipe), place)
        for place, recipe in enumerate(envs.recipes)
    ]
    distinct, descriptions = [*first_places.values()], {}
    if len(distinct) > 1 and len(seeds) > num:  # any row may come to play any kind
        found = envs.survey(distinct)
        descriptions = dict(zip(distinct, found, strict=True))
        if placement.isolates and any(description.obstacle for description in found):
            placement.num_workers = num
    blueprint = Blueprint(
        envs.factory, envs.recipes[:num], [None] * num, pad=pad, later_envs=dict(descriptions)
    )
    episodes = [Episode(place + 1, seed, kinds[place]) for place, seed in enumerate(seeds)]
    recipes = {kind: envs.recipes[kind] for kind in distinct}
    plan = Plan(episodes, kinds[:num], recipes, descriptions, names, envs)
    return envs.start(EvaluationBatch, blueprint), plan


_ROWS_PER_WORKER = 16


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
            returns, lengths = self.returns[names == name], self.lengths[names == name]
            count = len(returns)
            error = _rounded(returns.std(0, ddof=1) / count**0.5) if count > 1 else "-"
            table.append(
                [name, str(count), _rounded(returns.mean(0)), error, f"{lengths.mean():.1f}"]
            )
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
        )


def _rounded(values: Array) -> str:
    return ", ".join(f"{one:.3g}" if abs(one) < 1 else f"{one:.2f}" for one in np.ravel(values))


@takes_worker_options
def evaluate(
    policy: Policy,
    env_fn: EnvFns = None,
    env_kwargs: EnvKwargs = None,
    *,
    seeds: Iterable[int],
    num: int | None = None,
    pad: bool = False,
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

    :param num: defaults to 16 for each worker, or to fewer if there are fewer seeds
    """
    from tqdm import tqdm  # only here, since every worker imports this module

    if not callable(policy):
        raise TypeError(f"policy must be a function of (ob, first), got {policy!r}")
    checked = _checked_seeds(seeds)
    names = None if row_names is None else checked_names(row_names, len(checked))
    placement = Placement(options, use_subproc=use_subproc)
    if num is None:
        workers = placement.num_workers or placement.default_workers()
        num = min(len(checked), _ROWS_PER_WORKER * workers)
        placement.num_workers = placement.num_workers and min(workers, num)
    check_room(num := arguments.whole_number(num, "num"))
    batch, plan = launch_evaluation(
        checked, num, env_fn, env_kwargs, placement, names=names, render_mode=render_mode, pad=pad
    )
    # With disable=None the bar shows only on a terminal.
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
    if not (checked := [arguments.whole_number(seed, "a seed", least=0) for seed in seeds]):
        raise ValueError("seeds is empty")
    return checked
