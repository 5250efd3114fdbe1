"""Compare speeds on a machine whose speed drifts."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gym3lite import types_np
from gym3lite._cli.targets import Target
from gym3lite._engine import single_envs
from gym3lite._engine.games import is_game
from gym3lite._values.aliases import SingleStep
from gym3lite._values.leaves import Tree
from gym3lite._values.spaces import space_to_type
from gym3lite.env import Closing, Env
from gym3lite.testing import TimingEnv
from gym3lite.types import DictType, ValType, discrete_scalar
from gym3lite.vectorize import vectorize_gym

SLICE_SECONDS = 0.1

# Runs for about this many seconds, and returns its rate in env steps per second.
Contestant = Callable[[float], float]


def compete(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, list[float]]:
    """Each contestant's rate in each round. They take turns, after one round to warm up."""
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    for round_number in range(rounds + 1):
        for name in list(contestants)[:: -1 if round_number % 2 else 1]:
            rates[name].append(contestants[name](SLICE_SECONDS))
            time.sleep(0.003)  # lets its workers stop polling
    return {name: samples[1:] for name, samples in rates.items()}


def ratio(rates: list[float], others: list[float]) -> float:
    return statistics.median(rate / other for rate, other in zip(rates, others, strict=True))


def sample_actions(ac_space: ValType, bshape: tuple[int, ...], count: int = 1021) -> list[object]:
    tree = Tree(ac_space, "ac")
    leaves = tree.flatten(types_np.sample(ac_space, (count, *bshape), np.random.default_rng(0)))
    return [tree.take(leaves, index) for index in range(count)]


def timed(step: Callable[[Any], object], actions: Sequence[object], num: int) -> Contestant:
    """A contestant that calls `step` with each of `actions` in turn."""
    upcoming = itertools.cycle(actions)

    def contestant(seconds: float) -> float:
        clock = time.perf_counter
        steps = 0
        started = clock()
        while clock() - started < seconds:
            step(next(upcoming))
            steps += 1
        return steps * num / (clock() - started)

    return contestant


def lockstep(env: Env) -> Contestant:
    def step(ac: object) -> None:
        env.act(ac)
        env.observe()

    return timed(step, sample_actions(env.ac_space, (env.num,)), env.num)


class FreeRunner(TimingEnv):
    """Something that a worker repeats on its own. The Env is only a way to get it there."""

    def __init__(self) -> None:
        super().__init__(ob_space=discrete_scalar(1))

    def work_until(self, deadline: float) -> int:
        raise NotImplementedError

    def run(self, deadlines: list[float]) -> list[tuple[int, float]]:
        return [(self.work_until(deadlines[0]), time.perf_counter())]


class _WholeGame:
    """A game with the calls that a bare loop makes on a single env."""

    def __init__(self, game: Any) -> None:
        self.env = game
        self.close = game.close
        spaces = {agent: space_to_type(game.action_space(agent)) for agent in game.possible_agents}
        self.ac_space = DictType(spaces)

    def reset(self, seed: None, options: None) -> None:
        self.env.reset()

    def step(self, actions: Mapping[object, object]) -> SingleStep:
        self.env.step({agent: actions[agent] for agent in self.env.agents})
        return None, 0.0, not self.env.agents, False, None


class BareLoop(FreeRunner):
    """Nothing but `step` and `reset`, on `count` envs in turn. A game's step counts per row."""

    def __init__(self, target: Target, count: int = 1) -> None:
        super().__init__()
        built = [target.env_fn(**target.env_kwargs) for _ in range(count)]
        self._single_envs: list[Any] = [
            _WholeGame(env) if is_game(env) else single_envs.adapt(env, None) for env in built
        ]
        self._rows = len(built[0].possible_agents) if is_game(built[0]) else 1  # type: ignore[attr-defined]
        for single in self._single_envs:
            single.reset(None, None)
        self._turns = zip(
            itertools.cycle([(single.step, single.env.reset) for single in self._single_envs]),
            itertools.cycle(sample_actions(self._single_envs[0].ac_space, ())),
        )

    def work_until(self, deadline: float) -> int:
        steps = 0
        stride = 1
        while (started := time.perf_counter()) < deadline:
            for (step, reset), action in itertools.islice(self._turns, stride):
                _, _, terminated, truncated, _ = step(action)
                if terminated or truncated:
                    reset()
            steps += stride
            if time.perf_counter() - started < 2e-4:  # keep the clock out of the measurement
                stride *= 2
        return steps * self._rows

    def close(self) -> None:
        for single in self._single_envs:
            single.close()


class Limit(Closing):
    """A contestant made of free-running processes that do not communicate during a slice."""

    def __init__(self, processes: int, runner: Callable[..., FreeRunner], **kwargs: object) -> None:
        self._env = vectorize_gym(processes, runner, kwargs, num_workers=processes)

    def __call__(self, seconds: float) -> float:
        return sum(self.rates(seconds))

    def rates(self, seconds: float) -> list[float]:
        """The rate of each process, in env steps per second."""
        started = time.perf_counter()
        results = self._env.callmethod("run", [started + seconds] * self._env.num)
        return [steps / (stopped - started) for steps, stopped in results]

    def close(self) -> None:
        self._env.close()
