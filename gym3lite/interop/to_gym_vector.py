"""An Env as a gymnasium vector env."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from gym3lite._engine.rollback import Restores
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import Array, Bools, Info, Seed
from gym3lite._values.leaves import write_rows
from gym3lite._values.results import waiting_rows
from gym3lite._values.rows import whole_games
from gym3lite.env import Env
from gym3lite.errors import NotSupportedError
from gym3lite.interop import _attributes
from gym3lite.interop._episodes import Episodes
from gym3lite.interop._rendering import Rendering, render
from gym3lite.interop._rows import RowsOfEnv
from gym3lite.interop._vector_infos import batch_infos

__all__ = ["ToGymVectorEnv"]


class ToGymVectorEnv(RowsOfEnv, VectorEnv[Any, Any, Array]):
    """`env` as a `gymnasium.vector.VectorEnv`. Use only the adapter afterwards, not `env`.

    Every Env supports SAME_STEP. The other modes need one that can defer its resets, as those
    of `vectorize_gym` can.
    """

    def __init__(
        self, env: Env, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP
    ) -> None:
        self.closed = True  # until it is built: before gymnasium 1.3, dropping it would close `env`
        kinds.require_instance(env, Env, type(self).__name__)
        self.env, self.num_envs = env, env.num
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        try:
            env.defer_resets(enabled=self.autoreset_mode is not AutoresetMode.SAME_STEP)
        except NotSupportedError as error:
            raise NotSupportedError(
                f"{error}, so it supports only autoreset_mode=AutoresetMode.SAME_STEP"
            ) from None
        self.single_observation_space, self.single_action_space = _attributes.gym_spaces(env)
        self.observation_space = batch_space(self.single_observation_space, env.num)
        self.action_space = batch_space(self.single_action_space, env.num)
        self._rendering = Rendering(env)
        self.metadata = {**self._rendering.metadata, "autoreset_mode": self.autoreset_mode}
        self._episodes = Episodes(env)
        self._games = env._rows_of_games()  # noqa: SLF001
        self._ended = np.zeros(env.num, bool)  # rows that wait for their reset
        # Restores.count when `_ended` was last right, or None if a call was interrupted since.
        self._ended_as_of: int | None = Restores.count
        self.closed = False

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        options = None if options is None else dict(options)
        given_mask = options.pop("reset_mask", None) if options else None
        mask = np.array(arguments.row_mask(given_mask, self.num_envs))
        episodes = self._episodes
        as_of, self._ended_as_of = self._ended_as_of, None
        episodes.reset(seed, options, mask)
        self._ended &= ~mask
        self._ended_as_of = as_of
        infos = {row: episodes.reset_info(row) for row in mask.nonzero()[0].tolist()}
        return self._observations(), batch_infos(infos, self.num_envs)

    def step(self, actions: object) -> tuple[Any, NDArray[np.float64], Bools, Bools, Info]:
        mode, episodes = self.autoreset_mode, self._episodes
        if self._ended_as_of != Restores.count:
            self._find_ended_rows()
        if mode is AutoresetMode.DISABLED:
            self._refuse_if_any_ended()
        as_of, self._ended_as_of = self._ended_as_of, None
        episodes.start_step(actions)
        episodes.finish_step()
        terminated, truncated = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        infos = list(episodes.infos)
        if mode is AutoresetMode.SAME_STEP:
            for row in episodes.first.nonzero()[0].tolist():
                terminated[row], truncated[row], info = episodes.ending(row)
                final = {"final_obs": episodes.final_ob(row), "final_info": info}
                infos[row] = {**final, **infos[row].get("reset_info", {})}
        else:
            for row in self._rows_that_ended():
                terminated[row], truncated[row], infos[row] = episodes.ending(row)
            self._ended = terminated | truncated
        self._ended_as_of = as_of
        rewards = episodes.rew.astype(np.float64)
        batched = batch_infos(dict(compress(enumerate(infos), infos)), self.num_envs)
        return self._observations(), rewards, terminated, truncated, batched

    def _refuse_if_any_ended(self) -> None:
        # An agent that has left waits for the rest of its game.
        if rows := np.flatnonzero(~whole_games(~self._ended, self._games)).tolist():
            raise ValueError(
                f"envs {rows} have ended: reset them with options={{'reset_mask': ...}}"
            )

    def get_state(self) -> list[bytes]:
        """An exact snapshot of each env, at any step."""
        return self.env.get_state()

    def set_state(self, states: Sequence[bytes]) -> Any:
        """Restore each env, and return the observations to go on from."""
        self._ended_as_of = None
        self._episodes.set_state(states)
        self._find_ended_rows()
        return self._observations()

    def _find_ended_rows(self) -> None:
        restores = Restores.count
        if self.env.resets_deferred:
            env, self._ended[:] = self._episodes.env, False
            self._ended[waiting_rows(env.observe()[2], env.get_info())] = True
        self._ended_as_of = restores

    def _rows_that_ended(self) -> list[int]:
        """While resets are deferred, `first` should mark just the rows that had ended before."""
        episodes = self._episodes
        rows = waiting_rows(episodes.first, episodes.infos)
        if episodes.first.tobytes() == self._ended.tobytes():
            return rows
        is_unannounced = episodes.first & ~self._ended
        for agents in self._games:  # one that joins late does so with no notice
            is_unannounced[agents] = False
        unannounced = np.flatnonzero(is_unannounced).tolist()
        never_began = set(np.flatnonzero(self._ended & ~episodes.first).tolist()) - set(rows)
        if unannounced or never_began:
            episodes.warn_of_moved_episodes("use autoreset_mode=AutoresetMode.SAME_STEP")
        for row in unannounced:
            write_rows(episodes.leaves, row, episodes.tree.flatten(episodes.final_ob(row)))
        return rows + unannounced

    def _observations(self) -> object:
        tree, leaves = self._episodes.tree, self._episodes.leaves
        return tree.unflatten([tuple(one) if one.dtype == object else one for one in leaves])

    @cached_property
    def render_mode(self) -> str | None:  # type: ignore[override]
        return self._rendering.mode

    def render(self) -> tuple[Any, ...]:
        return tuple(render(self.env, self.render_mode))

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Call a method of every env with the same arguments, or read an attribute."""
        rows = range(self.num_envs)
        if _attributes.is_value(self.env, name):
            return tuple(_attributes.get_attribute(self.env, name, rows))
        self._episodes.freshly_reset[:] = False  # the next reset must see what this changes
        return tuple(_attributes.call_method(self.env, name, rows, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute of every env. A list or a tuple holds one value per env."""
        by_row = _attributes.values_by_row(values, self.num_envs)
        self._episodes.freshly_reset[:] = False
        _attributes.set_attribute(self.env, name, by_row)

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: object) -> None:
        self.env.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, autoreset_mode={self.autoreset_mode})"
