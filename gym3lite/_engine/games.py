"""A PettingZoo game as an Env with a row for each agent.

This is a row whose agent leaves after two steps, in a game that lasts for four:

    rew   ob   first   alive   info
    0     0    True    True
    r1    1    False   True
    r2    -    True    False   terminated, truncated, final_ob=2, reset_info
    0     -    False   False
    0     0    True    True    reset_info

While resets are deferred, an ending has its final observation as `ob`, and `first` comes a step
later. When the game ends, idle rows then report an ending too, since they also wait for the reset.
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
from gym3lite._snapshots.stack import GameSnapshotter, note_as_built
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
from gym3lite._values.copying import copy_containers, detach, detach_info
from gym3lite._values.kinds import pettingzoo_classes
from gym3lite._values.leaves import Tree, as_float32, as_reward
from gym3lite._values.masks import Side
from gym3lite._values.padding import RowPadding, join_types, needs_padding
from gym3lite._values.results import SAME_GAME, StepResult, info_dicts
from gym3lite._values.rows import RowSpec
from gym3lite._values.spaces import space_to_type
from gym3lite.env import Env
from gym3lite.types import ValType

# The fields of the latest StepResult that a state holds. The names are part of the state format.
_SAVED_FIELDS = "rew", "first", "terminated", "truncated", "alive", "final_obs", "reset_infos"


def is_game(value: object) -> bool:
    return "ParallelEnv" in pettingzoo_classes(value)


class GameEnv(Env):
    """A game as an Env. Only a slot calls it, and the slot checks actions and copies results."""

    def __init__(self, game: Any, render_mode: str | None, *, pad: bool) -> None:
        self.game = game
        self._as_built = note_as_built(game)
        self._agents = _Agents(game, pad=pad)
        super().__init__(self._agents.ob.type, self._agents.ac.type, len(self._agents.ids))
        self._render_mode = render_mode
        if render_mode is not None:
            _set_render_mode(game, render_mode)
        self._ob = self._agents.ob.flatten(types_np.zeros(self.ob_space, (self.num,)))
        self._alive: set[int] = set()
        self._latest: StepResult | None = None

    @property
    def awaits_first_reset(self) -> bool:
        return self._latest is None

    def _describe_rows(self) -> list[RowSpec]:
        return self._agents.specs

    def _read_step_result(self) -> StepResult:
        return (self._latest or self._start_game(None, None)).copy()

    def observe(self) -> Observed:
        result = self._read_step_result()
        return as_float32(result.rew), result.ob, result.first

    def get_info(self) -> list[Info]:
        return info_dicts(self._read_step_result(), [slice(0, self.num)])

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        """The game gets the first seed and the first options that one of its rows has."""
        reset_args = arguments.reset_arguments(seed, options, mask, self.num, [slice(0, self.num)])
        if any(reset_args.mask):
            self._start_game(_first_not_none(reset_args.seeds), _first_not_none(reset_args.options))

    def _new_result(self) -> StepResult:
        rew: Any = np.zeros(self.num)  # the slot checks that they fit its dtype
        first = np.zeros(self.num, bool)
        result = StepResult.without_endings((rew, self._agents.ob.unflatten(self._ob), first))
        result.alive[:] = [row in self._alive for row in range(self.num)]
        return result

    def _start_game(self, seed: int | None, options: Options) -> StepResult:
        infos = self._reset_game(seed, options)
        self._latest = self._new_result()
        self._latest.first[:] = True
        self._latest.infos = infos
        return self._latest

    def _reset_game(self, seed: int | None, options: Options) -> dict[int, Info]:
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
            self._write_ob(row, obs)
        frame = self._frame()
        return {row: self._info(row, infos, frame) for row in range(self.num)}

    def act(self, ac: Any) -> None:
        if not self._alive:
            self._start_game(None, None)
            return
        agents = self._agents
        leaves = self._agents.ac.flatten(ac)
        rows = {agent: agents.row_of(agent) for agent in self.game.agents}
        actions = {  # some games list the dead too
            agent: agents.action(leaves, row) for agent, row in rows.items() if row in self._alive
        }
        obs, rewards, terminated, truncated, infos = self.game.step(actions)
        was_alive = self._alive
        was_waiting = (self._latest or self._read_step_result()).waiting.tolist()
        frame = self._frame()
        self._alive = {
            agents.row_of(agent)
            for agent in self.game.agents
            if not (terminated.get(agent) or truncated.get(agent))
        }
        result = self._latest = self._new_result()
        for row, agent in enumerate(agents.ids):
            is_alive = row in self._alive
            has_acted = row in was_alive
            if is_alive or has_acted:
                result.rew[row] = as_reward(rewards.get(agent, 0))
            if is_alive != has_acted or was_waiting[row]:
                result.first[row] = True
            if has_acted and not is_alive:
                if agent in obs:  # else it ends on the observation before
                    agents.write_ob(self._ob, row, obs[agent])
                result.truncated[row] = is_truncated = bool(truncated.get(agent))
                result.terminated[row] = bool(terminated.get(agent)) or not is_truncated
                result.infos[row] = {**_agent_info(infos, agent), **frame}
                self._end_episode(result, row)
            else:
                self._write_ob(row, obs)
                result.infos[row] = self._info(row, infos, frame)
        if not self._alive:
            self._end_game(result)
        elif not self.resets_deferred:
            for row in result.first.nonzero()[0].tolist():
                result.reset_infos[row] = self._info(row, infos, {})
                if result.first.all():
                    result.reset_infos[row][SAME_GAME] = True

    def _end_episode(self, result: StepResult, row: int) -> None:
        result.final_obs[row] = self._agents.ob.take(self._ob, row)
        if self.resets_deferred:
            result.first[row] = False
        else:
            self._agents.clear_ob(self._ob, row)

    def _end_game(self, result: StepResult) -> None:
        if self.resets_deferred:
            for row in (~result.ended).nonzero()[0].tolist():
                result.terminated[row] = True
                self._end_episode(result, row)
            return
        result.reset_infos = self._reset_game(None, None)
        result.first[:] = True
        result.alive[list(self._alive)] = True

    def _write_ob(self, row: int, obs: Mapping[Hashable, object]) -> None:
        agent = self._agents.ids[row]
        if row not in self._alive:
            self._agents.clear_ob(self._ob, row)
        elif agent in obs:
            self._agents.write_ob(self._ob, row, obs[agent])
        else:
            raise ValueError(f"{agent!r} is in the game's agents, but got no observation")

    def _info(self, row: int, infos: Mapping[Hashable, Info], frame: Info) -> Info:
        info = _agent_info(infos, self._agents.ids[row]) if row in self._alive else {}
        return {**info, **frame}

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
            arguments.one_per_row(values, self.num, "an argument")
            for values in (*args, *kwargs.values())
        ]

        def call(row: int) -> object:
            named = {name: values[row] for name, values in kwargs.items()}
            return function(*(values[row] for values in args), **named)

        if all(_are_equal(value, values[0]) for values in lists for value in values):
            result = call(0)
            return [detach(result) for _ in range(self.num)]
        return [detach(call(row)) for row in range(self.num)]

    def call_on_envs(self, functions: Sequence[EnvVisitor | None]) -> list[Any]:
        return [function(self.game) if function else None for function in functions]

    @property
    def can_defer_resets(self) -> bool:
        return True

    @cached_property
    def _snapshotter(self) -> GameSnapshotter:
        return GameSnapshotter(
            self.game, self.row_names, self.ob_space, self.ac_space, self._as_built
        )

    def get_state(self) -> list[bytes]:
        result = self._read_step_result()
        fields = {name: getattr(result, name) for name in _SAVED_FIELDS}
        return self._snapshotter.save({**fields, "ob": self._ob, "info": result.infos})

    def set_state(self, states: Sequence[bytes]) -> None:
        saved = self._snapshotter.load(states)
        self._ob = list(map(np.array, saved["ob"]))
        fields = {name: saved[name] for name in _SAVED_FIELDS}
        ob = self._agents.ob.unflatten(self._ob)
        self._latest = StepResult(ob=ob, infos=saved["info"], **fields)
        self._alive = set(self._latest.alive.nonzero()[0].tolist())

    def close(self) -> None:
        self.game.close()

    def __repr__(self) -> str:
        return f"the game {self.game}"


def _set_render_mode(game: Any, mode: str) -> None:
    """Set the mode on a built game. Most take it in `**kwargs`, so no signature lists it."""
    if mode not in (getattr(game, "metadata", None) or {}).get("render_modes", [mode]):
        raise ValueError(f"{game} has no render mode {mode!r}")
    layers: list[Any] = layers_of(game)
    *wrappers, base = layers
    inner: Any = getattr(base, "env", None)  # pursuit and its kin keep the simulation apart
    holders = [
        layer for layer in (*wrappers, inner) if "render_mode" in getattr(layer, "__dict__", ())
    ]
    for layer in base, *holders:
        with suppress(AttributeError):
            layer.render_mode = mode


def _agent_info(infos: Mapping[Hashable, Info], agent: Hashable) -> Info:
    info = infos.get(agent)
    return detach_info(info) if info else {}


def _first_not_none(values: Sequence[Any]) -> Any:
    return next((value for value in values if value is not None), None)


def _are_equal(first: object, second: object) -> bool:
    with ignoring(Exception):
        return first is second or data_equivalence(first, second, exact=True)
    return False


class _Agents:
    """Maps a game's agents to rows, and their values to and from the joined spaces.

    :ivar ids: the game's `possible_agents`
    """

    def __init__(self, game: Any, *, pad: bool) -> None:
        self.ids: list[Hashable] = list(getattr(game, "possible_agents", None) or ())
        if not self.ids:
            raise TypeError(f"{game} needs a list of possible_agents, since each has a fixed row")
        self._rows = {agent: row for row, agent in enumerate(self.ids)}
        self._spaces: dict[Side, list[ValType]] = {
            "ob": [space_to_type(game.observation_space(agent)) for agent in self.ids],
            "ac": [space_to_type(game.action_space(agent)) for agent in self.ids],
        }
        labels = [f"agent {agent!r}" for agent in self.ids]
        self.ob, self.ac = (
            Tree(join_types(dict(zip(labels, spaces, strict=True)), side, pad=pad), side)
            for side, spaces in self._spaces.items()
        )
        self._padders: dict[int, Callable[[object], object]] = {
            row: RowPadding(space, self.ob.type, "ob").padder()
            for row, space in enumerate(self._spaces["ob"])
            if needs_padding(space, self.ob.type, "ob")
        }
        self._cutters = {
            row: RowPadding(space, self.ac.type, "ac").cut
            for row, space in enumerate(self._spaces["ac"])
            if needs_padding(space, self.ac.type, "ac")
        }
        per_agent = zip(self.ids, self._spaces["ob"], self._spaces["ac"], strict=True)
        self.specs = [RowSpec(str(agent), ob, ac, 0, agent) for agent, ob, ac in per_agent]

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
