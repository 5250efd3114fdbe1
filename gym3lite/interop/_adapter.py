"""What the adapters from an Env to the `step` and `reset` interfaces share."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from gymnasium import Space

from gym3lite import types_np
from gym3lite._engine.batch_env import batches_in
from gym3lite._engine.layers import owner_of
from gym3lite._interrupts import ignoring
from gym3lite._values.aliases import Array, Bools, EnvVisitor, Info, RowOptions, Seed
from gym3lite._values.arguments import AdapterCall, row_seeds
from gym3lite._values.leaves import Tree, as_float32, write_rows
from gym3lite._values.results import FINAL_OB_REMEDY, SAME_GAME, StepResult, show_alive
from gym3lite._values.rows import RowSpec, Settable, games_in, whole_games
from gym3lite._values.spaces import identical, space_to_type, type_to_space
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Env, lacks_reset, read_step, render_mode_of, why_not
from gym3lite.errors import NotSupportedError
from gym3lite.interop._driver import Driver, rendering_of, with_original_types
from gym3lite.types import ValType
from gym3lite.wrappers._frames import current_picture


class EnvDriver(Driver):
    """Reads an Env as episodes that a caller starts and sees the end of. It observes once a step.

    :ivar fresh: the rows that may be at the start of an episode which the caller has not asked for
        yet. A plain reset just returns that start.
    """

    _latest: StepResult | None = None  # None if the env may have moved since, as after a Ctrl-C
    _before_step: StepResult

    def __init__(self, env: Env) -> None:
        self.env = env
        self.num = env.num
        self.ob = Tree(env.ob_space, "ob")
        self.games = games_in(env.row_specs)
        self.fresh = np.ones(env.num, bool)
        self.has_observed = False
        self._final_ob = Tree(env.ob_space, "info['final_ob']")

    def __getstate__(self) -> dict[str, Any]:
        """The env still shows the latest result, so a saved state need not hold that too."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_latest", "_before_step")
        }

    @property
    def latest(self) -> StepResult:
        return self._latest or self.observe()

    def observe(self) -> StepResult:
        result = read_step(self.env)
        leaves = self.ob.observations(result.ob, self.num)
        if result.is_borrowed:
            leaves = [leaf.copy() for leaf in leaves]
            result.rew, result.first = as_float32(result.rew), result.first.copy()
        result.ob = self.ob.unflatten(leaves)
        for rows in self.games:
            self._as_one_episode(result, leaves, rows)
        show_alive(result, self.games)
        self._latest, self.has_observed = result, True
        return result

    def _as_one_episode(self, result: StepResult, leaves: list[Array], game: slice) -> None:
        """Make each episode last as long as its game, or an idle stretch would count as one."""
        rows = range(game.start, game.stop)
        has_restarted = result.first[game].all() and SAME_GAME not in result.current_info(rows[0])
        ended = result.ended
        if not (has_restarted or result.waiting[game].all()):
            result.first[game] = result.terminated[game] = result.truncated[game] = False
            for row in rows:
                result.reset_infos.pop(row, None)
                if row in result.final_obs:
                    write_rows(leaves, row, self._final_ob.observations(result.final_obs.pop(row)))
        elif ended[game].any():
            for row in compress(rows, ~ended[game]):
                result.terminated[row] = True
                result.final_obs[row] = types_np.zeros(self.ob.type, ())

    def begin_reset(self, keywords: Mapping[int, Info]) -> None:
        rows = range(self.num)
        chosen = np.array([row in keywords for row in rows])
        seeds = [keywords.get(row, {}).get("seed") for row in rows]
        options = [keywords.get(row, {}).get("options") for row in rows]
        if all(options[row] is options[min(keywords)] for row in keywords):
            self.reset(chosen, seeds, options[min(keywords, default=0)])
        else:
            self.reset(chosen, seeds, options)

    def reset(self, chosen: Bools, seeds: list[int | None], options: RowOptions) -> None:
        has_seeds = any(seed is not None for seed in seeds)
        if has_seeds or options:
            self._reset_rows(chosen, self._as_one_int(seeds) if has_seeds else None, options)
            self.observe()
        else:
            self._reset_plainly(chosen)
        self.fresh &= self.latest.first & ~chosen

    def _as_one_int(self, seeds: list[int | None]) -> Seed:
        """Seeds that count up were given as one int, which is what a user's Env may expect."""
        return seeds[0] if seeds == row_seeds(seeds[0], self.num, self.games) else seeds

    def _reset_plainly(self, chosen: Bools) -> None:
        replaced = [
            first_row + row
            for first_row, batch in batches_in(self.env)
            for row in batch.rows_to_be_replaced
            if first_row + row < self.num
        ]
        self.fresh[replaced] = False
        # Observing causes the first reset, of the rows that await it.
        if (
            not self.has_observed
            and self.fresh.any()
            and self.observe().first[chosen].all()
            and not replaced
        ):
            return
        is_at_start = self.fresh & self.latest.first if self.fresh.any() else self.fresh
        self._reset_rows(chosen & whole_games(~is_at_start, self.games), None, None)
        self.observe()

    def _reset_rows(self, rows: Bools, seed: Seed, options: RowOptions) -> None:
        try:
            if rows.any():
                self._latest = None
                self.env.reset(seed=seed, options=options, mask=rows)
        except NotSupportedError as error:
            result = self.observe()
            if seed is not None or options:
                wish = "with a seed or options"
            elif result.first[rows].all():  # they have just reset themselves
                return
            else:
                wish = "before its episode ends"
            if not lacks_reset(self.env):  # then the error has the remedy
                raise
            remedy = "Give it a reset() or, for a gym3 env, give FromGym3Env a function of the seed"
            raise NotSupportedError(f"{error}, so it cannot be reset {wish}. {remedy}") from None

    def finish_reset(self, timeout: float | None = None) -> StepResult:
        return self.latest

    def begin_step(self, actions: object) -> None:
        self._before_step = self.latest
        self._before_moving()
        self.env.act(actions)

    def _before_moving(self) -> None:
        self.fresh[:] = False
        self._latest = None

    def finish_step(
        self, timeout: float | None = None, *, needs_final_obs: bool = False
    ) -> StepResult:
        result = self.observe()
        if not self.env.resets_deferred and (rows := result.first.nonzero()[0].tolist()):
            try:
                result.final_obs = {
                    row: self._final_ob.own(ob) for row, ob in result.final_obs.items()
                }
            except ValueError as error:
                raise ValueError(f"{error}. {FINAL_OB_REMEDY}") from None
            earlier_ob = self._earlier_ob if needs_final_obs else None
            result.fill_in_endings(rows, earlier_ob, partial(why_not, self.env, Ability.FINAL_OB))
        return result

    def _earlier_ob(self, row: int) -> object:
        return self.ob.take(self.ob.flatten(self._before_step.ob), row)

    @with_original_types
    def apply(self, name: str, functions: Mapping[int, EnvVisitor]) -> list[Any]:
        return self.env.call_on_envs([functions.get(row) for row in range(self.num)])

    @with_original_types
    def call_method(
        self, name: str, rows: Sequence[int], args: Sequence[object], kwargs: Info
    ) -> list[Any]:
        """For all rows it goes through `callmethod`, where the Env's wrappers can see it."""
        if list(rows) != list(range(self.num)):
            return super().call_method(name, rows, args, kwargs)
        spread_args = [[arg] * self.num for arg in args]
        spread_kwargs = {key: [value] * self.num for key, value in kwargs.items()}
        return list(self.env.callmethod(AdapterCall(name), *spread_args, **spread_kwargs))

    def set_attribute(self, name: str, values: Mapping[int, object]) -> None:
        self.forget_fresh_starts()
        self.apply(name, {row: partial(_set, name, value) for row, value in values.items()})

    def forget_fresh_starts(self) -> None:
        """Before a call that may change the envs, since the next reset must see that change."""
        self.fresh[:] = False

    def get_state(self) -> list[bytes]:
        return self.env.get_state()

    def set_state(self, states: Sequence[bytes]) -> StepResult:
        self._before_moving()
        self.env.set_state(states)
        return self.observe()

    def close(self, *, hurry: bool = False) -> None:
        self.env.close()

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """For observations and actions: the first env's, with its class and seed, if it fits."""

        def find(name: str, wanted: ValType) -> Space[Any]:
            with ignoring(Exception):  # it may have none, or one that does not pickle
                (own,) = self.ask(name, partial(_own_space, name), [0])
                if (
                    isinstance(own, Space)
                    and _is_special(own)
                    and identical(space_to_type(own), wanted)
                ):
                    return copy.deepcopy(own)
            return type_to_space(wanted)

        return find("observation_space", self.env.ob_space), find("action_space", self.env.ac_space)

    def rendering(self) -> tuple[str | None, Info]:
        """The render mode, and the first env's metadata with that among its modes."""
        ((own_mode, metadata),) = self.ask("its description", rendering_of, [0])
        mode = render_mode_of(self.env) or own_mode
        modes = list(metadata.get("render_modes") or [])
        if mode is not None and mode not in modes:
            modes.append(mode)
        return mode, {**metadata, "render_modes": modes}

    def render(self, mode: str | None) -> list[Any]:
        """Frames are in each `info["rgb"]`, or else come from each env's `render()`."""
        result = read_step(self.env)
        frames = [current_picture(result, row, "rgb") for row in range(self.num)]
        if mode is None or all(frame is not None for frame in frames):
            return frames
        return self.call_method("render", range(self.num), (), {})


