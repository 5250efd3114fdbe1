"""A PettingZoo game as an Env with a row for each agent.

This is a row whose agent leaves after two steps, in a game that lasts for four:

    rew   ob   first   alive   info
    0     0    True    True
    r1    1    False   True
    r2    -    True    False   terminated, truncated, final_ob=2, reset_info
    0     -    False   False
    0     0    True    True    reset_info

While resets are deferred, an ending shows its final observation, and `first` comes a step later.
When the game ends, idle rows then show an ending too, since they wait for the reset as all do.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from gym3lite import types_np
from gym3lite._engine.layers import find_attribute, layers_of
from gym3lite._interrupts import ignoring
from gym3lite._snapshots.stack import GameSnapshotter
from gym3lite._values import arguments
from gym3lite._values.aliases import (
    Array,
    EnvVisitor,
    Info,
    Mask,
    Observed,
    Options,
    RowOptions,
    Seed,
)
from gym3lite._values.copying import KeptObjects, copy_containers, detach, detach_info
from gym3lite._values.joining import join_types
from gym3lite._values.kinds import pettingzoo_classes
from gym3lite._values.leaves import Tree, as_reward
from gym3lite._values.masks import Side, full_mask, pad_mask
from gym3lite._values.padding import RowPadding, needs_padding
from gym3lite._values.results import make_room_for_ending
from gym3lite._values.rows import Settable
from gym3lite._values.spaces import space_to_type
from gym3lite.env import Env
from gym3lite.types import ValType


def is_game(value: object) -> bool:
    return "ParallelEnv" in pettingzoo_classes(value)


class GameEnv(Env):
    """Only a slot calls this. That checks the actions, and copies what `observe` returns."""

    def __init__(self, game: Any, render_mode: str | None, *, pad: bool) -> None:
        self.game, self._agents = game, Agents(game, pad=pad)
        super().__init__(self._agents.ob.type, self._agents.ac.type, len(self._agents.ids))
        self.row_names = list(map(str, self._agents.ids))
        self._render_mode = render_mode
        if render_mode is not None:
            _set_render_mode(game, render_mode)
        self._ob = self._agents.ob.flatten(types_np.zeros(self.ob_space, (self.num,)))
        self._rew, self._first = np.zeros(self.num, np.float32), np.zeros(self.num, bool)
        self._infos: list[Info] = []
        self._alive: set[int] = set()
        self._waiting: set[int] = set()  # the rows that show an ending, and not yet `first`

    @property
    def awaits_first_reset(self) -> bool:
        return not self._infos

    def observe(self) -> Observed:
        if not self._infos:
            self._start_game(None, None)
        return self._rew, self._agents.ob.unflatten(self._ob), self._first

    def get_info(self) -> list[Info]:
        self.observe()
        return self._infos

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        """The game gets the first seed and the first options that one of its rows has."""
        given = arguments.reset_arguments(seed, options, mask, self.num, self._rows_of_games())
        if any(given.mask):
            self._start_game(_first_given(given.seeds), _first_given(given.options))

    def _start_game(self, seed: int | None, options: Options) -> None:
        self._infos = self._reset_game(seed, options)
        self._rew[:], self._first[:], self._waiting = 0, True, set()

    def _reset_game(self, seed: int | None, options: Options) -> list[Info]:
        if options is None:
            result = self.game.reset() if seed is None else self.game.reset(seed=seed)
        else:
            result = self.game.reset(seed=seed, options=copy_containers(options))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"reset() must return (observations, infos), got {type(result).__name__}"
            )
        obs, infos = result
        self._alive = set(map(self._agents.row_of, self.game.agents))
        if not self._alive:
            raise ValueError("the game has no agents after its reset()")
        for row in range(self.num):
            self._show(row, obs)
        frame = self._frame()
        return [self._info(row, infos, frame) for row in range(self.num)]

    def act(self, ac: Any) -> None:
        if not self._alive:
            return self._start_game(None, None)
        agents, leaves = self._agents, self._agents.ac.flatten(ac)
        rows = {one: agents.row_of(one) for one in self.game.agents}  # some games list the dead too
        actions = {
            one: agents.action(leaves, row) for one, row in rows.items() if row in self._alive
        }
        obs, rewards, terminated, truncated, infos = self.game.step(actions)
        was_alive, was_waiting, frame = self._alive, self._waiting, self._frame()
        present = (
            one for one in self.game.agents if not (terminated.get(one) or truncated.get(one))
        )
        self._alive, self._waiting, self._infos = set(map(agents.row_of, present)), set(), []
        for row, agent in enumerate(agents.ids):
            is_alive, had_acted = row in self._alive, row in was_alive
            self._rew[row] = as_reward(rewards.get(agent, 0)) if is_alive or had_acted else 0
            self._first[row] = is_alive != had_acted or row in was_waiting
            if had_acted and not is_alive:
                if agent in obs:  # else it ends on the observation before
                    agents.write_ob(self._ob, row, obs[agent])
                is_cut_short = bool(truncated.get(agent))
                how = bool(terminated.get(agent)) or not is_cut_short, is_cut_short
                self._infos.append(
                    self._end_episode(row, {**_own_info(infos, agent), **frame}, *how)
                )
            else:
                self._show(row, obs)
                self._infos.append(self._info(row, infos, frame))
        if not self._alive:
            self._end_game()
        elif not self.resets_deferred:
            for row in self._first.nonzero()[0].tolist():
                self._infos[row]["reset_info"] = self._info(row, infos, {})

    def _end_episode(self, row: int, own: Info, terminated: bool, truncated: bool) -> Info:  # noqa: FBT001
        info = _with_alive(make_room_for_ending(own), alive=False)
        info.update(terminated=terminated, truncated=truncated)
        info["final_ob"] = self._agents.ob.take(self._ob, row)
        if self.resets_deferred:
            self._waiting.add(row)
            self._first[row] = False
        else:
            self._agents.clear_ob(self._ob, row)
        return info

    def _end_game(self) -> None:
        if self.resets_deferred:
            for row in set(range(self.num)) - self._waiting:
                frame = {key: one for key, one in self._infos[row].items() if key == "rgb"}
                self._infos[row] = self._end_episode(row, frame, terminated=True, truncated=False)
            return
        kept = list(map(KeptObjects, self._infos))
        starts, self._first[:] = self._reset_game(None, None), True
        for info, start, objects in zip(self._infos, starts, kept, strict=True):
            objects.undo_changes()
            info.update(alive=start["alive"], reset_info=start)

    def _show(self, row: int, obs: Mapping[Hashable, object]) -> None:
        agent = self._agents.ids[row]
        if row not in self._alive:
            self._agents.clear_ob(self._ob, row)
        elif agent in obs:
            self._agents.write_ob(self._ob, row, obs[agent])
        else:
            raise ValueError(f"{agent!r} is in the game's agents, but got no observation")

    def _info(self, row: int, infos: Mapping[Hashable, Info], frame: Info) -> Info:
        if row not in self._alive:
            return {**frame, "alive": False}
        return _with_alive({**_own_info(infos, self._agents.ids[row]), **frame}, alive=True)

    def _frame(self) -> Info:
        """What rendering adds to each row's info."""
        if self._render_mode in (None, "human"):  # then the game renders by itself
            return {}
        frame = self.game.render()
        if self._render_mode != "rgb_array":
            return {}
        if frame is None:
            raise ValueError("render() gave no frame: build the game with render_mode='rgb_array'")
        return {"rgb": np.array(frame)}

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """One call serves all rows, unless their arguments differ."""
        if method in ("step", "reset"):
            raise ValueError(f"observe() would not show this {method}(): use act() or reset()")
        function = find_attribute(self.game, method)
        lists = [
            arguments.one_per_row(one, self.num, "an argument") for one in (*args, *kwargs.values())
        ]

        def call(row: int) -> object:
            named = {name: values[row] for name, values in kwargs.items()}
            return function(*(values[row] for values in args), **named)

        if all(_are_equal(one, values[0]) for values in lists for one in values):
            result = call(0)
            return [detach(result) for _ in range(self.num)]
        return [detach(call(row)) for row in range(self.num)]

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        return [function(self.game) if function else None for function in functions]

    @property
    def can_defer_resets(self) -> bool:
        return True

    @Settable
    def ob_mask(self) -> Any:
        return self._agents.mask("ob")

    @Settable
    def ac_mask(self) -> Any:
        return self._agents.mask("ac")

    def _has_masks(self) -> bool:
        return self._agents.are_padded

    def _own_ac_spaces(self) -> list[ValType]:
        return self._agents.own_spaces["ac"]

    def _rows_of_games(self) -> list[slice]:
        return [slice(0, self.num)]

    @cached_property
    def _snapshotter(self) -> GameSnapshotter:
        return GameSnapshotter(self.game, self.row_names, self.ob_space, self.ac_space)

    def get_state(self) -> list[bytes]:
        arrays = [*self._ob, self._rew, self._first]
        shown = {
            "arrays": arrays,
            "info": self._infos,
            "alive": self._alive,
            "waiting": self._waiting,
        }
        return self._snapshotter.save(shown)

    def set_state(self, states: Sequence[bytes]) -> None:
        shown = self._snapshotter.load(states)
        *self._ob, self._rew, self._first = map(np.array, shown["arrays"])
        self._infos, self._alive, self._waiting = shown["info"], shown["alive"], shown["waiting"]

    def close(self) -> None:
        self.game.close()

    def __repr__(self) -> str:
        return f"the game {self.game}"


