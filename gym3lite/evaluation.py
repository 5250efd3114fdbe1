"""Score a policy on exactly one episode for each seed."""

import math
import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from operator import length_hint
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from gym3lite._engine import limits
from gym3lite._engine.episodes import Score
from gym3lite._engine.evaluation_batch import Episode, EvaluationBatch, Plan
from gym3lite._engine.evaluation_log import EvaluationLog
from gym3lite._engine.launch import Envs, check_room, hint_at_sharing
from gym3lite._engine.options import Placement, WorkerOptions, takes_worker_options
from gym3lite._engine.policy_contents import Identity
from gym3lite._engine.recipes import make_recipes
from gym3lite._engine.setup import Blueprint, CannotShareError
from gym3lite._interrupts import HeldInterrupts
from gym3lite._values import arguments
from gym3lite._values.aliases import Array, EnvFns, EnvKwargs, Info, Pad, RowNames, RowOptions
from gym3lite._values.padding import Padding
from gym3lite._values.policies import Policy, parameters_of
from gym3lite._values.rows import checked_names

__all__ = ["Evaluation", "evaluate"]

_ROWS_PER_WORKER = 16
_SEEDS_AT_ONCE = 100_000
_LEAST_BYTES_PER_EPISODE = 1024  # its seed, its place in the plan, its score and its info
_SUCCESS_KEYS = "success", "is_success"
_Z_95 = 1.959964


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
        if any(key in info for info in self.infos for key in _SUCCESS_KEYS):
            table[0].append("Success (95% CI)")
            for line in table[1:]:
                episodes = np.flatnonzero(names == line[0])
                line.append(_success_rate([self.infos[episode] for episode in episodes]))
        name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
            for name, *cells in table
        )


def _rounded(values: Array) -> str:
    return ", ".join(
        f"{value:.3g}" if abs(value) < 1 else f"{value:.2f}" for value in np.ravel(values)
    )


