"""Check that an Env keeps its contract."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gym3lite import types, types_np
from gym3lite._values import arguments, kinds
from gym3lite._values.aliases import Array, Bools, Info, Observed
from gym3lite._values.leaves import Tree, hold_same_numbers
from gym3lite._values.results import FINAL_OB_REMEDY, decode
from gym3lite._values.rows import games_in, whole_games
from gym3lite._values.wrapper_rule import Ability
from gym3lite.env import Closing, Env, why_not
from gym3lite.errors import NotSupportedError
from gym3lite.wrapper import Wrapper, unwrap

__all__ = ["AssertSpacesWrapper", "check_env"]


class AssertSpacesWrapper(Wrapper):
    """Raises AssertionError for a value of the wrong structure, shape, dtype or discrete range."""

    def observe(self) -> Observed:
        rew, ob, first = self.env.observe()
        self._check(types.TensorType(types.Real(), self.rew_shape), rew, "rew")
        self._check(self.ob_space, ob, "ob")
        self._check(types.TensorType(types.Discrete(2, "bool"), ()), first, "first")
        return rew, ob, first

    def act(self, ac: Any) -> None:
        self._check(self.ac_space, ac, "ac")
        self.env.act(ac)

    def get_info(self) -> list[Info]:
        infos = self.env.get_info()
        if len(infos) != self.num or not all(isinstance(info, dict) for info in infos):
            raise AssertionError(f"get_info() must return {self.num} dicts, got {infos!r}")
        return infos

    def _check(self, space: types.ValType, value: object, name: str) -> None:
        tree = Tree(space, name)
        try:
            tree.actions(value, self.num)
        except ValueError as error:
            raise AssertionError(str(error)) from None
        for leaf, part in zip(tree.leaves, tree.flatten(value), strict=True):
            if np.ndim(part) == len(leaf.shape):
                raise AssertionError(f"{leaf.name} has shape {leaf.shape}, with no axis for rows")
            if not isinstance(part, np.ndarray) or part.dtype != leaf.dtype:
                actual = getattr(part, "dtype", type(part).__name__)
                raise AssertionError(f"{leaf.name} must be an array of {leaf.dtype}, got {actual}")


def check_env(make_env: Callable[[], Env], *, steps: int = 200) -> None:
    """Play `make_env()` at random, and raise AssertionError at the first breach of the contract.

    It checks `observe`, `act` and `get_info`, and each optional call that the Env has. Several envs
    are built, one at a time. `steps` should be enough to end an episode.
    """
    if isinstance(make_env, Env) or not callable(make_env):
        raise TypeError(f"check_env needs a function that builds the Env, got {make_env!r}")
    steps = arguments.whole_number(steps, "steps")
    with _Player(make_env, steps) as player:
        _check_steps(player)
    with _Player(make_env, steps) as player:
        seeded_run = player.play() if player.restart() else []
    for check in _check_seeding, _check_unobserved_acts, _check_deferred_resets:
        with _Player(make_env, steps) as player:
            player.restart()
            check(player, seeded_run)
    with _Player(make_env, steps) as player:
        _check_reset(player)
        _check_states(player)


class _Result(NamedTuple):
    """A copy of what `observe` and `get_info` return."""

    rew: NDArray[np.float32]
    leaves: list[Array]
    first: Bools
    infos: list[Info]

    def equals(self, other: "_Result", rows: slice = slice(None)) -> bool:
        """Infos are left out, since they may hold such things as the time."""
        ours, theirs = ([result.rew, result.first, *result.leaves] for result in (self, other))
        return _are_equal([part[rows] for part in ours], [part[rows] for part in theirs])


class _Player(Closing):
    """Builds an env, plays a fixed series of random actions, and checks every value's form."""

    def __init__(self, make_env: Callable[[], Env], steps: int) -> None:
        env = make_env()
        kinds.require_instance(env, Env, "check_env, from make_env(),")
        self.env = env
        self._checked = AssertSpacesWrapper(env)
        self.tree = Tree(env.ob_space, "ob")
        rng = np.random.default_rng(0)
        self.plan = [types_np.sample(env.ac_space, (env.num,), rng) for _ in range(steps)]

    def read(self) -> _Result:
        rew, ob, first = self._checked.observe()
        leaves = self.tree.flatten(ob)
        return _Result(rew.copy(), copy.deepcopy(leaves), first.copy(), self._checked.get_info())

    def step(self, ac: Any) -> _Result:
        self.env.act(copy.deepcopy(ac))
        return self.read()

    def play(self) -> list[_Result]:
        return [self.read(), *map(self.step, self.plan)]

    def restart(self) -> bool:
        """Reset with a seed, or return False if the Env cannot."""
        try:
            self.env.reset(seed=0)
        except NotSupportedError:
            return False
        return True

    def is_at_start(self, rows: slice | list[int]) -> bool:
        """Whether these rows have `first` set, and reward 0.

        The reward is that of the env itself, since a wrapper may add to every reward.
        """
        base = unwrap(self.env)
        rew = (base if base.num == self.env.num else self.env).observe()[0]
        return bool(self.read().first[rows].all() and not np.asarray(rew)[rows].any())

    def close(self) -> None:
        self.env.close()
        self.env.close()  # that must change nothing

    def final_leaves(self, info: Info) -> list[Array]:
        try:
            return Tree(self.env.ob_space, "info['final_ob']").stack([info["final_ob"]])
        except ValueError as error:
            raise AssertionError(f"{error}. {FINAL_OB_REMEDY}") from None


