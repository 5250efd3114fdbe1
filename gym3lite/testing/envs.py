"""Small envs for testing agents and wrappers."""

import time
from collections import deque
from typing import Any

import numpy as np

from gym3lite import types, types_np
from gym3lite._values import arguments
from gym3lite._values.aliases import Info, Mask, Observed, RowOptions, Seed
from gym3lite._values.kinds import is_overridden
from gym3lite._values.leaves import Tree
from gym3lite.env import Env

__all__ = ["FixedSequenceEnv", "IdentityEnv", "TimingEnv"]

_COIN = types.discrete_scalar(2)
_IMAGE = types.TensorType(types.Discrete(256, "uint8"), (64, 64, 3))


class IdentityEnv(Env):
    """One env whose best action is the observation from `delay_steps` steps ago.

    A discrete leaf scores 1 for a match, and a real one minus half the squared distance. The reward
    is the mean over leaves. While resets are deferred, an episode's last step repeats the
    observation before it.
    """

    DEFAULT_TYPE = _COIN
    _final_ob: object = None  # observed in place of the next episode, until its deferred reset

    def __init__(
        self,
        space: types.ValType = _COIN,
        episode_len: int = 1,
        delay_steps: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(space, space, 1)
        self._episode_len = episode_len
        self._delay_steps = delay_steps
        self._rng = np.random.RandomState(seed)
        self._tree = Tree(space, "ac")
        self._reward = 0.0
        self._start_episode()

    @property
    def can_defer_resets(self) -> bool:
        """A subclass that changes these calls would have to know of deferring too."""
        cls = type(self)
        return not any(map(is_overridden, (cls.observe, cls.act, cls.get_info)))

    def _start_episode(self) -> None:
        self._time = 0
        self._targets = deque(self._draw() for _ in range(self._delay_steps + 1))

    def _draw(self) -> object:
        return types_np.sample(self.ob_space, (1,), self._rng)

    def observe(self) -> Observed:
        rew = np.array([self._reward], np.float32)
        if self._final_ob is not None:
            return rew, self._final_ob, np.array([False])
        return rew, self._targets[-1], np.array([self._time == 0])

    def get_info(self) -> list[Info]:
        if self._final_ob is None:
            return [{}]
        final = self._tree.take(self._tree.flatten(self._final_ob), 0)
        return [{"terminated": True, "truncated": False, "final_ob": final}]

    def act(self, ac: Any) -> None:
        guesses = self._tree.actions(ac, 1)
        if self._final_ob is not None:
            self._final_ob = None
            self._reward = 0.0
            return
        last_ob = self._targets[-1]
        targets = self._tree.flatten(self._targets.popleft())
        scores = [
            -0.5 * np.sum((guess - target) ** 2)
            if target.dtype.kind == "f"
            else float(np.array_equal(guess, target))
            for guess, target in zip(guesses, targets, strict=True)
        ]
        self._reward = sum(scores) / len(scores) if self._time >= self._delay_steps else 0.0
        self._targets.append(self._draw())
        self._time += 1
        if self._time >= self._episode_len:
            self._start_episode()
            self._final_ob = last_ob if self.resets_deferred else None

    def reset(self, seed: Seed = None, options: RowOptions = None, mask: Mask = None) -> None:
        (row_seed,), (row_options,), (chosen,) = arguments.reset_arguments(seed, options, mask, 1)
        if not chosen:
            return
        if row_seed is not None:
            self._rng = np.random.RandomState(row_seed)
        # After a last step, a plain reset takes the episode that is drawn, as act() would.
        if self._final_ob is None or row_seed is not None or row_options:
            self._start_episode()
        self._final_ob = None
        self._reward = 0.0


class TimingEnv(Env):
    """Does nothing but sleep for `delay_seconds` per `act`, to measure everything around it."""

    def __init__(
        self,
        ob_space: types.ValType = _IMAGE,
        ac_space: types.ValType = _COIN,
        num: int = 1,
        episode_len: int = 1000,
        delay_seconds: float = 0.0,
    ) -> None:
        super().__init__(ob_space, ac_space, num)
        self._episode_len = episode_len
        self._delay_seconds = delay_seconds
        self._ob = types_np.zeros(ob_space, (num,))
        self._time = 0

    def observe(self) -> Observed:
        return np.zeros(self.num, np.float32), self._ob, np.full(self.num, self._time == 0)

    def act(self, ac: Any) -> None:
        if self._delay_seconds > 0:
            time.sleep(self._delay_seconds)
        self._time = (self._time + 1) % self._episode_len


class FixedSequenceEnv(Env):
    """Rewards a fixed sequence of actions, which the agent must learn with nothing to observe.

    As in gym3, the action that leads to time `t` is scored against `sequence[t]`.
    """

    def __init__(self, n_actions: int = 10, episode_len: int = 100, num: int = 1) -> None:
        super().__init__(types.discrete_scalar(1), types.discrete_scalar(n_actions), num)
        self.sequence = np.random.RandomState(0).randint(n_actions, size=episode_len)
        self.episode_len = episode_len
        self.time = 0
        self.actions = np.full(num, -1)  # matches nothing, so the first reward is 0
        self._tree = Tree(self.ac_space, "ac")

    def observe(self) -> Observed:
        rew = np.asarray(self.actions == self.sequence[self.time], np.float32)
        return rew, np.zeros(self.num, np.int64), np.full(self.num, self.time == 0)

    def act(self, ac: Any) -> None:
        self.actions = self._tree.actions(ac, self.num)[0].copy()
        self.time = (self.time + 1) % self.episode_len