def _success_rate(infos: list[Info]) -> str:
    """With Wilson's interval, which holds for few episodes and for rates near 0 or 1."""
    flags = [next((info[key] for key in _SUCCESS_KEYS if key in info), None) for info in infos]
    if all(flag is None for flag in flags):
        return "-"
    count = len(flags)
    rate = sum(bool(np.all(flag)) for flag in flags) / count
    weight = _Z_95**2 / count
    middle = (rate + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return f"{rate:.1%} ({max(0, middle - reach):.1%} to {middle + reach:.1%})"


@takes_worker_options
def evaluate(
    policy: Policy,
    env_fn: EnvFns = None,
    env_kwargs: EnvKwargs = None,
    *,
    seeds: Iterable[int],
    options: RowOptions = None,
    num: int | None = None,
    batch_size: int | None = None,
    chunk: int | None = None,
    reuse_envs: bool = False,
    log: str | os.PathLike[str] | None = None,
    log_key: str | None = None,
    pad: Pad = False,
    row_names: RowNames = None,
    use_subproc: bool = True,
    render_mode: str | None = None,
    **worker_options: Unpack[WorkerOptions],
) -> Evaluation:
    """Play one episode from `reset(seed=seed, options=options)` for each seed, `num` at a time.

    `policy(ob, first)` runs in this process. It also gets each of `ac_mask`, `rows`, `names`,
    `rng` and `memory` that it names. `options`, `env_fn`, `env_kwargs` and `row_names` may be lists
    with an entry for each seed. The arguments that are not listed are as in `vectorize_gym`.

    :param num: defaults to 16 for each worker, or to fewer if there are fewer seeds. If envs need
        a process each, it defaults to no more than 16, or than the number of cores.
    :param batch_size: call the policy for this many envs, those that are ready first. By default
        it gets every row at every step, and the action of a row with nothing to play is ignored.
    :param chunk: the policy returns this many actions for each row, which are played in turn
    :param reuse_envs: a seeded reset makes your envs as good as new, so they need not be rebuilt
    :param log: a JSON Lines file of the finished episodes, which a second run skips
    :param log_key: stands for the policy, the envs and their options in the log, in place of a
        hash of those
    """
    from tqdm import tqdm  # only here, since every worker imports this module

    parameters_of(policy)
    checked = _checked_seeds(seeds)
    count = len(checked)
    names = [None] * count if row_names is None else checked_names(row_names, count)
    all_options = arguments.reset_arguments(None, options, None, count).options
    num, batch_size, chunk = (
        None if value is None else arguments.whole_number(value, name)
        for name, value in (("num", num), ("batch_size", batch_size), ("chunk", chunk))
    )
    if num and batch_size:
        arguments.whole_number(batch_size, "batch_size", most=num)
    if not isinstance(log_key, str | None):
        raise TypeError(f"log_key must be a string, got {log_key!r}")
    placement = Placement(worker_options, use_subproc=use_subproc)
    launch = partial(_launch, count, env_fn, env_kwargs, render_mode, Padding.of(pad))
    scores: dict[int, Score] = {}
    with ExitStack() as stack:
        file = None
        if log is not None:
            recipes = make_recipes(count, env_fn, env_kwargs, render_mode)
            key = log_key or _hash(policy, recipes, options, names, pad, render_mode)
            file = stack.enter_context(closing(EvaluationLog(log, key, checked, chunk)))
            scores |= file.scores

        def take_score(place: int, score: Score) -> None:
            scores[place] = score
            if file:
                file.append(place, score)
            bar.update()

        if len(scores) < count:
            batch, plan = _launch_enough(launch, placement, count, num, batch_size)
            stack.callback(batch.close)
            # With disable=None the bar appears only on a terminal.
            bar = tqdm(total=count, initial=len(scores), unit="episode", leave=False, disable=None)
            stack.callback(bar.close)
            waiting = [
                Episode(place, *episode)
                for place, episode in enumerate(zip(checked, all_options, names, strict=True))
                if place not in scores
            ]
            plan = plan._replace(chunk=chunk, batch_size=batch_size, may_reuse=reuse_envs)
            batch.play(policy, plan, waiting, take_score)
    names_played, totals, lengths, infos = zip(*map(scores.__getitem__, range(count)), strict=True)
    return Evaluation(
        np.array(totals, np.float64), np.array(lengths, np.int64), [*infos], [*names_played]
    )


def _hash(*values: object) -> str:
    with HeldInterrupts():
        identity = Identity(values)
    if identity.unseen:
        raise ValueError(
            f"a log must tell this evaluation from others, but it cannot see into the "
            f"{identity.unseen[0]} that the policy or an env uses: name it with log_key"
        )
    return identity.digest.hex()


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


def _launch_enough(
    launch: Callable[..., tuple[EvaluationBatch, Plan]],
    placement: Placement,
    episodes: int,
    num: int | None,
    batch_size: int | None,
) -> tuple[EvaluationBatch, Plan]:
    if num:
        return launch(placement, num)
    workers = min(episodes, placement.num_workers or placement.default_workers())
    placement.num_workers = placement.num_workers and workers
    # One batch steps while the policy has another.
    least = min(episodes, 2 * (batch_size or 0))
    num = workers if placement.recycle_after else min(episodes, _ROWS_PER_WORKER * workers)
    most_processes = max(workers, _ROWS_PER_WORKER, least)
    try:
        return launch(placement, max(num, least), must_share=num > most_processes)
    except CannotShareError:
        return launch(placement, most_processes)


def _launch(
    episodes: int,
    env_fn: EnvFns,
    env_kwargs: EnvKwargs,
    render_mode: str | None,
    pad: Padding,
    placement: Placement,
    num: int,
    *,
    must_share: bool = False,
) -> tuple[EvaluationBatch, Plan]:
    check_room(num)
    # Rows beyond the last seed get an env too, which is never reset.
    places = [place % episodes for place in range(max(num, episodes))]
    functions = arguments.spread(env_fn, episodes, "env_fn")
    kwargs = arguments.spread(env_kwargs, episodes, "env_kwargs")
    envs = Envs(
        len(places),
        [functions[place] for place in places],
        [kwargs[place] for place in places],
        placement,
        render_mode,
        max_rows=None,
        pad=pad.is_on,
    )
    # A recipe's id is the place of the first seed that has it.
    first_places: dict[Hashable, int] = {}
    recipe_ids = [
        first_places.setdefault(recipe if isinstance(recipe, bytes) else id(recipe), place)
        for place, recipe in enumerate(envs.recipes)
    ]
    distinct = [*first_places.values()]
    descriptions = {}
    if len(distinct) > 1 and episodes > num:  # any row may come to use any recipe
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
    recipes = {recipe_id: envs.recipes[recipe_id] for recipe_id in distinct}
    return envs.start(EvaluationBatch, blueprint), Plan(recipe_ids, recipes, descriptions, envs)
