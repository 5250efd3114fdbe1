"""Make up for what a wrapper written for gym3 does not know.

Such a wrapper has `observe`, `act` and `get_info`, and has never heard of `final_ob`, deferred
resets or `reset()`. So wherever gym3lite reads an Env that a user may have wrapped, it reads it
through `guarded(env)`. The guard mends what can be mended exactly, and warns once about the rest.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from gym3lite._spaces.values import Tree
from gym3lite._util import arguments
from gym3lite._util.aliases import Info, Mask, Observed, RowOptions, Seed
from gym3lite._util.endings import ENDING_KEYS, waiting_rows
from gym3lite._util.kinds import is_overridden
from gym3lite._util.trees import map_leaves
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper

# Comparing observations costs an extra observe(), so after this many it is done ever more rarely.
_EARLY_COMPARISONS = 16


def guarded(env: Env) -> Env:
    """`env` itself, or a guard around it if the user's wrappers are on top."""
    layers, below = [], env
    while isinstance(below, Wrapper) and not isinstance(below, GuardingWrapper | _Guard):
        layers.append(below)
        below = below.env
    kinds = [type(layer) for layer in layers]
    methods = [method for kind in kinds for method in (kind.observe, kind.act, kind.get_info)]
    if any(map(is_overridden, methods)) and below.num == env.num:
        return _Guard(env, kinds, below)
    return env


class GuardingWrapper(Wrapper):
    """The base of our wrappers that read `final_ob` or episode ends: it guards what it wraps."""

    _guarded_env: tuple[Env, Env] | None = None

    @property
    def _inner(self) -> Env:
        if self._guarded_env is None or self._guarded_env[0] is not self.env:
            self._guarded_env = self.env, guarded(self.env)
        return self._guarded_env[1]

    def observe(self) -> Observed:
        return self._inner.observe()

    def act(self, ac: Any) -> None:
        self._inner.act(ac)

    def get_info(self) -> list[Info]:
        return self._inner.get_info()

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        self._inner.reset(seed=seed, options=options, mask=mask)

    def set_state(self, states: Sequence[bytes]) -> None:
        self._inner.set_state(states)


