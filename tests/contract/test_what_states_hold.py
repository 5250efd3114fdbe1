"""A state also holds what an env keeps outside its attributes, or leaves out of its own state."""

import random
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from envs import Unknown
from helpers import START_METHODS, assert_same, needs, play

from gym3lite import BatchSimulator, FromGymEnv, NotSupportedError, vectorize_gym


class Noisy(Unknown):
    def noise(self):
        return np.random.rand() + random.random()

    def step(self, action):
        ob, _, *rest = super().step(action)
        return ob, self.noise(), *rest


class NoisyByTorch(Noisy):
    def __init__(self):
        super().__init__()
        self.noise()

    def noise(self):
        import torch

        return torch.rand(()).item()


@pytest.mark.parametrize("start_method", START_METHODS)
@pytest.mark.parametrize("env_fn", [Noisy, pytest.param(NoisyByTorch, marks=needs("torch"))])
def test_an_env_that_draws_from_global_generators_replays_in_any_worker(env_fn, start_method):
    plan = [[1, 1]] * 8
    with vectorize_gym(2, env_fn, start_method=start_method) as env:
        play(env, plan)
        states = env.get_state()
        rewards = np.array([step[0] for step in play(env, plan)])
        env.set_state(states[::-1])
        assert_same(np.array([step[0] for step in play(env, plan)]), rewards[:, ::-1])
    assert len(set(rewards.flat)) == rewards.size


def test_a_restore_in_the_callers_process_leaves_its_generators_alone():
    with vectorize_gym(1, Noisy) as env:
        state = env.get_state()
    with vectorize_gym(1, Noisy, use_subproc=False) as env:
        before = random.getstate()
        env.set_state(state)
    assert random.getstate() == before


def test_a_planners_seeds_reach_the_global_generators():
    with BatchSimulator(Noisy, num_workers=2) as sim:
        assert len(set(sim.step_batch([0] * 4).rew)) == 1
        first, second, third = sim.step_batch([0] * 3, seeds=[5, 6, 5]).rew
    assert first == third != second


class SavesItsPose(gymnasium.Env):
    """Its episodes end after five steps. It stands in for an env with a simulator of its own."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, port):
        self.port, self.steps = port, 0
        self.simulator = SimpleNamespace(lock=threading.Lock(), pose=np.zeros(2, np.float32))
        self.pose = self.simulator.pose
        self.data_set = np.zeros(1 << 20)

    def reset(self, *, seed=None, options=None):
        self.simulator.pose[:], self.steps, self.visited = 0, 0, []
        return self.pose, {}

    def step(self, action):
        self.simulator.pose[action] += 1
        self.steps += 1
        self.visited.append(action)
        return self.pose, sum(self.visited), False, self.steps == 5, {}

    def get_state(self):
        return self.simulator.pose.copy()

    def set_state(self, pose):
        self.simulator.pose[:] = pose


class ResetsToRestore(SavesItsPose):
    def set_state(self, pose):
        self.reset()
        super().set_state(pose)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("env_fn", [SavesItsPose, ResetsToRestore])
def test_an_env_that_saves_only_its_pose_keeps_its_step_count_and_its_own_port(env_fn, steps):
    saved, restored = (FromGymEnv(env_fn(port)) for port in (5000, 5001))
    play(saved, [[1]] * steps)
    play(restored, [[0]] * 4)
    (state,) = saved.get_state()
    restored.set_state([state])
    assert_same(play(restored, [[1]] * 8), play(saved, [[1]] * 8))
    assert restored.gym_env.port == 5001
    assert len(state) < 2000


class StartsAnywhere(SavesItsPose):
    def __init__(self, goal):
        super().__init__(0)
        self.goal = goal

    def step(self, action):
        return self.pose, self.goal, False, False, {}

    def get_state(self):
        return self.goal

    def set_state(self, goal):
        self.goal = goal


class Clock:
    def __init__(self):
        self.lock, self.ticks = threading.Lock(), 0


class CountsElsewhere(StartsAnywhere):
    def __init__(self, goal):
        super().__init__(goal)
        self.clock = Clock()

    def step(self, action):
        self.clock.ticks += 1
        self.late = getattr(self, "late", 0) + 10
        return self.pose, self.clock.ticks + self.late, False, False, {}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("env_fn", [StartsAnywhere, CountsElsewhere])
def test_a_restored_env_gets_first_values_late_attributes_and_helpers_right(env_fn, steps):
    saved, restored = (FromGymEnv(env_fn(goal)) for goal in (1, 2))
    play(saved, [[1]] * steps)
    play(restored, [[0]] * 4)
    restored.set_state(saved.get_state())
    assert_same(play(restored, [[1]] * 3), play(saved, [[1]] * 3))


class ConnectsLate(StartsAnywhere):
    connected, connection = False, None

    def step(self, action):
        if not self.connected:
            self.connected, self.connection = True, threading.Lock()
        return super().step(action)


def test_a_flag_is_not_restored_without_the_handle_that_it_may_stand_for():
    saved, restored = (FromGymEnv(ConnectsLate(1)) for _ in range(2))
    play(saved, [[1]])
    with pytest.raises(NotSupportedError, match=r"`connected` nor `connection`.*register_snapshot"):
        restored.set_state(saved.get_state())
