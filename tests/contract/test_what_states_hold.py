"""A state also holds what an env keeps outside its attributes, or leaves out of its own state."""

import random

import numpy as np
import pytest
from envs import Unknown
from helpers import START_METHODS, assert_same, needs, play

from gym3lite import BatchSimulator, vectorize_gym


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