def _is_special(space: Space[Any]) -> bool:
    """Whether it has a class or a seed that rebuilding it from its type would lose."""
    inner = getattr(space, "spaces", ())
    parts = inner.values() if isinstance(inner, Mapping) else inner
    is_subclass = not type(space).__module__.startswith("gymnasium.spaces.")
    has_generator = vars(space).get("_np_random") is not None  # the public name would make one
    return is_subclass or has_generator or any(map(_is_special, parts))


class Adapter:
    """For an adapter from an Env: the row specs, names and masks of that."""

    env: Env

    @property
    def row_specs(self) -> list[RowSpec]:
        return self.env.row_specs

    @Settable
    def row_names(self) -> list[str]:
        return self.env.row_names

    @Settable
    def ob_mask(self) -> Any:
        return self.env.ob_mask

    @Settable
    def ac_mask(self) -> Any:
        return self.env.ac_mask


# These run where the envs are.


def _set(name: str, value: object, env: object) -> None:
    if isinstance(env, Env) and env.num > 1:
        raise NotSupportedError(f"{type(env).__name__} cannot set {name!r} for each of its rows")
    setattr(owner_of(env, name), name, value)


def _own_space(name: str, env: object) -> object:
    own = getattr(env, name, None)
    return own if isinstance(own, Space) else None  # a game has a method of that name