def _set_render_mode(game: Any, mode: str) -> None:
    """Most games take `render_mode` among their `**kwargs`, where no signature shows it."""
    if mode not in (getattr(game, "metadata", None) or {}).get("render_modes", [mode]):
        raise ValueError(f"{game} has no render mode {mode!r}")
    layers: list[Any] = layers_of(game)
    *wrappers, base = layers
    inner: Any = getattr(base, "env", None)  # pursuit and its kin keep the simulation apart
    holders = [one for one in (*wrappers, inner) if "render_mode" in getattr(one, "__dict__", ())]
    for layer in base, *holders:
        with suppress(AttributeError):
            layer.render_mode = mode


def _own_info(infos: Mapping[Hashable, Info], agent: Hashable) -> Info:
    own = infos.get(agent)
    return detach_info(own) if own else {}


def _with_alive(info: Info, *, alive: bool) -> Info:
    if "alive" in info:  # the game's own
        info["own_info"] = {**info.get("own_info", {}), "alive": info["alive"]}
    info["alive"] = alive
    return info


def _first_given(values: Sequence[Any]) -> Any:
    return next((one for one in values if one is not None), None)


def _are_equal(one: object, other: object) -> bool:
    with ignoring(Exception):
        return one is other or data_equivalence(one, other, exact=True)
    return False