class _Guard(Wrapper):
    """Sits on a run of wrappers, and compares what they show with what is `below` them."""

    def __init__(self, env: Env, kinds: list[type[Wrapper]], below: Env) -> None:
        super().__init__(env)
        self._below, self._tree = below, Tree(env.ob_space, "ob")
        self._observers = [kind.__name__ for kind in kinds if is_overridden(kind.observe)]
        self._may_change_infos = any(is_overridden(kind.get_info) for kind in kinds)
        self._may_count_acts = any(is_overridden(kind.act) for kind in kinds)
        self._knows_reset = any(is_overridden(kind.reset) for kind in kinds)
        # These may work out their observations in act(), as a frame stack does.
        self._may_miss_resets = [
            kind.__name__
            for kind in kinds
            if is_overridden(kind.act) and is_overridden(kind.observe)
            if not is_overridden(kind.reset)
        ]
        self._latest: Observed | None = None  # until the env moves
        self._latest_ac: object = None
        self._observations = 0
        self._changes_ob = self._has_warned_of_final_ob = False

    def observe(self) -> Observed:
        self._latest = shown = self.env.observe()
        if self._observers and not self._changes_ob:
            self._observations += 1
            if self._observations <= _EARLY_COMPARISONS or self._observations.bit_count() == 1:
                self._changes_ob = not _are_equal(shown[1], self._below.observe()[1])
        return shown

    def _current(self) -> Observed:
        """Some wrappers count each observe(), so we call it only if nobody else has."""
        return self._latest or self.observe()

    def act(self, ac: Any) -> None:
        self._latest, self._latest_ac = None, ac
        self.env.act(ac)

    def get_info(self) -> list[Info]:
        infos = list(self.env.get_info())
        if self.resets_deferred:
            self._mend_last_steps(infos)
        elif self._changes_ob:
            self._check_final_obs(infos)
        return infos

    def _mend_last_steps(self, infos: list[Info]) -> None:
        """Keep the keys that tell of an episode's end, with `final_ob` as the wrappers show it."""
        inner = self._below.get_info() if self._may_change_infos else infos
        if not any("final_ob" in info for info in inner):
            return
        _, ob, first = self._current()
        rows = waiting_rows(first, infos)
        inner_rows = waiting_rows(self._below.observe()[2], inner)
        if len(rows) < len(inner_rows):  # a wrapper has dropped those keys
            rows = inner_rows
            for row in rows:
                ending = {key: inner[row][key] for key in ENDING_KEYS if key in inner[row]}
                infos[row] = {**ending, **infos[row]}
        leaves = self._tree.observations(ob, self.num)
        for row in rows:
            infos[row] = {**infos[row], "final_ob": self._tree.take(leaves, row)}

    def _check_final_obs(self, infos: list[Info]) -> None:
        rows = [row for row, info in enumerate(infos) if "final_ob" in info]
        inner = self._below.get_info() if rows and self._may_change_infos else infos
        for row in rows:
            final = infos[row]["final_ob"]
            if final is not inner[row].get("final_ob"):
                continue
            try:
                self._tree.own(final)
            except ValueError:  # readers then take the observation before the last
                infos[row] = {key: value for key, value in infos[row].items() if key != "final_ob"}
            if not self._has_warned_of_final_ob:
                self._has_warned_of_final_ob = True
                _warn(
                    self._observers,
                    "changes observations but not info['final_ob'], so the last observation of "
                    "each episode is wrong. Subclass gym3lite.ObservationWrapper, which maps both",
                )

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        given = arguments.reset_arguments(seed, options, mask, self.num)
        if self._act_would_do(given):
            self.act(self._latest_ac)  # so that the wrappers see this episode begin
            return
        before = self._chosen_obs(given.mask) if self._may_miss_resets else None
        self._latest = None
        self.env.reset(seed=seed, options=options, mask=mask)
        if before and (after := self._chosen_obs(given.mask)):
            shown, below = map(_are_equal, before, after)
            if shown and not below:
                names, self._may_miss_resets = self._may_miss_resets, []
                _warn(
                    names,
                    "still shows its old observation after reset(). Override reset() in it, or "
                    "subclass gym3lite.StepWatcher",
                )

    def _act_would_do(self, given: arguments.ResetArguments) -> bool:
        """Whether the next act() does just this reset, for wrappers that would notice only that."""
        if self._knows_reset or not self._may_count_acts or self._latest_ac is None:
            return False
        if not all(given.mask) or any(given.options) or given.seeds != [None] * self.num:
            return False
        return len(waiting_rows(self._below.observe()[2], self._below.get_info())) == self.num

    def _chosen_obs(self, mask: list[bool]) -> list[object]:
        """Copies of what these rows show: through the wrappers, and below them."""
        batches = self._current()[1], self._below.observe()[1]
        try:
            return [map_leaves(lambda leaf: np.asarray(leaf)[mask], [ob]) for ob in batches]
        except Exception:  # such as tensors on a GPU
            return []

    def set_state(self, states: Sequence[bytes]) -> None:
        self._latest = None
        self.env.set_state(states)

    def __repr__(self) -> str:
        return repr(self.env)


def _are_equal(one: object, other: object) -> bool:
    """Whether two observations hold the same numbers. Opaque leaves may not compare at all."""

    def require_equal(leaf: object, other_leaf: object) -> None:
        array = np.asarray(leaf)
        if array.dtype != object and not np.array_equal(
            array, np.asarray(other_leaf), equal_nan=True
        ):
            raise ValueError

    try:
        map_leaves(require_equal, [one, other])
    except Exception:  # unequal, of another structure, or not even numpy arrays
        return False
    return True


def _warn(names: list[str], problem: str) -> None:
    warnings.warn(f"{' or '.join(names)} {problem}", stacklevel=3)
