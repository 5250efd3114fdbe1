"""Get envs ready to join a batch that is running."""

from functools import partial

from gym3lite._build.launch import Envs
from gym3lite._build.options import Placement
from gym3lite._build.recipes import make_recipes, pickle_recipes
from gym3lite._engine.batch import CurriculumBatch, Description, Pickling
from gym3lite._engine.membership import shifted
from gym3lite._values.aliases import EnvFn, Options
from gym3lite.errors import SubprocError

_MOST_KEPT = 256


class Replacements:
    """Makes recipes as those of the batch's first envs were made."""

    def __init__(
        self, batch: CurriculumBatch, placement: Placement, render_mode: str | None
    ) -> None:
        self._batch, self._placement, self._render_mode = batch, placement, render_mode
        self._described: dict[bytes, Description] = {}  # since each costs a new process

    def replace(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options, name: str | None
    ) -> None:
        self._batch.check()
        (made,) = make_recipes(1, [env_fn], [env_kwargs], self._render_mode)
        recipe: object = made
        if self._placement.use_subproc:  # with no mapped arrays, since it may be loaded much later
            (recipe,), _ = pickle_recipes([made], Pickling(), None)
        describe = partial(self._describe_apart, row, env_fn, env_kwargs, recipe)
        self._batch.replace_env(row, recipe, name, describe)

    def _describe_apart(
        self, row: int, env_fn: EnvFn | None, env_kwargs: Options, recipe: object
    ) -> Description:
        if isinstance(recipe, bytes) and recipe in self._described:
            return self._described[recipe]
        placement = (
            self._placement if self._placement.use_subproc else Placement({}, use_subproc=True)
        )
        try:
            ((found, _),) = Envs(1, [env_fn], [env_kwargs], placement, self._render_mode).survey(
                [0]
            )
        except SubprocError as error:
            raise shifted(error, row) from None
        if isinstance(recipe, bytes) and len(self._described) < _MOST_KEPT:
            self._described[recipe] = found
        return found