def _check_steps(player: _Player) -> None:
    _require_start(player, slice(None), "a new Env")
    episodes = 0
    for ac in player.plan:
        result = player.step(ac)
        again = player.read()
        _require(result.equals(again), "observe() gave another result when it was called again")
        keys = [[info.keys() for info in reading.infos] for reading in (result, again)]
        _require(keys[0] == keys[1], "get_info() gave other keys when it was called again")
        for info, first in zip(result.infos, result.first, strict=True):
            if "final_ob" in info:
                _require(first, "an info has final_ob, but first is false")
                _require(
                    info.get("terminated") or info.get("truncated"),
                    "an info has final_ob, so terminated or truncated must be true",
                )
                player.final_leaves(info)
        episodes += result.first.sum()
    if not episodes:
        warnings.warn("no episode ended, so endings went unchecked: pass more steps", stacklevel=3)


def _check_seeding(player: _Player, seeded_run: list[_Result]) -> None:
    if seeded_run:
        _require_replay(player, seeded_run, "reset(seed=0)")


def _check_unobserved_acts(player: _Player, seeded_run: list[_Result]) -> None:
    for ac in player.plan:
        player.env.act(ac)
    result = player.read()
    _require(
        not seeded_run or result.equals(seeded_run[-1]), "act() calls in a row were not all applied"
    )


def _check_reset(player: _Player) -> None:
    env = player.env
    player.step(player.plan[0])
    if not env.can_reset:
        return
    try:
        env.reset()
    except NotSupportedError as error:
        # A wrapper's reset() may only forward to an env that has none.
        _require(not unwrap(env).can_reset, f"can_reset is true, but {error}")
        return
    _require_start(player, slice(None), "after reset(), an Env")
    before = player.step(player.plan[0])
    chosen = whole_games(np.arange(env.num) == 0, games_in(env.row_specs))
    try:
        env.reset(mask=chosen)
    except NotSupportedError:  # it may reset only all rows at once
        return
    count = chosen.sum()
    _require_start(player, slice(count), "after reset(mask=...), a chosen row")
    _require(
        player.read().equals(before, slice(count, None)), "reset(mask=...) changed another row"
    )


def _check_states(player: _Player) -> None:
    env = player.env
    player.step(player.plan[0])
    try:
        states = env.get_state()
    except NotSupportedError:
        return
    _require(
        [type(state) for state in states] == [bytes] * env.num,
        f"get_state() must return a list of {env.num} bytes",
    )
    expected = player.play()
    env.set_state(states)
    _require_replay(player, expected, "set_state()")


def _check_deferred_resets(player: _Player, seeded_run: list[_Result]) -> None:
    env = player.env
    usual = seeded_run
    if why_not(env, Ability.DEFERRED_RESETS) or games_in(env.row_specs):  # agents come and go
        return
    env.defer_resets()
    waiting: list[int] = []
    for time, ac in enumerate(player.plan, 1):
        result = player.step(ac)
        _require(
            np.flatnonzero(result.first).tolist() == waiting and player.is_at_start(waiting),
            "while resets are deferred, the step after an info with final_ob, and no other, must "
            "show first, with reward 0",
        )
        decoded = decode(player.env.observe(), result.infos, resets_deferred=True)
        waiting = np.flatnonzero(decoded.waiting).tolist()
        for row in waiting:
            _require(
                _are_equal(player.final_leaves(result.infos[row]), _row(result.leaves, row)),
                f"info['final_ob'] differs from what observe() shows. {FINAL_OB_REMEDY}",
            )
        if usual:
            _require(
                np.flatnonzero(usual[time].first).tolist() == waiting
                and _are_equal([usual[time].rew], [result.rew]),
                "deferring resets changed a reward, or where an episode ends",
            )
            usual = [] if waiting else usual  # from here on, those rows are a step behind


def _require_start(player: _Player, rows: slice, subject: str) -> None:
    _require(player.is_at_start(rows), f"{subject} must show first, with reward 0")


def _require_replay(player: _Player, expected: list[_Result], call: str) -> None:
    for time, (actual, wanted) in enumerate(zip(player.play(), expected, strict=True)):
        _require(
            actual.equals(wanted),
            f"the same actions after {call} gave another result at step {time}: that call must "
            "set everything that act() changes, in every wrapper too",
        )


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _row(leaves: list[Array], row: int) -> list[Array]:
    return [leaf[row : row + 1] for leaf in leaves]


def _are_equal(arrays: Sequence[Array], others: Sequence[Array]) -> bool:
    return hold_same_numbers(tuple(arrays), tuple(others))
