"""Small envs and a checking wrapper, for testing agents and wrappers."""

import time
from collections import deque
from typing import Any

import numpy as np

from gym3lite import types, types_np
from gym3lite._spaces.values import Tree
from gym3lite._util import arguments
from gym3lite.env import Env
from gym3lite.wrapper import Wrapper

__all__ = ["AssertSpacesWrapper", "FixedSequenceEnv", "IdentityEnv", "TimingEnv"]

_COIN = types.discrete_scalar(2)
_IMAGE = types.TensorType(types.Discrete(256, "uint8"), (64, 64, 3))


class AssertSpacesWrapper(Wrapper):
    """Raises AssertionError for a value of the wrong structure, shape, dtype or discrete range."""

    def observe(self) -> tuple[Any, Any, Any]:
        rew, ob, first = self.env.observe()
        self._check(types.TensorType(types.Real(), ()), rew, "rew")
        self._check(self.ob_space, ob, "ob")
        self._check(types.TensorType(types.Discrete(2, "bool"), ()), first, "first")
        return rew, ob, first

    def act(self, ac: Any) -> None:
        self._check(self.ac_space, ac, "ac")
        self.env.act(ac)

    def get_info(self) -> list[dict[str, Any]]:
        infos = self.env.get_info()
        if len(infos) != self.num or not all(isinstance(info, dict) for info in infos):
            raise AssertionError(f"get_info() must return {self.num} dicts, got {infos!r}")
        return infos

    def _check(self, space: types.ValType, value: Any, name: str) -> None:
        tree = Tree(space, name)
        try:
            tree.actions(value, self.num)
        except ValueError as error:
            raise AssertionError(str(error)) from None
        for leaf, part in zip(tree.leaves, tree.flatten(value), strict=True):
            if not isinstance(part, np.ndarray) or part.dtype != leaf.dtype:
                found = getattr(part, "dtype", type(part).__name__)
                raise AssertionError(f"{leaf.name} must be an array of {leaf.dtype}, got {found}")


class IdentityEnv(Env):
    """One env whose best action is the observation from `delay_steps` steps ago.

    A discrete leaf scores 1 for a match, and a real one minus half the squared distance. The reward
    is the mean over leaves.
    """

    DEFAULT_TYPE = _COIN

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

    def _start_episode(self) -> None:
        self._time = 0
        self._targets = deque(self._draw() for _ in range(self._delay_steps + 1))

    def _draw(self) -> Any:
        return types_np.sample(self.ob_space, (1,), self._rng)

    def observe(self) -> tuple[Any, Any, Any]:
        return np.array([self._reward], np.float32), self._targets[-1], np.array([self._time == 0])

    def act(self, ac: Any) -> None:
        guesses = self._tree.actions(ac, 1)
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

    def reset(self, seed: Any = None, options: Any = None, mask: Any = None) -> None:
        (own_seed,), _, (chosen,) = arguments.reset_arguments(seed, options, mask, 1)
        if chosen:
            if own_seed is not None:
                self._rng = np.random.RandomState(own_seed)
            self._reward = 0.0
            self._start_episode()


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

    def observe(self) -> tuple[Any, Any, Any]:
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

    def observe(self) -> tuple[Any, Any, Any]:
        rew = np.asarray(self.actions == self.sequence[self.time], np.float32)
        return rew, np.zeros(self.num, np.int64), np.full(self.num, self.time == 0)

    def act(self, ac: Any) -> None:
        self.actions = self._tree.actions(ac, self.num)[0].copy()
        self.time = (self.time + 1) % self.episode_len
