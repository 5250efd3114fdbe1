"""Start a batch for a list of episodes, whose envs may outnumber its rows."""

from collections.abc import Hashable

from gym3lite._build.launch import Envs
from gym3lite._build.options import Placement
from gym3lite._engine.batch import Blueprint, Episode, EvaluationBatch, Plan, Sharing
from gym3lite._values import arguments
from gym3lite._values.aliases import EnvFns, EnvKwargs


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
        descriptions = {kind: one for kind, (one, _) in zip(distinct, found, strict=True)}
        if placement.use_subproc and any(sharing is Sharing.NEVER for _, sharing in found):
            placement.num_workers = placement.num_workers or num
    blueprint = Blueprint(
        envs.factory, envs.recipes[:num], [None] * num, pad=pad, later_envs=dict(descriptions)
    )
    episodes = [Episode(place + 1, seed, kinds[place]) for place, seed in enumerate(seeds)]
    recipes = {kind: envs.recipes[kind] for kind in distinct}
    plan = Plan(episodes, kinds[:num], recipes, descriptions, names, envs)
    return envs.start(EvaluationBatch, blueprint), plan