class Agents:
    """:ivar ids: the game's `possible_agents`"""

    def __init__(self, game: Any, *, pad: bool) -> None:
        self.ids: list[Hashable] = list(getattr(game, "possible_agents", None) or ())
        if not self.ids:
            raise TypeError(f"{game} needs a list of possible_agents, since each has a fixed row")
        self._rows = {agent: row for row, agent in enumerate(self.ids)}
        self.own_spaces: dict[Side, list[ValType]] = {
            "ob": [space_to_type(game.observation_space(agent)) for agent in self.ids],
            "ac": [space_to_type(game.action_space(agent)) for agent in self.ids],
        }
        labels = [f"agent {agent!r}" for agent in self.ids]
        self.ob, self.ac = (
            Tree(join_types(dict(zip(labels, spaces, strict=True)), side, pad=pad), side)
            for side, spaces in self.own_spaces.items()
        )
        self._padders: dict[int, Callable[[object], object]] = {
            row: RowPadding(own, self.ob.type, "ob").padder()
            for row, own in enumerate(self.own_spaces["ob"])
            if needs_padding(own, self.ob.type)
        }
        self._cutters = {
            row: RowPadding(own, self.ac.type, "ac").cut
            for row, own in enumerate(self.own_spaces["ac"])
            if needs_padding(own, self.ac.type)
        }
        self.are_padded = bool(self._padders or self._cutters)

    def row_of(self, agent: Hashable) -> int:
        if agent not in self._rows:
            raise ValueError(f"{agent!r} is in the game's agents, but not in its possible_agents")
        return self._rows[agent]

    def write_ob(self, arrays: list[Array], row: int, ob: object) -> None:
        try:
            parts = self.ob.observations(self._padders[row](ob) if row in self._padders else ob)
        except ValueError as error:
            raise ValueError(f"agent {self.ids[row]!r}: {error}") from None
        for array, part in zip(arrays, parts):  # noqa: B905
            array[row] = part

    def clear_ob(self, arrays: list[Array], row: int) -> None:
        for array in arrays:
            array[row] = None if array.dtype == object else 0

    def action(self, arrays: list[Array], row: int) -> object:
        action = self.ac.take(arrays, row)
        return self._cutters[row](action) if row in self._cutters else action

    def mask(self, side: Side) -> Any:
        joined = (self.ob if side == "ob" else self.ac).type
        spaces = self.own_spaces[side]
        return types_np.concat(
            [pad_mask(full_mask(own, 1, side), own, joined, 1, side) for own in spaces]
        )
